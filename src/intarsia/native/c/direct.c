// Products in fp32 that read their input where it lies, in any layout.
//
// They are for layers so thin that staging and rounding would cost more than they save. A value's address is
// that of its row plus that of its tap, so the whole depth runs through one tile of registers.

void zero_border(const ZeroBorder *s, Team *team) {
    const Window *w = &s->w;
    const i64 width = w->x.outputs * s->inner, before = w->x.padding * s->inner, length = w->x.size * s->inner;
    EACH_ROW(line, output_lines(w), width) {
        const Line at = line_at(line, w->z.outputs, w->y.outputs);
        const i64 z = position(&w->z, at.z, 0), y = position(&w->y, at.y, 0);
        const i64 copied = inside(&w->z, z) && inside(&w->y, y) ? length : 0;
        float *to = memset(s->out + line * width, 0, 4 * before);
        if (copied) memcpy(to + before, s->x + pixel_at(w, at.batch, z, y, 0) * s->inner, 4 * copied);
        memset(to + before + copied, 0, 4 * (width - before - copied));
    }
}

// Strips are multiples of each height that a tile may have.
enum { STRIP_UNIT = 24, LONGEST_STRIP = 4 * STRIP_UNIT };

INLINE i64 count_of(const Axis axes[4]) { return axes[0].length * axes[1].length * axes[2].length * axes[3].length; }

// The offsets of `count` elements, from the `first` on.
OUTLINED void list_offsets(const Axis axes[4], i64 first, i64 count, i64 *offsets) {
    const i64 length = axes[3].length, stride = axes[3].stride;
    for (i64 line = first / length, i = first % length; count > 0; line++, i = 0) {
        const Line at = line_at(line, axes[1].length, axes[2].length);
        const i64 start = at.batch * axes[0].stride + at.z * axes[1].stride + at.y * axes[2].stride, run = least(count, length - i);
        for (i64 k = 0; k < run; k++) offsets[k] = start + (i + k) * stride;
        offsets += run, count -= run;
    }
}

typedef struct { const float *x, *panel, *bias; const i64 *places, *taps; float *out; i64 rows, depth, columns, out_row, panel_row; } Strip;

