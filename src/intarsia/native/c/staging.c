// The operands of a product, as 32-bit words: one float, two bf16 or int16 values, or four int8 values.
//
// The depth is cut into blocks, and each block of integers has a scale of its own. An int16 block is scaled
// so that its rounded L2 norm stays under sqrt(2^31). By Cauchy-Schwarz, no partial sum of the product of
// two such blocks can then overflow 32 bits.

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

// What the quantizer sees of a row, or of a block of it: its largest magnitude, and the sum of its squares.
typedef struct { float peak, squares; } Extent;
typedef struct { Scale scale; Extent extent; } Rounded;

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

INLINE Rounded quantize_int16(const float *x, i64 count, int32_t *words) {
    floats top = {0}, squares = {0};
    for (i64 i = 0; i < count; i += LANES) {
        floats v = load_some(x + i, count - i, 0);
        top = greater(magnitude(v), top), squares += v * v;
    }
    const Extent extent = {max_lanes(top), sum_lanes(squares)};
    float peak = extent.peak, unit = 1, total = extent.squares;
    if (!(peak > 0x1p-50f && peak < 0x1p50f)) {
        // The squares have left the range of fp32.
        unit = peak >= 0x1p-104f ? 1 / peak : 0, squares = (floats){0};
        for (i64 i = 0; i < count; i += LANES) {
            floats v = load_some(x + i, count - i, 0) * unit;
            squares += v * v;
        }
        total = sum_lanes(squares);
    }
    float norm = sqrtf(total), by_norm = norm * (1 / NORM_LIMIT), by_peak = peak * unit * (1 / ELEMENT_LIMIT);
    float step = unit == 1 ? (by_norm > by_peak ? by_norm : by_peak) : (by_norm > by_peak ? by_norm : by_peak) * peak;
    float factor = step > 0 ? 1 / step : 0;
    for (i64 i = 0; i < count; i += 2 * LANES) {
        floats low = load_some(x + i, count - i, 0), high = load_some(x + i + LANES, count - i - LANES, 0);
        store(words + i / 2, (floats)rounded_pairs(low * factor, high * factor));
    }
    return (Rounded){{is_regular(peak, norm) ? step : NAN, 0}, extent};
}

