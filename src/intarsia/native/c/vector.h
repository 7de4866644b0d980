// The vector layer, over which the kernels are written once. Each instruction set's file in arch/ defines:
//
// EACH_LANE(f, x)                    f(lane, x) for each lane, as a list
// greater(a, b)                      The greater of each pair, and `b` where either is NaN
// load_first(from, count, padding)   Fewer lanes than a vector has, with no access past them
// store_first(to, value, count)
// add_pair_products(sum, a, b)       Each word holds two int16 values. Adds both products of each pair of words
// add_byte_products(sum, a, b)       The same for four bytes, unsigned in `a` and signed in `b`
// BYTE_PAIRS_SATURATE                Whether that adds neighbouring products in 16 bits
// INT16_TURNS                        How often the loop of an int16 tile is unrolled
//
// x86 adds nonzero_lanes(v), which gives a bit for each lane, and permuted(v, lanes).
// It may also replace what has an #ifndef here, by a macro. With MULTIPLIES_BY_LANE, it has
// products that take one lane of a vector, and loops of its own for tiles.
#include "words.h"
#include "arch/choice.h"

// The first `count` lanes from memory, and `padding` in the rest.
INLINE floats load_some(const float *from, i64 count, float padding) {
    if (__builtin_expect(count >= LANES, 1)) return load(from);
    return load_first(from, count, padding);
}

INLINE void store_some(float *to, floats value, i64 count) {
    if (__builtin_expect(count >= LANES, 1)) store(to, value);
    else store_first(to, value, count);
}

// Runs a statement on each `run` of `count` values, from `i` on. For all but the last, `left` is a constant, which spares the masks.
#define EACH_RUN(i, left, count, run, ...)                                                               \
    do {                                                                                                 \
        i64 i = 0;                                                                                       \
        ROLLED for (const i64 left = run; !SAVES_MEMORY && i + left <= (count); i += left) __VA_ARGS__;  \
        ROLLED for (i64 left; (left = (count) - i) > 0; i += run) __VA_ARGS__;                           \
    } while (0)

// The first or the second bf16 of each lane, as the bits of a float.
#ifndef widened_bf16
#define widened_bf16(words, second) ((second) ? (words) & -65536 : (words) << 16)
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

// e^x for x up to a few units, as a softmax needs it: zero for -Inf, and NaN for NaN.
INLINE floats exp_of_score(floats x) {
    floats t = greater(splat(-127.0f), x * 1.44269504f);
    floats rounded = t + (ROUNDER + 127), f = t - (rounded - (ROUNDER + 127));
    floats p = 1 + f * (0.693147004f + f * (0.240222424f + f * (0.0555073395f + f * (0.00967152324f + f * 0.0013264718f))));
    return p * (floats)((ints)rounded << 23);
}

// 2^t for t up to 0, as weights that are then rounded need it. A `degree` of 2 errs by 2e-3, and one of 3 by 8e-5.
#ifndef rough_power_of_two
INLINE floats rough_power_of_two(floats t, const int degree) {
    static const float TERMS[2][4] = {{0.238428936f, 0.703448006f, 1.00044314f}, {0.0551716691f, 0.242611122f, 0.693260986f, 0.999928074f}};
    t = greater(splat(-127.0f), t);
    floats rounded = t + (ROUNDER + 127), f = t - (rounded - (ROUNDER + 127)), p = splat(TERMS[degree - 2][0]);
    UNROLLED for (int n = 1; n <= degree; n++) p = p * f + TERMS[degree - 2][n];
    return p * (floats)((ints)rounded << 23);
}
#endif

// The greater of each pair of integers. The bits of magnitudes have their order, with NaN last.
#ifndef greater_bits
INLINE ints greater_bits(ints a, ints b) { return (ints)pick(a > b, (floats)a, (floats)b); }
#endif

typedef uint16_t shorts __attribute__((vector_size(4 * LANES)));

// Products of bytes whose sums fit 16 bits in each half of a word. Without VNNI, keeping them there saves a multiplication.
#ifndef add_short_byte_products
#define add_short_byte_products add_byte_products
#define negated_short_sums(sums) (-(sums))
#define joined_short_sums(sums) (sums)
#endif
