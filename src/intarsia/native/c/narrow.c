// Products with narrow weights. A few rows meet the weights as they stream by, and many meet an unpacked block.
//
// Both ways do the same arithmetic on each row, so up to 8 bits its result doesn't depend on the other rows.
#include "narrow.h"

#define STREAMED_ROWS (LANES == 16 ? 8 : 4)
#define SWEEP_ROWS (44 * TILE_ROWS)
#define SUMS_ROW 64
#define TASK_BYTES (16 * 1024)
#define AHEAD_BYTES 4096

// Arm multiplies only signed bytes.
#if defined PRODUCTS_SDOT || defined PRODUCTS_SMMLA
enum { SIGNED_CODES = 1 };
INLINE ints add_code_products(ints sum, ints codes, ints x) {
    __asm__("sdot %0.4s, %1.16b, %2.16b" : "+w"(sum) : "w"(codes), "w"(x));
    return sum;
}
#else
enum { SIGNED_CODES = 0 };
#define add_code_products add_byte_products
#endif

// What the inputs are staged as, by the bits of the weights that need no unpacking for them: 8, 16, or 12 for floats.
INLINE int arithmetic_of(const NarrowInput *s) {
    if (s->weight_bits == 12) return s->input_bits == 16 && s->rows > FEW_ROWS && HAS_INT16 ? 16 : 12;
    return s->weight_bits == 16 ? 16 : 8;
}

// Inputs of 16 bits meet bytes as two planes of bytes: the values, and what rounding those has left.
INLINE i64 planes_of(const NarrowInput *s) { return s->weight_bits <= 8 ? s->input_bits / 8 : 1; }
INLINE i64 input_row(const int bits) { return NARROW_BLOCK * 8 / unit_values(bits); }

// Leaves the remainders in `x`, in steps.
INLINE Scale round_to_plane(float *x, i64 count, float factor, float step, int32_t *words) {
    typedef int8_t bytes __attribute__((vector_size(LANES), aligned(1)));
    floats total = {0};
    for (i64 i = 0; i < count; i += LANES) {
        const floats exact = load(x + i) * factor;
        const ints rounded = nearest_integers(exact);
        *(bytes *)((int8_t *)words + i) = __builtin_convertvector(rounded, bytes);
        store(x + i, exact - as_floats(rounded)), total += as_floats(rounded);
    }
    return (Scale){step, sum_lanes(total)};
}

INLINE Scale round_to_pairs(const float *x, i64 count, int32_t *words) {
    typedef int16_t halves __attribute__((vector_size(2 * LANES), aligned(2)));
    const float peak = peak_of(x, count), unit = factor_to(1, peak);
    floats squares = {0};
    for (i64 i = 0; i < count; i += LANES) squares += (load(x + i) * unit) * (load(x + i) * unit);
    const float by_norm = PAIRS_NORM / sqrtf(sum_lanes(squares)), limit = by_norm < PAIRS_PEAK ? by_norm : PAIRS_PEAK;
    for (i64 i = 0; i < count; i += LANES) *(halves *)((int16_t *)words + i) = __builtin_convertvector(nearest_integers(load(x + i) * (unit * limit)), halves);
    return (Scale){peak / limit, 0};
}

static void stage_narrow_row(const NarrowInput *s, i64 row) {
    _Alignas(64) float buffer[NARROW_BLOCK];
    const Blocks b = blocks_of(s->depth);
    const int arithmetic = arithmetic_of(s);
    for (i64 block = 0; block < b.count; block++) {
        const i64 count = block_depth(b, block), start = block * b.size, at = block * planes_of(s) * s->rows + row;
        int32_t *words = s->words + at * input_row(arithmetic);
        float *x = arithmetic == 12 ? (float *)words : buffer;
        for (i64 i = 0; i < count; i += LANES) store(x + i, load_some(s->x + row * s->x_row + start + i, s->depth - start - i, 0) * load(s->balance + start + i));
        if (arithmetic != 8) {
            s->scales[at] = arithmetic == 16 ? round_to_pairs(x, count, words) : (Scale){1, 0};
            continue;
        }
        for (i64 i = 0; i < count; i += ROTATED) rotate(x + i);
        const float peak = peak_of(x, count);
        s->scales[at] = round_to_plane(x, count, factor_to(127, peak), peak / 127, words);
        if (planes_of(s) > 1) s->scales[at + s->rows] = round_to_plane(x, count, 254, peak / (127 * 254), words + s->rows * input_row(8));
    }
}

void stage_narrow(const NarrowInput *s, Team *team) { EACH_ROW(row, s->rows, s->depth) stage_narrow_row(s, row); }

