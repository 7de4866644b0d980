// Vectors of LANES 32-bit words. The generator defines LANES, ROWS and VECTORS for its target.
#include <math.h>
#include <stdint.h>
#include <string.h>

#define PANEL (LANES * VECTORS)
#define HALF_VECTORS ((VECTORS + 1) / 2)
#define OUTLINED static __attribute__((noinline))
#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 16")
// Adding this to a float below 2^22 leaves the nearest integer in the low bits of the sum.
#define ROUNDER 12582912.0f

typedef int64_t i64;
typedef float floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t ints __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE i64 ceil_div(i64 a, i64 b) { return (a + b - 1) / b; }

INLINE floats load(const void *from) { return *(const floats *)from; }
INLINE void store(void *to, floats value) { *(floats *)to = value; }
INLINE floats splat(float value) { return value - (floats){0}; }
INLINE floats pick(ints when, floats yes, floats no) { return (floats)((when & (ints)yes) | (~when & (ints)no)); }

INLINE floats magnitude(floats v) { return (floats)((ints)v & INT32_MAX); }
INLINE floats as_floats(ints v) { return __builtin_convertvector(v, floats); }

// The greater of each pair, and `b` where either is NaN.
INLINE floats greater(floats a, floats b) {
#ifdef PRODUCTS_PORTABLE
    return pick(a > b, a, b);
#else
    __asm__("vmaxps %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
#endif
}

#if LANES == 8
INLINE ints lane_mask(i64 count) { return (ints){0, 1, 2, 3, 4, 5, 6, 7} < (int32_t)most(count, 0); }
#endif

// The first `count` lanes from memory, and `padding` in the rest.
INLINE floats load_some(const float *from, i64 count, float padding) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    floats value = splat(padding);
#if LANES == 16
    uint16_t lanes = (1u << most(count, 0)) - 1;
    __asm__("vmovups %1, %0%{%2%}" : "+v"(value) : "m"(*(const floats *)from), "Yk"(lanes));
#elif LANES == 8
    // A loop over the lanes would make the compiler keep the caller's vectors in memory.
    __asm__("vmaskmovps %1, %2, %0" : "=x"(value) : "m"(*(const floats *)from), "x"(lane_mask(count)));
    value = pick(lane_mask(count), value, splat(padding));
#else
    for (i64 i = 0; i < count; i++) value[i] = from[i];
#endif
    return value;
}

INLINE void store_some(float *to, floats value, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) store(to, value);
#if LANES == 16
    else __asm__("vmovups %1, %0%{%2%}" : "+m"(*(floats *)to) : "v"(value), "Yk"((uint16_t)((1u << most(count, 0)) - 1)));
#elif LANES == 8
    else __asm__("vmaskmovps %1, %2, %0" : "+m"(*(floats *)to) : "x"(value), "x"(lane_mask(count)));
#else
    else for (i64 i = 0; i < count; i++) to[i] = value[i];
#endif
}

#if LANES == 16
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x), \
                        f(8, x), f(9, x), f(10, x), f(11, x), f(12, x), f(13, x), f(14, x), f(15, x)
#elif LANES == 8
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x), f(4, x), f(5, x), f(6, x), f(7, x)
#else
#define EACH_LANE(f, x) f(0, x), f(1, x), f(2, x), f(3, x)
#endif
#ifdef __clang__
#define SHUFFLE(a, b, f, x) __builtin_shufflevector(a, b, EACH_LANE(f, x))
#else
#define SHUFFLE(a, b, f, x) __builtin_shuffle(a, b, (ints){EACH_LANE(f, x)})
#endif
#define EACH_DISTANCE(step) \
    do { if (LANES > 8) step(8 % LANES); if (LANES > 4) step(4 % LANES); step(2); step(1); } while (0)
#define PARTNER(lane, distance) ((lane) ^ (distance))

INLINE float sum_lanes(floats v) {
#define STEP(distance) v += SHUFFLE(v, v, PARTNER, distance)
    EACH_DISTANCE(STEP);
#undef STEP
    return v[0];
}

INLINE float max_lanes(floats v) {
#define STEP(distance) v = greater(v, SHUFFLE(v, v, PARTNER, distance))
    EACH_DISTANCE(STEP);
#undef STEP
    return v[0];
}

// Transposes a square in registers, by swapping ever smaller blocks across its diagonal.
INLINE void transpose(floats square[LANES]) {
#define UPPER(lane, distance) ((lane) & (distance) ? LANES + (lane) - (distance) : (lane))
#define LOWER(lane, distance) ((lane) & (distance) ? LANES + (lane) : (lane) + (distance))
#define STEP(distance)                                                  \
    UNROLLED for (int i = 0; i < LANES; i++) if (!(i & (distance))) {   \
        floats a = square[i], b = square[i | (distance)];               \
        square[i] = SHUFFLE(a, b, UPPER, distance);                     \
        square[i | (distance)] = SHUFFLE(a, b, LOWER, distance);        \
    }
    if (LANES > 8) { STEP(8 % LANES) }
    if (LANES > 4) { STEP(4 % LANES) }
    STEP(2)
    STEP(1)
#undef STEP
}

