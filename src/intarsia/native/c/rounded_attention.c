// Attention in integers: both products in norm-scaled int16, or in bytes.
//
// Each query, each key and each key's values have a scale of their own, so a key that is hidden leaves no trace.
// A query whose answer comes out as NaN or Inf is left to fp32.

// Below these counts, rounding the keys and values takes longer than it saves.
#define LEAST_ROUNDED 48
// A tile is narrower than a linear layer's, so that a block of scores and the keys share the L1 cache.
#define STRIP_VECTORS 2
#define STRIP_ROWS (LANES == 16 ? 8 : 4)
#define ROUNDED_BLOCK 128
// Five rows in eight keep the multipliers and the adders equally busy.
#define IS_CROSSED(format, row) (CROSSES && (format) == INT16 && 8 * (row) < 5 * STRIP_ROWS)
// A key's largest value in int16, and the sum of a block's weights. Their product fits 31 bits, rounding included.
#define VALUE_LIMIT 12287.0f
#define SUM_LIMIT 174600.0f
// Crossed products add a value to its partner in 16 bits.
#define ROW_LIMIT (CROSSES ? 16380.0f : ELEMENT_LIMIT)
#define WEIGHT_LIMIT (CROSSES ? ELEMENT_LIMIT - VALUE_LIMIT : ELEMENT_LIMIT)
#define LOG2_E 1.44269504f

INLINE int is_rounded(const Memory *m, i64 queries, i64 keys) {
    return ROUNDS_ATTENTION && m->format != FP32 && queries >= LEAST_ROUNDED && keys >= LEAST_ROUNDED;
}

INLINE i64 per_word(i64 format) { return format == INT8 ? 4 : 2; }
// Without VNNI, bytes gain only while their sums fit 16 bits, which those of the second product don't.
INLINE i64 mixing_format(i64 format) { return BYTE_PAIRS_SATURATE ? INT16 : format; }
// A tile takes two words at a time.
INLINE i64 row_words(i64 format, i64 size) { return format == INT8 ? (size + 7) / 8 * 2 : (size + 3) / 4 * 2; }

// A word of four bytes in each lane. A smaller rounder leaves its integer in the second byte, which saves a shift.
INLINE ints rounded_bytes(const floats x[4], const floats factors[4], const float offset) {
    ints halves[2];
    UNROLLED for (int i = 0; i < 2; i++)
        halves[i] = ((ints)(x[2 * i] * factors[2 * i] + (ROUNDER + offset)) & 0xff) | ((ints)(x[2 * i + 1] * factors[2 * i + 1] + (ROUNDER / 256 + 0.5f + offset)) & ~0xff);
    return (halves[0] & 0xffff) | halves[1] << 16;
}

// The same for weights. Many are under half a step, and would all vanish if they all had the same threshold.
INLINE ints dithered_bytes(const floats x[4], floats factor, i64 word) {
#define THRESHOLD(n, unused) ROUNDER / 256 + (n % 4 * (LANES / 4) + n / 4 + 0.5f) / LANES
    static const float THRESHOLDS[LANES] = {EACH_LANE(THRESHOLD, 0)};
#undef THRESHOLD
    ints b[4];
    UNROLLED for (int i = 0; i < 4; i++) b[i] = (ints)(x[i] * factor + THRESHOLDS[(4 * word & (LANES - 1)) + i]);
    return (b[0] >> 8 & 0xff) | (b[1] & 0xff00) | (b[2] << 8 & 0xff0000) | (b[3] << 16 & ~0xffffff);
}

INLINE ints are_outside(floats peak, floats squares, Envelope e) { return (squares > (float)e.squares) | (peak * peak > (float)e.share * squares); }

// Winograd's inner product takes two words in one multiplication: (a0 + b1)(a1 + b0) is a0 b0 + a1 b1, but for a0 a1 and b0 b1.
// This gives minus the sum of those for one operand, whose words lie `step` apart.
INLINE ints crossed_origins(const void *words, i64 step, i64 count) {
    ints sums[2] = {0};
    const int32_t *at = words;
    for (; count >= 4; count -= 4, at += 4 * step)
        UNROLLED for (int i = 0; i < 2; i++) sums[i] = add_pair_products(sums[i], (ints)load(at + 2 * i * step), (ints)load(at + (2 * i + 1) * step));
    return -(count ? add_pair_products(sums[0], (ints)load(at), (ints)load(at + step)) : sums[0]) - sums[1];
}

