// What generated loop nests use, beyond vectors and the elementwise functions.
#define ROLLED _Pragma("GCC unroll 1")

// Sizes are constant expressions in these, which round as Python does.
#define mod(a, b) ((((i64)(a) % (b)) + (b)) % (b))
#define floordiv(a, b) (((a) - mod(a, b)) / (b))
#define min(a, b) ((a) < (b) ? (i64)(a) : (i64)(b))
#define max(a, b) ((a) > (b) ? (i64)(a) : (i64)(b))

#define LANE_NUMBER(lane, unused) (lane)
INLINE floats first_lanes(floats v, i64 count, float others) {
    return count >= LANES ? v : pick((ints){EACH_LANE(LANE_NUMBER, 0)} < (int32_t)count, v, splat(others));
}

// These two pass NaN on, as PyTorch does.
INLINE floats largest(floats so_far, floats v) { return pick(v != v, v, greater(v, so_far)); }
INLINE float largest_lane(floats v) { return sum_lanes(as_floats(v != v)) ? NAN : max_lanes(v); }

INLINE float multiply_lanes(floats v) {
#define STEP(distance) v *= SHUFFLE(v, v, PARTNER, distance)
    EACH_DISTANCE(STEP);
#undef STEP
    return v[0];
}

// to[column][row] = from[row][column], in whole squares.
INLINE void turn(float *to, i64 to_row, const float *from, i64 from_row, i64 rows, i64 columns) {
    for (i64 row = 0; row < rows; row += LANES)
        for (i64 column = 0; column < columns; column += LANES) {
            floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(from + (row + i) * from_row + column);
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(to + (column + i) * to_row + row, square[i]);
        }
}

// With no branch that the compiler could copy the code after, which would stop it from vectorizing.
INLINE float either(int when, float yes, float no) { return from_bits((to_bits(yes) & -when) | (to_bits(no) & ~-when)); }

// From the series of atanh, on a mantissa between sqrt(1/2) and sqrt(2).
INLINE float logarithm(float x) {
    int is_subnormal = x < 0x1p-126f;
    uint32_t bits = to_bits(x * either(is_subnormal, 0x1p23f, 1));
    int32_t power = (int32_t)(bits - 0x3f3504f3) >> 23;
    float f = from_bits(bits - ((uint32_t)power << 23)) - 1, s = f / (2 + f), q = s * s, n = power - 23 * is_subnormal;
    float y = n * 0.693359375f + (2 * s + (2 * s * q * (1 / 3.f + q * (1 / 5.f + q * (1 / 7.f + q * (1 / 9.f)))) - n * 2.12194440e-4f));
    return either((x > 0) & (x < INFINITY), y, either(x == 0, -INFINITY, either(x < 0, NAN, x)));
}

INLINE float log_one_plus(float x) {
    float u = 1 + x;
    return either((u == 1) | (x == INFINITY), x, logarithm(u) * (x / (u - 1)));
}

INLINE float exp_minus_one(float x) {
    float near = x * (1 + x * (1 / 2.f + x * (1 / 6.f + x * (1 / 24.f + x * (1 / 120.f + x * (1 / 720.f + x * (1 / 5040.f)))))));
    return either(fabsf(x) < 0.4f, near, exponential(x) - 1);
}

INLINE float soft_plus(float x) { return either(x > 0, x, 0) + log_one_plus(exponential(-fabsf(x))); }

// tanh(log(1 + e)) is n / (n + 2), where n = e * (e + 2).
INLINE float mish(float x) {
    float e = exponential(either(x > 20, 20, x)), n = e * (e + 2);
    return x * (n / (n + 2));
}

// Where a bag of indices starts or ends. A bad offset is reported, and replaced.
INLINE i64 bounded(i64 offset, i64 size, int *bad) { return checked(offset, size + 1, 0, bad); }