// The word `k` of a unit, for one vector of columns.
INLINE ints unpacked(const int32_t *unit, const int k, const int bits) {
#define STORED(i) ((ints)load(unit + (i) * STRIP))
    if (bits == 8 || bits == 16) return STORED(k);
    if (bits == 12) {
        ints pair;
        if (k < 6) pair = STORED(k / 2);
        else {
            pair = ((STORED(0) >> 4) & 0x07800780) | ((STORED(1) >> 8) & ~0x07800780);
            pair = (pair & 0x07f807f8) | ((STORED(2) >> 11) & ~0x07f807f8);
            pair = (pair & 0x07ff07ff) | ((STORED(2) << 1) & ~0x07ff07ff);
        }
        return ((k % 2 ? pair : pair << 16) & (int32_t)0x87ff0000) | 0x38000000;
    }
    if (k < bits) return STORED(k) & ((1 << bits) - 1) * 0x01010101;
    ints codes = {0};
    UNROLLED for (int i = 0; i < bits; i++) if (spill_of(bits, k, i).mask) codes |= (STORED(i) >> spill_of(bits, k, i).shift) & spill_of(bits, k, i).mask;
    return codes;
#undef STORED
}

// One block of weights, whose strips lie `strip` words apart, and one plane of inputs. `largest` is the largest code.
typedef struct { const int32_t *x, *w; const Scale *scales; i64 strip, depth, largest, bypasses; float *sums; } Slab;

// sums += x * w. Weights that are not `streamed` have been unpacked.
INLINE void narrow_tile(const Slab *s, i64 row, i64 column, const int rows, const int vectors, const int bits, const int streamed) {
    floats sums[8][4];
    ints counts[8][4];
    const Scale *scales = s->scales + row;
    const int32_t *x = s->x + row * input_row(bits), *steps = s->w + column / STRIP * s->strip + column % STRIP, *w = steps + STRIP;
    const i64 strip = s->strip;
#define VECTOR(base, j) ((base) + (j) * LANES / STRIP * strip + (j) * LANES % STRIP)
    UNROLLED for (int i = 0; i < rows; i++) {
        // Codes count from the lowest level, which lies half the largest code below zero.
        const int32_t lowest = bits > 8 ? 0 : ((SIGNED_CODES && bits == 8 ? 256 : 0) - (int32_t)s->largest) * (int32_t)scales[i].offset >> 1;
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (floats){0}, counts[i][j] = lowest - (ints){0};
    }
    const int at_once = streamed ? 8 : 2, stored = streamed ? unit_rows(bits) : 2;
    for (const int32_t *end = x + s->depth * 8 / unit_values(bits); x < end; x += at_once, w += stored * STRIP) {
        const char *ahead = (const char *)w + AHEAD_BYTES;
        if (streamed && s->bypasses) UNROLLED for (int line = 0; line < stored * STRIP * 4; line += 64) __builtin_prefetch(ahead + line, 0, 0);
        else if (streamed) UNROLLED for (int line = 0; line < stored * STRIP * 4; line += 64) __builtin_prefetch(ahead + line, 0, 3);
        UNROLLED for (int k = 0; k < at_once; k++) {
            ints words[4];
            UNROLLED for (int j = 0; j < vectors; j++) words[j] = unpacked(VECTOR(w, j), k, streamed ? bits : 8) ^ (SIGNED_CODES && bits == 8 ? (int32_t)0x80808080 : 0);
            UNROLLED for (int i = 0; i < rows; i++) {
                const floats value = splat(((const float *)x)[i * input_row(bits) + k]);
                const ints word = x[i * input_row(bits) + k] - (ints){0};
                UNROLLED for (int j = 0; j < vectors; j++) {
                    if (bits == 12) sums[i][j] += value * (floats)words[j];
                    else if (bits == 16) counts[i][j] = add_pair_products(counts[i][j], word, words[j]);
                    else if (bits < 8 || !BYTE_PAIRS_SATURATE) counts[i][j] = add_code_products(counts[i][j], words[j], word);
                    else counts[i][j] = add_code_products(add_code_products(counts[i][j], words[j] & 0x7f7f7f7f, word), words[j] & ~0x7f7f7f7f, word);
                }
            }
        }
    }
    float *to = s->sums + row * SUMS_ROW + column;
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            const floats step = (floats)((ints)load(VECTOR(steps, j)) & (bits == 12 ? -65536 : -1));
            const floats product = (bits == 12 ? sums[i][j] : as_floats(counts[i][j])) * step;
            store(to + i * SUMS_ROW + j * LANES, load(to + i * SUMS_ROW + j * LANES) + product * scales[i].step);
        }
#undef VECTOR
}

INLINE void stream_rows(const Slab *s, i64 row, const int rows, const int bits) {
    const int vectors = least(STRIP / LANES, rows <= 2 ? 4 : 2);
    for (i64 column = 0; column < STRIP; column += vectors * LANES) narrow_tile(s, row, column, rows, vectors, bits, 1);
}

