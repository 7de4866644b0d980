// What attention in fp32 and in integers share: masks, the rows of a batch, and a softmax in progress.

// Scores may pass the shift of their softmax by this much before the sums so far are rescaled.
#define HEADROOM 5.0f

static int all_equal(const float *x, i64 count, float value) {
    ints differs = {0};
    for (i64 i = 0; i < count; i += LANES) differs |= load_some(x + i, count - i, value) != value;
    return sum_lanes(as_floats(differs)) == 0;
}

void mask_panels(const MaskPanels *s, Team *team) {
    i64 panels = ceil_div(s->queries, PANEL);
    EACH_TASK(task, s->outers * s->inners * panels) {
        i64 first = task % panels * PANEL, batch = task / panels, queries = least(PANEL, s->queries - first);
        const float *mask = matrix_at(&s->mask, batch / s->inners, batch % s->inners) + first * s->mask.row;
        float *panel = s->panels + task * s->keys * PANEL;
        fill_panel(panel, mask, queries, s->mask.row, s->keys, s->mask.column);
        Span span = {0, 0, s->keys};
        while (span.end > 1 && all_equal(panel + (span.end - 1) * PANEL, queries, -INFINITY)) span.end--;
        while (span.first + 1 < span.end && all_equal(panel + span.first * PANEL, queries, -INFINITY)) span.first++;
        for (span.clear = span.first; span.clear < span.end && all_equal(panel + span.clear * PANEL, queries, 0);) span.clear++;
        s->spans[task] = span;
    }
}

void place_tokens(const PlaceTokens *s, Team *team) {
    EACH_TASK(task, 1) {
        i64 token = 0;
        for (i64 row = 0; row < s->batches; row++) {
            s->starts[row] = token;
            for (i64 at = 0; at < s->length && s->mask[row * s->length + at] && token < s->tokens; at++, token++)
                s->rows[token] = row, s->positions[token] = at;
        }
        s->starts[s->batches] = token;
        for (; token < s->tokens; token++) s->rows[token] = s->positions[token] = 0;
    }
}

// One row of the batch: its place among the operands' matrices and their rows, and its first group of staged keys.
typedef struct { i64 batch, start, queries, keys, first_group; } Sequence;

// Whatever `starts` holds, a row stays within the tokens.
INLINE Sequence sequence_at(const Memory *m, i64 batch) {
    if (!m->starts) return (Sequence){batch, 0, m->queries, m->keys, batch * m->heads * ceil_div(m->keys, LANES)};
    i64 start = most(least(m->starts[batch], m->tokens), 0), end = most(least(m->starts[batch + 1], m->tokens), start);
    i64 length = least(end - start, m->keys);
    return (Sequence){0, start, length, length, (start / LANES + batch) * m->heads};
}

INLINE float *rows_of(const Strided *x, const Sequence *q, i64 head, i64 first) { return matrix_at(x, q->batch, head) + (q->start + first) * x->row; }

// What a thread has found out about one head's keys and values, which its next tasks will need too.
typedef struct { const float *key, *value; int are_finite; } KnownHead;

// A strip: the vectors of one head's queries that go together. `masks` is the head's first panel of masks.
typedef struct {
    Sequence sequence;
    i64 head, key_head, masks, first, queries;
    const float *key, *value;
    Span span;
} Queries;

// The keys that any of the queries from `first` to `end` sees. Hidden ones are skipped, unless the head holds NaN or Inf,
// which no mask hides in PyTorch.
INLINE Span keys_to_visit(const Attention *s, const Queries *strip, i64 first, i64 end, KnownHead *known) {
    const Memory *m = &s->memory;
    const i64 keys = strip->sequence.keys;
    Span span = {0, keys, keys};
    if (s->mask) {
        Span a = s->spans[strip->masks + first / PANEL], b = s->spans[strip->masks + (end - 1) / PANEL];
        span = (Span){least(a.first, b.first), a.first == b.first ? least(a.clear, b.clear) : 0, least(most(a.end, b.end), keys)};
    }
    if (span.first > 0 || span.end < keys) {
        if (known->key != strip->key || known->value != strip->value) {
            int are_finite = all_finite(strip->key, keys, m->key.row, m->key_size) && all_finite(strip->value, keys, m->value.row, m->value_size);
            *known = (KnownHead){strip->key, strip->value, are_finite};
        }
        if (!known->are_finite) span = (Span){0, 0, keys};
    }
    if (s->causal) span.end = least(span.end, end);
    return span;
}

