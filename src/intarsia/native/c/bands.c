// A product, and then windows within its channels: a 1x1 layer before a depthwise one, or a stem before its pooling.
//
// The image between them is often a model's largest. A thread makes a few of its lines at a time, in a ring that
// stays in the cache, and makes again those that it shares with a neighbour.

// A thread's share of an image that stays in its cache as it is, and the product's rows that are made at a time.
enum { CACHED_IMAGE_BYTES = 512 * 1024, BAND_ROWS = 224 };

// The product's rows from `first` on go to the row `to` of its result. Its formula reads nothing else.
static void make_rows(const Bands *s, i64 first, i64 rows, i64 to, Team *team) {
    if (!s->is_direct) {
        const Linear *product = (const Linear *)s->words;
        Linear moved = *product;
        moved.out += (to - first) * moved.out_row, moved.epilogue.map = 0;
        const i64 parts = ceil_div(rows, SHORT_STRIP), tiles = ceil_div(rows, ROWS);
        for (i64 part = 0; part < parts; part++) {
            const i64 start = tiles * part / parts * ROWS, end = least(rows, tiles * (part + 1) / parts * ROWS);
            multiply_panels(&moved, first + start, end - start, 0, moved.input.blocking.groups * ceil_div(moved.columns, PANEL), 0, team);
            apply(&product->epilogue, to + start, to + end, 0, moved.out_row, team);
        }
    } else direct_rows((const Direct *)s->words, first, rows, to, team);
}

void bands(const Bands *s, Team *team) {
    const ChannelWindows *windows = (const ChannelWindows *)(s->words + s->source_words);
    const Window *w = &windows->w;
    const i64 width = w->x.size, lines = w->batches * w->y.size, outputs = output_lines(w);
    const i64 turn = least(MOST_LINES, ceil_div(BAND_ROWS, most(width, 1) * w->y.stride)), ring = turn * w->y.stride + (w->y.taps - 1) * w->y.dilation;
    // With many threads, each one's share is in its cache anyway. The two steps then do their own work.
    if (4 * lines * width * windows->input.channels < CACHED_IMAGE_BYTES * team->threads || lines < 2 * ring * team->threads) {
        if (s->finishes) channel_windows(windows, team);
        else if (s->is_direct) direct((const Direct *)s->words, team);
        else linear((const Linear *)s->words, team);
        return;
    }
    if (!s->finishes) return;
    const Lines from = {team->thread * ring, ring, padding_for(windows, (char *)team->scratch + s->source_bytes)};
    const i64 count = least(outputs, 4 * team->threads);
    i64 made = 0, last_band = -1;
    EACH_TASK(band, count) {
        // A thread's own bands follow each other, and then its ring holds what they share.
        if (band != last_band + 1) made = 0;
        last_band = band;
        for (i64 line = outputs * band / count, end = outputs * (band + 1) / count; line < end;) {
            const i64 top = line / w->y.outputs * w->y.size, y = line % w->y.outputs, high = least(least(turn, end - line), w->y.outputs - y);
            const i64 needed = top + least(w->y.size, position(&w->y, y + high - 1, w->y.taps - 1) + 1);
            for (made = most(made, top + least(most(position(&w->y, y, 0), 0), w->y.size)); made < needed;) {
                const i64 run = least(needed - made, ring - made % ring);
                make_rows(s, made * width, run * width, (from.first + made % ring) * width, team);
                made += run;
            }
            combine_lines(windows, &from, line, high, 0, w->x.outputs, team);
            line += high;
        }
    }
}