// A function for each case, since the compiler's time grows with the square of a function's size.
#define EACH_COUNT(f, bits) f(bits, 1) f(bits, 2) f(bits, 3) f(bits, 4) f(bits, 5) f(bits, 6) f(bits, 7) f(bits, 8)
#define EACH_CASE(f) EACH_COUNT(f, 4) EACH_COUNT(f, 5) EACH_COUNT(f, 6) EACH_COUNT(f, 7) EACH_COUNT(f, 8) EACH_COUNT(f, 12) EACH_COUNT(f, 16)
#define DEFINE(bits, rows) OUTLINED void stream_##bits##_##rows(const Slab *s, i64 row) { if (HAS_WIDTH(bits) && rows <= STREAMED_ROWS) stream_rows(s, row, rows, bits); }
#define ENTER(bits, rows) [bits][rows - 1] = stream_##bits##_##rows,
EACH_CASE(DEFINE)
static void (*const STREAMERS[17][8])(const Slab *, i64) = {EACH_CASE(ENTER)};
#undef DEFINE
#undef ENTER

INLINE void stream_strip(const Slab *s, i64 rows, i64 bits) {
    for (i64 row = 0; row < rows; row += STREAMED_ROWS) STREAMERS[bits][least(STREAMED_ROWS, rows - row) - 1](s, row);
}

// A block of one strip, as `arithmetic` wants it. The low half of a step of 12 bits is the factor that gives int16.
INLINE void unpack_block(const int32_t *from, i64 depth, int32_t *to, const int bits, const int arithmetic) {
    for (i64 lane = 0; lane < STRIP; lane += LANES) {
        const ints header = (ints)load(from + lane);
        const floats factor = (floats)(header << 16);
        store(to + lane, bits == 12 && arithmetic == 16 ? (floats)(header & -65536) / factor : (floats)header);
        const int32_t *unit = from + STRIP + lane;
        int32_t *words = to + STRIP + lane;
        for (i64 done = 0; done < depth; done += unit_values(bits), unit += unit_rows(bits) * STRIP) {
            ints values[8];
            UNROLLED for (int k = 0; k < 8; k++) values[k] = unpacked(unit, k, bits);
            if (bits == 12 && arithmetic == 16)
                UNROLLED for (int k = 0; k < 8; k += 2, words += STRIP)
                    store(words, (floats)(((ints)((floats)values[k] * factor + ROUNDER) & 0xffff) | (ints)((floats)values[k + 1] * factor + ROUNDER) << 16));
            else UNROLLED for (int k = 0; k < 8; k++, words += STRIP) store(words, (floats)values[k]);
        }
    }
}

// Meanwhile it asks for the next block of both strips, which starts at `upcoming`.
INLINE void sweep_rows(const Slab *s, i64 rows, const int32_t *upcoming, i64 strip, i64 words, const int bits) {
    const i64 share = ceil_div(words / 16, ceil_div(rows, TILE_ROWS)) * 16;
    for (i64 row = 0; row < rows; row += TILE_ROWS, upcoming += share) {
        for (i64 i = 0; i < share; i += 16) __builtin_prefetch(upcoming + i, 0, 2), __builtin_prefetch(upcoming + strip + i, 0, 2);
        for (i64 column = 0; column < SUMS_ROW; column += TILE_VECTORS * LANES)
            EACH_CONSTANT(count, 1, TILE_ROWS, if (count == least(TILE_ROWS, rows - row)) narrow_tile(s, row, column, count, TILE_VECTORS, bits, 0));
    }
}

OUTLINED void sweep_block(const Slab *s, i64 rows, const int32_t *upcoming, i64 strip, i64 words, int bits) {
    if (HAS_WIDTH(12) && bits == 12) sweep_rows(s, rows, upcoming, strip, words, 12);
    else if ((HAS_WIDTH(12) || HAS_WIDTH(16)) && bits == 16) sweep_rows(s, rows, upcoming, strip, words, 16);
    else if (HAS_WIDTH(8) && bits == 8 && (BYTE_PAIRS_SATURATE || SIGNED_CODES)) sweep_rows(s, rows, upcoming, strip, words, 8);
    else if (WEIGHT_WIDTHS & 0x1f0) sweep_rows(s, rows, upcoming, strip, words, 7);
}

// Some of one expert's rows. Those past the last end have the number of experts as theirs.
typedef struct { i64 expert, first, rows; } Band;

