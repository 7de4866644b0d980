// Writing narrow weights. It is the reverse of `unpacked`, in `narrow.c`.
#include "narrow.h"

// Stores the word `k` of a unit of bytes, or the pair `k` of one of 12 bits. The unit starts as zeros.
INLINE void pack_word(int32_t *unit, const int k, ints word, const int bits) {
#define ADD_TO(i, value) store(unit + (i) * STRIP, (floats)((ints)load(unit + (i) * STRIP) | (value)))
    if (bits == 12 && k == 3) {
        ADD_TO(0, (word & 0x07800780) << 4), ADD_TO(1, (word & 0x00780078) << 8);
        ADD_TO(2, (word & 0x00070007) << 11 | (word >> 1 & 0x40004000));
    } else if (k < unit_rows(bits)) ADD_TO(k, word);
    else for (int i = 0; i < bits; i++) ADD_TO(i, (word & spill_of(bits, k, i).mask) << spill_of(bits, k, i).shift);
#undef ADD_TO
}

// The nearest bf16 with an exponent from -15 to 0, of which only the low four bits are kept.
INLINE ints twelve_bits(floats value) {
    const ints rounded = (ints)greater(magnitude(value), splat(0x1p-15f)) + 0x8000;
    return (((ints)value & INT32_MIN) | (rounded & 0x07ff0000)) >> 16 & 0xffff;
}

// One block of one vector of columns, from `values[depth][PANEL]`. Up to 8 bits those are codes, and the steps are given.
static void pack_vector(const float *values, i64 depth, i64 bits, floats steps, int32_t *to) {
    floats top = {0}, squares = {0}, unit = splat(1), factor = unit;
    if (bits > 8) {
        for (i64 k = 0; k < depth; k++) top = greater(magnitude(load(values + k * PANEL)), top);
        // A power of two, which leaves the largest value, once it is rounded, between 1 and 2.
        const floats power = pick(top > 0x1p-100f, (floats)(((ints)top + 0x8000) & 0x7f800000), (floats){0});
        unit = pick(power > 0, 1 / power, (floats){0});
        for (i64 k = 0; k < depth; k++) squares += (load(values + k * PANEL) * unit) * (load(values + k * PANEL) * unit);
        for (int lane = 0; lane < LANES; lane++)
            factor[lane] = fminf(PAIRS_NORM / sqrtf(fmaxf(squares[lane], 1)), PAIRS_PEAK / fmaxf(top[lane] * unit[lane], 1));
        // Weights that are no bf16 may grow by a rounding.
        steps = bits == 16 ? power / factor : (floats)((ints)power | (ints)(factor * (1 - 0x1p-8f)) >> 16);
    }
    store(to, steps);
    const int count = bits <= 8 ? 4 : 2, words = unit_values(bits) / count;
    for (i64 word = 0; word < depth / count; word++) {
        ints joined = {0};
        for (int part = 0; part < count; part++) {
            const floats value = load(values + (word * count + part) * PANEL) * unit;
            joined |= (bits == 12 ? twelve_bits(value) : nearest_integers(value * factor) & 0xffff) << part * 32 / count;
        }
        pack_word(to + (1 + word / words * unit_rows(bits)) * STRIP, word % words, joined, bits);
    }
}

// From `values[column][depth]` and `steps[block][column]`, for whole strips and a padded depth. `strips` starts as zeros.
void pack_narrow(const float *values, const float *steps, i64 columns, i64 depth, i64 bits, int32_t *strips) {
    _Alignas(64) float panel[NARROW_BLOCK * PANEL];
    const Blocks b = blocks_of(depth);
    for (i64 column = 0; column < columns; column += LANES)
        for (i64 block = 0; block < b.count; block++) {
            fill_panel(panel, values + column * depth + block * b.size, LANES, depth, block_depth(b, block), 1);
            int32_t *to = strips + column / STRIP * strip_words(b, bits) + block_start(b, block, bits) + column % STRIP;
            pack_vector(panel, block_depth(b, block), bits, bits <= 8 ? load(steps + block * columns + column) : (floats){0}, to);
        }
}

// Rounds one vector of columns a channel at a time, each making up for the errors so far. Returns the weighed loss.
INLINE floats round_channels(const float *values, i64 row, i64 depth, const float *feedback, const float *costs, float largest, floats step, floats *codes, floats *errors) {
    const floats factor = pick(step > 0x1p-100f, 1 / step, (floats){0});
    floats loss = {0};
    for (i64 i = 0; i < depth; i++) errors[i] = (floats){0};
    for (i64 i = 0; i < depth; i++) {
        floats owed[8] = {0};
        for (i64 j = 0; j < i; j += 8) UNROLLED for (int k = 0; k < 8; k++) owed[k] += errors[j + k] * feedback[i * depth + j + k];
        const floats wanted = load(values + i * row) - (((owed[0] + owed[1]) + (owed[2] + owed[3])) + ((owed[4] + owed[5]) + (owed[6] + owed[7])));
        codes[i] = as_floats(nearest_integers(-greater(-greater(wanted * factor + largest / 2, (floats){0}), splat(-largest))));
        errors[i] = wanted - (codes[i] - largest / 2) * step, loss += errors[i] * errors[i] * costs[i];
    }
    return loss;
}

// One block of `values[depth][columns]`, which become their errors. Each column takes the best of a few steps.
// The row `i` of `feedback` says how much of each earlier channel's error it makes up for.
void round_block(float *values, i64 columns, i64 depth, const float *feedback, const float *costs, i64 bits, float *codes, float *steps) {
    floats tried[2][NARROW_BLOCK], best[2][NARROW_BLOCK];
    const float largest = (1 << bits) - 1, tightest = bits == 4 ? 0.8f : bits == 5 ? 0.88f : 0.96f;
    for (i64 column = 0; column < columns; column += LANES) {
        floats peak = {0}, least_loss = {0};
        for (i64 i = 0; i < depth; i++) peak = greater(magnitude(load(values + i * columns + column)), peak);
        for (int attempt = 0; attempt < 4; attempt++) {
            const floats step = peak * ((tightest + 0.07f * attempt) * 2 / largest);
            const floats loss = round_channels(values + column, columns, depth, feedback, costs, largest, step, tried[0], tried[1]);
            const ints wins = (loss < least_loss) | -(attempt == 0);
            least_loss = pick(wins, loss, least_loss), store(steps + column, pick(wins, step, load(steps + column)));
            for (i64 i = 0; i < depth; i++) best[0][i] = pick(wins, tried[0][i], best[0][i]), best[1][i] = pick(wins, tried[1][i], best[1][i]);
        }
        for (i64 i = 0; i < depth; i++) store(codes + i * columns + column, best[0][i]), store(values + i * columns + column, best[1][i]);
    }
}
