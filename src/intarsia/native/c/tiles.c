// The inner loop of every product with staged operands: a tile of sums that stays in registers.

// One block of one panel against some rows: to = from + a * b.
// The rows of `a` are those that `sources` lists, or else the first ones in order.
typedef struct {
    const int32_t *a;
    const Scale *a_scales;
    const int32_t *sources, *b;
    const float *from;
    float *to;
    i64 a_row, words, from_row, to_row;
    const char *upcoming;
    i64 upcoming_step, streamed;
} Pass;

// Weights come from memory. Asking early and evenly for the next ones hides the wait.
INLINE void fetch_ahead(const int32_t *b, const char *upcoming, i64 streamed, const int rows) {
    if (rows > 2) __builtin_prefetch(upcoming, 0, 2);
    // With so few rows the wait is all there is. Weights that outgrow the caches should not flush them.
    else UNROLLED for (int line = 0; line < 4 * PANEL; line += 64) {
        if (streamed) __builtin_prefetch((const char *)b + 2048 + line, 0, 0);
        else __builtin_prefetch((const char *)b + 2048 + line, 0, 3);
    }
}

#ifdef MULTIPLIES_BY_LANE
#include "arch/neon_tiles.c"
#elif defined PRODUCTS_WASM
#include "arch/wasm_tiles.c"
#endif

INLINE void store_tile(const Pass *p, floats sums[ROWS][VECTORS], ints counts[ROWS][VECTORS], const i64 first, const int rows,
                       const int spare, const int vectors, const int format) {
    const i64 from_row = p->from_row, to_row = p->to_row;
    const float *from = p->from + first * from_row;
    float *to = p->to + first * to_row;
    const int32_t *header = p->b, *sources = p->sources;
    const Scale *scales = p->a_scales;
    UNROLLED for (int i = 0; i < rows; i++, from += from_row, to += to_row) {
        Scale scale = format >= INT16 ? scales[sources ? sources[first + i] : first + i] : (Scale){0};
        UNROLLED for (int j = 0; j < vectors; j++) {
            floats sum = load(from + j * LANES);
            if (format == INT8) sum += load(header + PANEL + j * LANES) * scale.offset;
            // The steps are applied in turn, since their product could underflow.
            if (format >= INT16) sum += as_floats(counts[i][j]) * load(header + j * LANES) * scale.step;
            else sum += spare ? sums[i][j] + sums[i + spare][j] : sums[i][j];
            store(to + j * LANES, sum);
        }
    }
}

INLINE void multiply_tile(Pass *p, const i64 first, const int rows, const int vectors, const int format) {
    // One of the two is used. A single array with casts makes GCC keep it in memory.
    floats sums[ROWS][VECTORS];
    ints counts[ROWS][VECTORS];
    const int32_t *a[ROWS];
    // With few rows, the high halves of bf16 words get sums of their own, so as not to wait for the low ones.
    const int spare = format == BF16 && 2 * rows <= ROWS ? rows : 0;
    UNROLLED for (int i = 0; i < rows + spare; i++)
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = (floats){0}, counts[i][j] = (ints){0};
    UNROLLED for (int i = 0; i < rows; i++) a[i] = p->a + (p->sources ? p->sources[first + i] : first + i) * p->a_row;
    const int32_t *b = p->b + header_rows(format) * PANEL;
    const char *upcoming = p->upcoming;
    const i64 upcoming_step = p->upcoming_step, streamed = p->streamed, end = p->words << (format == BF16);
    i64 k = 0;
#ifdef MULTIPLIES_BY_LANE
    Cursor at = {b, upcoming, upcoming_step, streamed};
    k = add_staged(sums, counts, a, &at, end, rows, vectors, format);
    b = at.b, upcoming = at.upcoming;
    if (format < INT16 && k < end)
#elif defined PRODUCTS_WASM
    add_words(sums, counts, a, b, end, rows, vectors, format);
    if (0)
#endif
    do {
        UNROLLED for (int turn = 0; turn < (format == INT16 && rows == ROWS ? INT16_TURNS : 1); turn++) {
            fetch_ahead(b, upcoming, streamed, rows);
            upcoming += upcoming_step;
            UNROLLED for (int half = 0; half <= (format == BF16); half++, k++) {
                ints w[VECTORS];
                UNROLLED for (int j = 0; j < vectors; j++) {
                    w[j] = (ints)load(b + j * LANES);
                    if (format == BF16) w[j] = widened_bf16(w[j], half);
                }
                UNROLLED for (int i = 0; i < rows; i++) {
                    floats x = splat(((const float *)a[i])[k]);
                    ints word = a[i][k] - (ints){0};
                    UNROLLED for (int j = 0; j < vectors; j++) {
                        if (format == INT8) counts[i][j] = add_byte_products(counts[i][j], word, w[j]);
                        else if (format == INT16) counts[i][j] = add_pair_products(counts[i][j], word, w[j]);
                        else sums[i + half * spare][j] += x * (floats)w[j];
                    }
                }
                // Reading the words again is cheaper than the registers that keeping them would take.
                if (format == BF16 && !spare) __asm__("" : "+r"(b));
            }
            b += PANEL;
        }
    } while (k < end);
    p->upcoming = upcoming;
    store_tile(p, sums, counts, first, rows, spare, vectors, format);
}

OUTLINED void multiply_unrolled(Pass *p, i64 first) { multiply_tile(p, first, ROWS, VECTORS, INT16); }

INLINE void multiply_rows(Pass *p, i64 rows, i64 columns, const int format) {
    // A row of int16 that is split into bytes takes the registers of two.
    const int height = format == INT16 && PAIRS_WORDS ? ROWS / 2 : ROWS;
    i64 row = 0;
    if (HALF_VECTORS == VECTORS || columns <= HALF_VECTORS * LANES) {
        for (; row + height <= rows; row += height) multiply_tile(p, row, height, HALF_VECTORS, format);
        for (; row < rows; row++) multiply_tile(p, row, 1, HALF_VECTORS, format);
        return;
    }
    for (; format == INT16 && INT16_TURNS > 1 && row + ROWS <= rows; row += ROWS) multiply_unrolled(p, row);
    for (; row + height <= rows; row += height) multiply_tile(p, row, height, VECTORS, format);
    EACH_CONSTANT(tail, 1, height - 1, if (rows - row == tail) multiply_tile(p, row, tail, VECTORS, format));
}

// Writes whole panels, or half ones if `columns` fit in those.
OUTLINED void multiply(Pass *p, i64 rows, i64 columns, i64 format) {
    EACH_CONSTANT(known, FP32, INT8, if (HAS_FORMAT(known) && format == known) multiply_rows(p, rows, columns, known));
}
