// The operands of a product, as 32-bit words: one float, two bf16 or int16 values, or four int8 values.
//
// The depth is cut into blocks, and each block of integers has a scale of its own. An int16 block is scaled
// so that its rounded L2 norm stays under sqrt(2^31). By Cauchy-Schwarz, no partial sum of the product of
// two such blocks can then overflow 32 bits.
#include "rotation.h"

#define HAS_FORMAT(format) ((format) == INT16 ? HAS_INT16 : (format) == INT8 ? HAS_INT8 : 1)

// Arm multiplies only signed bytes, and widens bf16 from either half of a vector. SMMLA takes two words of a column
// at once, and an int16 as two bytes. These follow from the target alone, so that any machine can pack weights for it.
#if defined PRODUCTS_NEON || defined PRODUCTS_SDOT
enum { SIGNED_INPUTS = 1, BF16_IN_HALVES = 1, PAIRS_WORDS = 0 };
#elif defined PRODUCTS_SMMLA
enum { SIGNED_INPUTS = 1, BF16_IN_HALVES = 1, PAIRS_WORDS = 1 };
#else
enum { SIGNED_INPUTS = 0, BF16_IN_HALVES = 0, PAIRS_WORDS = 0 };
#endif

// Rounding adds at most sqrt(256) * 5 / 8 to a norm, and the limit is 46,340.
#define NORM_LIMIT 46320.0f
// Two signed bytes reach only 127 * 256 + 127.
#define ELEMENT_LIMIT (PAIRS_WORDS ? 32632.0f : 32760.0f)

// `arch/crossed_tiles.c` adds an input to a weight, so each has half the range. Blocks of half the size make up for that.
INLINE int is_crossed(const Blocking *b) { return CROSSES && b->format == INT16 && b->blocks > 1; }
INLINE float element_limit(const Blocking *b) { return is_crossed(b) ? ELEMENT_LIMIT / 2 : ELEMENT_LIMIT; }

// What the quantizer sees of a row, or of a block of it: its largest magnitude, and the sum of its squares.
typedef struct { float peak, squares; } Extent;

INLINE Extent joined(Extent a, Extent b) { return (Extent){a.peak > b.peak ? a.peak : b.peak, a.squares + b.squares}; }
INLINE int lies_outside(Extent row, Envelope e) { return row.squares > e.squares || row.peak * row.peak > e.share * row.squares; }

INLINE i64 values_in(const Blocking *b, i64 block) { return least(b->block_size, b->depth - block * b->block_size); }

INLINE i64 input_words(i64 format, i64 count) {
    return LANES * (format == INT8 ? ceil_div(count, 4 * LANES) : format == INT16 ? ceil_div(count, 2 * LANES) : ceil_div(count, LANES));
}

INLINE i64 weight_words(i64 format, i64 count) {
    return format == FP32 ? count : format == BF16 ? ceil_div(count, 2) : input_words(format, count);
}

INLINE int is_regular(float peak, float total) { return total == total && peak <= 0x1p104f && (peak >= 0x1p-104f || peak == 0); }

#ifdef PRODUCTS_SMMLA
// The high bytes of eight values, and then the low ones. A low byte that is negative has borrowed from its high one.
INLINE ints rounded_pairs(floats low, floats high) {
    typedef uint16_t halves __attribute__((vector_size(16)));
    typedef uint8_t bytes __attribute__((vector_size(16)));
    halves values = __builtin_shufflevector((halves)(low + ROUNDER), (halves)(high + ROUNDER), 0, 2, 4, 6, 8, 10, 12, 14);
    return (ints)__builtin_shufflevector((bytes)(values + 128), (bytes)values, 1, 3, 5, 7, 9, 11, 13, 15, 16, 18, 20, 22, 24, 26, 28, 30);
}
#else
INLINE ints rounded_pairs(floats low, floats high) { return ((ints)(low + ROUNDER) & 0xffff) | (ints)(high + ROUNDER) << 16; }
#endif

// One block of one row. Whether it `is_balanced` is known when it is compiled.
typedef struct { const float *x; i64 count; int is_balanced; const float *balance; } Block;

