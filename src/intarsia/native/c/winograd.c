// Winograd's convolutions with 3x3 taps. See Lavin and Gray, arXiv 1509.09308.

enum { BY_SUM, BY_LARGEST, BY_INTEGER_SUM };

// Lane `k` gets all the lanes of `v[k]`, joined in one of those ways.
INLINE floats lanes_joined(floats v[LANES], const int how) {
#define STEP(distance)                                                                                                             \
    UNROLLED for (int i = 0; i < (distance); i++) {                                                                                \
        const floats a = SHUFFLE(v[i], v[i + (distance)], UPPER, distance), b = SHUFFLE(v[i], v[i + (distance)], LOWER, distance); \
        v[i] = how == BY_SUM ? a + b : how == BY_LARGEST ? greater(a, b) : (floats)((ints)a + (ints)b);                            \
    }
    if (LANES > 8) { STEP(8 % LANES) }
    if (LANES > 4) { STEP(4 % LANES) }
    STEP(2)
    STEP(1)
#undef STEP
    return v[0];
}

// Where a block of a tile's first place is staged, and how far each next place lies from it.
typedef struct { int32_t *words; Scale *scales; i64 word_step, scale_step; } Places;

// A place of a transformed tile has a spare vector, which keeps the places out of each other's cache sets.
enum { TRANSFORMED_ROW = BLOCK_SIZE + LANES };
INLINE i64 transformed_row(i64 count) { return 2 * input_words(INT16, count) + LANES; }

// Rounds each place as `stage_band` rounds a row, but finds the scales of several `together`. Any `squares` are added to.
// A step is NaN where the squares leave the range of fp32, so that the tile is computed directly.
INLINE void round_places(float *x, const int places, const int together, i64 count, const float *balance, float limit, int crosses, Places to, float *squares) {
    const i64 place_step = transformed_row(count), width = place_step - LANES;
    ROLLED for (int first = 0; first < places; first += together) {
        floats tops[LANES] = {0}, sums[LANES] = {0}, own[LANES] = {0}, norms;
        ROLLED for (i64 i = 0; i < count; i += LANES) {
            const floats factor = load_some(balance + i, count - i, 0);
            UNROLLED for (int k = 0; k < together; k++) {
                const floats v = load(x + k * place_step + i) * factor;
                store(x + k * place_step + i, v);
                tops[k] = greater(magnitude(v), tops[k]), sums[k] += v * v;
            }
        }
        ROLLED for (int k = 0; width - count >= LANES && k < together; k++) store(x + k * place_step + width - LANES, (floats){0});
        const floats peaks = lanes_joined(tops, BY_LARGEST), totals = lanes_joined(sums, BY_SUM);
        UNROLLED for (int k = 0; k < LANES; k++) norms[k] = sqrtf(totals[k]);
        const floats steps = greater(peaks * (1 / limit), norms * (1 / NORM_LIMIT)), factors = pick(steps > 0, 1 / steps, splat(0));
        const floats checked = pick((peaks < 0x1p50f) & ((peaks > 0x1p-50f) | (peaks == 0)), steps, splat(NAN));
        ROLLED for (i64 i = 0; i < width; i += 2 * LANES)
            UNROLLED for (int k = 0; k < together; k++) {
                const ints words = rounded_pairs(load(x + k * place_step + i) * factors[k], load(x + k * place_step + i + LANES) * factors[k]);
                store(to.words + k * to.word_step + i / 2, (floats)words);
                if (crosses) own[k] = (floats)add_pair_products((ints)own[k], words, SHUFFLE(words, words, PARTNER, 1));
            }
        // Each two lanes hold the same sum.
        const ints is_even = ((ints){EACH_LANE(PARTNER, 0)} & 1) - 1;
        UNROLLED for (int k = 0; k < together; k++) own[k] = (floats)((ints)own[k] & is_even);
        const floats offsets = (floats)-(ints)lanes_joined(own, BY_INTEGER_SUM);
        ROLLED for (int k = 0; k < together; k++, x += place_step, to.words += to.word_step, to.scales += to.scale_step) {
            *to.scales = (Scale){checked[k], offsets[k]};
            if (squares) squares[first + k] += totals[k];
        }
    }
}

// Points each pixel at a copy of its last `lanes`, which start at `i`, so that a whole vector can be read there.
OUTLINED void pad_last_vectors(const float **pixels, i64 count, i64 i, i64 lanes, floats *padded) {
    ROLLED for (i64 k = 0; k < count; k++) padded[k] = load_some(pixels[k] + i, lanes, 0), pixels[k] = (const float *)(padded + k) - i;
}