// ---- Staging.

// What is wrong with a key. A query that sees one that is OUTSIDE the envelopes is left to fp32, and so is any that comes near an IRREGULAR one.
enum { OUTSIDE = 1, IRREGULAR = 2 };

// One head, for a whole number of vectors of keys. Keys lie as [vector][word][lane], and values as [word][channel].
// A key's products start from its `origin`. Its values are divided by their peak, which goes into its weights.
typedef struct { int32_t *keys, *values, *origins, *faults; float *steps, *peaks; i64 key_words, channels; } StagedHead;

INLINE StagedHead staged_head(const Memory *m, const Sequence *q, i64 head) {
    const i64 groups = ceil_div(q->keys, LANES), keys = groups * LANES;
    const i64 key_words = row_words(m->format, m->key_size), channels = ceil_div(m->value_size, LANES) * LANES;
    const i64 value_words = channels / per_word(mixing_format(m->format));
    int32_t *words = m->words + (q->first_group + head * groups) * LANES * (4 + key_words + value_words);
    return (StagedHead){words + 4 * keys, words + (4 + key_words) * keys, words, words + keys, (float *)words + 2 * keys, (float *)words + 3 * keys, key_words, channels};
}

// Rows past the last repeat it.
INLINE void load_square(floats square[LANES], const float *x, i64 rows, i64 x_row, i64 count) {
    if (rows >= LANES && count >= LANES) UNROLLED for (int i = 0; i < LANES; i++) square[i] = load(x + i * x_row);
    else {
        floats some[LANES];
        ROLLED for (i64 i = 0; i < LANES; i++) some[i] = load_some(x + least(i, rows - 1) * x_row, count, 0);
        UNROLLED for (int i = 0; i < LANES; i++) square[i] = some[i];
    }
}

typedef struct { floats step; ints outside; } RoundedRows;

// Rounds a row into each lane. Queries are multiplied by their `sign`, and their bytes are unsigned. Keys have a sign of 0.
OUTLINED RoundedRows round_rows(const float *x, i64 rows, i64 x_row, i64 size, i64 format, Envelope envelope, float sign, int32_t *words) {
    floats channels[MAX_HEAD_SIZE + LANES], squares[2] = {0};
    ints tops[2] = {0};
    const i64 count = row_words(format, size);
    for (i64 at = 0; at < size; at += LANES) {
        floats square[LANES];
        load_square(square, x + at, rows, x_row, size - at);
        transpose(square);
        UNROLLED for (int i = 0; i < LANES; i++) {
            channels[at + i] = square[i];
            squares[i % 2] += square[i] * square[i], tops[i % 2] = greater_bits(tops[i % 2], (ints)magnitude(square[i]));
        }
    }
    for (i64 at = size; at < count * per_word(format); at++) channels[at] = (floats){0};
    floats peak = (floats)greater_bits(tops[0], tops[1]), total = squares[0] + squares[1];
    const ints outside = are_outside(peak, total, envelope);
    const int in_halves = format == INT8 && BYTE_PAIRS_SATURATE;
    if (in_halves) {
        floats halves[2] = {0};
        for (i64 at = 0; at < size; at += 4)
            UNROLLED for (int half = 0; half < 2; half++) {
                const floats a = channels[at + 2 * half], b = channels[at + 2 * half + 1];
                halves[half] += a * a + b * b;
                // Two neighbouring products are added in 16 bits, and may reach 255 * 128.
                if (!sign) peak = (floats)greater_bits((ints)peak, (ints)(magnitude(a) + magnitude(b)));
            }
        total = greater(halves[0], halves[1]);
    }
    floats step = peak * (format == INT8 ? 1 / 126.99f : 1 / ROW_LIMIT);
    if (format == INT16 || in_halves) {
        floats norm;
        UNROLLED for (int i = 0; i < LANES; i++) norm[i] = sqrtf(total[i]);
        // Where the squares have left the range of fp32, the peak bounds the norm.
        norm = pick((peak > 0x1p-50f) & (peak < 0x1p50f), norm, peak * sqrtf(size));
        // Each half of a word has a sum of 16 bits, so its norm stays under sqrt(2^15), rounding included.
        step = greater(norm * (in_halves ? 1 / (181 - 0.51f * sqrtf(2 * count)) : 1 / NORM_LIMIT), step);
    }
    step = pick(peak == 0, splat(0x1p-100f), step);
    const floats factor = (sign ? sign : 1) / step;
    if (format == INT16) for (i64 word = 0; word < count; word++) store(words + word * LANES, (floats)rounded_pairs(channels[2 * word] * factor, channels[2 * word + 1] * factor));
    else for (i64 word = 0; word < count; word++) store(words + word * LANES, (floats)rounded_bytes(channels + 4 * word, (floats[]){factor, factor, factor, factor}, sign ? 128 : 0));
    return (RoundedRows){pick((peak <= 0x1p104f) & ((peak >= 0x1p-104f) | (peak == 0)), step, splat(NAN)), outside};
}

