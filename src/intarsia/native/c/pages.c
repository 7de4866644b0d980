// Attention over a cache in pages, in fp32 on keys and values of 32, 16 or 8 bits.
//
// In a page, each head has the steps of its keys and of its values, then the keys as [word][token], and then the
// values as [token][word]. Keys go in chunks at fixed places, so an answer doesn't depend on what else is in the step.
#include "narrow.h"

#define PAGE 64
#define CHUNK (4 * PAGE)
#define TILE_LANES (TILE_VECTORS * LANES)

// Keys of 8 bits are rotated, since a few of their channels are often far larger than the rest.
INLINE i64 key_channels(const Pages *p) { return p->bits == 8 ? ceil_div(p->key_size, ROTATED) * ROTATED : ceil_div(p->key_size, 2) * 2; }
INLINE i64 value_channels(const Pages *p) { return p->bits == 8 ? ceil_div(p->value_size, 64) * 64 : ceil_div(p->value_size, 32) * 32; }
INLINE i64 values_start(const Pages *p) { return PAGE * (2 + key_channels(p) * p->bits / 32); }
INLINE i64 head_words(const Pages *p) { return values_start(p) + PAGE * value_channels(p) * p->bits / 32; }

// So many tokens from `first` on, which are the last of `length`, or which see that many keys of a source.
typedef struct { i64 first, count, length; const int32_t *pages; } TokenRun;

INLINE TokenRun run_at(const Pages *p, i64 number, i64 first) {
    const int32_t *row = p->runs + number * p->run_row;
    return (TokenRun){first, row[0], row[1], row + 2};
}

// The runs may come from anywhere, so they are never trusted to stay in bounds.
static int are_sound(const Pages *p, int are_own_keys, Team *team) {
    i64 first = 0, is_sound = p->run_row > 2;
    for (i64 number = 0; is_sound && number < p->run_count; number++) {
        const TokenRun run = run_at(p, number, first);
        is_sound = run.count > 0 && run.length >= (are_own_keys ? run.count : 1) && run.length <= (p->run_row - 2) * PAGE;
        for (i64 i = 0; is_sound && i * PAGE < run.length; i++) is_sound = run.pages[i] >= 0 && (run.pages[i] + (i64)1) * p->page_words <= p->word_count;
        first += run.count;
    }
    if (is_sound && first == p->tokens) return 1;
    team->findings->bad_index = 1;
    return 0;
}

INLINE int32_t *head_at(const Pages *p, const TokenRun *run, i64 key, i64 head) {
    return p->words + run->pages[key / PAGE] * p->page_words + p->start + head * head_words(p);
}

// A key or a query, with zeros after it.
INLINE void read_head(const Pages *p, const float *from, float factor, float *to) {
    for (i64 i = 0; i < key_channels(p); i += LANES) store(to + i, load_some(from + i, p->key_size - i, 0) * factor);
    for (i64 i = 0; p->bits == 8 && i < key_channels(p); i += ROTATED) rotate(to + i);
}

// Integers are read as the top bits of a word, and their step allows for that.
INLINE float step_for(float peak, const int bits) { return bits == 32 ? 1 : peak / ((1 << (bits - 1)) - 1) / (1 << (32 - bits)); }

INLINE ints bits_of(floats value, float peak, const int bits) {
    return bits == 32 ? (ints)value : nearest_integers(value * factor_to((1 << (bits - 1)) - 1, peak)) & ((1 << bits) - 1);
}

INLINE floats part_of(ints words, int part, const int bits) {
    return bits == 32 ? (floats)words : as_floats((words << (32 - bits * (part + 1))) & (int32_t)(~0u << (32 - bits)));
}

INLINE void store_head(const Pages *p, const float *key, const float *value, int32_t *head, i64 slot, const int bits) {
    const int parts = 32 / bits;
    _Alignas(64) float x[MAX_HEAD_SIZE];
    _Alignas(64) uint32_t codes[MAX_HEAD_SIZE];
    read_head(p, key, 1, x);
    float peak = peak_of(x, key_channels(p));
    ((float *)head)[slot] = step_for(peak, bits);
    for (i64 i = 0; i < key_channels(p); i += LANES) store(codes + i, (floats)bits_of(load(x + i), peak, bits));
    for (i64 i = 0; i < key_channels(p) / parts; i++) {
        uint32_t word = 0;
        UNROLLED for (int part = 0; part < parts; part++) word |= codes[i * parts + part] << part * bits;
        head[(2 + i) * PAGE + slot] = word;
    }
    for (i64 i = 0; i < value_channels(p); i += LANES) store(x + i, load_some(value + i, p->value_size - i, 0));
    peak = peak_of(x, value_channels(p));
    ((float *)head)[PAGE + slot] = step_for(peak, bits);
    for (i64 i = 0; i < value_channels(p) / parts; i += LANES) {
        ints words = {0};
        UNROLLED for (int part = 0; part < parts; part++) words |= bits_of(load(x + i * parts + part * LANES), peak, bits) << part * bits;
        store(head + values_start(p) + slot * value_channels(p) / parts + i, (floats)words);
    }
}

