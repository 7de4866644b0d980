// Generating one sequence, by calls of the methods STEP_METHOD and ENCODE_METHOD. Its pages lie in order, after the source's.

// A longer step gains no speed. The other limit keeps every count within an int.
enum { STEP_TOKENS = 512, LONGEST_TEXT = 1 << 30 };
#define TOKEN_LIMIT (GENERATION.most_tokens ? least(GENERATION.most_tokens, LONGEST_TEXT) : LONGEST_TEXT)

// What a session's memory starts with. So many `slots` for pages follow, then the tokens, and then the tables of runs.
// In the caller's memory, a step works in the slots that are still free.
typedef struct {
    _Alignas(INTARSIA_ALIGNMENT) float logits[VOCABULARY];
    i64 candidates[VOCABULARY], ids[STEP_TOKENS], positions[STEP_TOKENS], wanted, horizon;
} Buffers;
#define SLOT_BYTES ((i64)PAGE_BYTES + 4 * (PAGE_TOKENS + 1))
#define FIXED_BYTES ((i64)sizeof(Buffers) + INTARSIA_ALIGNMENT)

// What `internal` holds. The cache has the first `length` tokens, laid out for the `set`.
// It `is_long` if they were read for a text past ROPE_SWITCH.
typedef struct {
    const void *identity;
    const InstructionSet *set;
    Buffers *buffers;
    i64 slots, length, source_keys;
    int owns_memory, is_long, is_busy;
} Session;
_Static_assert(sizeof(Session) <= sizeof((intarsia_session *)0)->internal, "The session has no room for its state");

// The first of each set's kernels.
typedef i64 PickToken(Sampling *, float *logits, i64 count, const int32_t *history, i64 length, const float *noise, void *candidates);

// ---- Memory.

// By integers, since a session that is only measured has no memory.
static void *part_at(const Session *s, i64 offset) { return (void *)((uintptr_t)s->buffers + (uintptr_t)offset); }
static void *slot_at(const Session *s, i64 slot) { return part_at(s, sizeof(Buffers) + slot * PAGE_BYTES); }
static int32_t *tokens_of(const Session *s) { return slot_at(s, s->slots); }
// The last token is not read yet, and so may lie past the pages.
static int32_t *runs_of(const Session *s) { return part_at(s, sizeof(Buffers) + s->slots * (PAGE_BYTES + 4 * PAGE_TOKENS) + 4); }

static i64 pages_for(i64 tokens) { return ceil_div(tokens, PAGE_TOKENS); }
static i64 pages_in_use(const Session *s, i64 tokens) { return pages_for(s->source_keys) + pages_for(tokens); }

static void release_session(Session *s) {
    Idle idle = {0};
    if (s->owns_memory) give_back_memory(&idle, s->buffers), free_memory(&idle);
}

// Doubling costs only addresses, since memory that is never written takes none.
static intarsia_status make_room(Session *s, i64 tokens, char *message) {
    const i64 pages = pages_in_use(s, tokens);
    if (pages <= s->slots) return INTARSIA_OK;
    if (s->buffers && !s->owns_memory) return fail(message, INTARSIA_NO_MEMORY, SMALL_SESSION);
    Session larger = *s;
    larger.slots = most(2 * pages, 4), larger.owns_memory = 1;
    const i64 bytes = FIXED_BYTES + larger.slots * SLOT_BYTES;
    if (bytes > PTRDIFF_MAX || !(larger.buffers = take_memory(&(Idle){0}, bytes)))
        return fail(message, INTARSIA_NO_MEMORY, "A session of %d tokens needs %d bytes of memory, which can't be allocated", tokens, bytes);
    if (s->buffers) {
        memcpy(slot_at(&larger, 0), slot_at(s, 0), pages_in_use(s, s->length) * PAGE_BYTES);
        memcpy(tokens_of(&larger), tokens_of(s), 4 * (s->slots * PAGE_TOKENS + 1));
    }
    release_session(s);
    s->buffers = larger.buffers, s->slots = larger.slots, s->owns_memory = 1;
    return INTARSIA_OK;
}

