// Embedding bags. They wait on memory, so rows are asked for well before their turn.

#define ROWS_AHEAD 12

static void fill_bag(const Bags *s, i64 first, i64 end, float *out, Team *team) {
    const i64 width = s->width;
    i64 members = 0;
    for (i64 at = first; at < end; at++) {
        uint64_t index = s->indices[at], upcoming = s->indices[least(at + ROWS_AHEAD, s->count - 1)];
        if (upcoming < (uint64_t)s->table_rows)
            for (i64 i = 0; i < least(width, 256); i += 16) __builtin_prefetch(s->table + upcoming * s->table_row + i);
        if (index >= (uint64_t)s->table_rows) team->findings->bad_index = 1;
        if (index >= (uint64_t)s->table_rows || (i64)index == s->padding) continue;
        const float *row = s->table + index * s->table_row, factor = s->factors ? s->factors[at] : 1;
        for (i64 i = 0; i < width; i += LANES) {
            floats value = load_some(row + i, width - i, 0) * factor;
            if (members) value = s->mode == BAG_MAX ? greater(value, load_some(out + i, width - i, 0)) : value + load_some(out + i, width - i, 0);
            store_some(out + i, value, width - i);
        }
        members++;
    }
    if (!members) memset(out, 0, 4 * width);
    else if (s->mode == BAG_MEAN) for (i64 i = 0; i < width; i++) out[i] /= members;
}

void bags(const Bags *s, Team *team) {
    EACH_ROW(bag, s->bags, s->width * ceil_div(s->count + 1, most(s->bags, 1))) {
        i64 first = s->offsets[bag], end = bag + 1 < s->offset_count ? s->offsets[bag + 1] : s->count;
        if (least(first, end) < 0 || most(first, end) > s->count) team->findings->bad_index = 1, end = first;
        fill_bag(s, first, end, s->out + bag * s->width, team);
    }
}
