// Products that skip the zeros of their input, of which a ReLU leaves many.
//
// A tile has few rows, and visits only the words that are marked in one of them. Its sums are those of a dense tile.
#ifdef nonzero_lanes

// The fewest rows whose sums don't wait for each other.
enum { SPARSE_ROWS = (8 + VECTORS - 1) / VECTORS, MOST_MARKED_ROWS = 16 * ROWS };

INLINE void multiply_marked(Pass *p, const Marks *marks, i64 first, const int rows, const int format) {
    floats sums[ROWS][VECTORS];
    ints counts[ROWS][VECTORS];
    const int32_t *a[SPARSE_ROWS], *b = p->b + header_rows(format) * PANEL;
    UNROLLED for (int i = 0; i < rows; i++) {
        a[i] = p->a + (p->sources ? p->sources[first + i] : first + i) * p->a_row;
        UNROLLED for (int j = 0; j < VECTORS; j++) sums[i][j] = (floats){0}, counts[i][j] = (ints){0};
    }
    const char *upcoming = p->upcoming;
    const i64 upcoming_step = p->upcoming_step;
    ROLLED for (int part = 0; part < 2; part++)
        for (uint64_t left = marks->bits[part]; left; left &= left - 1, upcoming += upcoming_step) {
            const i64 k = 64 * part + (i64)__builtin_ctzll(left);
            ints w[VECTORS];
            __builtin_prefetch(upcoming, 0, 2);
            UNROLLED for (int j = 0; j < VECTORS; j++) w[j] = (ints)load(b + k * PANEL + j * LANES);
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int j = 0; j < VECTORS; j++) {
                    if (format == INT16) counts[i][j] = add_pair_products(counts[i][j], a[i][k] - (ints){0}, w[j]);
                    else sums[i][j] += ((const float *)a[i])[k] * (floats)w[j];
                }
        }
    p->upcoming = upcoming;
    store_tile(p, sums, counts, first, rows, 0, VECTORS, format);
}

INLINE void multiply_marked_rows(Pass *p, const Marks *marks, const Marks *of_tiles, i64 rows, const int format) {
    i64 row = 0;
    for (; row + SPARSE_ROWS <= rows; row += SPARSE_ROWS) multiply_marked(p, of_tiles++, row, SPARSE_ROWS, format);
    ROLLED for (; row < rows; row++) multiply_marked(p, marks + (p->sources ? p->sources[row] : row), row, 1, format);
}

// Does the pass, of at most MOST_MARKED_ROWS, only if that visits at most `percent` of its words. Returns whether it did.
OUTLINED int multiply_sparse(Pass *p, const Marks *marks, i64 rows, i64 format, i64 percent) {
    Marks of_tiles[MOST_MARKED_ROWS];
    const i64 tiles = ceil_div(rows, SPARSE_ROWS), weight_bytes = 4 * PANEL * p->words;
    i64 visits = 0;
    ROLLED for (i64 tile = 0; tile < tiles; tile++) {
        uint64_t low = 0, high = 0;
        UNROLLED for (int i = 0; i < SPARSE_ROWS; i++) {
            const i64 row = least(tile * SPARSE_ROWS + i, rows - 1);
            const Marks *m = marks + (p->sources ? p->sources[row] : row);
            low |= m->bits[0], high |= m->bits[1];
        }
        of_tiles[tile] = (Marks){{low, high}}, visits += __builtin_popcountll(low) + __builtin_popcountll(high);
    }
    if (100 * visits > percent * tiles * p->words) return 0;
    const char *end = p->upcoming + weight_bytes;
    p->upcoming_step = least(64, ceil_div(weight_bytes, visits + 1));
    if (format == INT16) multiply_marked_rows(p, marks, of_tiles, rows, INT16);
    else multiply_marked_rows(p, marks, of_tiles, rows, FP32);
    ROLLED for (const char *line = p->upcoming; line < end; line += 64) __builtin_prefetch(line, 0, 2);
    return 1;
}
#else
INLINE int multiply_sparse(Pass *p, const Marks *marks, i64 rows, i64 format, i64 percent) { return 0; }
#endif