// The band's results in one strip of columns if it is `streamed`, and else in two.
OUTLINED void multiply_band(const NarrowLinear *s, Band band, i64 column, int streamed) {
    _Alignas(64) float sums[SWEEP_ROWS * SUMS_ROW];
    _Alignas(64) int32_t plain[2][(1 + NARROW_BLOCK) * STRIP];
    const NarrowInput *in = &s->input;
    const Blocks b = blocks_of(in->depth);
    const int weight_bits = in->weight_bits, arithmetic = arithmetic_of(in);
    const i64 width = streamed ? STRIP : SUMS_ROW, strip = strip_words(b, weight_bits), planes = planes_of(in);
    const int32_t *weights = s->weights + (band.expert * ceil_div(s->columns, SUMS_ROW) * 2 + column / STRIP) * strip;
    for (i64 row = 0; row < band.rows; row++)
        for (i64 i = 0; i < width; i += LANES) store(sums + row * SUMS_ROW + i, s->bias ? load(s->bias + column + i) : (floats){0});
    for (i64 block = 0; block < b.count && band.expert < s->experts; block++) {
        const int32_t *stored = weights + block_start(b, block, weight_bits);
        Slab slab = {.w = stored, .strip = strip, .depth = block_depth(b, block), .largest = (1 << weight_bits) - 1, .bypasses = s->bypasses, .sums = sums};
        if (!streamed && weight_bits != 8 && weight_bits != 16) {
            for (int half = 0; half < 2; half++) {
                if (arithmetic == 16) unpack_block(stored + half * strip, slab.depth, plain[half], 12, 16);
                else if (arithmetic == 12) unpack_block(stored + half * strip, slab.depth, plain[half], 12, 12);
                else EACH_CONSTANT(bits, 4, 7, if (bits == weight_bits) unpack_block(stored + half * strip, slab.depth, plain[half], bits, 8));
            }
            slab.w = plain[0], slab.strip = plain[1] - plain[0];
        }
        const i64 words = block_start(b, 1, weight_bits);
        for (i64 plane = 0; plane < planes; plane++) {
            const i64 at = (block * planes + plane) * in->rows + band.first;
            slab.x = in->words + at * input_row(arithmetic), slab.scales = in->scales + at;
            if (streamed) stream_strip(&slab, band.rows, weight_bits);
            else sweep_block(&slab, band.rows, block + 1 < b.count ? stored + words : weights + 2 * strip, strip, words, arithmetic == 8 ? weight_bits : arithmetic);
        }
    }
    const i64 columns = least(width, s->columns - column);
    for (i64 row = 0; row < band.rows; row++)
        for (i64 i = 0; i < columns; i += LANES) store_some(s->out + (band.first + row) * s->columns + column + i, load(sums + row * SUMS_ROW + i), columns - i);
}

// Each expert's rows make a multiple of `least_parts` bands. Past the last band, `expert` is their count.
static Band find_band(const NarrowLinear *s, i64 number, i64 least_parts, Team *team) {
    i64 passed = 0, first = 0;
    for (i64 expert = 0; expert < s->experts + !!s->ends; expert++) {
        i64 end = s->ends && expert < s->experts ? s->ends[expert] : s->input.rows;
        if (end < first || end > s->input.rows) team->findings->bad_index = 1, end = first;
        const i64 parts = ceil_div(end - first, SWEEP_ROWS * least_parts) * least_parts, part = number - passed;
        if (part < parts) {
            const i64 tiles = ceil_div(end - first, TILE_ROWS), start = first + tiles * part / parts * TILE_ROWS;
            return (Band){expert, start, least(end, first + tiles * (part + 1) / parts * TILE_ROWS) - start};
        }
        passed += parts, first = end;
    }
    return (Band){passed};
}

void narrow_linear(const NarrowLinear *s, Team *team) {
    const NarrowInput *in = &s->input;
    const int streams = in->rows <= FEW_ROWS;
    const i64 width = streams ? STRIP : SUMS_ROW, strips = ceil_div(s->columns, width);
    const i64 together = streams ? most(1, least(TASK_BYTES / (4 * in->depth * in->weight_bits), strips / (4 * team->threads))) : 1;
    const i64 spans = ceil_div(strips, together);
    // Columns that don't go evenly among the threads leave it to the rows to do so.
    const i64 parts = s->ends ? 1 : least(parts_for(team, spans, in->rows / 12, 1), most(in->rows / 48, 1)), bands = find_band(s, INT64_MAX, parts, team).expert;
    EACH_TASK(task, bands * spans) {
        const Band band = find_band(s, task / spans, parts, team);
        const i64 first = task % spans * together * width, end = least(s->columns, first + together * width);
        const int streamed = band.rows <= FEW_ROWS && !(in->weight_bits == 12 && arithmetic_of(in) == 16);
        for (i64 column = first; column < end; column += streamed ? STRIP : SUMS_ROW) multiply_band(s, band, column, streamed);
        apply(&s->epilogue, band.first, band.first + band.rows, first, end, team);
    }
}