// Each vector's largest lane, or else its sum, in the lane of its number.
INLINE floats fold_square(floats square[LANES], const int adds) {
#define STEP(distance)                                                                      \
    UNROLLED for (int i = 0; i < (distance); i++) {                                         \
        floats a = SHUFFLE(square[i], square[i + (distance)], UPPER, distance);             \
        floats b = SHUFFLE(square[i], square[i + (distance)], LOWER, distance);             \
        square[i] = adds ? a + b : (floats)greater_bits((ints)a, (ints)b);                  \
    }
    if (LANES > 8) { STEP(8 % LANES) }
    if (LANES > 4) { STEP(4 % LANES) }
    STEP(2)
    STEP(1)
#undef STEP
    return square[0];
}

// One vector of keys' values, from the key `start`. Returns their faults.
static ints round_values(const Memory *m, const float *x, i64 rows, const StagedHead *to, i64 start) {
    const i64 format = mixing_format(m->format), channels = to->channels, size = m->value_size;
    floats tops[LANES] = {0}, squares[LANES] = {0}, copies[MAX_HEAD_SIZE / LANES][LANES];
    ROLLED for (i64 at = 0; at < channels / LANES; at++) {
        floats square[LANES];
        load_square(square, x + at * LANES, rows, m->value.row, size - at * LANES);
        UNROLLED for (int k = 0; k < LANES; k++) copies[at][k] = square[k], squares[k] += square[k] * square[k];
    }
    const floats total = fold_square(squares, 1);
    ROLLED for (i64 at = 0; at < channels / LANES; at++)
        UNROLLED for (int k = 0; k < LANES; k++) tops[k] = (floats)greater_bits((ints)tops[k], (ints)magnitude(copies[at][k]));
    const floats peak = fold_square(tops, 0);
    // The peak goes into the weights, which must not underflow then.
    const ints is_faint = peak < 0x1p-64f, outside = are_outside(peak, total, m->value_envelope) | (is_faint & (peak > 0));
    _Alignas(64) float factors[LANES];
    store(factors, pick(is_faint, (floats){0}, (format == INT8 ? 127 : VALUE_LIMIT) / peak));
    store(to->peaks + start, peak);
    int32_t *words = to->values + start / per_word(format) * channels;
    ROLLED for (i64 at = 0; at < channels / LANES; at++, words += LANES) {
        const floats *v = copies[at];
        const float *f = factors;
        if (format == INT16) UNROLLED for (int k = 0; k < LANES; k += 2) store(words + k / 2 * channels, (floats)rounded_pairs(v[k] * f[k], v[k + 1] * f[k + 1]));
        else UNROLLED for (int k = 0; k < LANES; k += 4)
            store(words + k / 4 * channels, (floats)rounded_bytes(v + k, (floats[]){splat(f[k]), splat(f[k + 1]), splat(f[k + 2]), splat(f[k + 3])}, 0));
    }
    return (outside & OUTSIDE) | (~(peak < INFINITY) & IRREGULAR);
}