INLINE floats balanced(Block b, i64 i, i64 left, float padding) {
    floats v = load_some(b.x + i, left, padding);
    return b.is_balanced ? v * load_some(b.balance + i, left, 1) : v;
}

// A block is first measured and then rounded. In between lie a sum of lanes, a root and a division, which other rows can hide.
typedef struct { Extent extent; float low, high; } Measure;

INLINE Measure measure_int16(Block b) {
    floats top[2] = {0}, squares[2] = {0};
    EACH_RUN(i, left, b.count, 2 * LANES, UNROLLED for (int j = 0; j < 2; j++) {
        floats v = balanced(b, i + j * LANES, left - j * LANES, 0);
        top[j] = greater(magnitude(v), top[j]), squares[j] += v * v;
    });
    return (Measure){{max_lanes(greater(top[0], top[1])), sum_lanes(squares[0] + squares[1])}};
}

// A scale, and what multiplies the values so that they round to its steps.
typedef struct { Scale scale; float factor; } Scaling;

INLINE Scaling scaling_int16(Block b, Extent extent, float limit) {
    float peak = extent.peak, unit = 1, total = extent.squares;
    if (__builtin_expect(!(peak > 0x1p-50f && peak < 0x1p50f), 0)) {
        // The squares have left the range of fp32.
        floats squares = {0};
        unit = peak >= 0x1p-104f ? 1 / peak : 0;
        ROLLED for (i64 i = 0; i < b.count; i += LANES) {
            floats v = balanced(b, i, b.count - i, 0) * unit;
            squares += v * v;
        }
        total = sum_lanes(squares);
    }
    float norm = sqrtf(total), by_norm = norm * (1 / NORM_LIMIT), by_peak = peak * unit * (1 / limit);
    float step = unit == 1 ? (by_norm > by_peak ? by_norm : by_peak) : (by_norm > by_peak ? by_norm : by_peak) * peak;
    return (Scaling){{is_regular(peak, norm) ? step : NAN, 0}, step > 0 ? 1 / step : 0};
}

INLINE void store_int16(Block b, float factor, int32_t *words) {
    EACH_RUN(i, left, b.count, 2 * LANES,
             store(words + i / 2, (floats)rounded_pairs(balanced(b, i, left, 0) * factor, balanced(b, i + LANES, left - LANES, 0) * factor)));
}

INLINE Scale round_int16(Block b, Extent extent, float limit, int32_t *words) {
    const Scaling scaling = scaling_int16(b, extent, limit);
    store_int16(b, scaling.factor, words);
    return scaling.scale;
}

// Inputs share a mean, which would add up the weights' rounding errors. A nudge before rounding makes those cancel.
static Scale quantize_weights_int16(const float *x, i64 count, float limit, int32_t *words) {
    Scale scale = round_int16((Block){x, count}, measure_int16((Block){x, count}).extent, limit, words);
    float factor = 1 / scale.step, nudge = 0, best = 0, least_miss = INFINITY;
    if (!(scale.step > 0)) return scale;
    for (int attempt = 0; attempt < 4 && least_miss > 1; attempt++) {
        floats misses = {0};
        for (i64 i = 0; i < count; i += LANES) {
            floats exact = load_some(x + i, count - i, 0) * factor;
            misses += exact + nudge + ROUNDER - ROUNDER - exact;
        }
        float miss = sum_lanes(misses);
        if (fabsf(miss) < least_miss) least_miss = fabsf(miss), best = nudge;
        nudge = fmaxf(-0.125f, fminf(0.125f, nudge - miss / count));
    }
    for (i64 i = 0; i < count; i += 2 * LANES) {
        floats low = load_some(x + i, count - i, 0), high = load_some(x + i + LANES, count - i - LANES, 0);
        store(words + i / 2, (floats)rounded_pairs(low * factor + best, high * factor + best));
    }
    return scale;
}

