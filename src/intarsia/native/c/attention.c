// Tiled attention. It is computed transposed, with one query in each lane, so the softmax needs no sums across lanes.
// Keys go in blocks, so scores never leave the cache. The rows of queries, keys and values are contiguous.
#include "attention_parts.c"
#include "rounded_attention.c"

// Turns a block of one vector's scores into weights, and returns their sum.
INLINE floats soften(float *scores, i64 keys, floats shift) {
    floats added = {0};
    for (i64 k = 0; k < keys; k += 4) {
        floats weights[4];
        UNROLLED for (int i = 0; i < 4; i++) weights[i] = exp_of_score(load(scores + (k + i) * PANEL) - shift);
        UNROLLED for (int i = 0; i < 4; i++) store(scores + (k + i) * PANEL, weights[i]);
        added += (weights[0] + weights[1]) + (weights[2] + weights[3]);
    }
    return added;
}

// In fp32, on the keys and values where they lie. Only the `wanted` queries are written.
OUTLINED void attend(const Attention *s, const Queries *strip, uint64_t wanted) {
    const Memory *m = &s->memory;
    _Alignas(64) float query[MAX_HEAD_SIZE * PANEL], scores[(KEY_BLOCK + ROWS) * PANEL], sums[(MAX_HEAD_SIZE + ROWS) * PANEL];
    const i64 vectors = ceil_div(strip->queries, LANES), begin = strip->span.first, end = strip->span.end;
    const float scale = s->scale;
    fill_panel(query, rows_of(&s->query, &strip->sequence, strip->head, strip->first), strip->queries, s->query.row, m->key_size, 1);
    Softening states[VECTORS];
    for (i64 j = 0; j < vectors; j++) {
        states[j] = (Softening){splat(-INFINITY)};
        for (i64 k = 0; k < m->key_size; k++) store(query + k * PANEL + j * LANES, load(query + k * PANEL + j * LANES) * scale);
    }
    const i64 unused = begin < end ? m->value_size : 0;
    memset(sums + unused * PANEL, 0, 4 * PANEL * (ceil_div(m->value_size, LANES) * LANES - unused));
    for (i64 start = begin; start < end; start += KEY_BLOCK) {
        const i64 keys = least(KEY_BLOCK, end - start), is_later = start > begin;
        product(scores, strip->key + start * m->key.row, m->key.row, 1, query, keys, m->key_size, vectors, 0);
        for (i64 j = 0, at = strip->first; j < vectors; j++, at += LANES) {
            float *own = scores + j * LANES;
            for (i64 k = keys; k % 4; k++) store(own + k * PANEL, splat(-INFINITY));
            floats highest = hide_scores(s, own, PANEL, keys, splat(1), mask_of(s, strip, at, start, keys), at - start);
            floats added = soften(own, keys, make_room(states + j, highest, sums + j * LANES, PANEL, is_later * m->value_size));
            states[j].total += added;
        }
        product(sums, strip->value + start * m->value.row, 1, m->value.row, scores, m->value_size, keys, vectors, is_later);
    }
    for (i64 j = 0; j < vectors; j++)
        write_answers(s, strip, strip->first + j * LANES, sums + j * LANES, PANEL, states[j].total, wanted >> j * LANES);
}

void attention(const Attention *s, Team *team) {
    const Memory *m = &s->memory;
    const i64 heads = m->heads * s->heads_per_key, whole = LANES * (is_rounded(m, m->queries, m->keys) ? STRIP_VECTORS : VECTORS);
    // For many threads a strip is cut up. Each part visits the whole strip's keys, and so gives the same bits.
    const i64 parts = parts_for(team, m->batches * heads * ceil_div(m->queries, whole), ceil_div(least(m->queries, whole), LANES), 1);
    const i64 width = whole / LANES % parts ? LANES : whole / parts;
    const i64 strips = ceil_div(m->queries, width);
    KnownHead known = {0};
    EACH_TASK(task, m->batches * heads * strips) {
        const Sequence q = sequence_at(m, task / strips / heads);
        const i64 first = task % strips * width, head = task / strips % heads, key_head = head / s->heads_per_key, aligned = first - first % whole;
        if (first >= q.queries) continue;
        Queries strip = {q, head, key_head, q.batch * s->mask_batch + head * s->mask_head, first, least(width, q.queries - first),
                       rows_of(&m->key, &q, key_head, 0), rows_of(&m->value, &q, key_head, 0)};
        strip.span = keys_to_visit(s, &strip, aligned, least(aligned + whole, q.queries), &known);
        const uint64_t left = is_rounded(m, q.queries, q.keys) ? attend_rounded(s, &strip) : -1;
        if (left) attend(s, &strip, left);
    }
}