INLINE void direct_tiles(const Strip s, const int vectors) {
    // A narrow tile is higher, or its sums would wait for each other.
    const int height = vectors == VECTORS ? ROWS : vectors == 1 ? 8 : 6;
    for (i64 first = 0; first < s.rows; first += height) {
        floats sums[8][VECTORS];
        const float *a[8], *b = s.panel;
        UNROLLED for (int i = 0; i < height; i++) {
            a[i] = s.x + s.places[first + i];
            UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = load(s.bias + j * LANES);
        }
        const i64 *tap = s.taps, *end = tap + s.depth;
        do {
            floats w[VECTORS];
            UNROLLED for (int j = 0; j < vectors; j++) w[j] = load(b + j * LANES);
            UNROLLED for (int i = 0; i < height; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += a[i][*tap] * w[j];
            b += s.panel_row;
        } while (++tap < end);
        // Where rows lie end to end, a whole vector's excess falls on rows that are yet to be stored.
        const i64 last = s.columns == s.out_row && (s.rows - first - height) * s.out_row >= LANES ? LANES : s.columns - (vectors - 1) * LANES;
        UNROLLED for (int i = 0; i < height; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                if (first + i < s.rows) store_some(s.out + (first + i) * s.out_row + j * LANES, sums[i][j], j < vectors - 1 ? LANES : last);
    }
}

OUTLINED void direct_strip(const Strip *s) {
    EACH_CONSTANT(vectors, 1, VECTORS, if (vectors == ceil_div(s->columns, LANES)) direct_tiles(*s, vectors));
}

INLINE i64 panel_width(const Direct *s) { return least(PANEL, ceil_div(s->columns, LANES) * LANES); }

// Up to LONGEST_STRIP rows from `first`, which go to the row `to` of the result. The thread's memory lists the taps.
OUTLINED void direct_panels(const Direct *s, i64 first, i64 count, i64 to, i64 panel, i64 end_panel, Team *team) {
    const i64 depth = count_of(s->taps), width = s->groups * s->columns, group_panels = ceil_div(s->columns, PANEL);
    const i64 panel_row = panel_width(s);
    i64 places[LONGEST_STRIP + 8], start = -1, end = 0;
    list_offsets(s->places, first, count, places);
    for (i64 i = count; i < count + 8; i++) places[i] = places[0];
    for (; panel < end_panel; panel++) {
        const i64 group = s->groups > 1 ? panel / group_panels : 0, column = (panel - group * group_panels) * PANEL;
        const i64 columns = least(PANEL, s->columns - column), at = group * s->columns + column;
        direct_strip(&(Strip){s->x + group * s->x_group, s->panels + panel * depth * panel_row, s->bias + panel * PANEL,
                              places, team->scratch, s->out + to * width + at, count, depth, columns, width, panel_row});
        start = start < 0 ? at : start, end = at + columns;
    }
    apply(&s->epilogue, to, to + count, start, end, team);
}

// A strip of results should stay in the L1 cache for the epilogue, unless reading the weights again costs more.
static i64 strip_length(const Direct *s, i64 most_units) {
    const i64 width = s->groups * s->columns;
    return count_of(s->taps) * width > 1 << 16 ? LONGEST_STRIP : STRIP_UNIT * least(least(ceil_div(128, width), 4), most_units);
}

OUTLINED void direct_rows(const Direct *s, i64 first, i64 rows, i64 to, Team *team) {
    const i64 length = strip_length(s, 4);
    list_offsets(s->taps, 0, count_of(s->taps), team->scratch);
    for (i64 row = 0; row < rows; row += length)
        direct_panels(s, first + row, least(length, rows - row), to + row, 0, s->groups * ceil_div(s->columns, PANEL), team);
}

// ---- A first layer with up to 8 lines in its window, and a stride of 2 between lines.
//
// Its even lines and its odd ones are each a filter of four taps. Winograd's F(4, 4) gives four lines of results from
// seven products with those. It evaluates at 0, 1, -1, 2, -2, 1/2 and infinity.

enum { TALL_LINES = 4, TALL_PLACES = 7, TALL_PIECE = STRIP_UNIT, TALL_SPAN = 2 * TALL_PIECE + 16, MOST_PHASES = 8 };

// For each channel, the transforms of its even lines and of its odd ones. Only so many `lines` exist.
static void spread_lines(const Direct *s, const float *x, i64 lines, i64 span, float to[TALL_PLACES][MOST_PHASES][TALL_SPAN]) {
    for (i64 phase = 0; phase < 2 * s->taps[0].length; phase++)
        ROLLED for (i64 i = 0; i < span; i += LANES) {
            const float *top = x + phase / 2 * s->taps[0].stride + i;
            floats d[TALL_PLACES];
            UNROLLED for (int k = 0; k < TALL_PLACES; k++)
                d[k] = 2 * k + phase % 2 < lines ? load_some(top + (2 * k + phase % 2) * s->taps[2].stride, span - i, 0) : (floats){0};
            ROLLED for (int place = 0; place < TALL_PLACES; place++) {
                floats sum = {0};
                UNROLLED for (int k = 0; k < TALL_PLACES; k++) sum += d[k] * s->spreading[place * TALL_PLACES + k];
                store(to[place][phase] + i, sum);
            }
        }
}

// `count` outputs of each of `high` lines, from the row `first`. Returns whether they are finite.
static int convolve_lines(const Direct *s, i64 first, i64 high, i64 count) {
    _Alignas(64) float inputs[TALL_PLACES][MOST_PHASES][TALL_SPAN], products[TALL_PLACES][TALL_PIECE + 1][PANEL];
    const Axis along = s->places[3], window[4] = {{1}, {1}, {2 * s->taps[0].length, TALL_SPAN}, s->taps[3]};
    const i64 depth = count_of(window), panel_row = panel_width(s), out_line = along.length * s->columns;
    const float *panel = s->transformed;
    i64 start, places[TALL_PIECE + 8], taps[MOST_PHASES * 8];
    list_offsets(s->places, first, 1, &start);
    list_offsets(window, 0, depth, taps);
    ROLLED for (i64 i = 0; i < count + 8; i++) places[i] = least(i, count - 1) * along.stride;
    spread_lines(s, s->x + start, 2 * (high - 1) + s->taps[2].length, (count - 1) * along.stride + s->taps[3].length, inputs);
    floats total = {0};
    for (i64 column = 0; column < s->columns; column += PANEL) {
        const i64 columns = least(PANEL, s->columns - column), filled = ceil_div(columns, LANES) * LANES;
        ROLLED for (int place = 0; place < TALL_PLACES; place++, panel += depth * panel_row)
            direct_strip(&(Strip){inputs[place][0], panel, ZEROS, places, taps, products[place][0], count, depth, filled, PANEL, panel_row});
        for (i64 i = 0; i < count; i++)
            ROLLED for (i64 j = 0; j < columns; j += LANES) {
                floats m[TALL_PLACES];
                UNROLLED for (int place = 0; place < TALL_PLACES; place++) m[place] = load(products[place][i] + j);
                const floats near_even = m[1] + m[2], near_odd = m[1] - m[2], far_even = m[3] + m[4], far_odd = m[3] - m[4];
                const floats results[TALL_LINES] = {m[0] + near_even + far_even + m[5], near_odd + 2 * far_odd + 0.5f * m[5],
                                                    near_even + 4 * far_even + 0.25f * m[5], near_odd + 8 * far_odd + 0.125f * m[5] + m[6]};
                float *out = s->out + (first + i) * s->columns + column + j;
                total += results[0] + results[3];
                UNROLLED for (int y = 0; y < TALL_LINES; y++) if (y < high) store_some(out + y * out_line, results[y] + load(s->bias + column + j), columns - j);
            }
    }
    return isfinite(sum_lanes(total));
}

static void direct_by_winograd(const Direct *s, Team *team) {
    const i64 height = s->places[2].length, width = s->places[3].length, down = ceil_div(height, TALL_LINES), across = ceil_div(width, TALL_PIECE);
    EACH_TASK(task, s->places[0].length * s->places[1].length * down * across) {
        const i64 x = task % across * TALL_PIECE, y = task / across % down * TALL_LINES, high = least(TALL_LINES, height - y);
        const i64 first = (task / across / down * height + y) * width + x, count = least(TALL_PIECE, width - x);
        const int is_finished = convolve_lines(s, first, high, count);
        for (i64 row = first; row < first + high * width; row += width) {
            // The transforms spread NaN and Inf over all four lines.
            if (is_finished) apply(&s->epilogue, row, row + count, 0, s->columns, team);
            else direct_rows(s, row, count, row, team);
            stage_rows(&s->next, row, row + count, team);
        }
    }
}

// The strips whose rows are whole once this task has ended, if each strip is made in so many `parts`. No thread waits.
OUTLINED Reach finished_strips(Team *team, i64 strip, i64 strips, i64 parts) {
    if (parts == 1) return (Reach){0, strip, strip + 1};
    const i64 shares = least(strips, team->threads), share = strip * shares / strips;
    const i64 first = ceil_div(share * strips, shares), end = ceil_div((share + 1) * strips, shares);
    return ++team->queues[share].finished == (end - first) * parts ? (Reach){0, first, end} : (Reach){0};
}

void direct(const Direct *s, Team *team) {
    const i64 rows = count_of(s->places), panels = s->groups * ceil_div(s->columns, PANEL);
    if (rows <= 0) return;
    if (!SAVES_MEMORY && s->transformed) return direct_by_winograd(s, team);
    const i64 length = strip_length(s, ceil_div(rows, 4 * STRIP_UNIT * team->threads)), strips = ceil_div(rows, length);
    const i64 parts = strips < 8 * team->threads ? least(panels, team->threads) : 1;
    list_offsets(s->taps, 0, count_of(s->taps), team->scratch);
    EACH_TASK(task, parts * strips) {
        const i64 part = task / strips, first = task % strips * length;
        direct_panels(s, first, least(length, rows - first), first, panels * part / parts, panels * (part + 1) / parts, team);
        const Reach whole = s->next.words ? finished_strips(team, task % strips, strips, parts) : (Reach){0};
        stage_rows(&s->next, whole.first * length, least(rows, whole.end * length), team);
    }
}