// Rounds (x - offset) * factor to bytes, and returns their sum.
INLINE float round_to_bytes(const float *x, i64 count, float offset, float factor, int32_t *words) {
    floats total = {0};
    for (i64 i = 0; i < count; i += 4 * LANES) {
        ints bytes = {0};
        UNROLLED for (int j = 0; j < 4; j++) {
            floats rounded = (load_some(x + i + j * LANES, count - i - j * LANES, offset) - offset) * factor + ROUNDER;
            bytes |= ((ints)rounded & 255) << 8 * j, total += rounded - ROUNDER;
        }
        store(words + i / 4, (floats)bytes);
    }
    return sum_lanes(total);
}

INLINE Measure measure_int8(Block b) {
    const float any = balanced(b, 0, 1, 0)[0];
    floats top = splat(any), bottom = -top, squares[2] = {0};
    EACH_RUN(i, left, b.count, 2 * LANES, {
        floats v[2];
        UNROLLED for (int j = 0; j < 2; j++) {
            floats own = balanced(b, i + j * LANES, left - j * LANES, 0);
            v[j] = balanced(b, i + j * LANES, left - j * LANES, any), squares[j] += own * own;
        }
        top = greater(greater(v[0], v[1]), top), bottom = greater(greater(-v[0], -v[1]), bottom);
    });
    const float low = -max_lanes(bottom), high = max_lanes(top);
    return (Measure){{high > -low ? high : -low, sum_lanes(squares[0] + squares[1])}, low, high};
}

// Inputs are unsigned bytes from the lowest value up, which gains a bit after a ReLU.
// Signed bytes are the same steps, counted from the middle.
INLINE Scaling scaling_int8(Measure m) {
    const float span = m.high - m.low;
    const float step = is_regular(span, m.extent.squares) && is_regular(fabsf(m.low) + span, 0) ? span * (1.0f / 255) : NAN;
    return (Scaling){{step, SIGNED_INPUTS ? m.low + 128 * step : m.low}, span > 0 ? 255 / span : 0};
}

INLINE void store_int8(Block b, float low, float factor, int32_t *words) {
    EACH_RUN(i, left, b.count, 4 * LANES, {
        ints bytes = {0};
        UNROLLED for (int j = 0; j < 4; j++) bytes |= ((ints)((balanced(b, i + j * LANES, left - j * LANES, low) - low) * factor + ROUNDER) & 255) << 8 * j;
        store(words + i / 4, (floats)(SIGNED_INPUTS ? bytes ^ (int32_t)0x80808080 : bytes));
    });
}

// Weights are signed. The offset is their sum, which is what an input's offset multiplies.
static Scale quantize_weights_int8(const float *x, i64 count, int32_t *words) {
    floats top = {0}, total = {0}, exact = {0};
    for (i64 i = 0; i < count; i += 2 * LANES) {
        floats a = load_some(x + i, count - i, 0), b = load_some(x + i + LANES, count - i - LANES, 0);
        exact += a + b, a = magnitude(a), b = magnitude(b);
        // Two products that are added in 16 bits may reach 255 * 128.
        top = greater(BYTE_PAIRS_SATURATE ? a + b : greater(a, b), top);
        total += a + b;
    }
    float peak = max_lanes(top), step = peak / 127, factor = peak > 0 ? 127 / peak : 0;
    float wanted = sum_lanes(exact) * factor, nudge = 0, best = 0, least_miss = INFINITY;
    // Inputs share a mean, which would add up the weights' rounding errors. A bisection makes those cancel.
    for (float change = 1.0f / 16; change >= 1.0f / 2048 && least_miss > 0.5f; change /= 2) {
        float miss = round_to_bytes(x, count, -nudge * step, factor, words) - wanted;
        if (fabsf(miss) < least_miss) least_miss = fabsf(miss), best = nudge;
        nudge += miss < 0 ? change : -change;
    }
    float sum = round_to_bytes(x, count, -best * step, factor, words);
    return (Scale){is_regular(peak, sum_lanes(total)) ? step : NAN, sum * step};
}

OUTLINED void copy_block(const float *x, i64 count, int32_t *words) {
    for (i64 i = 0; i < count; i += LANES) store(words + i, load_some(x + i, count - i, 0));
}