// It starts afresh if its memory or the instruction set is another than the last time.
static intarsia_status resume(Session *s, const Model *model, void *memory, size_t bytes, char *message) {
    if (!is_aligned(memory, INTARSIA_ALIGNMENT)) return fail(message, INTARSIA_BAD_ARGUMENT, "The memory must start at a multiple of INTARSIA_ALIGNMENT");
    const i64 slots = bytes < FIXED_BYTES ? 0 : (bytes - FIXED_BYTES) / SLOT_BYTES;
    if (s->set == model->set && (memory ? memory == s->buffers && slots == s->slots : s->owns_memory)) return INTARSIA_OK;
    release_session(s);
    s->identity = &DESCRIPTION, s->set = model->set, s->buffers = memory, s->slots = memory ? slots : 0;
    s->length = s->source_keys = s->owns_memory = 0;
    return INTARSIA_OK;
}

// ---- Steps.

static intarsia_tensor flat_tensor(void *data, intarsia_type type, int rank, i64 count) {
    intarsia_tensor tensor = {data, count * (type == INTARSIA_INT64 ? 8 : 4), type, rank, {1, 1}};
    if (rank) tensor.shape[rank - 1] = count;
    return tensor;
}

// A run of `count` tokens, of which the last sees `length` keys, as `graph/paged.py` describes it.
static void write_run(int32_t *run, i64 count, i64 length, i64 first_page) {
    run[0] = count, run[1] = length;
    for (i64 page = 0; page < pages_for(length); page++) run[2 + page] = first_page + page;
}

// Reads the tokens from the session's length to `end`, or else the `source`. With `needed`, it only gives the memory to work in.
static intarsia_status call_step(Model *model, const Session *s, i64 end, const intarsia_tensor *source, size_t *needed, char *message) {
    const i64 count = end - s->length, pages = pages_in_use(s, end), width = 2 + pages_for(end);
    int32_t *runs = runs_of(s), *source_runs = (int32_t *)((uintptr_t)runs + 4 * width);
    const struct { const char *name; intarsia_tensor tensor; } named[] = {
        {"ids", flat_tensor(part_at(s, offsetof(Buffers, ids)), INTARSIA_INT64, 2, count)},
        {"positions", flat_tensor(part_at(s, offsetof(Buffers, positions)), INTARSIA_INT64, 2, count)},
        {"wanted", flat_tensor(part_at(s, offsetof(Buffers, wanted)), INTARSIA_INT64, 1, 1)},
        {"horizon", flat_tensor(part_at(s, offsetof(Buffers, horizon)), INTARSIA_INT64, 0, 1)},
        {"cache", flat_tensor(slot_at(s, 0), INTARSIA_INT32, 1, pages * (PAGE_BYTES / 4))},
        {"runs", flat_tensor(runs, INTARSIA_INT32, 2, width)},
        {"source_runs", flat_tensor(source_runs, INTARSIA_INT32, 2, 2 + pages_for(s->source_keys))},
        {"source", source ? *source : (intarsia_tensor){0}},
    };
    const intarsia_method *method = METHODS + (source ? ENCODE_METHOD : STEP_METHOD);
    intarsia_tensor inputs[COUNT(named)], outputs[MOST_TENSORS] = {{s->buffers, source ? 0 : 4 * VOCABULARY}};
    for (int i = 0; i < method->input_count; i++)
        for (int k = 0; k < COUNT(named); k++) if (are_equal(method->inputs[i].name, named[k].name)) inputs[i] = named[k].tensor;
    intarsia_call call = {inputs, outputs, method->input_count, method->output_count, method - METHODS};
    if (!needed) {
        Buffers *b = s->buffers;
        for (i64 i = 0; i < count; i++) b->ids[i] = tokens_of(s)[b->positions[i] = s->length + i];
        b->wanted = count - 1, b->horizon = s->is_long ? ROPE_SWITCH : 0;
        write_run(runs, count, end, pages_for(s->source_keys));
        write_run(source_runs, source ? s->source_keys : count, s->source_keys, 0);
        if (!s->owns_memory) call.memory = slot_at(s, pages), call.memory_bytes = (s->slots - pages) * PAGE_BYTES;
    }
    const intarsia_status status = needed ? prepare_call(model, &call, COUNT(METHODS), needed) : run_call(model, &call, COUNT(METHODS));
    return status ? fail(message, status, "%s", call.message) : INTARSIA_OK;
}

