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
static void list_offsets(const Axis axes[4], i64 first, i64 count, i64 *offsets) {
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

// Up to LONGEST_STRIP rows from `first`, which go to the row `to` of the result. The thread's memory lists the taps.
static void direct_panels(const Direct *s, i64 first, i64 count, i64 to, i64 panel, i64 end_panel, Team *team) {
    const i64 depth = count_of(s->taps), width = s->groups * s->columns, group_panels = ceil_div(s->columns, PANEL);
    const i64 panel_row = least(PANEL, ceil_div(s->columns, LANES) * LANES);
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

static void direct_rows(const Direct *s, i64 first, i64 rows, i64 to, Team *team) {
    const i64 length = strip_length(s, 4);
    list_offsets(s->taps, 0, count_of(s->taps), team->scratch);
    for (i64 row = 0; row < rows; row += length)
        direct_panels(s, first + row, least(length, rows - row), to + row, 0, s->groups * ceil_div(s->columns, PANEL), team);
}

// ---- A first layer in int16. A piece of a line of outputs reads so many lines of the input, which share one scale.
//
// A word holds one pixel of two lines, and the words lie as [pixel][pair of lines]. So a window is a run of words.

enum { STEM_PIECE = 60, STEM_LINES = 32, STEM_SPAN = 4 * STEM_PIECE + BLOCK_SIZE / 2 };

// Returns the step, or NaN if these pixels must not be rounded.
static float round_lines(const Direct *s, const float *x, const i64 *offsets, i64 lines, i64 span, int32_t *words) {
    const i64 pairs = ceil_div(lines, 2);
    floats top = {0}, total = {0};
    for (i64 line = 0; line < lines; line++) {
        floats line_top = {0}, line_total = {0};
        for (i64 i = 0; i < span; i += LANES) {
            const floats v = load_some(x + offsets[line] + i, span - i, 0);
            line_top = greater(magnitude(v), line_top), line_total += v;
        }
        top = greater(line_top, top), total += line_total;
    }
    const float peak = max_lanes(top), step = peak * sqrtf(lines * s->taps[3].length) * (1 / NORM_LIMIT), factor = peak > 0 ? 1 / step : 0;
    if (!is_regular(peak, sum_lanes(total)) || (double)peak * peak > s->squares) return NAN;
    for (i64 i = 0; i < span; i += LANES)
        // A whole vector's excess falls on words that are yet to be stored.
        for (i64 first = (pairs - 1) / LANES * LANES; first >= 0; first -= LANES) {
            floats square[LANES] = {0};
            for (i64 pair = first; pair < least(pairs, first + LANES); pair++) {
                const floats low = load_some(x + offsets[2 * pair] + i, span - i, 0), high = load_some(x + offsets[least(2 * pair + 1, lines - 1)] + i, span - i, 0);
                square[pair - first] = (floats)rounded_pairs(low * factor, high * factor);
            }
            transpose(square);
            UNROLLED for (int k = 0; k < LANES; k++) store(words + (i + k) * pairs + first, square[k]);
        }
    return step;
}

static void rounded_lines(const Direct *s, i64 first, i64 rows, i64 to, Team *team) {
    const Axis along = s->places[3], down[4] = {{1, 0}, s->taps[0], s->taps[1], s->taps[2]};
    const i64 lines = count_of(down), pairs = ceil_div(lines, 2), taps = s->taps[3].length, size = block_words(INT16, 2 * pairs * taps);
    _Alignas(64) int32_t words[(STEM_SPAN + 2 * LANES) * STEM_LINES / 2];
    _Alignas(64) float partial[STEM_PIECE * PANEL];
    Scale scales[STEM_PIECE];
    i64 offsets[STEM_LINES], place;
    list_offsets(down, 0, lines, offsets);
    for (i64 row = 0, count; row < rows; row += count) {
        count = least(STEM_PIECE, along.length - row % along.length);
        list_offsets(s->places, first + row, 1, &place);
        const float step = round_lines(s, s->x + place, offsets, lines, (count - 1) * along.stride + taps, words);
        if (isnan(step)) {
            direct_rows(s, first + row, count, to + row, team);
            continue;
        }
        for (i64 i = 0; i < count; i++) scales[i] = (Scale){step, 0};
        for (i64 column = 0; column < s->columns; column += PANEL) {
            const i64 columns = least(PANEL, s->columns - column);
            const int32_t *weights = s->rounded.panels + column / PANEL * size;
            float *out = s->out + (to + row) * s->columns + column;
            Pass pass = {
                .a = words,
                .a_scales = scales,
                .a_row = along.stride * pairs,
                .b = weights,
                .words = pairs * taps,
                .from = s->bias + column,
                .to = columns == PANEL ? out : partial,
                .to_row = columns == PANEL ? s->columns : PANEL,
                .upcoming = (const char *)weights,
            };
            multiply(&pass, count, columns, INT16);
            for (i64 i = 0; columns < PANEL && i < count; i++)
                for (i64 j = 0; j < columns; j += LANES) store_some(out + i * s->columns + j, load(partial + i * PANEL + j), columns - j);
        }
        apply(&s->epilogue, to + row, to + row + count, 0, s->columns, team);
    }
}

INLINE int rounds(const Direct *s) { return LANES >= 8 && s->rounded.panels && !s->rounded.irregular; }

// Whole lines of the result.
static void direct_lines(const Direct *s, i64 first, i64 rows, i64 to, Team *team) { (rounds(s) ? rounded_lines : direct_rows)(s, first, rows, to, team); }

// The strips whose rows are whole once this task has ended, if each strip is made in so many `parts`. No thread waits.
static Reach finished_strips(Team *team, i64 strip, i64 strips, i64 parts) {
    if (parts == 1) return (Reach){0, strip, strip + 1};
    const i64 shares = least(strips, team->threads), share = strip * shares / strips;
    const i64 first = ceil_div(share * strips, shares), end = ceil_div((share + 1) * strips, shares);
    return ++team->queues[share].finished == (end - first) * parts ? (Reach){0, first, end} : (Reach){0};
}

void direct(const Direct *s, Team *team) {
    const i64 rows = count_of(s->places), panels = s->groups * ceil_div(s->columns, PANEL);
    if (rows <= 0) return;
    const i64 length = rounds(s) ? s->places[3].length : strip_length(s, ceil_div(rows, 4 * STRIP_UNIT * team->threads)), strips = ceil_div(rows, length);
    const i64 parts = strips < 8 * team->threads && !rounds(s) ? least(panels, team->threads) : 1;
    list_offsets(s->taps, 0, count_of(s->taps), team->scratch);
    EACH_TASK(task, parts * strips) {
        const i64 part = task / strips, first = task % strips * length;
        if (rounds(s)) rounded_lines(s, first, length, first, team);
        else direct_panels(s, first, least(length, rows - first), first, panels * part / parts, panels * (part + 1) / parts, team);
        const Reach whole = s->next.words ? finished_strips(team, task % strips, strips, parts) : (Reach){0};
        stage_rows(&s->next, whole.first * length, least(rows, whole.end * length), team);
    }
}