void stage_keys(const Memory *m, Team *team) {
    if (!is_rounded(m, m->queries, m->keys)) return;
    const i64 format = m->format, heads = m->batches * m->heads;
    const i64 share = LANES * least(ceil_div(heads * ceil_div(m->keys, LANES), 4 * team->threads), 16), parts = ceil_div(m->keys, most(share, 1));
    EACH_TASK(task, heads * parts) {
        const Sequence q = sequence_at(m, task / parts / m->heads);
        const i64 first = task % parts * share, head = task / parts % m->heads;
        if (first >= q.keys || !is_rounded(m, q.queries, q.keys)) continue;
        const float *key = rows_of(&m->key, &q, head, 0), *value = rows_of(&m->value, &q, head, 0);
        const StagedHead to = staged_head(m, &q, head);
        for (i64 start = first; start < least(first + share, q.keys); start += LANES) {
            int32_t *words = to.keys + start * to.key_words;
            RoundedRows keys = round_rows(key + start * m->key.row, q.keys - start, m->key.row, m->key_size, format, m->key_envelope, 0, words);
            ints faults = round_values(m, value + start * m->value.row, q.keys - start, &to, start), origins = {0};
            // For bytes, the origin takes out the 128 that a query's are counted from.
            for (i64 word = 0; format == INT8 && word < to.key_words; word++)
                origins = add_short_byte_products(origins, (int32_t)0x80808080 - (ints){0}, (ints)load(words + word * LANES));
            store(to.origins + start, (floats)(CROSSES && format == INT16 ? crossed_origins(words, LANES, to.key_words) : negated_short_sums(origins)));
            store(to.steps + start, keys.step), store(to.faults + start, (floats)(faults | (keys.outside & OUTSIDE)));
        }
    }
}

// ---- The products, in which each vector of queries has memory of its own.

// Scores become weights, and then words, in place. Their spare rows keep the vectors in different sets of the cache.
typedef struct {
    floats scores[ROUNDED_BLOCK + 4], sums[MAX_HEAD_SIZE];
    ints query[MAX_HEAD_SIZE / 2];
    ints query_origins, weight_origins;
    floats unit, highest, step;
    Softening softening;
} QueryLanes;

// A word of each row meets the same word of each vector, which lie in successive `QueryLanes`.
INLINE void add_tile(ints counts[STRIP_ROWS][STRIP_VECTORS], const int32_t *rows, i64 rows_step, const ints *panel, i64 words, const int vectors,
                     const int format, const int is_short) {
    const ints *end = panel + words;
    ROLLED do {
        ints own[2][STRIP_VECTORS];
        UNROLLED for (int turn = 0; turn < 2; turn++) {
            UNROLLED for (int j = 0; j < vectors; j++) own[turn][j] = *(const ints *)((const char *)(panel + turn) + j * sizeof(QueryLanes));
            UNROLLED for (int i = 0; i < STRIP_ROWS; i++) {
                const ints word = rows[turn * rows_step + i] - (ints){0}, before = rows[i] - (ints){0};
                const int is_crossed = IS_CROSSED(format, i);
                UNROLLED for (int j = 0; j < vectors; j++) {
                    if (is_crossed && turn) counts[i][j] = add_pair_products(counts[i][j], (ints)((shorts)before + (shorts)own[1][j]), (ints)((shorts)word + (shorts)own[0][j]));
                    else if (format == INT8) counts[i][j] = is_short ? add_short_byte_products(counts[i][j], own[turn][j], word) : add_byte_products(counts[i][j], own[turn][j], word);
                    else if (!is_crossed) counts[i][j] = add_pair_products(counts[i][j], own[turn][j], word);
                }
            }
        }
        panel += 2, rows += 2 * rows_step;
    } while (panel < end);
}

// A block's scores in each lane's `unit`, and the highest. Those that fill the last tile are -Inf.
INLINE void score_block(QueryLanes *lanes, const StagedHead *head, i64 start, i64 keys, const int vectors, const int format) {
    static const float ENDING[2 * STRIP_ROWS] = {[STRIP_ROWS ... 2 * STRIP_ROWS - 1] = -INFINITY};
    const StagedHead h = *head;
    floats highest[STRIP_VECTORS];
    UNROLLED for (int j = 0; j < vectors; j++) highest[j] = splat(-INFINITY);
    for (i64 k = 0; k < keys; k += STRIP_ROWS) {
        const i64 key = start + k, lane = key & (LANES - 1);
        const float *ending = ENDING + most(k + STRIP_ROWS - keys, 0);
        ints counts[STRIP_ROWS][STRIP_VECTORS];
        UNROLLED for (int i = 0; i < STRIP_ROWS; i++)
            UNROLLED for (int j = 0; j < vectors; j++)
                counts[i][j] = format == INT8 ? h.origins[key + i] - (ints){0} : IS_CROSSED(format, i) ? h.origins[key + i] + lanes[j].query_origins : (ints){0};
        add_tile(counts, h.keys + (key - lane) * h.key_words + lane, LANES, lanes->query, h.key_words, vectors, format, 1);
        UNROLLED for (int i = 0; i < STRIP_ROWS; i++)
            UNROLLED for (int j = 0; j < vectors; j++) {
                floats score = as_floats(format == INT8 ? joined_short_sums(counts[i][j]) : counts[i][j]) * h.steps[key + i] + ending[i];
                lanes[j].scores[k + i] = score, highest[j] = greater(score, highest[j]);
            }
    }
    UNROLLED for (int j = 0; j < vectors; j++) lanes[j].highest = highest[j];
}

