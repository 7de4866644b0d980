// Winograd's F(2x2, 3x3): four results of a 3x3 convolution from 16 products, instead of 36.
//
// Each 4x4 tile of pixels is transformed and staged as 16 groups. `linear` multiplies those by transformed
// weights, and the products are transformed back. See Lavin and Gray, arXiv 1509.09308.

INLINE const float *pixel_of(const Tiling *t, i64 tile, i64 tap) {
    i64 source = t->sources[tap * t->tiles + tile];
    return source < t->pixels ? t->x + source * t->x_row : 0;
}

INLINE void spread(floats *v, const int step) {
    floats a = v[0], b = v[step], c = v[2 * step], d = v[3 * step];
    v[0] = a - c, v[step] = b + c, v[2 * step] = c - b, v[3 * step] = b - d;
}

void winograd_in(const WinogradIn *s, Team *team) {
    const Blocking *b = &s->stage.blocking;
    _Alignas(64) float transformed[16][BLOCK_SIZE];
    EACH_ROW(tile, s->tiling.tiles, 16 * b->depth) {
        Extent extents[16] = {0};
        for (i64 block = 0; block < b->blocks; block++) {
            const float *pixels[16];
            i64 count = values_in(b, block);
            for (int tap = 0; tap < 16; tap++) {
                const float *pixel = pixel_of(&s->tiling, tile, tap);
                pixels[tap] = pixel ? pixel + block * b->block_size : ZEROS;
            }
            for (i64 i = 0; i < count; i += LANES) {
                floats v[16];
                UNROLLED for (int tap = 0; tap < 16; tap++) v[tap] = load_some(pixels[tap] + i, count - i, 0);
                UNROLLED for (int line = 0; line < 4; line++) spread(v + line, 4);
                UNROLLED for (int line = 0; line < 4; line++) spread(v + 4 * line, 1);
                UNROLLED for (int tap = 0; tap < 16; tap++) store(transformed[tap] + i, v[tap]);
            }
            for (int tap = 0; tap < 16; tap++) extents[tap] = joined(extents[tap], stage_block(&s->stage, transformed[tap], tap, block, tile, team));
        }
        for (int tap = 0; tap < 16; tap++) check_row(&s->stage, extents[tap], tap, tile, team);
    }
}

// An irregular tile gives NaN, and the transforms turn Inf into NaN too. Its pixels are computed directly.
static void redo_pixels(const WinogradOut *s, Redo *redo, Team *team) {
    for (i64 column = 0; column < s->columns; column += PANEL)
        redo_panel(redo, &s->weights, column, least(PANEL, s->columns - column), s->bias, column);
    while (redo->count) {
        i64 row = (redo->outs[--redo->count] - s->out) / s->columns;
        apply(&s->epilogue, row, row + 1, 0, s->columns, team);
    }
}

void winograd_out(const WinogradOut *s, Team *team) {
    const i64 across = ceil_div(s->width, 2), down = ceil_div(s->height, 2), columns = s->columns;
    const Tiling *t = &s->tiling;
    Redo redo = {t->x, t->pixels, t->x_row, t->channels, 9, t->sources, t->tiles, 1};
    EACH_ROW(tile, t->tiles, 16 * columns) {
        i64 left = tile % across * 2, top = tile / across % down * 2, wide = least(2, s->width - left), high = least(2, s->height - top);
        i64 corner = (tile / across / down * s->height + top) * s->width + left;
        floats total = {0};
        for (i64 i = 0; i < columns; i += LANES) {
            floats m[16], bias = load_some(s->bias + i, columns - i, 0);
            UNROLLED for (int tap = 0; tap < 16; tap++) m[tap] = load_some(s->products + tap * s->products_group + tile * columns + i, columns - i, 0);
            UNROLLED for (int x = 0; x < 4; x++) m[x] += m[4 + x] + m[8 + x], m[4 + x] -= m[8 + x] + m[12 + x];
            UNROLLED for (int y = 0; y < 2; y++)
                UNROLLED for (int x = 0; x < 2; x++) {
                    floats *v = m + 4 * y, result = (x ? v[1] - v[2] - v[3] : v[0] + v[1] + v[2]) + bias;
                    if (y < high && x < wide) store_some(s->out + (corner + y * s->width + x) * columns + i, result, columns - i);
                    total += result;
                }
        }
        const int is_finished = isfinite(sum_lanes(total));
        if (redo.count + 4 > TASK_ROWS) redo_pixels(s, &redo, team);
        for (int y = 0; y < high; y++) {
            i64 row = corner + y * s->width;
            if (is_finished) apply(&s->epilogue, row, row + wide, 0, columns, team);
            else for (int x = 0; x < wide; x++)
                redo.reads[redo.count] = (4 * y + x) * t->tiles + tile, redo.outs[redo.count++] = s->out + (row + x) * columns;
        }
    }
    if (redo.count) redo_pixels(s, &redo, team);
}
