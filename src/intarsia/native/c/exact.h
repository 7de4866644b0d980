// Scalar functions whose results models compare, floor or index with: division, and what libm has.

INLINE double from_wide_bits(uint64_t bits) { double x; memcpy(&x, &bits, 8); return x; }
INLINE uint64_t to_wide_bits(double x) { uint64_t bits; memcpy(&bits, &x, 8); return bits; }

// As `either`.
INLINE double wide_either(int when, double yes, double no) {
    uint64_t mask = -(i64)when;
    return from_wide_bits((to_wide_bits(yes) & mask) | (to_wide_bits(no) & ~mask));
}

// ---- Integers. A zero divisor is reported, and the least integer over -1 wraps. Either would stop the processor.

INLINE i64 integer_quotient(i64 a, i64 b, int *bad) {
    *bad |= 2 * (b == 0);
    return b == 0 || b == -1 ? -a : a / b;
}
INLINE i64 integer_rest(i64 a, i64 b, int *bad) { return a - integer_quotient(a, b, bad) * b; }

INLINE int needs_borrow(i64 rest, i64 b) { return (rest != 0) & ((rest < 0) != (b < 0)); }
INLINE i64 integer_floor_quotient(i64 a, i64 b, int *bad) { return integer_quotient(a, b, bad) - needs_borrow(integer_rest(a, b, bad), b); }
INLINE i64 integer_floor_rest(i64 a, i64 b, int *bad) { return a - integer_floor_quotient(a, b, bad) * b; }

// A count that is negative, or past the type's bits, shifts everything out.
INLINE i64 shift_left(i64 a, i64 count, i64 bits) { return count < 0 || count >= bits ? 0 : (uint64_t)a << count; }
INLINE i64 shift_right(i64 a, i64 count, i64 bits) { return a >> (count < 0 || count >= bits ? 63 : count); }

INLINE i64 integer_power(i64 base, i64 exponent) {
    if (exponent < 0) return base == 1 || base == -1 ? (exponent & 1 ? base : 1) : 0;
    i64 result = 1;
    for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
    return result;
}

// Of the magnitudes, which the caller takes in their own type.
INLINE i64 common_divisor(i64 a, i64 b) {
    for (i64 rest; a != 0; b = a, a = rest) rest = a == -1 ? 0 : b % a;
    return b;
}

// ---- Division of reals, in fp32 or fp64.

// libm's loop is needed only where the quotient isn't exact.
INLINE double real_rest(double a, double b) {
    double quotient = trunc(a / b), rest = fma(-quotient, b, a);
    int is_exact = (fabs(quotient) < 0x1p52) & (fabs(rest) < fabs(b)) & (rest * copysign(1, a) >= 0);
    return __builtin_expect(is_exact, 1) ? copysign(rest, a) : fmod(a, b);
}

INLINE double real_floor_rest(double a, double b) {
    double rest = real_rest(a, b);
    return wide_either(rest * copysign(1, b) < 0, rest + b, rest);
}

INLINE double real_floor_quotient(double a, double b) {
    double rest = real_rest(a, b), quotient = rint((a - rest) / b) - (rest * copysign(1, b) < 0);
    return b == 0 ? a / b : copysign(quotient, a / b);
}

// ---- libm's functions of fp32, with no calls, so that loops vectorize.
// They are plain series in fp64, so all but a few results are the nearest fp32.

#define HALF_PI 1.5707963267948966
#define LOG_OF_TWO 0.6931471805599453
#define WIDE_ROUNDER 0x1.8p52

// 1 + q/3 + q^2/5 + ..., which is atanh(s) / s where q = s^2, and atan(s) / s where q = -s^2.
INLINE double odd_series(double q, const int terms) {
    double total = 0;
    UNROLLED for (int n = terms - 1; n >= 0; n--) total = total * q + 1.0 / (2 * n + 1);
    return total;
}

INLINE double log_series(double x) {
    uint64_t power = (to_wide_bits(x) - to_wide_bits(0.7071067811865476) + (1023ull << 52)) >> 52;
    double mantissa = from_wide_bits(to_wide_bits(x) - ((power - 1023) << 52)), s = (mantissa - 1) / (mantissa + 1);
    double y = (from_wide_bits(to_wide_bits(0x1p52) | power) - (0x1p52 + 1023)) * LOG_OF_TWO + 2 * s * odd_series(s * s, 7);
    return wide_either((x > 0) & (x < INFINITY), y, wide_either(x == 0, -INFINITY, wide_either(x < 0, NAN, x)));
}

INLINE double log1p_series(double x) { return wide_either(fabs(x) < 0x1p-20, x * (1 - x / 2), log_series(1 + x)); }

INLINE double exp_series(double x) {
    x = wide_either(fabs(x) > 200, copysign(200, x), x);
    double rounded = x * (1 / LOG_OF_TWO) + WIDE_ROUNDER, r = x - (rounded - WIDE_ROUNDER) * LOG_OF_TWO;
    double total = 0, factor = 1 / 362880.0;
    UNROLLED for (int n = 9; n >= 0; factor *= n--) total = total * r + factor;
    return total * from_wide_bits((to_wide_bits(rounded) + 1023) << 52);
}