INLINE i64 staged_row(const Stage *s, i64 group, i64 block, i64 row) { return (group * s->blocking.blocks + block) * (s->rows + 1) + row; }

static const _Alignas(64) float ZEROS[BLOCK_SIZE];
static const _Alignas(64) float ONES[BLOCK_SIZE] = {[0 ... BLOCK_SIZE - 1] = 1};

// For a crossed block: minus the products of each even word with the next one. Its bits take the place of the offset.
INLINE float own_products(const int32_t *words, i64 count) {
    ints sum = {0};
    ROLLED for (i64 i = 0; i < count; i += LANES) {
        const ints v = (ints)load(words + i);
        sum = add_pair_products(sum, v, SHUFFLE(v, v, PARTNER, 1));
    }
    if (LANES > 8) sum += SHUFFLE(sum, sum, PARTNER, 8 % LANES);
    if (LANES > 4) sum += SHUFFLE(sum, sum, PARTNER, 4 % LANES);
    return ((floats)(-sum - SHUFFLE(sum, sum, PARTNER, 2)))[0];
}

// A bit for each word of a block that isn't zero.
typedef struct { uint64_t bits[2]; } Marks;

INLINE Marks marks_of(const int32_t *words, i64 count) {
    Marks marks = {0};
#ifdef nonzero_lanes
    UNROLLED for (int i = 0; i < 128; i += LANES) if (i < count) marks.bits[i / 64] |= (uint64_t)nonzero_lanes((ints)load(words + i)) << i % 64;
#endif
    return marks;
}

// So many rows are staged together, and stay in the L1 cache meanwhile.
enum { BAND = 8 };

// Returns the largest magnitude before the rotation, which is what an envelope limits.
INLINE float rotate_block(Block b, float *to) {
    floats top = {0};
    ROLLED for (i64 i = 0; i < b.count; i += ROTATED) {
        floats v[ROTATED / LANES];
        UNROLLED for (int j = 0; j < ROTATED / LANES; j++) v[j] = balanced(b, i + j * LANES, LANES, 0), top = greater(magnitude(v[j]), top);
        rotate_into(to + i, v);
    }
    return max_lanes(top);
}

// One block of up to BAND rows, the first of which starts at `x`.
OUTLINED void stage_band(const Stage *s, const float *x, i64 group, i64 block, i64 first, i64 rows, Extent *extents, Team *team) {
    i64 x_row = s->x_row;
    const i64 format = s->blocking.format, count = values_in(&s->blocking, block);
    const i64 at = staged_row(s, group, block, first), a_row = input_words(format, s->blocking.block_size);
    const float *balance = s->balance ? s->balance + block * s->blocking.block_size : ONES;
    const int is_int16 = HAS_INT16 && format == INT16, is_int8 = HAS_INT8 && format == INT8;
    const int crosses = is_crossed(&s->blocking);
    const float limit = element_limit(&s->blocking);
    int32_t *words = s->words + at * a_row;
    Scale *scales = s->scales + at;
    Measure measures[BAND];
#define ROW (Block){x + row * x_row, count, HAS_INT16 || HAS_INT8, balance}
    const int rotates = is_int8 && s->rotates;
    _Alignas(64) float rotated[HAS_INT8 ? BAND * BLOCK_SIZE : 1], peaks[BAND];
    ROLLED for (i64 row = 0; rotates && row < rows; row++) peaks[row] = rotate_block(ROW, rotated + row * count);
    if (rotates) x = rotated, x_row = count, balance = ONES;
    ROLLED for (i64 row = 0; row < rows; row++) measures[row] = is_int16 ? measure_int16(ROW) : is_int8 ? measure_int8(ROW) : (Measure){0};
    // Each of these is a long chain, and short loops let the processor overlap those of several rows.
    float factors[BAND];
    ROLLED for (i64 row = 0; row < rows; row++) {
        const Scaling scaling = is_int16 ? scaling_int16(ROW, measures[row].extent, limit) : is_int8 ? scaling_int8(measures[row]) : (Scaling){{1, 0}};
        if (isnan(scaling.scale.step)) team->findings->irregular = 1;
        scales[row] = scaling.scale, factors[row] = scaling.factor, extents[row] = measures[row].extent;
        if (rotates) extents[row].peak = peaks[row];
    }
    ROLLED for (i64 row = 0; row < rows; row++) {
        if (is_int16) store_int16(ROW, factors[row], words + row * a_row);
        else if (is_int8) store_int8(ROW, measures[row].low, factors[row], words + row * a_row);
        else EACH_RUN(i, left, count, LANES, store(words + row * a_row + i, balanced(ROW, i, left, 0)));
    }
    ROLLED for (i64 row = 0; crosses && row < rows; row++) scales[row].offset = own_products(words + row * a_row, input_words(INT16, count));
    ROLLED for (i64 row = 0; s->marks && row < rows; row++) ((Marks *)s->marks)[at + row] = marks_of(words + row * a_row, input_words(format, count));
#undef ROW
}