// The mask of the vector of queries at `query`, for a block of keys. None if it is all zeros.
INLINE const float *mask_of(const Attention *s, const Queries *strip, i64 query, i64 start, i64 keys) {
    if (start >= strip->span.first && start + keys <= strip->span.clear) return 0;
    return s->mask + ((strip->masks + query / PANEL) * s->memory.keys + start) * PANEL + query % PANEL;
}

#define ITSELF(lane, unused) lane
#define LANE_NUMBERS ((ints){EACH_LANE(ITSELF, 0)})

// The scores of one vector of queries against a block of keys lie `stride` apart. They become `unit` times themselves
// plus their mask, and -Inf for the keys that come after their query. The first query is at the key `diagonal`.
// Returns the highest.
OUTLINED floats hide_scores(const Attention *s, float *scores, i64 stride, i64 keys, floats unit, const float *mask, i64 diagonal) {
    const float filled_below = s->filled_below;
    for (i64 k = 0; mask && filled_below > -INFINITY && k < keys; k++)
        store(scores + k * stride, pick(load(mask + k * PANEL) < filled_below, (floats){0}, load(scores + k * stride)));
    for (i64 k = 0; mask && k < keys; k++) store(scores + k * stride, load(scores + k * stride) * unit + load(mask + k * PANEL));
    for (i64 k = most(diagonal + 1, 0); s->causal && k < keys; k++)
        store(scores + k * stride, pick(LANE_NUMBERS < (int32_t)(k - diagonal), splat(-INFINITY), load(scores + k * stride)));
    floats highest[4] = {splat(-INFINITY), splat(-INFINITY), splat(-INFINITY), splat(-INFINITY)};
    for (i64 k = 0; k < keys; k += 4)
        UNROLLED for (int i = 0; i < 4; i++) highest[i] = greater(load(scores + (k + i) * stride), highest[i]);
    return greater(greater(highest[0], highest[1]), greater(highest[2], highest[3]));
}

// A softmax in progress for each lane: the weights so far are e^(score - shift).
typedef struct { floats shift, total; } Softening;

// Makes room for scores up to `highest`, and returns what to take from them.
INLINE floats make_room(Softening *state, floats highest, float *sums, i64 stride, i64 rows) {
    ints moves = highest > state->shift + HEADROOM;
    if (rows && sum_lanes(as_floats(moves)) != 0) {
        floats kept = pick(moves, exp_of_score(state->shift - highest), splat(1));
        state->total *= kept;
        for (i64 row = 0; row < rows; row++) store(sums + row * stride, load(sums + row * stride) * kept);
    }
    state->shift = pick(moves, highest, state->shift);
    return pick(state->shift == -INFINITY, (floats){0}, state->shift);
}

// One vector's sums, which lie `stride` apart and fill whole squares, each divided by its total. Only the `wanted` lanes are written.
// Returns the lanes whose sums are not all finite.
INLINE unsigned write_answers(const Attention *s, const Queries *strip, i64 query, const float *sums, const int stride, floats total, unsigned wanted) {
    const i64 size = s->memory.value_size, out_row = s->out.row;
    float *out = rows_of(&s->out, &strip->sequence, strip->head, query);
    const floats inverse = pick(total == 0, splat(strip->sequence.keys ? s->if_all_hidden : 0), 1 / total);
    floats checks[2] = {total * 0};
    wanted &= (1u << least(LANES, strip->sequence.queries - query)) - 1;
    ROLLED for (i64 k = 0; k < size; k += LANES) {
        floats square[LANES], some[LANES];
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(sums + (k + i) * stride), checks[i % 2] += square[i] * 0, square[i] *= inverse;
        transpose(square);
        if (wanted == (1u << LANES) - 1 && k + LANES <= size) {
            float *row = out + k;
            UNROLLED for (int i = 0; i < LANES; i++, row += out_row) store(row, square[i]);
            continue;
        }
        UNROLLED for (int i = 0; i < LANES; i++) some[i] = square[i];
        ROLLED for (unsigned left = wanted; left; left &= left - 1) store_some(out + __builtin_ctz(left) * out_row + k, some[__builtin_ctz(left)], size - k);
    }
    return (unsigned)sum_lanes(as_floats((checks[0] + checks[1] != 0) & 1 << LANE_NUMBERS)) & wanted;
}
