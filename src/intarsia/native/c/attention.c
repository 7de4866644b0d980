// Tiled attention, in fp32 and in norm-scaled int16.
//
// It is computed transposed, with one query in each lane, so the softmax needs no sums across lanes. Keys go
// in blocks, so scores never leave the cache. The rows of queries, keys and values are contiguous.

// Below these counts, rounding the keys and values takes longer than it saves.
#define LEAST_INT16_QUERIES 48
#define LEAST_INT16_KEYS 48
// Scores may pass the shift of their softmax by this much before the sums so far are rescaled.
#define HEADROOM 5.0f
// A key's largest value, and the sum of a block's weights. Their product fits 31 bits, rounding included.
#define VALUE_LIMIT 16383.0f
#define WEIGHTS_LIMIT 130900.0f

static const Scale VALUE_SCALES[MAX_HEAD_SIZE] = {[0 ... MAX_HEAD_SIZE - 1] = {1 / VALUE_LIMIT}};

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

// One row of the batch: its place among the operands' matrices and their rows, and its first staged block.
typedef struct { i64 batch, start, queries, keys, first_block; } Sequence;

// Whatever `starts` holds, a row stays within the tokens.
INLINE Sequence sequence_at(const Memory *m, i64 batch) {
    if (!m->starts) return (Sequence){batch, 0, m->queries, m->keys, batch * m->heads * ceil_div(m->keys, KEY_BLOCK)};
    i64 start = most(least(m->starts[batch], m->tokens), 0), end = most(least(m->starts[batch + 1], m->tokens), start);
    i64 length = least(end - start, m->keys);
    return (Sequence){0, start, length, length, (start / KEY_BLOCK + batch) * m->heads};
}

INLINE float *rows_of(const Strided *x, const Sequence *q, i64 head, i64 first) { return matrix_at(x, q->batch, head) + (q->start + first) * x->row; }

INLINE int uses_int16(const Memory *m, i64 queries, i64 keys) { return ROUNDS_ATTENTION && m->words && queries >= LEAST_INT16_QUERIES && keys >= LEAST_INT16_KEYS; }

// The values lie by channel. Each key's values are divided by their peak, which goes into its weights, so a key
// that is hidden leaves no trace. `outside` marks the keys beyond the envelopes, and `any_outside` their block.
typedef struct { int32_t *keys, *values; Scale *key_scales; float *value_peaks, *outside, *any_outside; } StagedBlock;

// From the key `start` to the end of its block.
INLINE StagedBlock staged_block(const Memory *m, const Sequence *q, i64 head, i64 start) {
    i64 block = q->first_block + head * ceil_div(q->keys, KEY_BLOCK) + start / KEY_BLOCK;
    i64 key_words = KEY_BLOCK * input_words(INT16, m->key_size);
    int32_t *words = m->words + block * (key_words + m->value_size * KEY_BLOCK / 2);
    float *steps = m->scales + block * (4 * KEY_BLOCK + 1);
    i64 at = start % KEY_BLOCK;
    return (StagedBlock){words + at * input_words(INT16, m->key_size), words + key_words + at / 2, (Scale *)steps + at,
                         steps + 2 * KEY_BLOCK + at, steps + 3 * KEY_BLOCK + at, steps + 4 * KEY_BLOCK};
}

INLINE Extent extent_of(const float *x, i64 count) {
    floats top = {0}, squares = {0};
    for (i64 i = 0; i < count; i += LANES) {
        floats v = load_some(x + i, count - i, 0);
        top = greater(magnitude(v), top), squares += v * v;
    }
    return (Extent){max_lanes(top), sum_lanes(squares)};
}