// ---- F(2x2, 3x3): four results from 16 products, instead of 36.
//
// Each 4x4 tile of pixels is transformed and staged as 16 groups. `linear` multiplies those by transformed
// weights, and the products are transformed back.

INLINE const float *pixel_of(const Tiling *t, i64 tile, i64 tap) {
    i64 source = t->sources[tap * t->tiles + tile];
    return source < t->pixels ? t->x + source * t->x_row : 0;
}

INLINE void spread(floats *v, const int step) {
    floats a = v[0], b = v[step], c = v[2 * step], d = v[3 * step];
    v[0] = c - a, v[step] = b + c, v[2 * step] = c - b, v[3 * step] = b - d;
}

void winograd_in(const WinogradIn *s, Team *team) {
    const Stage *stage = &s->stage;
    const Blocking *b = &stage->blocking;
    const int rounds = HAS_INT16 && b->format == INT16;
    const i64 a_row = input_words(b->format, b->block_size), group_rows = staged_row(stage, 1, 0, 0);
    _Alignas(64) float transformed[16][TRANSFORMED_ROW];
    EACH_ROW(tile, s->tiling.tiles, 16 * b->depth) {
        float squares[16] = {0};
        for (i64 block = 0; block < b->blocks; block++) {
            const i64 count = values_in(b, block), at = staged_row(stage, 0, block, tile);
            const Places staged = {stage->words + at * a_row, stage->scales + at, group_rows * a_row, group_rows};
            const i64 place_step = rounds ? transformed_row(count) : staged.word_step;
            const float *pixels[16], *balance = stage->balance ? stage->balance + block * b->block_size : ONES;
            float *to = rounds ? transformed[0] : (float *)staged.words;
            ROLLED for (int tap = 0; tap < 16; tap++) {
                const float *pixel = pixel_of(&s->tiling, tile, tap);
                pixels[tap] = pixel ? pixel + block * b->block_size : ZEROS;
            }
            ROLLED for (i64 i = 0; i < count; i += LANES) {
                floats v[16], padded[16];
                if (count - i < LANES) pad_last_vectors(pixels, 16, i, count - i, padded);
                UNROLLED for (int tap = 0; tap < 16; tap++) v[tap] = load(pixels[tap] + i);
                UNROLLED for (int line = 0; line < 4; line++) spread(v + line, 4);
                UNROLLED for (int line = 0; line < 4; line++) spread(v + 4 * line, 1);
                UNROLLED for (int tap = 0; tap < 16; tap++) store(to + tap * place_step + i, v[tap]);
            }
            if (rounds) round_places(to, 16, LANES < 16 ? 4 : 8, count, balance, element_limit(b), is_crossed(b), staged, squares);
        }
        ROLLED for (int tap = 0; rounds && tap < 16; tap++) check_row(stage, (Extent){0, squares[tap]}, tap, tile, team);
    }
}

// An irregular tile gives NaN, and the transforms turn Inf into NaN too. Its pixels are computed directly.
OUTLINED void redo_pixels(const WinogradOut *s, Redo *redo, Team *team) {
    for (i64 column = 0; column < s->columns; column += PANEL)
        redo_panel(redo, &s->weights, column, least(PANEL, s->columns - column), s->bias, column);
    while (redo->count) {
        i64 row = (redo->outs[--redo->count] - s->out) / s->columns;
        apply(&s->epilogue, row, row + 1, 0, s->columns, team);
        stage_rows(&s->next, row, row + 1, team);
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
            if (is_finished) apply(&s->epilogue, row, row + wide, 0, columns, team), stage_rows(&s->next, row, row + wide, team);
            else for (int x = 0; x < wide; x++)
                redo.reads[redo.count] = (4 * y + x) * t->tiles + tile, redo.outs[redo.count++] = s->out + (row + x) * columns;
        }
    }
    if (redo.count) redo_pixels(s, &redo, team);
}

// ---- Large images. A thread takes a strip of tiles through all three stages, within its cache.
//
// A tile's `side` may be 4 here: 16 results from 36 products. That magnifies rounding several times.

// The polynomials are evaluated at 0, at these and their negatives, and at infinity. Whole numbers would err more.
#define NEAR 0.625f
#define FAR 1.5f