#define WITH_BITS(p, statement) EACH_CONSTANT(doublings, 0, 2, { const int bits = 8 << doublings; if (CACHE_WIDTHS >> bits & 1) if ((p)->bits == bits) statement; })

void store_keys(const StoreKeys *s, Team *team) {
    const Pages *p = &s->pages;
    if (!are_sound(p, 1, team)) return;
    const i64 spans = ceil_div(p->tokens, PAGE / 2);
    EACH_TASK(task, spans * p->heads) {
        const i64 head = task % p->heads, first = task / p->heads * (PAGE / 2);
        TokenRun run = run_at(p, 0, 0);
        for (i64 token = first, number = 0; token < least(p->tokens, first + PAGE / 2); token++) {
            while (token >= run.first + run.count) run = run_at(p, ++number, run.first + run.count);
            const i64 place = run.length - run.count + token - run.first;
            const float *key = s->key.data + head * s->key.inner + token * s->key.row, *value = s->value.data + head * s->value.inner + token * s->value.row;
            WITH_BITS(p, store_head(p, key, value, head_at(p, &run, place, head), place % PAGE, bits));
        }
    }
}

// An answer in progress: the weights are e^(score - top), and have this total.
typedef struct { float top, total; _Alignas(64) float sums[MAX_HEAD_SIZE]; } Answer;

// Some queries of one run that share a key head, and the keys from `firsts` to `ends` that each of them sees.
typedef struct {
    TokenRun run;
    i64 head, rows, tokens[TILE_ROWS], heads[TILE_ROWS], firsts[TILE_ROWS], ends[TILE_ROWS];
    _Alignas(64) float queries[TILE_ROWS][MAX_HEAD_SIZE], scores[TILE_ROWS][CHUNK];
} QueryTile;

INLINE void score_keys(QueryTile *q, const int32_t *head, i64 slot, i64 at, i64 words, const int32_t *upcoming, const int rows, const int bits) {
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] = (floats){0};
    for (i64 k = 0; k < words; k++) {
        UNROLLED for (int lane = 0; lane < TILE_LANES; lane += 16) __builtin_prefetch(upcoming + k * PAGE + slot + lane, 0, 3);
        UNROLLED for (int part = 0; part < 32 / bits; part++) {
            floats keys[TILE_VECTORS];
            UNROLLED for (int j = 0; j < TILE_VECTORS; j++) keys[j] = part_of((ints)load(head + (2 + k) * PAGE + slot + j * LANES), part, bits);
            UNROLLED for (int i = 0; i < rows; i++)
                UNROLLED for (int j = 0; j < TILE_VECTORS; j++) sums[i][j] += q->queries[i][k * (32 / bits) + part] * keys[j];
            // Reading the words again is cheaper than the registers that keeping them would take.
            __asm__("" : "+r"(head));
        }
    }
    UNROLLED for (int i = 0; i < rows; i++)
        UNROLLED for (int j = 0; j < TILE_VECTORS; j++) store(q->scores[i] + at + j * LANES, sums[i][j] * load(head + slot + j * LANES));
}

// Adds some keys of one page, whose weights start `at` that score, to some channels of the answers.
INLINE void add_values_of(const QueryTile *q, Answer *answers, const int32_t *values, i64 row_words, i64 at, i64 count, i64 channel, const int32_t *upcoming,
                          const int rows, const int vectors, const int bits) {
    const int parts = 32 / bits, first_part = vectors < parts ? channel / LANES % parts : 0;
    const i64 first_word = channel / (LANES * parts) * LANES;
    floats sums[TILE_ROWS][TILE_VECTORS];
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] = load(answers[i].sums + channel + j * LANES);
    for (i64 k = 0; k < count; k++) {
        floats row[TILE_VECTORS];
        UNROLLED for (int lane = 0; lane < vectors * LANES / parts; lane += 16) __builtin_prefetch(upcoming + k * row_words + first_word + lane, 0, 3);
        UNROLLED for (int j = 0; j < vectors; j++) row[j] = part_of((ints)load(values + k * row_words + first_word + j / parts * LANES), first_part + j % parts, bits);
        UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) sums[i][j] += q->scores[i][at + k] * row[j];
    }
    UNROLLED for (int i = 0; i < rows; i++) UNROLLED for (int j = 0; j < vectors; j++) store(answers[i].sums + channel + j * LANES, sums[i][j]);
}