INLINE Extent stage_block(const Stage *s, const float *x, i64 group, i64 block, i64 row, Team *team) {
    Extent extent;
    stage_band(s, x, group, block, row, 1, &extent, team);
    return extent;
}

// A row outside the envelope counts as irregular, and so is multiplied in fp32.
INLINE void check_row(const Stage *s, Extent extent, i64 group, i64 row, Team *team) {
    if (lies_outside(extent, s->envelope)) s->scales[staged_row(s, group, 0, row)].step = NAN, team->findings->irregular = 1;
}

INLINE void stage_padding(const Stage *s, i64 group, i64 block, Team *team) { stage_block(s, ZEROS, group, block, s->rows, team); }

// A kernel whose struct starts with a `next` calls this on the rows that it has finished. It may have no `words`.
static void stage_rows(const Stage *s, i64 first, i64 end, Team *team) {
    const Blocking *b = &s->blocking;
    for (; s->words && first < end; first += BAND)
        for (i64 group = 0, rows = least(BAND, end - first); group < b->groups; group++) {
            Extent whole[BAND] = {0}, extents[BAND];
            for (i64 block = 0; block < b->blocks; block++) {
                stage_band(s, s->x + first * s->x_row + group * b->depth + block * b->block_size, group, block, first, rows, extents, team);
                ROLLED for (i64 row = 0; row < rows; row++) whole[row] = joined(whole[row], extents[row]);
                if (!first) stage_padding(s, group, block, team);
            }
            ROLLED for (i64 row = 0; row < rows; row++) check_row(s, whole[row], group, first + row, team);
        }
}

// The same in two parts, for one group. Until all a row's blocks are there, their extents wait behind the scales.
INLINE Extent *extents_of(const Stage *s, i64 block, i64 row) { return (Extent *)s->scales + staged_row(s, 1, block, row); }

static void stage_columns(const Stage *s, i64 first, i64 rows, i64 column, i64 column_end, Team *team) {
    for (i64 block = column / s->blocking.block_size; column < column_end; block++, column += s->blocking.block_size) {
        stage_band(s, s->x + first * s->x_row + column, 0, block, first, rows, extents_of(s, block, first), team);
        if (!first) stage_padding(s, 0, block, team);
    }
}

static void check_rows(const Stage *s, i64 first, i64 end, Team *team) {
    for (i64 row = first; s->blocking.format >= INT16 && row < end; row++) {
        Extent whole = {0};
        ROLLED for (i64 block = 0; block < s->blocking.blocks; block++) whole = joined(whole, *extents_of(s, block, row));
        check_row(s, whole, 0, row, team);
    }
}

void stage(const Stage *s, Team *team) {
    const Blocking *b = &s->blocking;
    const i64 share = rows_per_task(team, s->rows, b->groups * b->depth);
    EACH_TASK(task, most(ceil_div(s->rows, share), 1)) {
        stage_rows(s, task * share, least(s->rows, (task + 1) * share), team);
        for (i64 each = 0; !s->rows && each < b->groups * b->blocks; each++) stage_padding(s, each / b->blocks, each % b->blocks, team);
    }
}