// Leaves the logits of the last token in the buffers.
static intarsia_status read_tokens(Model *model, Session *s, i64 end, char *message) {
    intarsia_status status = make_room(s, end, message);
    while (!status && s->length < end) {
        const i64 next = least(end, s->length + STEP_TOKENS);
        if (!(status = call_step(model, s, next, 0, 0, message))) s->length = next;
    }
    return status;
}

// Checks the source's type and shape, and gives the keys that it makes and the memory to work in.
static intarsia_status measure_source(Model *model, const intarsia_tensor *source, i64 *keys, size_t *needed, char *message) {
    if (!GENERATION.source) return fail(message, INTARSIA_BAD_ARGUMENT, "This model has no encoder, so the source must be null");
    *keys = SOURCE_KEYS(source->shape);
    const Session unread = {.source_keys = most(1, least(*keys, LONGEST_TEXT))};
    const intarsia_status status = call_step(model, &unread, 0, source, needed, message);
    return status || *keys <= LONGEST_TEXT ? status : fail(message, INTARSIA_BAD_SHAPE, "The source is too long, at %d", *keys);
}

static intarsia_status read_source(Model *model, Session *s, const intarsia_tensor *source, char *message) {
    size_t needed;
    i64 keys;
    intarsia_status status = measure_source(model, source, &keys, &needed, message);
    if (status) return status;
    s->length = s->source_keys = 0;
    if (!(status = make_room(s, keys, message))) s->source_keys = keys, status = call_step(model, s, 0, source, 0, message);
    if (status) s->source_keys = 0;
    return status;
}

// Of a session that reads so many tokens.
static intarsia_status measure_session(Model *model, i64 tokens, const intarsia_tensor *source, size_t *bytes, char *message) {
    Session s = {.length = most(0, tokens - STEP_TOKENS)};
    size_t encoding = 0, stepping = 0;
    if (GENERATION.source && !source) return fail(message, INTARSIA_BAD_ARGUMENT, "This model has an encoder, so the request needs a source");
    intarsia_status status = source ? measure_source(model, source, &s.source_keys, &encoding, message) : INTARSIA_OK;
    if (status || (status = call_step(model, &s, tokens, 0, &stepping, message))) return status;
    const i64 total = FIXED_BYTES + (pages_in_use(&s, tokens) + ceil_div(most(encoding, stepping), PAGE_BYTES)) * SLOT_BYTES;
    if (total > PTRDIFF_MAX - INTARSIA_ALIGNMENT) return failure_of_program(message, BAD_SIZE);
    *bytes = in_lines(total);
    return INTARSIA_OK;
}

// ---- Requests.

static intarsia_status check_counts(const Model *model, intarsia_request *r) {
    *r->message = 0;
    if (!model) return fail(r->message, INTARSIA_BAD_ARGUMENT, "The model is not open, or is another library's");
    if (r->prompt_count < 1) return fail(r->message, INTARSIA_BAD_ARGUMENT, "The prompt needs at least one token");
    if (r->prompt_count > TOKEN_LIMIT)
        return fail(r->message, INTARSIA_BAD_SHAPE, "The prompt has %d tokens, and the model takes %d. Shorten it", (i64)r->prompt_count, TOKEN_LIMIT);
    if (r->most_new_tokens < 0) return fail(r->message, INTARSIA_BAD_ARGUMENT, "most_new_tokens is %d, and must be 0 or more", (i64)r->most_new_tokens);
    return INTARSIA_OK;
}