INLINE void spread_line(floats d[6], floats *to, i64 step, const int side) {
    if (side == 2) {
        spread(d, 1);
        UNROLLED for (int i = 0; i < 4; i++) to[i * step] = d[i];
        return;
    }
    const float a = NEAR * NEAR, b = FAR * FAR;
    const floats near_even = d[4] - b * d[2], near_odd = d[3] - b * d[1], far_even = d[4] - a * d[2], far_odd = d[3] - a * d[1];
    to[0] = d[4] - (a + b) * d[2] + a * b * d[0], to[5 * step] = d[5] - (a + b) * d[3] + a * b * d[1];
    to[step] = near_even + NEAR * near_odd, to[2 * step] = near_even - NEAR * near_odd;
    to[3 * step] = far_even + FAR * far_odd, to[4 * step] = far_even - FAR * far_odd;
}

INLINE void gather_line(const floats *m, i64 step, floats to[4], const int side) {
    const floats near_even = m[step] + m[2 * step], near_odd = m[step] - m[2 * step];
    if (side == 2) {
        to[0] = m[0] + near_even, to[1] = near_odd - m[3 * step];
        return;
    }
    const floats far_even = m[3 * step] + m[4 * step], far_odd = m[3 * step] - m[4 * step];
    to[0] = m[0] + near_even + far_even, to[1] = NEAR * near_odd + FAR * far_odd;
    to[2] = NEAR * NEAR * near_even + FAR * FAR * far_even;
    to[3] = m[5 * step] + NEAR * NEAR * NEAR * near_odd + FAR * FAR * FAR * far_odd;
}

// The first output of a tile, and how many of its lines and columns lie inside the result.
typedef struct { i64 batch, z, y, x, row, high, wide; } Tile;

OUTLINED Tile tile_at(const Window *w, i64 side, i64 tile) {
    const i64 across = ceil_div(w->x.outputs, side), x = tile % across * side;
    const Line at = line_at(tile / across, w->z.outputs, ceil_div(w->y.outputs, side));
    const i64 y = side * at.y, row = ((at.batch * w->z.outputs + at.z) * w->y.outputs + y) * w->x.outputs + x;
    return (Tile){at.batch, at.z, y, x, row, least(side, w->y.outputs - y), least(side, w->x.outputs - x)};
}

// Returns the sums of the pixels' squares, if the tile is large.
INLINE floats spread_vector(const float *const pixels[36], i64 i, float *to, i64 place_step, const int side) {
    const int span = side + 2;
    floats lines[36], d[6], squares = {0};
    for (int x = 0; x < span; x++) {
        UNROLLED for (int y = 0; y < span; y++) d[y] = load(pixels[span * y + x] + i);
        if (side == 4) squares += d[0] * d[0] + d[1] * d[1] + d[2] * d[2] + d[3] * d[3] + d[4] * d[4] + d[5] * d[5];
        spread_line(d, lines + x, span, side);
    }
    for (int y = 0; y < span; y++) spread_line(lines + span * y, (floats *)(to + span * y * place_step + i), place_step / LANES, side);
    return squares;
}

// One block of the channels, of one plane of the tile's inputs. Returns their squares, after the `balance`.
INLINE float spread_tile(const WinogradStrips *s, const Tile *t, i64 plane, i64 block, const float *balance, float *to, i64 place_step, const int side) {
    const Window *w = &s->w;
    const i64 z = position(&w->z, t->z, plane), top = t->y - w->y.padding, left = t->x - w->x.padding, count = values_in(&s->blocking, block);
    const int span = side + 2;
    const float *pixels[36];
    ROLLED for (int y = 0; y < span; y++) {
        const float *line = s->input.x + pixel_at(w, t->batch, z, top + y, left) * s->input.x_row + block * s->blocking.block_size;
        const int is_seen = inside(&w->z, z) && inside(&w->y, top + y);
        UNROLLED for (int x = 0; x < span; x++) pixels[span * y + x] = is_seen && inside(&w->x, left + x) ? line + x * s->input.x_row : ZEROS;
    }
    floats total = {0};
    floats padded[36];
    ROLLED for (i64 i = 0; i < count; i += LANES) {
        if (count - i < LANES) pad_last_vectors(pixels, span * span, i, count - i, padded);
        const floats factor = load_some(balance + i, count - i, 0);
        total += spread_vector(pixels, i, to, place_step, side) * factor * factor;
    }
    return sum_lanes(total);
}

OUTLINED float spread_large_tile(const WinogradStrips *s, const Tile *t, i64 plane, i64 block, const float *balance, float *to, i64 place_step) {
    return spread_tile(s, t, plane, block, balance, to, place_step, 4);
}