void stage_keys(const Memory *m, Team *team) {
    _Alignas(64) float channels[LANES][KEY_BLOCK], factors[KEY_BLOCK];
    i64 blocks = ceil_div(m->keys, KEY_BLOCK), key_words = input_words(INT16, m->key_size);
    if (uses_int16(m, m->queries, m->keys)) EACH_TASK(task, m->batches * m->heads * blocks) {
        i64 start = task % blocks * KEY_BLOCK, head = task / blocks % m->heads;
        const Sequence q = sequence_at(m, task / blocks / m->heads);
        i64 keys = least(KEY_BLOCK, q.keys - start);
        if (keys <= 0 || !uses_int16(m, q.queries, q.keys)) continue;
        const float *key = rows_of(&m->key, &q, head, start), *value = rows_of(&m->value, &q, head, start);
        StagedBlock to = staged_block(m, &q, head, start);
        int any_outside = 0;
        memset(factors, 0, sizeof factors);
        for (i64 k = 0; k < keys; k++) {
            Rounded rounded = stage_input(INT16, key + k * m->key.row, m->key_size, to.keys + k * key_words);
            Extent values = extent_of(value + k * m->value.row, m->value_size);
            // The peak goes into the weights, which must not underflow then.
            int is_faint = values.peak < 0x1p-64f;
            int outside = lies_outside(rounded.extent, m->key_envelope) || lies_outside(values, m->value_envelope) || (is_faint && values.peak > 0);
            to.key_scales[k] = rounded.scale, to.outside[k] = outside, any_outside |= outside;
            to.value_peaks[k] = isnan(values.squares) ? NAN : values.peak;
            factors[k] = is_faint ? 0 : VALUE_LIMIT / values.peak;
        }
        *to.any_outside = any_outside;
        for (i64 channel = 0; channel < m->value_size; channel += LANES) {
            for (i64 k = 0; k < 2 * input_words(INT16, keys); k += LANES) {
                floats square[LANES];
                UNROLLED for (int i = 0; i < LANES; i++)
                    square[i] = load_some(value + least(k + i, keys - 1) * m->value.row + channel, m->value_size - channel, 0);
                transpose(square);
                UNROLLED for (int i = 0; i < LANES; i++) store(channels[i] + k, square[i] * load(factors + k));
            }
            for (i64 i = channel; i < least(channel + LANES, m->value_size); i++)
                for (i64 k = 0; k < keys; k += 2 * LANES)
                    store(to.values + (i * KEY_BLOCK + k) / 2, (floats)rounded_pairs(load(channels[i - channel] + k), load(channels[i - channel] + k + LANES)));
        }
    }
}

// A softmax in progress for each lane: the weights so far are e^(score - shift).
typedef struct { floats shift[VECTORS], total[VECTORS]; } Softening;

// Turns a block of scores into weights. Times `value_peaks`, if given, they become a panel of int16, with its steps before it.
INLINE void soften(Softening *state, float *scores, const float *mask, i64 keys, float *sums, i64 sum_rows, const float *value_peaks, const int vectors) {
    floats highest[VECTORS], shift[VECTORS], added[VECTORS], scaled[VECTORS], largest[VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) highest[j] = splat(-INFINITY), added[j] = scaled[j] = largest[j] = (floats){0};
    for (i64 at = 0; at < keys * PANEL; at += PANEL)
        UNROLLED for (int j = 0; j < vectors; j++) {
            floats score = load(scores + at + j * LANES);
            if (mask) store(scores + at + j * LANES, score += load(mask + at + j * LANES));
            highest[j] = greater(score, highest[j]);
        }
    UNROLLED for (int j = 0; j < vectors; j++) {
        ints moves = highest[j] > state->shift[j] + HEADROOM;
        if (sum_lanes(as_floats(moves)) != 0) {
            floats kept = pick(moves, exp_of_score(state->shift[j] - highest[j]), splat(1));
            state->shift[j] = pick(moves, highest[j], state->shift[j]), state->total[j] *= kept;
            for (i64 row = 0; row < sum_rows; row++) store(sums + row * PANEL + j * LANES, load(sums + row * PANEL + j * LANES) * kept);
        }
        shift[j] = pick(state->shift[j] == -INFINITY, (floats){0}, state->shift[j]);
    }
    for (i64 k = 0; k < keys; k++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            floats score = load(scores + k * PANEL + j * LANES) - shift[j];
            floats weight = value_peaks ? rough_exp_of_score(score) : exp_of_score(score);
            added[j] += weight;
            if (value_peaks) weight *= value_peaks[k], scaled[j] += weight, largest[j] = greater(weight, largest[j]);
            store(scores + k * PANEL + j * LANES, weight);
        }
    UNROLLED for (int j = 0; j < vectors; j++) state->total[j] += added[j];
    if (!value_peaks) return;
    floats factor[VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) {
        floats step = greater(largest[j] * (1 / ELEMENT_LIMIT), scaled[j] * (1 / WEIGHTS_LIMIT)) + 0x1p-120f;
        // The largest weight becomes a whole number, since equal weights would all round the same way.
        step = greater(largest[j] / (largest[j] / step - 0.5f + ROUNDER - ROUNDER), step);
        store(scores - PANEL + j * LANES, step);
        factor[j] = 1 / step;
    }
    i64 words = input_words(INT16, keys);
    memset(scores + keys * PANEL, 0, 4 * PANEL * (2 * words - keys));
    for (i64 word = 0; word < words; word++)
        UNROLLED for (int j = 0; j < vectors; j++) {
            const float *low = scores + (word + word / LANES * LANES) * PANEL + j * LANES;
            store(scores + word * PANEL + j * LANES, (floats)rounded_pairs(load(low) * factor[j], load(low + LANES * PANEL) * factor[j]));
        }
}

