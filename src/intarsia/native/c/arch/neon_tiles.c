// The loops of a tile on Arm, where one load brings four words of the left operand, and a product names its lane.

// A panel, and what `fetch_ahead` needs.
typedef struct { const int32_t *b; const char *upcoming; i64 upcoming_step, streamed; } Cursor;

// Asks for as much as these rows of the panel are due. Whole tiles come in numbers, so each needs fewer lines.
INLINE void fetch_for(Cursor *at, const int words, const int rows) {
    const int stride = rows == ROWS ? 2 : 1;
    UNROLLED for (int word = 0; word < words; word += stride, at->upcoming += stride * at->upcoming_step)
        fetch_ahead(at->b + word * PANEL, at->upcoming, at->streamed, rows);
}

// ---- FMLA and SDOT.

// Weights are loaded a turn before their use, for the cores that run in order. A tile of four rows has the
// registers to load a whole row of the panel at once, which interrupts such a core less.
INLINE int loaded_at_once(const int vectors) { return ROWS <= 4 && vectors == 4 ? 4 : 1; }

// Keeps a loop's own arithmetic behind its products, which such a core would otherwise stop for.
#define END_TURN(panel, k) if (ROWS <= 4) __asm__ volatile("" : "+r"(panel), "+r"(k))

INLINE void load_weights(floats w[LANES * VECTORS], const int32_t *const lines[LANES], const int first, const int vectors) {
    if (loaded_at_once(vectors) == 4) load_four(w + first, lines[first / 4], first / 4 % 2);
    else w[first] = load(lines[first / vectors] + first % vectors * LANES);
}

// Four rows of the panel meet four words of each of the rows `a`, from the word `k` on. If those lie `across`,
// the rows are neighbours instead, and each of `a` is a word of them all.
INLINE void add_four_words(floats sums[ROWS][VECTORS], ints counts[ROWS][VECTORS], const int32_t *const *a, i64 k, const int32_t *b,
                           const int across, const int rows, const int vectors, const int format) {
    const int run = loaded_at_once(vectors);
    const int32_t *lines[LANES];
    floats x[LANES * 2], w[LANES * VECTORS];
    UNROLLED for (int word = 0; word < LANES; word++) {
        lines[word] = b + word * PANEL;
        // That load takes no offset, and an addition among the products would hold them up.
        if (run == 4) __asm__ volatile("" : "+r"(lines[word]));
    }
    load_weights(w, lines, 0, vectors);
    UNROLLED for (int i = 0; i < (!across ? rows : rows <= LANES ? LANES : 0); i++) x[i] = load(a[i] + k);
    UNROLLED for (int n = 0; n < LANES * vectors; n++) {
        const int word = n / vectors, j = n % vectors;
        if (across && rows > LANES && j == 0) x[word] = load(a[word] + k), x[LANES + word] = load(a[word] + k + rows - LANES);
        if (n % run == 0 && n + run < LANES * vectors) load_weights(w, lines, n + run, vectors);
        UNROLLED for (int i = 0; i < rows; i++) {
            const floats left = x[!across ? i : i < LANES ? word : LANES + word];
            const int lane = !across ? word : i < LANES ? i : i - (rows - LANES);
            if (format == INT8) counts[i][j] = add_lane_byte_products(counts[i][j], (ints)left, lane, (ints)w[n]);
            else sums[i][j] = add_lane_product(sums[i][j], left, lane, w[n]);
        }
    }
}

// Two rows of the panel hold the weights for four values.
INLINE void add_four_bf16(floats sums[ROWS][VECTORS], const int32_t *const a[ROWS], i64 k, const int32_t *b, const int rows, const int vectors) {
    const int run = loaded_at_once(vectors);
    const int32_t *lines[LANES] = {b, b + PANEL};
    floats x[ROWS], w[LANES * VECTORS], low[2 * VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) x[i] = load(a[i] + k);
    UNROLLED for (int first = 0; first < 2 * vectors; first += run) {
        load_weights(w, lines, first, vectors);
        UNROLLED for (int n = first; n < first + run; n++)
            low[n] = (floats)widened_bf16((ints)w[n], 0), w[n] = (floats)widened_bf16((ints)w[n], 1);
        UNROLLED for (int half = 0; half < 2; half++)
            UNROLLED for (int n = first; n < first + run; n++)
                UNROLLED for (int i = 0; i < rows; i++)
                    sums[i][n % vectors] = add_lane_product(sums[i][n % vectors], x[i], n / vectors * 2 + half, half ? w[n] : low[n]);
    }
}

// ---- SMMLA. It takes rows and columns in pairs, and its weights lie as [two words][column].

typedef ints Squares[ROWS / 2][2 * VECTORS];

INLINE void add_squares(Squares squares, const ints x[ROWS / 2], const int32_t *b, const int pairs, const int vectors) {
    UNROLLED for (int j = 0; j < 2 * vectors; j++) {
        ints w = (ints)load(b + j * LANES);
        UNROLLED for (int i = 0; i < pairs; i++) squares[i][j] = add_square_products(squares[i][j], x[i], w);
    }
}