// Turns a row's scores, which are of the keys from `first` to `end` in the chunk at `start`, into weights times the values' steps.
OUTLINED void weigh_keys(const AttendPages *s, QueryTile *q, i64 row, i64 start, i64 first, i64 end, Answer *answer) {
#define LANE(lane, unused) lane
    const ints lanes = {EACH_LANE(LANE, 0)};
#undef LANE
    float *scores = q->scores[row];
    const i64 seen = most(q->firsts[row], first) - start, unseen = least(q->ends[row], end) - start, from = (first - start) / LANES * LANES;
    for (i64 k = seen; s->bias && k < unseen; k++) scores[k] += s->bias[q->heads[row] * s->distances + most(0, least(q->ends[row] - 1 - start - k, s->distances - 1))];
    floats top = splat(-INFINITY), total = {0};
    for (i64 k = from; k < end - start; k += LANES) {
        floats score = load(scores + k);
        if (k < seen || k + LANES > unseen) store(scores + k, score = pick((lanes >= (int32_t)(seen - k)) & (lanes < (int32_t)(unseen - k)), score, splat(-INFINITY)));
        top = greater(score, top);
    }
    answer->top = max_lanes(top);
    const float shift = answer->top == -INFINITY ? 0 : answer->top;
    for (i64 k = from; k < end - start;) {
        const int32_t *steps = head_at(&s->pages, &q->run, start + k, q->head) + PAGE;
        do {
            const floats weights = exp_of_score(load(scores + k) - shift);
            total += weights, store(scores + k, pick(weights == 0, weights, weights * load(steps + k % PAGE)));
        } while ((k += LANES) % PAGE && k < end - start);
    }
    answer->total = sum_lanes(total);
}

// The answers from one chunk alone.
INLINE void attend_chunk(const AttendPages *s, QueryTile *q, i64 start, Answer *answers, const int rows, const int bits) {
    const Pages *p = &s->pages;
    const i64 first = most(start, q->firsts[0]), end = least(start + CHUNK, q->ends[rows - 1]), channels = value_channels(p), row_words = channels * bits / 32;
    for (i64 key = first / TILE_LANES * TILE_LANES; key < end; key += TILE_LANES) {
        const i64 next = key / PAGE * PAGE + PAGE;
        const int32_t *upcoming = next < end ? head_at(p, &q->run, next, q->head) : head_at(p, &q->run, first, q->head) + values_start(p) - 2 * PAGE;
        for (i64 lane = 0; key % PAGE == 0 && lane < 2 * PAGE; lane += 16) __builtin_prefetch(head_at(p, &q->run, key, q->head) + lane, 0, 3);
        score_keys(q, head_at(p, &q->run, key, q->head), key % PAGE, key - start, key_channels(p) * bits / 32, upcoming + 2 * PAGE, rows, bits);
    }
    for (i64 row = 0; row < rows; row++) {
        weigh_keys(s, q, row, start, first, end, answers + row);
        for (i64 i = 0; i < channels; i += LANES) store(answers[row].sums + i, (floats){0});
    }
    for (i64 key = first, next; key < end; key = next) {
        next = least(end, key / PAGE * PAGE + PAGE);
        const int32_t *values = head_at(p, &q->run, key, q->head) + values_start(p) + key % PAGE * row_words;
        const int32_t *upcoming = next < q->ends[rows - 1] ? head_at(p, &q->run, next, q->head) + (next < end ? values_start(p) : 2 * PAGE) : values;
        i64 channel = 0;
        for (; channel + TILE_LANES <= channels; channel += TILE_LANES) add_values_of(q, answers, values, row_words, key - start, next - key, channel, upcoming, rows, TILE_VECTORS, bits);
        if (TILE_LANES > 32 && bits > 8 && channel < channels) add_values_of(q, answers, values, row_words, key - start, next - key, channel, upcoming, rows, 2, bits);
    }
}

OUTLINED void attend_any_chunk(const AttendPages *s, QueryTile *q, i64 start, Answer *answers) {
    WITH_BITS(&s->pages, EACH_CONSTANT(rows, 1, TILE_ROWS, if (rows == q->rows) attend_chunk(s, q, start, answers, rows, bits)));
}

