// The loop of a tile, in the shape that V8 compiles well.
//
// V8 does all the loads of a basic block before any arithmetic, so a block has registers for only one word of each row.
// An exit after each word keeps the turns apart, while their offsets stay constants of the loads.
INLINE void add_words(floats sums[ROWS][VECTORS], ints counts[ROWS][VECTORS], const int32_t *a[ROWS], const int32_t *b, int32_t left,
                      const int rows, const int vectors, const int format) {
    enum { TURNS = 4 };
    const int halves = format == BF16;
    for (;; left -= TURNS, b += (TURNS >> halves) * PANEL) {
        // Clang would otherwise derive the pointers from one counter, and add each offset by itself.
        UNROLLED for (int i = 0; i < rows; i++) __asm__("" : "+r"(a[i]));
        __asm__("" : "+r"(b), "+r"(left));
        UNROLLED for (int k = 0; k < TURNS; k++) {
            UNROLLED for (int j = 0; j < vectors; j++) {
                ints w = (ints)load(b + (k >> halves) * PANEL + j * LANES);
                if (halves) w = k % 2 ? w >> 16 << 16 : w << 16;
                UNROLLED for (int i = 0; i < rows; i++) {
                    const ints word = a[i][k] - (ints){0};
                    if (format == INT8) counts[i][j] = add_byte_products(counts[i][j], word, w);
                    else if (format == INT16) counts[i][j] = add_pair_products(counts[i][j], word, w);
                    else sums[i][j] += (floats)word * (floats)w;
                }
            }
            if (__builtin_expect(left <= k + 1, 0)) return;
        }
        UNROLLED for (int i = 0; i < rows; i++) a[i] += TURNS;
    }
}
