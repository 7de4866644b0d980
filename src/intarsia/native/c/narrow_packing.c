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