INLINE void mix_block(QueryLanes *lanes, const StagedHead *head, i64 start, i64 words, i64 size, const int vectors, const int format) {
    const i64 channels = head->channels;
    const int32_t *values = head->values + start / per_word(format) * channels;
    const int crosses = CROSSES && format == INT16;
    _Alignas(64) int32_t origins[MAX_HEAD_SIZE];
    for (i64 at = 0; crosses && at < channels; at += LANES) store(origins + at, (floats)crossed_origins(values + at, channels, words));
    for (i64 j = 0; crosses && j < vectors; j++) lanes[j].weight_origins = crossed_origins(lanes[j].scores, LANES, words);
    for (i64 at = 0; at < size; at += STRIP_ROWS) {
        ints counts[STRIP_ROWS][STRIP_VECTORS];
        UNROLLED for (int i = 0; i < STRIP_ROWS; i++) UNROLLED for (int j = 0; j < vectors; j++) counts[i][j] = IS_CROSSED(format, i) ? origins[at + i] + lanes[j].weight_origins : (ints){0};
        add_tile(counts, values + at, channels, (const ints *)lanes->scores, words, vectors, format, 0);
        UNROLLED for (int j = 0; j < vectors; j++) {
            const floats step = lanes[j].step;
            UNROLLED for (int i = 0; i < STRIP_ROWS; i++) lanes[j].sums[at + i] += as_floats(counts[i][j]) * step;
        }
    }
}

// Turns one vector's scores into weights of at most 1, times their keys' peaks. `carry` is what the highest score is worth in the softmax.
// Returns the factor that rounds them.
INLINE floats weigh_block(QueryLanes *own, const float *peaks, i64 keys, floats unit, floats carry, const int format) {
    floats offset = pick(own->highest == -INFINITY, (floats){0}, own->highest), added = {0}, scaled[2] = {0};
    const floats gain = unit * LOG2_E;
    // An offset is too coarse once it is scaled, if it is as large as a mask.
    const ints is_large = magnitude(offset * gain) > 256;
    if (sum_lanes(as_floats(is_large)) != 0) for (i64 k = 0; k < keys; k++) own->scores[k] -= pick(is_large, offset, (floats){0});
    offset = pick(is_large, (floats){0}, offset * gain);
    ints largest = {0};
    ROLLED for (i64 k = 0; k < keys; k += 4) {
        floats plain[4], w[4];
        UNROLLED for (int i = 0; i < 4; i++) plain[i] = rough_power_of_two(own->scores[k + i] * gain - offset, format == INT8 ? 2 : 3);
        UNROLLED for (int i = 0; i < 4; i++) own->scores[k + i] = w[i] = plain[i] * peaks[k + i];
        added += (plain[0] + plain[1]) + (plain[2] + plain[3]);
        if (format == INT16) UNROLLED for (int i = 0; i < 2; i++) scaled[i] += w[2 * i] + w[2 * i + 1];
        largest = greater_bits(largest, greater_bits(greater_bits((ints)w[0], (ints)w[1]), greater_bits((ints)w[2], (ints)w[3])));
    }
    floats top = (floats)largest, step = top * (format == INT8 ? 1.0f / 255 : 1 / WEIGHT_LIMIT) + 0x1p-120f;
    if (format == INT16) {
        // The largest weight becomes a whole number, since equal weights would all round the same way.
        step = greater((scaled[0] + scaled[1]) * (1 / SUM_LIMIT), step);
        step = greater(top / (top / step - 0.5f + ROUNDER - ROUNDER), step);
    }
    own->softening.total += added * carry;
    own->step = step * (format == INT8 ? 1.0f / 127 : 1 / VALUE_LIMIT) * carry;
    return 1 / step;
}