// One block of a panel of weights is a row of steps for integers, a row of offsets for int8, and then the
// words, which a row of their own products follows if they are crossed. Each row is PANEL wide.
INLINE i64 header_rows(i64 format) { return most(format - BF16, 0); }
i64 block_words(i64 format, i64 block_size) { return (header_rows(format) + weight_words(format, block_size) + (CROSSES && format == INT16)) * PANEL; }

INLINE Scale stage_weights(i64 format, const float *x, i64 count, float limit, int32_t *words) {
    if (format == INT8) return quantize_weights_int8(x, count, words);
    if (format == INT16) return quantize_weights_int16(x, count, limit, words);
    if (format == FP32) copy_block(x, count, words);
    return (Scale){1, 0};
}

// Packs `count` weights of each of at most PANEL columns. Returns whether one was irregular, or no bf16.
static int pack_block(i64 format, float limit, const float *x, i64 columns, i64 x_column, i64 count, float *to) {
    _Alignas(64) int32_t words[LANES][BLOCK_SIZE];
    int irregular = 0;
    for (i64 column = 0; column < columns; column++, x += x_column) {
        int32_t *staged = words[column % LANES];
        const uint32_t *bits = (const uint32_t *)x;
        Scale scale = stage_weights(format, x, count, limit, staged);
        for (i64 k = 0; format == BF16 && k < count / 2; k++) staged[k] = bits[2 * k] >> 16 | bits[2 * k + 1];
        if (format == BF16 && count % 2) staged[count / 2] = bits[count - 1] >> 16;
        for (i64 k = 0; format == BF16 && k < count; k++) irregular |= bits[k] & 0xffff;
        // A product that skips zeros would miss the NaN that they make of such a weight.
        if (format == FP32) irregular |= !all_finite(x, 1, 0, count);
        if (format >= INT16) to[column] = scale.step;
        if (format == INT8) to[PANEL + column] = scale.offset;
        irregular |= isnan(scale.step);
        if (PAIRS_WORDS && format >= INT16) {
            for (i64 k = 0; k < weight_words(format, count); k += 2) memcpy(to + (header_rows(format) + k) * PANEL + 2 * column, staged + k, 8);
        } else if (BF16_IN_HALVES && format == BF16) {
            uint16_t *lane = (uint16_t *)(to + column / LANES * LANES) + column % LANES;
            for (i64 k = 0; k < weight_words(format, count); k++, lane += 2 * PANEL) lane[0] = staged[k], lane[LANES] = staged[k] >> 16;
        } else if (column % LANES == LANES - 1 || column == columns - 1) {
            float *panel = to + header_rows(format) * PANEL + column / LANES * LANES;
            fill_panel(panel, (const float *)words, column % LANES + 1, BLOCK_SIZE, weight_words(format, count), 1);
        }
    }
    return irregular;
}

// The same as `own_products`, for each column of a panel.
static void append_own_products(float *words, i64 count) {
    for (i64 column = 0; column < PANEL; column += LANES) {
        ints sum = {0};
        ROLLED for (i64 k = 0; k < count; k += 2) sum = add_pair_products(sum, (ints)load(words + k * PANEL + column), (ints)load(words + (k + 1) * PANEL + column));
        store(words + count * PANEL + column, (floats)-sum);
    }
}

// From [column][tap][depth] to [panel][tap][block]. `panels` starts as zeros.
int pack_weights(const Blocking *b, const float *weights, i64 columns, i64 taps, float *panels) {
    int irregular = 0;
    for (i64 column = 0; column < columns; column += PANEL)
        for (i64 tap = 0; tap < taps; tap++)
            for (i64 block = 0; block < b->blocks; block++, panels += block_words(b->format, b->block_size)) {
                const float *x = weights + (column * taps + tap) * b->depth + block * b->block_size;
                irregular |= pack_block(b->format, element_limit(b), x, least(PANEL, columns - column), taps * b->depth, values_in(b, block), panels);
                if (is_crossed(b)) append_own_products(panels + PANEL, weight_words(INT16, values_in(b, block)));
            }
    return irregular;
}
