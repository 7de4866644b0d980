// int16 products with fewer multiplications, for cores whose adders would idle beside their multipliers.
//
// For two words of a row and of a column, a0 b0 + a1 b1 = (a0 + b1) (a1 + b0) - a0 a1 - b0 b1, as Winograd showed in 1968.
// The last two terms belong to one operand each, and are staged with it. Sums may wrap on the way, since the whole fits.
#if CROSSES
// Two words of each column, and their sums with a row's, leave registers for this many rows.
enum { CROSSED_ROWS = VECTORS > 3 ? 4 : 6 };

// With about two of three sums crossed, the adders and the multipliers are equally busy.
INLINE int crosses_at(const int row, const int vector) { return vector % 2 == 0 || (VECTORS > 3 && vector == 1 && row % 2 == 0); }

// These keep their order, which spreads them evenly over the units and spills nothing.
INLINE ints pair_sums(ints a, ints b) {
    __asm__ volatile("vpaddw %2, %1, %0" : "=v"(a) : "v"(a), "v"(b));
    return a;
}

INLINE ints add_in_turn(ints sum, ints a, ints b) {
    __asm__ volatile("vpdpwssd %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b));
    return sum;
}

INLINE void multiply_crossed_tile(Pass *p, const i64 first) {
    ints counts[ROWS][VECTORS];
    const int32_t *a[ROWS], *b = p->b + header_rows(INT16) * PANEL;
    UNROLLED for (int i = 0; i < CROSSED_ROWS; i++) {
        const i64 row = p->sources ? p->sources[first + i] : first + i;
        a[i] = p->a + row * p->a_row;
        UNROLLED for (int j = 0; j < VECTORS; j++)
            counts[i][j] = crosses_at(i, j) ? (ints)load(b + p->words * PANEL + j * LANES) + ((const int32_t *)&p->a_scales[row].offset)[0] : (ints){0};
    }
    const int32_t *next_rows = a[CROSSED_ROWS - 1] + p->a_row;
    i64 k = 0;
    ROLLED do {
        ints w[2][VECTORS];
        __builtin_prefetch(next_rows + k * CROSSED_ROWS);
        UNROLLED for (int half = 0; half < 2; half++, b += PANEL, p->upcoming += p->upcoming_step) {
            __builtin_prefetch(p->upcoming, 0, 2);
            UNROLLED for (int j = 0; j < VECTORS; j++) w[half][j] = (ints)load(b + j * LANES);
        }
        UNROLLED for (int i = 0; i < CROSSED_ROWS; i++) {
            const ints even = a[i][k] - (ints){0}, odd = a[i][k + 1] - (ints){0};
            UNROLLED for (int j = 0; j < VECTORS; j++) {
                if (crosses_at(i, j)) counts[i][j] = add_in_turn(counts[i][j], pair_sums(even, w[1][j]), pair_sums(odd, w[0][j]));
                else counts[i][j] = add_in_turn(counts[i][j], even, w[0][j]);
            }
            UNROLLED for (int j = 0; j < VECTORS; j++) if (!crosses_at(i, j)) counts[i][j] = add_in_turn(counts[i][j], odd, w[1][j]);
        }
    } while ((k += 2) < p->words);
    store_tile(p, 0, counts, first, CROSSED_ROWS, 0, VECTORS, INT16);
}

// The pass is a copy, which no store can alias, so it stays in registers.
OUTLINED void multiply_crossed(const Pass *given, i64 rows, i64 columns) {
    Pass p = *given;
    i64 row = 0;
    if (p.sources) for (; row + CROSSED_ROWS <= rows; row += CROSSED_ROWS) multiply_crossed_tile(&p, row);
    else for (; row + CROSSED_ROWS <= rows; row += CROSSED_ROWS) multiply_crossed_tile(&p, row);
    if (row == rows) return;
    Pass rest = *given;
    if (rest.sources) rest.sources += row;
    else rest.a += row * p.a_row, rest.a_scales += row;
    rest.from += row * p.from_row, rest.to += row * p.to_row, rest.upcoming = p.upcoming;
    multiply(&rest, rows - row, columns, INT16);
}
#else
enum { CROSSED_ROWS = ROWS };
#define multiply_crossed(pass, rows, columns) multiply(pass, rows, columns, INT16)
#endif