// An odd row at the end is paired with itself.
INLINE void count_int8(ints counts[ROWS][VECTORS], const int32_t *const a[ROWS], Cursor *at, i64 words, const int rows, const int vectors) {
    const int pairs = (rows + 1) / 2;
    Squares squares = {0};
    i64 k = 0;
    do {
        ints x[2][ROWS / 2];
        fetch_for(at, LANES, rows);
        UNROLLED for (int i = 0; i < pairs; i++) {
            ints upper = (ints)load(a[2 * i] + k), lower = (ints)load(a[least(2 * i + 1, rows - 1)] + k);
            x[0][i] = halves_of(upper, lower, 0), x[1][i] = halves_of(upper, lower, 1);
        }
        UNROLLED for (int half = 0; half < 2; half++, at->b += 2 * PANEL) add_squares(squares, x[half], at->b, pairs, vectors);
    } while ((k += LANES) < words);
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) counts[i][j] = halves_of(squares[i / 2][2 * j], squares[i / 2][2 * j + 1], i % 2);
}

// A row's high and low bytes are a pair. They meet the weights' high bytes, and after a shift their low ones.
// Sums wrap on the way, which does no harm, since the whole is known to fit.
INLINE void count_int16(ints counts[ROWS][VECTORS], const int32_t *const a[ROWS], Cursor *at, i64 words, const int rows, const int vectors) {
    const int32_t *start = at->b;
    Squares squares = {0};
    UNROLLED for (int half = 0; half < 2; half++) {
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < 2 * vectors; j++) squares[i][j] <<= 8;
        at->b = start + half * 2 * PANEL;
        i64 k = 0;
        do {
            ints x[ROWS / 2];
            // These tiles are twice as many as `upcoming_step` reckons with, and go through the panel twice.
            fetch_for(at, rows == ROWS / 2 ? 1 : 2, rows);
            UNROLLED for (int i = 0; i < rows; i++) x[i] = (ints)load(a[i] + k);
            add_squares(squares, x, at->b, rows, vectors);
            at->b += LANES * PANEL;
        } while ((k += LANES) < words);
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            ints left = squares[i][2 * j], right = squares[i][2 * j + 1];
            counts[i][j] = (halves_of(left, right, 0) << 8) + halves_of(left, right, 1);
        }
}

// ---- Both take whole vectors of the depth, and return how much of it that was. Integers are padded to those.

INLINE i64 add_staged(floats sums[ROWS][VECTORS], ints counts[ROWS][VECTORS], const int32_t *const a[ROWS], Cursor *at, i64 depth,
                      const int rows, const int vectors, const int format) {
    if (PAIRS_WORDS && format == INT16) return count_int16(counts, a, at, depth, rows, vectors), depth;
    if (PAIRS_WORDS && format == INT8) return count_int8(counts, a, at, depth, rows, vectors), depth;
    // With so few rows, the other loop is faster, since it has more sums that don't wait for each other.
    if (format == BF16 && rows <= 2) return 0;
    const int words = format == BF16 ? LANES / 2 : LANES;
    const i64 whole = depth & -LANES;
    for (i64 k = 0; k < whole; k += LANES, at->b += words * PANEL) {
        fetch_for(at, words, rows);
        if (format == BF16) add_four_bf16(sums, a, k, at->b, rows, vectors);
        else add_four_words(sums, counts, a, k, at->b, 0, rows, vectors, format);
        END_TURN(at->b, k);
    }
    return whole;
}

// For a whole tile of `matmul.c`, whose left operand may be transposed.
INLINE i64 add_in_place(floats sums[ROWS][VECTORS], const float *x, const i64 offsets[ROWS], i64 step, const float *b, i64 depth) {
    const i64 whole = depth & -LANES;
    const int32_t *a[ROWS], *panel = (const int32_t *)b, *end = panel + whole * PANEL;
    if (step == 1) {
        UNROLLED for (int i = 0; i < ROWS; i++) a[i] = (const int32_t *)x + offsets[i];
        for (i64 k = 0; panel < end; k += LANES, panel += LANES * PANEL) {
            add_four_words(sums, 0, a, k, panel, 0, ROWS, VECTORS, FP32);
            END_TURN(panel, k);
        }
    } else if (offsets[1] == 1 && offsets[ROWS - 1] == ROWS - 1) {
        UNROLLED for (int word = 0; word < LANES; word++) a[word] = (const int32_t *)x + word * step;
        for (i64 k = 0; panel < end; k += LANES * step, panel += LANES * PANEL) {
            add_four_words(sums, 0, a, k, panel, 1, ROWS, VECTORS, FP32);
            END_TURN(panel, k);
        }
    } else {
        return 0;
    }
    return whole;
}