// A query that sees a key outside the envelopes gets NaN for it. No score makes up for a mask below -1e30.
static void spoil_scores(floats *scores, const float *mask, const int32_t *faults, i64 keys) {
    for (i64 k = 0; k < keys; k++)
        if (faults[k]) scores[k] = mask ? pick(load(mask + k * PANEL) < -1e30f, scores[k], splat(NAN)) : splat(NAN);
}

// Returns the queries that are left to fp32.
INLINE uint64_t attend_in(const Attention *s, const Queries *strip, const int format) {
    const Memory *m = &s->memory;
    const int mixing = mixing_format(format);
    const i64 vectors = ceil_div(strip->queries, LANES), begin = strip->span.first / LANES * LANES, end = strip->span.end;
    const StagedHead head = staged_head(m, &strip->sequence, strip->key_head);
    _Alignas(64) QueryLanes lanes[STRIP_VECTORS];
    for (i64 j = 0; j < vectors; j++) {
        RoundedRows rows = round_rows(rows_of(&s->query, &strip->sequence, strip->head, strip->first + j * LANES), strip->queries - j * LANES, s->query.row,
                                      m->key_size, format, m->query_envelope, s->scale < 0 ? -1 : 1, (int32_t *)lanes[j].query);
        lanes[j].unit = pick(rows.outside, splat(NAN), rows.step * fabsf((float)s->scale));
        if (CROSSES && format == INT16) lanes[j].query_origins = crossed_origins(lanes[j].query, LANES, head.key_words);
        lanes[j].softening = (Softening){splat(-INFINITY)};
        memset(lanes[j].sums, 0, head.channels * sizeof(floats));
    }
    for (i64 start = begin; start < end; start += ROUNDED_BLOCK) {
        const i64 keys = least(ROUNDED_BLOCK, end - start), words = row_words(mixing, keys);
        ints faults = {0};
        for (i64 k = 0; k < keys; k += LANES) faults = greater_bits(faults, (ints)load(head.faults + start + k));
        const int worst = max_lanes(as_floats(faults));
        if (worst >= IRREGULAR) return -1;
        EACH_CONSTANT(v, 1, STRIP_VECTORS, if (v == vectors) score_block(lanes, &head, start, keys, v, format));
        floats factors[STRIP_VECTORS];
        for (i64 j = 0, at = strip->first; j < vectors; j++, at += LANES) {
            QueryLanes *own = lanes + j;
            const float *mask = mask_of(s, strip, at, start, keys);
            if (worst) spoil_scores(own->scores, mask, head.faults + start, keys);
            if (mask || (s->causal && start + keys > at + 1)) own->highest = hide_scores(s, (float *)own->scores, LANES, keys, own->unit, mask, at - start);
            const floats unit = mask ? splat(1) : own->unit, highest = pick(own->highest == -INFINITY, own->highest, own->highest * unit);
            const floats shift = make_room(&own->softening, highest, (float *)own->sums, LANES, start > begin ? m->value_size : 0);
            factors[j] = weigh_block(own, head.peaks + start, keys, unit, exp_of_score(highest - shift), mixing);
        }
        for (i64 j = 0; j < vectors; j++) {
            floats *weights = lanes[j].scores;
            for (i64 k = (keys + 3) / 4 * 4; k < words * per_word(mixing); k++) weights[k] = (floats){0};
            for (i64 word = 0; word < words; word++)
                weights[word] = (floats)(mixing == INT8 ? dithered_bytes(weights + 4 * word, factors[j], word)
                                                        : rounded_pairs(weights[2 * word] * factors[j], weights[2 * word + 1] * factors[j]));
        }
        EACH_CONSTANT(v, 1, STRIP_VECTORS, if (v == vectors) mix_block(lanes, &head, start, words, m->value_size, v, mixing));
    }
    uint64_t left = 0;
    for (i64 j = 0; j < vectors; j++)
        left |= (uint64_t)write_answers(s, strip, strip->first + j * LANES, (float *)lanes[j].sums, LANES, lanes[j].softening.total, -1) << j * LANES;
    return left;
}

OUTLINED uint64_t attend_rounded(const Attention *s, const Queries *strip) {
    return ATTENDS_IN_BYTES && s->memory.format == INT8 ? attend_in(s, strip, INT8) : attend_in(s, strip, INT16);
}