// The same in int16.
OUTLINED void round_tile(const WinogradStrips *s, const Tile *t, i64 plane, i64 block, Places to) {
    _Alignas(64) float transformed[36][TRANSFORMED_ROW];
    const float *balance = s->balance ? s->balance + block * s->blocking.block_size : ONES;
    const i64 count = values_in(&s->blocking, block), place_step = transformed_row(count);
    const float squares = spread_large_tile(s, t, plane, block, balance, transformed[0], place_step);
    round_places(transformed[0], 36, LANES < 16 ? 4 : 6, count, balance, ELEMENT_LIMIT, 0, to, 0);
    if (!(squares <= 36 * s->squares)) to.scales->step = NAN;
}

// Returns whether the results are finite.
INLINE int gather_tile(const WinogradStrips *s, const Tile *t, const float *products, i64 place_step, i64 first, i64 columns, const int side) {
    const i64 out_row = s->columns, out_line = s->w.x.outputs * out_row, high = t->high, wide = t->wide;
    float *out = s->out + t->row * out_row + first;
    const float *biases = s->bias + first;
    floats total = {0};
    for (i64 i = 0; i < columns; i += LANES) {
        floats lines[6][4], results[4], bias = load(biases + i);
        for (int y = 0; y < side + 2; y++) gather_line((const floats *)(products + (side + 2) * y * place_step + i), place_step / LANES, lines[y], side);
        for (int x = 0; x < wide; x++) {
            gather_line(lines[0] + x, 4, results, side);
            total += side == 2 ? results[0] + results[1] : results[0] + results[1] + results[2] + results[3];
            UNROLLED for (int y = 0; y < side; y++) if (y < high) store_some(out + y * out_line + x * out_row + i, results[y] + bias, columns - i);
        }
    }
    return isfinite(sum_lanes(total));
}

// The transforms spread NaN and Inf over a tile, so its pixels are computed directly.
OUTLINED void redo_tile(const WinogradStrips *s, const Tile *t, i64 first, i64 columns) {
    const Window *w = &s->w;
    int32_t sources[9 * MOST_PLANES * 16];
    Redo redo = {s->input.x, pixel_at(w, w->batches, 0, 0, 0), s->input.x_row, s->input.channels, 9 * w->z.taps, sources, 16};
    for (i64 y = 0; y < t->high; y++)
        for (i64 x = 0; x < t->wide; x++, redo.count++) {
            redo.reads[redo.count] = redo.count, redo.outs[redo.count] = s->out + (t->row + y * w->x.outputs + x) * s->columns;
            ROLLED for (i64 tap = 0; tap < redo.taps; tap++)
                sources[16 * tap + redo.count] = pixel_or_padding(
                    w, t->batch, position(&w->z, t->z, tap / 9), position(&w->y, t->y + y, tap / 3 % 3), position(&w->x, t->x + x, tap % 3));
        }
    for (i64 column = first; column < first + columns; column += PANEL)
        redo_panel(&redo, &s->weights, column, least(PANEL, first + columns - column), s->bias, column);
}