// `whole` starts with a total of zero, and nothing else.
OUTLINED void merge_answer(Answer *whole, const Answer *part, i64 channels) {
    if (part->total == 0) return;
    if (whole->total == 0) {
        whole->top = part->top, whole->total = part->total;
        for (i64 i = 0; i < channels; i += LANES) store(whole->sums + i, load(part->sums + i));
        return;
    }
    const float top = whole->top > part->top ? whole->top : part->top;
    const floats kept = exp_of_score(splat(whole->top - top)), added = exp_of_score(splat(part->top - top));
    whole->top = top, whole->total = whole->total * kept[0] + part->total * added[0];
    for (i64 i = 0; i < channels; i += LANES) store(whole->sums + i, load(whole->sums + i) * kept + load(part->sums + i) * added);
}

// `query` counts through the tokens' heads.
INLINE void write_answer(const AttendPages *s, const Answer *answer, i64 query) {
    const i64 size = s->pages.value_size;
    for (i64 i = 0; i < size; i += LANES) store_some(s->out + query * size + i, answer->total == 0 ? (floats){0} : load(answer->sums + i) * (1 / answer->total), size - i);
}

INLINE i64 tiles_in(const AttendPages *s, TokenRun run) { return ceil_div(run.count * s->heads_per_key, TILE_ROWS); }

// Tiles go by run, then by key head, and then by token.
static void find_queries(const AttendPages *s, i64 tile, QueryTile *q) {
    const Pages *p = &s->pages;
    TokenRun run = run_at(p, 0, 0);
    for (i64 number = 1; tile >= tiles_in(s, run) * p->heads; number++) tile -= tiles_in(s, run) * p->heads, run = run_at(p, number, run.first + run.count);
    const i64 first = tile % tiles_in(s, run) * TILE_ROWS;
    q->run = run, q->head = tile / tiles_in(s, run), q->rows = least(TILE_ROWS, run.count * s->heads_per_key - first);
    for (i64 i = 0, token = first / s->heads_per_key, head = first % s->heads_per_key; i < q->rows; i++) {
        q->tokens[i] = run.first + token, q->heads[i] = q->head * s->heads_per_key + head;
        q->ends[i] = s->causal ? run.length - run.count + token + 1 : run.length;
        q->firsts[i] = s->window > 0 ? most(0, q->ends[i] - s->window) : 0;
        read_head(p, s->query.data + q->heads[i] * s->query.inner + q->tokens[i] * s->query.row, s->scale, q->queries[i]);
        if (++head == s->heads_per_key) head = 0, token++;
    }
}

void attend_pages(const AttendPages *s, Team *team) {
    const Pages *p = &s->pages;
    if (!are_sound(p, s->causal, team)) return;
    const i64 heads = p->heads * s->heads_per_key, channels = value_channels(p), part_floats = 16 + channels;
    const i64 splits = p->tokens <= FEW_ROWS && team->threads > 1 ? ceil_div((p->run_row - 2) * PAGE, CHUNK) : 1;
    i64 tiles = 0, done = 0, found = -1;
    for (i64 number = 0; number < p->run_count; number++) tiles += tiles_in(s, run_at(p, number, 0)) * p->heads;
    QueryTile q;
    Answer wholes[TILE_ROWS], answers[TILE_ROWS];
    EACH_TASK(task, tiles * splits) {
        if (found != task / splits) find_queries(s, found = task / splits, &q);
        for (i64 i = 0; i < q.rows; i++) wholes[i].total = 0;
        const i64 first = splits > 1 ? task % splits * CHUNK : 0, end = splits > 1 ? first + CHUNK : INT64_MAX;
        for (i64 start = most(first, q.firsts[0] / CHUNK * CHUNK); start < least(end, q.ends[q.rows - 1]); start += CHUNK) {
            attend_any_chunk(s, &q, start, answers);
            for (i64 i = 0; i < q.rows; i++) merge_answer(wholes + i, answers + i, channels);
        }
        for (i64 i = 0; i < q.rows; i++) {
            const i64 query = q.tokens[i] * heads + q.heads[i];
            if (splits > 1) memcpy(s->parts + (query * splits + task % splits) * part_floats, wholes + i, 4 * part_floats);
            else write_answer(s, wholes + i, query);
        }
        done++;
    }
    // The thread that ends the last task puts the parts together.
    if (splits == 1 || !done || (team->queues->finished += done) < tiles * splits) return;
    for (i64 query = 0; query < p->tokens * heads; query++) {
        wholes->total = 0;
        for (i64 split = 0; split < splits; split++) merge_answer(wholes, (const Answer *)(s->parts + (query * splits + split) * part_floats), channels);
        write_answer(s, wholes, query);
    }
}