// The reverse of `fill_panel`, for the `wanted` lanes, each divided by its total.
static void write_answers(float *out, i64 out_row, const float *sums, const floats *total, i64 queries, i64 size, uint64_t wanted, float if_all_hidden) {
    for (i64 lane = 0; lane < queries; lane += LANES) {
        floats inverse = pick(total[lane / LANES] == 0, splat(if_all_hidden), 1 / total[lane / LANES]);
        for (i64 k = 0; k < size; k += LANES) {
            floats square[LANES];
            UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(sums + least(k + i, size - 1) * PANEL + lane) * inverse;
            transpose(square);
            for (i64 i = 0; i < least(LANES, queries - lane); i++)
                if (wanted >> (lane + i) & 1) store_some(out + (lane + i) * out_row + k, square[i], size - k);
        }
    }
}

// What a thread has found out about one head's keys and values, which its next panels will need too.
typedef struct { const float *key, *value; int are_finite; } KnownHead;

// Hidden keys are skipped, unless the head holds NaN or Inf, which no mask hides in PyTorch.
static Span keys_to_visit(const Memory *m, const float *key, const float *value, i64 keys, Span span, KnownHead *known) {
    span.end = least(span.end, keys);
    if (span.first == 0 && span.end == keys) return span;
    if (known->key != key || known->value != value)
        *known = (KnownHead){key, value, all_finite(key, keys, m->key.row, m->key_size) && all_finite(value, keys, m->value.row, m->value_size)};
    return known->are_finite ? span : (Span){0, 0, keys};
}

static void clear_filled_scores(float *scores, const float *mask, float filled_below, i64 keys, i64 vectors) {
    for (i64 k = 0; k < keys; k++)
        for (i64 at = k * PANEL; at < k * PANEL + vectors * LANES; at += LANES)
            store(scores + at, pick(load(mask + at) < filled_below, (floats){0}, load(scores + at)));
}

// A query that sees a key outside the envelopes gets NaN for it. No score makes up for a mask below -1e30.
static void spoil_scores(float *scores, const float *mask, const float *outside, i64 keys, i64 vectors) {
    for (i64 k = 0; k < keys; k++)
        for (i64 at = k * PANEL; outside[k] && at < k * PANEL + vectors * LANES; at += LANES)
            store(scores + at, mask ? pick(load(mask + at) < -1e30f, load(scores + at), splat(NAN)) : splat(NAN));
}