// Inputs share a mean, which would add up the weights' rounding errors. A nudge before rounding makes those cancel.
static Scale quantize_weights_int16(const float *x, i64 count, int32_t *words) {
    Scale scale = quantize_int16(x, count, words).scale;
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

// Inputs are unsigned bytes from the lowest value up, which gains a bit after a ReLU.
INLINE Rounded quantize_input_int8(const float *x, i64 count, int32_t *words) {
    floats top = splat(x[0]), bottom = -top, squares = {0};
    for (i64 i = 0; i < count; i += LANES) {
        floats v = load_some(x + i, count - i, x[0]);
        top = greater(v, top), bottom = greater(-v, bottom), squares += v * load_some(x + i, count - i, 0);
    }
    float low = -max_lanes(bottom), high = max_lanes(top), span = high - low, total = sum_lanes(squares);
    round_to_bytes(x, count, low, span > 0 ? 255 / span : 0, words);
    float step = is_regular(span, total) && is_regular(fabsf(low) + span, 0) ? span * (1.0f / 255) : NAN;
    // Signed bytes are the same steps, counted from the middle.
    for (i64 i = 0; SIGNED_INPUTS && i < count; i += 4 * LANES) store(words + i / 4, (floats)((ints)load(words + i / 4) ^ (int32_t)0x80808080));
    return (Rounded){{step, SIGNED_INPUTS ? low + 128 * step : low}, {high > -low ? high : -low, total}};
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

OUTLINED Rounded stage_input(i64 format, const float *x, i64 count, int32_t *words) {
    if (HAS_INT16 && format == INT16) return quantize_int16(x, count, words);
    if (HAS_INT8 && format == INT8) return quantize_input_int8(x, count, words);
    for (i64 i = 0; i < count; i += LANES) store(words + i, load_some(x + i, count - i, 0));
    return (Rounded){{1, 0}};
}

INLINE i64 staged_row(const Stage *s, i64 group, i64 block, i64 row) { return (group * s->blocking.blocks + block) * (s->rows + 1) + row; }

INLINE Extent stage_block(const Stage *s, const float *x, i64 group, i64 block, i64 row, Team *team) {
    const Blocking *b = &s->blocking;
    _Alignas(64) float balanced[BLOCK_SIZE];
    i64 count = values_in(b, block), at = staged_row(s, group, block, row);
    if (s->balance) {
        const float *balance = s->balance + block * b->block_size;
        for (i64 i = 0; i < count; i += LANES) store(balanced + i, load_some(x + i, count - i, 0) * load_some(balance + i, count - i, 0));
        x = balanced;
    }
    Rounded rounded = stage_input(b->format, x, count, s->words + at * input_words(b->format, b->block_size));
    s->scales[at] = rounded.scale;
    if (isnan(rounded.scale.step)) team->findings->irregular = 1;
    return rounded.extent;
}

// A row outside the envelope counts as irregular, and so is multiplied in fp32.
INLINE void check_row(const Stage *s, Extent extent, i64 group, i64 row, Team *team) {
    if (lies_outside(extent, s->envelope)) s->scales[staged_row(s, group, 0, row)].step = NAN, team->findings->irregular = 1;
}

static const _Alignas(64) float ZEROS[BLOCK_SIZE];

void stage(const Stage *s, Team *team) {
    const Blocking *b = &s->blocking;
    EACH_ROW(row, s->rows + 1, b->groups * b->depth)
        for (i64 group = 0; group < b->groups; group++) {
            Extent extent = {0};
            for (i64 block = 0; block < b->blocks; block++) {
                const float *x = s->x + row * s->x_row + group * b->depth + block * b->block_size;
                extent = joined(extent, stage_block(s, row < s->rows ? x : ZEROS, group, block, row, team));
            }
            check_row(s, extent, group, row, team);
        }
}

// One block of a panel of weights is a row of steps for integers, a row of offsets for int8, and then the
// words. Each row is PANEL wide.
INLINE i64 header_rows(i64 format) { return most(format - BF16, 0); }
i64 block_words(i64 format, i64 block_size) { return (header_rows(format) + weight_words(format, block_size)) * PANEL; }

INLINE Scale stage_weights(i64 format, const float *x, i64 count, int32_t *words) {
    if (format == INT8) return quantize_weights_int8(x, count, words);
    if (format == INT16) return quantize_weights_int16(x, count, words);
    return format == BF16 ? (Scale){1, 0} : stage_input(format, x, count, words).scale;
}

INLINE Scale stage_query(const float *x, i64 count, Envelope envelope, int32_t *words) {
    Rounded rounded = stage_input(INT16, x, count, words);
    return lies_outside(rounded.extent, envelope) ? (Scale){NAN} : rounded.scale;
}

// Packs `count` values of each of at most PANEL columns: weights, or with an `envelope` the queries of attention.
// Returns whether one was irregular, or no bf16.
static int pack_block(i64 format, const float *x, i64 columns, i64 x_column, i64 count, const Envelope *envelope, float *to) {
    _Alignas(64) int32_t words[LANES][BLOCK_SIZE];
    int irregular = 0;
    for (i64 column = 0; column < columns; column++, x += x_column) {
        int32_t *staged = words[column % LANES];
        const uint32_t *bits = (const uint32_t *)x;
        Scale scale = envelope ? stage_query(x, count, *envelope, staged) : stage_weights(format, x, count, staged);
        for (i64 k = 0; format == BF16 && k < count / 2; k++) staged[k] = bits[2 * k] >> 16 | bits[2 * k + 1];
        if (format == BF16 && count % 2) staged[count / 2] = bits[count - 1] >> 16;
        for (i64 k = 0; format == BF16 && k < count; k++) irregular |= bits[k] & 0xffff;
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

// From [column][tap][depth] to [panel][tap][block]. `panels` starts as zeros.
int pack_weights(const Blocking *b, const float *weights, i64 columns, i64 taps, float *panels) {
    int irregular = 0;
    for (i64 column = 0; column < columns; column += PANEL)
        for (i64 tap = 0; tap < taps; tap++)
            for (i64 block = 0; block < b->blocks; block++, panels += block_words(b->format, b->block_size)) {
                const float *x = weights + (column * taps + tap) * b->depth + block * b->block_size;
                irregular |= pack_block(b->format, x, least(PANEL, columns - column), taps * b->depth, values_in(b, block), 0, panels);
            }
    return irregular;
}