// The angle of (x, y), from the nearest multiple of an eighth of a turn.
INLINE double angle_series(double y, double x) {
    int is_far = (fabs(x) == INFINITY) & (fabs(y) == INFINITY);
    double up = wide_either(is_far, 1, fabs(y)), along = wide_either(is_far | ((x == 0) & (y == 0)), 1, fabs(x));
    int is_steep = up > 2.414 * along, is_diagonal = up > 0.414 * along;
    double s = wide_either(is_steep, -along, wide_either(is_diagonal, up - along, up))
             / wide_either(is_steep, up, wide_either(is_diagonal, up + along, along));
    double angle = wide_either(is_steep, HALF_PI, wide_either(is_diagonal, HALF_PI / 2, 0)) + s * odd_series(-s * s, 12);
    return copysign(wide_either(copysign(1, x) < 0, 2 * HALF_PI - angle, angle), y);
}

// |x| / 2pi, less a whole number. The factor comes in parts of 29 bits, so each product is exact for any fp32.
INLINE double turns_of(float x) {
    static const double parts[] = {0x1.45f306dp-3, 0x1.9391054p-32, 0x1.4fe13abp-61, 0x1.d1f534dp-90, 0x1.b81b6c5p-119, 0x1.5993c4p-150, 0x1.c820ff2p-177};
    double turns = 0;
    UNROLLED for (int i = 0; i < 7; i++) {
        double part = fabsf(x) * parts[i];
        turns += i < 5 ? part - nearbyint(part) : part;
    }
    return turns;
}

INLINE double sine_series(double turns) {
    turns -= nearbyint(turns);
    double r = 4 * HALF_PI * wide_either(fabs(turns) > 0.25, copysign(0.5, turns) - turns, turns);
    double total = 0, factor = 1 / 1307674368000.0;
    UNROLLED for (int n = 15; n > 0; factor *= n * (n - 1), n -= 2) total = factor - total * (r * r);
    return total * r;
}

INLINE float wide_sin(float x) { return sine_series(turns_of(x)) * copysignf(1, x); }
INLINE float wide_cos(float x) { return sine_series(turns_of(x) + 0.25); }
INLINE float wide_tan(float x) { return sine_series(turns_of(x)) / sine_series(turns_of(x) + 0.25) * copysignf(1, x); }
INLINE float wide_asin(float x) { return angle_series(x, sqrt(1 - (double)x * x)); }
INLINE float wide_acos(float x) { return angle_series(sqrt(1 - (double)x * x), x); }
INLINE float wide_atan(float x) { return angle_series(x, 1); }
INLINE float wide_atan2(float y, float x) { return angle_series(y, x); }

INLINE float wide_log(float x) { return log_series(x); }
INLINE float wide_log2(float x) { return log_series(x) * (1 / LOG_OF_TWO); }
INLINE float wide_log10(float x) { return log_series(x) * 0.4342944819032518; }
INLINE float wide_log1p(float x) { return log1p_series(x); }
INLINE float wide_exp2(float x) { return exp_series(x * LOG_OF_TWO); }

INLINE float wide_sinh(float x) { return either(fabsf(x) < 0x1p-13f, x, (exp_series(x) - 1 / exp_series(x)) / 2); }
INLINE float wide_cosh(float x) { return (exp_series(x) + 1 / exp_series(x)) / 2; }
INLINE float wide_asinh(float x) { return either(fabsf(x) < 0x1p-13f, x, copysign(log_series(fabsf(x) + sqrt((double)x * x + 1)), x)); }
INLINE float wide_acosh(float x) { return either(x < 1, NAN, log_series(x + sqrt((double)x * x - 1))); }
INLINE float wide_atanh(float x) { return either(fabsf(x) < 0x1p-13f, x, log_series((1.0 + x) / (1.0 - x)) / 2); }

INLINE float wide_hypot(float x, float y) {
    return either((fabsf(x) == INFINITY) | (fabsf(y) == INFINITY), INFINITY, sqrt((double)x * x + (double)y * y));
}

INLINE float wide_pow(float x, float y) {
    int is_whole = truncf(y) == y, is_odd = is_whole & (truncf(y / 2) != y / 2);
    float size = either((y == 0) | (x == 1) | ((x == -1) & is_whole), 1, exp_series(y * log_series(fabsf(x))));
    return either((x < 0) & (x > -INFINITY) & !is_whole, NAN, either(is_odd, copysignf(size, x), size));
}

// An integer in the order of the reals, with both zeros equal and NaN above Inf.
INLINE int32_t ordinal_of_float(float x) {
    int32_t size = to_bits(x) & INT32_MAX;
    return size > 0x7f800000 ? INT32_MAX : (int32_t)to_bits(x) < 0 ? -size : size;
}
INLINE i64 ordinal_of_double(double x) {
    i64 size = to_wide_bits(x) & INT64_MAX;
    return x != x ? INT64_MAX : x < 0 ? -size : size;
}