static const char *fault_in(const intarsia_request *r) {
    const intarsia_sampling *s = &r->sampling;
    if (!r->prompt || !is_aligned(r->prompt, 4) || !is_aligned(r->stops, 4) || !is_aligned(r->new_tokens, 4))
        return "The prompt is null, or some tokens are not aligned for int32_t";
    if (r->stop_count < 0 || (r->stop_count && !r->stops)) return "stop_count must be the number of the stops";
    if (r->new_tokens && !r->most_new_tokens) return "With new_tokens, most_new_tokens must say how many fit there";
    if (!(s->temperature >= 0 && s->temperature < INFINITY)) return "The temperature must be a number of at least 0, such as 0.7";
    if (!(s->top_p >= 0 && s->top_p <= 1)) return "top_p must be from 0 to 1";
    if (!(s->min_p >= 0 && s->min_p <= 1)) return "min_p must be from 0 to 1";
    if (!(s->repetition_penalty >= 0 && s->repetition_penalty < INFINITY)) return "The repetition_penalty must be a number above 0, such as 1.1";
    return s->top_k < 0 ? "top_k must be 0 or more" : 0;
}

static intarsia_status check_request(const Model *model, intarsia_request *r) {
    const intarsia_status status = check_counts(model, r);
    if (status) return status;
    if (fault_in(r)) return fail(r->message, INTARSIA_BAD_ARGUMENT, "%s", fault_in(r));
    for (i64 i = 0; i < r->prompt_count; i++)
        if (r->prompt[i] < 0 || r->prompt[i] >= VOCABULARY)
            return fail(r->message, INTARSIA_BAD_INDEX, "Token %d of the prompt is %d, and the model's ids go from 0 to %d", i, (i64)r->prompt[i], (i64)VOCABULARY - 1);
    return INTARSIA_OK;
}

static int is_stop(const intarsia_request *r, int32_t token) {
    const int32_t *stops = r->stops ? r->stops : GENERATION.stops;
    for (int i = r->stops ? r->stop_count : GENERATION.stop_count; i--;) if (stops[i] == token) return 1;
    return 0;
}

// Or -1, if the logits hold NaN.
static int32_t next_token(const Model *model, const Session *s, intarsia_sampling *given) {
    Sampling sampling = {.temperature = given->temperature, .top_p = given->top_p ? given->top_p : 1, .min_p = given->min_p,
                         .repetition_penalty = given->repetition_penalty ? given->repetition_penalty : 1, .top_k = given->top_k, .state = given->seed};
    const i64 token = ((PickToken *)model->set->kernels[0])(&sampling, s->buffers->logits, VOCABULARY, tokens_of(s), s->length, 0, s->buffers->candidates);
    given->seed = sampling.state;
    return token;
}

// The Phi family has other rotary frequencies for a long text, and so reads all of it again.
static void choose_frequencies(Session *s, i64 tokens) {
    const int is_long = ROPE_SWITCH && tokens > ROPE_SWITCH;
    if (is_long != s->is_long) s->is_long = is_long, s->length = 0;
}

// The prompt's last token is always read, since its logits are not kept.
static intarsia_status take_prompt(Model *model, Session *s, intarsia_request *r) {
    intarsia_status status = r->source ? read_source(model, s, r->source, r->message) : INTARSIA_OK;
    if (status) return status;
    if (GENERATION.source && !s->source_keys) return fail(r->message, INTARSIA_BAD_ARGUMENT, "This model has an encoder, so the request needs a source");
    choose_frequencies(s, r->prompt_count);
    i64 shared = 0;
    while (shared < least(s->length, r->prompt_count - 1) && tokens_of(s)[shared] == r->prompt[shared]) shared++;
    if ((status = make_room(s, r->prompt_count, r->message))) return status;
    r->reused_count = s->length = shared;
    for (i64 i = shared; i < r->prompt_count; i++) tokens_of(s)[i] = r->prompt[i];
    return INTARSIA_OK;
}