// panel[k][lane] = from[lane * lane_step + k * k_step], bit for bit, with zeros in a vector's spare lanes.
static void fill_panel(float *panel, const float *from, i64 lanes, i64 lane_step, i64 depth, i64 k_step) {
    for (i64 lane = 0; lane < lanes; lane += LANES) {
        i64 k = 0;
        for (; lane_step == 1 && k < depth; k++) store(panel + k * PANEL + lane, load_some(from + lane + k * k_step, lanes - lane, 0));
        for (; k_step == 1 && k + LANES <= depth; k += LANES) {
            floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = lane + i < lanes ? load(from + (lane + i) * lane_step + k) : (floats){0};
            transpose(square);
            UNROLLED for (int i = 0; i < LANES; i++) store(panel + (k + i) * PANEL + lane, square[i]);
        }
        for (; k < depth; k++)
            for (i64 i = lane; i < lane + LANES; i++) panel[k * PANEL + i] = i < lanes ? from[i * lane_step + k * k_step] : 0;
    }
}

static int all_finite(const float *x, i64 rows, i64 x_row, i64 width) {
    ints special = {0};
    for (i64 row = 0; row < rows; row++)
        for (i64 i = 0; i < width; i += LANES) special |= ~(magnitude(load_some(x + row * x_row + i, width - i, 0)) < INFINITY);
    return sum_lanes(as_floats(special)) == 0;
}

// These are in assembly, since GCC 12 copies the accumulator around the intrinsics.
#if LANES == 16
#define VNNI(instruction) __asm__(instruction " %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b))
#else
#define VNNI(instruction) __asm__("%{vex%} " instruction " %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b))
#endif

// Each word holds two int16 values. Adds both products of each pair of words to `sum`.
INLINE ints add_pair_products(ints sum, ints a, ints b) {
#if defined PRODUCTS_VNNI
    VNNI("vpdpwssd");
#elif defined PRODUCTS_MADD
    ints products;
    __asm__("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sum), "=&v"(products) : "v"(a), "v"(b));
#else
    sum += (a >> 16) * (b >> 16) + (a << 16 >> 16) * (b << 16 >> 16);
#endif
    return sum;
}

// The same for words of four bytes, unsigned in `a` and signed in `b`.
INLINE ints add_byte_products(ints sum, ints a, ints b) {
#if defined PRODUCTS_VNNI
    VNNI("vpdpbusd");
#elif defined PRODUCTS_MADD
    ints products;
    __asm__("vpmaddubsw %3, %2, %1\n\tvpmaddwd %4, %1, %1\n\tvpaddd %1, %0, %0"
            : "+v"(sum), "=&v"(products) : "v"(a), "v"(b), "v"(0x10001 - (ints){0}));
#else
    UNROLLED for (int shift = 0; shift < 32; shift += 8) sum += (a >> shift & 255) * (b << (24 - shift) >> 24);
#endif
    return sum;
}

// e^x for x up to a few units, as a softmax needs it: zero for -Inf, and NaN for NaN.
INLINE floats exp_of_score(floats x) {
    floats t = greater(splat(-127.0f), x * 1.44269504f);
    floats rounded = t + (ROUNDER + 127), f = t - (rounded - (ROUNDER + 127));
    floats p = 1 + f * (0.693147004f + f * (0.240222424f + f * (0.0555073395f + f * (0.00967152324f + f * 0.0013264718f))));
    return p * (floats)((ints)rounded << 23);
}

// The same to 3e-6, for weights that are then rounded to int16.
INLINE floats rough_exp_of_score(floats x) {
#if LANES == 16
    floats t = x * 1.44269504f, f, result;
    uint16_t is_normal;
    __asm__("vreduceps $9, %1, %0" : "=v"(f) : "v"(t));  // What lies above the floor.
    __asm__("vcmpnltps %2, %1, %0" : "=Yk"(is_normal) : "v"(t), "v"(splat(-126.0f)));
    floats p = 1 + f * (0.693044845f + f * (0.241280205f + f * (0.0522424735f + f * 0.0134266846f)));
    __asm__("vscalefps %2, %1, %0%{%3%}%{z%}" : "=v"(result) : "v"(p), "v"(t), "Yk"(is_normal));
    return result;
#else
    floats t = greater(splat(-127.0f), x * 1.44269504f);
    floats rounded = t + (ROUNDER + 127), f = t - (rounded - (ROUNDER + 127));
    floats p = 1 + f * (0.693124193f + f * (0.240240986f + f * (0.0559064249f + f * 0.00958285287f)));
    return p * (floats)((ints)rounded << 23);
#endif
}
