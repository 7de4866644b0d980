// Products of two activations in fp32. The left one is read in place.

#define KEY_BLOCK (ROWS * 16)

INLINE float *matrix_at(const Strided *m, i64 outer, i64 inner) { return m->data + outer * m->outer + inner * m->inner; }

INLINE void product_tile(float *c, const float *a, i64 a_row, i64 a_step, const float *b, i64 depth, i64 rows_left,
                         int accumulate, const int rows, const int vectors) {
    floats sums[ROWS][VECTORS];
    i64 offsets[ROWS];
    UNROLLED for (int i = 0; i < rows; i++) {
        // Rows past the end repeat the last one, into padding that nothing reads.
        offsets[i] = least(i, rows_left - 1) * a_row;
        UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = accumulate ? load(c + i * PANEL + j * LANES) : (floats){0};
    }
#ifdef MULTIPLIES_BY_LANE
    const i64 done = rows == ROWS && vectors == VECTORS ? add_in_place(sums, a, offsets, a_step, b, depth) : 0;
    a += done * a_step, b += done * PANEL, depth -= done;
#endif
    for (i64 k = 0; k < depth; k++, a += a_step, b += PANEL) {
        floats w[VECTORS];
        UNROLLED for (int j = 0; j < vectors; j++) w[j] = load(b + j * LANES);
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[offsets[i]] * w[j];
    }
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) store(c + i * PANEL + j * LANES, sums[i][j]);
}

// c = a * b, or c += a * b. Rows of `b` and `c` are PANEL apart, and `c` has room for whole tiles.
OUTLINED void product(float *c, const float *a, i64 a_row, i64 a_step, const float *b, i64 rows, i64 depth, i64 vectors, int accumulate) {
    EACH_CONSTANT(v, 1, VECTORS, {
        if (v != vectors) continue;
        for (; rows > ROWS / 2; rows -= ROWS, a += ROWS * a_row, c += ROWS * PANEL)
            product_tile(c, a, a_row, a_step, b, depth, rows, accumulate, ROWS, v);
        if (rows > 0) product_tile(c, a, a_row, a_step, b, depth, rows, accumulate, ROWS / 2, v);
    });
}

void matmul(const Matmul *s, Team *team) {
    _Alignas(64) float panel[KEY_BLOCK * PANEL], sums[TASK_ROWS * PANEL];
    i64 panels = ceil_div(s->columns, PANEL), parts = ceil_div(s->rows, TASK_ROWS);
    EACH_TASK(task, s->outers * s->inners * parts * panels) {
        i64 column = task % panels * PANEL, first = task / panels % parts * TASK_ROWS, batch = task / panels / parts;
        i64 columns = least(PANEL, s->columns - column), rows = least(TASK_ROWS, s->rows - first);
        const float *a = matrix_at(&s->a, batch / s->inners, batch % s->inners) + first * s->a.row;
        const float *b = matrix_at(&s->b, batch / s->inners, batch % s->inners) + column * s->b.column;
        for (i64 k = 0; k == 0 || k < s->depth; k += KEY_BLOCK) {
            i64 depth = least(KEY_BLOCK, s->depth - k);
            fill_panel(panel, b + k * s->b.row, columns, s->b.column, depth, s->b.row);
            product(sums, a + k * s->a.column, s->a.row, s->a.column, panel, rows, depth, ceil_div(columns, LANES), k > 0);
        }
        float *out = matrix_at(&s->out, batch / s->inners, batch % s->inners) + first * s->out.row + column;
        for (i64 row = 0; row < rows; row++)
            for (i64 i = 0; i < columns; i += LANES) store_some(out + row * s->out.row + i, load(sums + row * PANEL + i), columns - i);
    }
}
