// Windows that slide over images. An image is a matrix with a row for each pixel and a column for each channel.

INLINE i64 position(const Slide *s, i64 output, i64 tap) { return output * s->stride - s->padding + tap * s->dilation; }
INLINE int inside(const Slide *s, i64 at) { return at >= 0 && at < s->size; }

void window_sources(const WindowSources *s, Team *team) {
    const Slide y = s->w.y, x = s->w.x;
    const i64 lines = s->w.batches * y.outputs, padding = s->w.batches * y.size * x.size;
    EACH_ROW(row, y.taps * x.taps * lines, x.outputs) {
        i64 tap = row / lines, line = row % lines, at_y = position(&y, line % y.outputs, tap / x.taps);
        i64 start = (line / y.outputs * y.size + at_y) * x.size, at_x = position(&x, 0, tap % x.taps);
        for (i64 i = 0; i < x.outputs; i++, at_x += x.stride)
            s->sources[row * x.outputs + i] = inside(&y, at_y) && inside(&x, at_x) ? start + at_x : padding;
    }
}

void patches(const Patches *s, Team *team) {
    const Slide y = s->w.y, x = s->w.x;
    const i64 depth = s->channels * y.taps * x.taps, column = s->column, row_step = y.dilation * s->row;
    const int short_runs = column == 1 && x.dilation == 1 && x.taps <= LANES;
    EACH_ROW(line, s->w.batches * y.outputs, x.outputs * depth) {
        const i64 top = position(&y, line % y.outputs, 0);
        const float *image = s->image + line / y.outputs * s->batch + top * s->row;
        float *to = s->out + line * x.outputs * depth;
        const int clear = inside(&y, top) && inside(&y, top + (y.taps - 1) * y.dilation);
        for (i64 i = 0, left = -x.padding; i < x.outputs; i++, left += x.stride) {
            // A run can be copied as a whole vector where the next runs of this line overwrite the excess.
            const int whole = short_runs && clear && left >= 0 && left + LANES <= x.size && (x.outputs - 1 - i) * depth >= LANES;
            for (i64 channel = 0; channel < s->channels; channel++) {
                const float *from = image + channel * s->channel + left * column;
                if (whole) for (i64 tap = 0; tap < y.taps; tap++, to += x.taps) store(to, load(from + tap * row_step));
                else for (i64 tap = 0; tap < y.taps; tap++, from += row_step) {
                    const int seen = inside(&y, top + tap * y.dilation);
                    for (i64 k = 0, at = 0; k < x.taps; k++, at += x.dilation) *to++ = seen && inside(&x, left + at) ? from[at * column] : 0;
                }
            }
        }
    }
}

INLINE void combine_taps(const ChannelWindows *s, i64 row, i64 channel, i64 count, const int kind, const int vectors) {
    floats results[4];
    const float *weights = s->weights + channel;
    i64 seen = 0;
    UNROLLED for (int j = 0; j < vectors; j++)
        results[j] = kind == WEIGHTED ? load_some(weights + s->taps * s->channels + j * LANES, count, 0) : splat(kind == MEAN ? 0 : -INFINITY);
    for (i64 tap = 0; tap < s->taps; tap++, weights += s->channels) {
        i64 source = s->sources[tap * s->rows + row];
        if (source == s->pixels) continue;
        seen++;
        UNROLLED for (int j = 0; j < vectors; j++) {
            floats v = load_some(s->x + source * s->x_row + channel + j * LANES, count, 0);
            if (kind == LARGEST) results[j] = pick(v != v, v, greater(v, results[j]));
            else results[j] += kind == MEAN ? v : v * load_some(weights + j * LANES, count, 0);
        }
    }
    UNROLLED for (int j = 0; j < vectors; j++) {
        if (kind == MEAN) results[j] /= (float)(s->divisor ? s->divisor : seen);
        store_some(s->out + row * s->channels + channel + j * LANES, results[j], count);
    }
}

// Windows within each channel: depthwise convolution and pooling. They wait on memory, and so stay in fp32.
void channel_windows(const ChannelWindows *s, Team *team) {
    const i64 run = ceil_div(2048, s->channels);
    EACH_ROW(part, ceil_div(s->rows, run), run * s->channels) {
        i64 first = part * run, end = least(s->rows, first + run);
        UNROLLED for (int kind = WEIGHTED; kind <= MEAN; kind++)
            for (i64 row = first; kind == s->kind && row < end; row++) {
                i64 channel = 0;
                for (; channel + 4 * LANES <= s->channels; channel += 4 * LANES) combine_taps(s, row, channel, LANES, kind, 4);
                for (; channel < s->channels; channel += LANES) combine_taps(s, row, channel, s->channels - channel, kind, 1);
            }
        apply(&s->epilogue, first, end, 0, s->channels, team);
    }
}