// One panel of queries, of which the `wanted` are written. Returns those for which int16 gave NaN or Inf.
static uint64_t attend(const Attention *s, const Sequence *q, i64 head, i64 panel, int int16, uint64_t wanted, KnownHead *known) {
    const Memory *m = &s->memory;
    _Alignas(64) float query[MAX_HEAD_SIZE * PANEL], block[(1 + KEY_BLOCK + ROWS) * PANEL], sums[(MAX_HEAD_SIZE + ROWS) * PANEL];
    float *scores = block + PANEL;
    i64 first = panel * PANEL, queries = least(PANEL, q->queries - first), vectors = ceil_div(queries, LANES);
    i64 key_head = head / s->heads_per_key, key_words = input_words(INT16, m->key_size);
    const float *key = rows_of(&m->key, q, key_head, 0), *value = rows_of(&m->value, q, key_head, 0);
    const float *rows = rows_of(&s->query, q, head, first);
    if (int16) pack_block(INT16, rows, queries, s->query.row, m->key_size, &m->query_envelope, memset(query, 0, 4 * PANEL));
    else fill_panel(query, rows, queries, s->query.row, m->key_size, 1);
    for (i64 k = 0; k < (int16 ? 1 : m->key_size); k++)
        for (i64 j = 0; j < vectors; j++) store(query + k * PANEL + j * LANES, load(query + k * PANEL + j * LANES) * (float)s->scale);
    i64 mask_panel = q->batch * s->mask_batch + head * s->mask_head + panel;
    Span span = s->mask ? keys_to_visit(m, key, value, q->keys, s->spans[mask_panel], known) : (Span){0, q->keys, q->keys};
    if (s->causal) span.end = least(span.end, first + queries);
    Softening state;
    for (int j = 0; j < VECTORS; j++) state.shift[j] = splat(-INFINITY), state.total[j] = (floats){0};
    // Staged values pair the keys within runs of two vectors.
    i64 begin = span.first / (2 * LANES) * (2 * LANES);
    if (begin >= span.end) memset(sums, 0, sizeof sums);
    for (i64 start = begin; start < span.end; start += KEY_BLOCK - start % KEY_BLOCK) {
        i64 keys = least(KEY_BLOCK - start % KEY_BLOCK, span.end - start), is_later = start > begin;
        StagedBlock staged = int16 ? staged_block(m, q, key_head, start) : (StagedBlock){0};
        Pass scoring = {staged.keys, staged.key_scales, 0, (int32_t *)query, ZEROS, scores, key_words, key_words, 0, PANEL, (char *)staged.values, 8};
        if (int16) multiply(&scoring, keys, queries, INT16);
        else product(scores, key + start * m->key.row, m->key.row, 1, query, keys, m->key_size, vectors, 0);
        const float *mask = start < span.first || start + keys > span.clear ? s->mask + (mask_panel * m->keys + start) * PANEL : 0;
        if (int16 && *staged.any_outside) spoil_scores(scores, mask, staged.outside, keys, vectors);
        if (mask && s->filled_below > -INFINITY) clear_filled_scores(scores, mask, s->filled_below, keys, vectors);
        for (i64 k = most(first + 1 - start, 0); s->causal && k < keys; k++)
            for (i64 lane = 0; lane < start + k - first; lane++) scores[k * PANEL + lane] = -INFINITY;
        EACH_CONSTANT(v, 1, VECTORS, if (v == vectors) soften(&state, scores, mask, keys, sums, is_later * m->value_size, staged.value_peaks, v));
        Pass mixing = {staged.values, VALUE_SCALES, 0, (int32_t *)block, is_later ? sums : ZEROS, sums,
                       KEY_BLOCK / 2, input_words(INT16, keys), is_later * PANEL, PANEL, (char *)(staged.values + m->value_size * KEY_BLOCK / 2), 24};
        if (int16) multiply(&mixing, m->value_size, queries, INT16);
        else product(sums, value + start * m->value.row, 1, m->value.row, scores, m->value_size, keys, vectors, is_later);
    }
    float *out = rows_of(&s->out, q, head, first);
    write_answers(out, s->out.row, sums, state.total, queries, m->value_size, wanted, q->keys ? s->if_all_hidden : 0);
    uint64_t spoiled = 0;
    if (int16 && !all_finite(sums, m->value_size, PANEL, queries))
        for (i64 lane = 0; lane < queries; lane++) spoiled |= (uint64_t)!all_finite(out + lane * s->out.row, 1, 0, m->value_size) << lane;
    return spoiled;
}

void attention(const Attention *s, Team *team) {
    const Memory *m = &s->memory;
    i64 panels = ceil_div(m->queries, PANEL), heads = m->heads * s->heads_per_key;
    KnownHead known = {0};
    EACH_TASK(task, m->batches * heads * panels) {
        i64 panel = task % panels, head = task / panels % heads;
        const Sequence q = sequence_at(m, task / panels / heads);
        if (panel * PANEL >= q.queries) continue;
        uint64_t spoiled = attend(s, &q, head, panel, uses_int16(m, q.queries, q.keys), -1, &known);
        if (spoiled) attend(s, &q, head, panel, 0, spoiled, &known);
    }
}