// The scratch memory holds the inputs as [place][pass][tile][block], then the products as [place][tile][chunk], and then the scales.
// A gap of a cache line keeps the places out of each other's sets.
static void convolve_strip(const WinogradStrips *s, i64 first_tile, i64 count, i64 first_column, i64 end_column, Team *team) {
    const Blocking *b = &s->blocking;
    const i64 passes = s->w.z.taps * b->blocks, size = block_words(b->format, b->block_size), panels = ceil_div(s->columns, PANEL);
    const i64 a_row = input_words(b->format, b->block_size);
    const i64 input_step = 16 * (ceil_div(passes * count * a_row, 16) | 1), product_step = 16 * (ceil_div(count * s->chunk, 16) | 1);
    const i64 places = b->groups;
    float *inputs = team->scratch, *products = inputs + places * input_step;
    Scale *scales = (Scale *)(products + places * product_step);
    Tile tiles[LONGEST_STRIP];
    for (i64 i = 0; i < count; i++) {
        tiles[i] = tile_at(&s->w, s->side, first_tile + i);
        for (i64 pass = 0, at = i; pass < passes; pass++, at += count) {
            const i64 plane = pass / b->blocks, block = pass % b->blocks;
            if (HAS_INT16 && b->format == INT16) round_tile(s, tiles + i, plane, block, (Places){(int32_t *)inputs + at * a_row, scales + at, input_step, passes * count});
            else if (s->side == 2) spread_tile(s, tiles + i, plane, block, ONES, inputs + at * a_row, input_step, 2);
            else spread_large_tile(s, tiles + i, plane, block, ONES, inputs + at * a_row, input_step);
        }
    }
    for (i64 first = first_column; first < end_column; first += s->chunk) {
        const i64 columns = least(s->chunk, end_column - first), used = ceil_div(columns, PANEL) * passes * size;
        for (i64 place = 0; place < places; place++) {
            const int32_t *start = s->weights.panels + (place * panels + first / PANEL) * passes * size, *weights = start;
            const int32_t *next = place + 1 < places ? start + panels * passes * size : start - place * panels * passes * size + used;
            for (i64 column = 0; column < columns; column += PANEL)
                for (i64 pass = 0, block = 0; pass < passes; pass++, block = block + 1 < b->blocks ? block + 1 : 0, weights += size) {
                    float *sums = products + place * product_step + column;
                    Pass p = {
                        .a = (const int32_t *)inputs + place * input_step + pass * count * a_row,
                        .a_scales = scales + (place * passes + pass) * count,
                        .a_row = a_row,
                        .b = weights,
                        .words = weight_words(b->format, values_in(b, block)),
                        .from = pass ? sums : ZEROS,
                        .from_row = pass ? s->chunk : 0,
                        .to = sums,
                        .to_row = s->chunk,
                        .upcoming = (const char *)(weights + size < start + used ? weights + size : next),
                        .upcoming_step = ceil_div(4 * PANEL, ceil_div(count, ROWS)),
                    };
                    multiply(&p, count, least(PANEL, columns - column), b->format);
                }
        }
        for (const Tile *t = tiles, *run = tiles; t < tiles + count; t++) {
            UNROLLED for (int side = 2; side <= 4; side += 2)
                if (side == s->side && !gather_tile(s, t, products + (t - tiles) * s->chunk, product_step, first, columns, side)) redo_tile(s, t, first, columns);
            // A few tiles side by side are finished together.
            if (t + 1 < tiles + count && t[1].x && t - run < 3) continue;
            for (i64 y = 0, row = run->row, wide = t->row + t->wide - row; y < t->high; y++, row += s->w.x.outputs) {
                apply(&s->epilogue, row, row + wide, first, first + columns, team);
                if (!first_column && first + columns == s->columns) stage_rows(&s->next, row, row + wide, team);
            }
            run = t + 1;
        }
    }
}

void winograd_strips(const WinogradStrips *s, Team *team) {
    const Window *w = &s->w;
    const i64 tiles = w->batches * w->z.outputs * ceil_div(w->y.outputs, s->side) * ceil_div(w->x.outputs, s->side), panels = ceil_div(s->columns, PANEL);
    i64 strips = ceil_div(tiles, s->strip - ROWS), parts = 1, unit = ROWS;
    if (tiles <= 0) return;
    // Splitting the columns repeats the input's transform, and splitting the tiles repeats the reading of the weights.
    if (strips < 4 * team->threads && s->columns >= 256) while (strips * parts % team->threads && 64 * (parts + 1) <= s->columns) parts++;
    else strips = least(ceil_div(strips, team->threads) * team->threads, most(tiles / ROWS, strips));
    if (strips * parts < team->threads) {
        parts = least(panels, ceil_div(team->threads, strips));
        strips = least(most(team->threads / parts, strips), tiles), unit = 1;
    }
#define FIRST_TILE(strip) ((strip) < strips ? least((tiles * (strip) / strips + unit / 2) / unit * unit, tiles) : tiles)
    EACH_TASK(task, parts * strips) {
        const i64 strip = task % strips, part = task / strips, first = FIRST_TILE(strip), end = FIRST_TILE(strip + 1);
        if (end > first) convolve_strip(s, first, end - first, panels * part / parts * PANEL, least(panels * (part + 1) / parts * PANEL, s->columns), team);
        const Reach whole = s->next.words && parts > 1 ? finished_strips(team, strip, strips, parts) : (Reach){0};
        for (i64 tile = FIRST_TILE(whole.first); tile < FIRST_TILE(whole.end); tile++) {
            const Tile t = tile_at(w, s->side, tile);
            for (i64 y = 0, row = t.row; y < t.high; y++, row += w->x.outputs) stage_rows(&s->next, row, row + t.wide, team);
        }
    }
#undef FIRST_TILE
}