static intarsia_status answer(Model *model, Session *s, intarsia_request *r) {
    intarsia_status status = take_prompt(model, s, r);
    for (i64 count = r->prompt_count; !status && !r->ending; count++) {
        choose_frequencies(s, count);
        if ((status = read_tokens(model, s, count, r->message))) break;
        const int32_t token = next_token(model, s, &r->sampling);
        if (token < 0) return fail(r->message, INTARSIA_BAD_VALUE, "No token can be chosen, since the model's logits hold NaN");
        tokens_of(s)[count] = token;
        if (r->new_tokens) r->new_tokens[r->new_count] = token;
        r->new_count++;
        const int is_cancelled = r->on_token && r->on_token(r->context, token);
        r->ending = is_stop(r, token) ? INTARSIA_AT_STOP_TOKEN : is_cancelled ? INTARSIA_AT_CALLBACK : count == TOKEN_LIMIT ? INTARSIA_AT_MODELS_LIMIT
                  : r->new_count == r->most_new_tokens ? INTARSIA_AT_MOST_NEW_TOKENS : 0;
    }
    return status;
}

const intarsia_generation *${name}_describe_generation(void) { return &GENERATION; }

intarsia_status ${name}_generate(intarsia_model *handle, intarsia_session *session, intarsia_request *r) {
    if (!r) return INTARSIA_BAD_ARGUMENT;
    r->new_count = r->reused_count = r->ending = 0;
    Model *model = opened(handle);
    intarsia_status status = check_request(model, r);
    if (status) return status;
    intarsia_session passing = {0}, *used = session ? session : &passing;
    Session *s = (Session *)used->internal;
    if (__atomic_exchange_n(&s->is_busy, 1, __ATOMIC_ACQUIRE))
        return fail(r->message, INTARSIA_BAD_ARGUMENT, "The session is in use. Give each sequence its own, and start it as zeros");
    if (s->identity && s->identity != &DESCRIPTION) status = fail(r->message, INTARSIA_BAD_ARGUMENT, "The session is another library's, or didn't start as zeros");
    if (!status) status = resume(s, model, used->memory, used->memory_bytes, r->message);
    if (!status) status = answer(model, s, r);
    __atomic_store_n(&s->is_busy, 0, __ATOMIC_RELEASE);
    ${name}_close_session(&passing);
    return status;
}

intarsia_status ${name}_prepare_session(intarsia_model *handle, intarsia_request *r, size_t *memory_bytes) {
    if (!r) return INTARSIA_BAD_ARGUMENT;
    Model *model = opened(handle);
    const intarsia_status status = check_counts(model, r);
    if (status) return status;
    if (!memory_bytes) return fail(r->message, INTARSIA_BAD_ARGUMENT, "memory_bytes is null");
    if (!r->most_new_tokens && !GENERATION.most_tokens) return fail(r->message, INTARSIA_BAD_ARGUMENT, "This model has no limit of its own, so give most_new_tokens");
    const i64 tokens = r->most_new_tokens ? least((i64)r->prompt_count + r->most_new_tokens - 1, TOKEN_LIMIT) : TOKEN_LIMIT;
    return measure_session(model, tokens, r->source, memory_bytes, r->message);
}

void ${name}_close_session(intarsia_session *session) {
    Session *s = session ? (Session *)session->internal : 0;
    if (!s || s->identity != &DESCRIPTION || s->is_busy) return;
    release_session(s);
    memset(s, 0, sizeof *s);
}
