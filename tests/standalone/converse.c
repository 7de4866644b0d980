// Generates with an exported model, rightly and then in every wrong way. It prints two answers, each on a line.
// The model has 330 tokens, takes 600 of them in a text, and changes its rotary frequencies after 100.
#include <math.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "model.h"

#define REQUIRE(condition) do if (!(condition)) { printf("line %d: %s\n", __LINE__, #condition); exit(1); } while (0)
#define FAILS(session, status, words, ...)                                            \
    do {                                                                              \
        intarsia_request bad = {.prompt = prompt, .prompt_count = 5, __VA_ARGS__};    \
        REQUIRE(model_generate(&model, session, &bad) == (status) && strstr(bad.message, words)); \
    } while (0)

enum { LIMIT = 600, NEW = 30 };
static intarsia_model model;
static int32_t prompt[LIMIT + 1], expected[NEW];

static intarsia_request request_of(int count, int32_t *new_tokens) {
    return (intarsia_request){.prompt = prompt, .prompt_count = count, .stops = prompt, .new_tokens = new_tokens, .most_new_tokens = NEW};
}

static void print_answer(intarsia_session *session, int count, int reused) {
    intarsia_request r = request_of(count, expected);
    REQUIRE(!model_generate(&model, session, &r) && r.ending == INTARSIA_AT_MOST_NEW_TOKENS && r.new_count == NEW && r.reused_count == reused);
    for (int i = 0; i < NEW; i++) printf("%d%c", expected[i], i + 1 < NEW ? ' ' : '\n');
}

static void *answer_alike(void *session) {
    int32_t found[NEW];
    intarsia_request r = request_of(540, found);
    REQUIRE(!model_generate(&model, session, &r) && !memcmp(found, expected, sizeof found));
    return 0;
}

static int stop_at_the_third(void *count, int32_t token) {
    REQUIRE(token == expected[(*(int *)count)++]);
    return *(int *)count == 3;
}

static int reenter(void *session, int32_t token) {
    FAILS(session, INTARSIA_BAD_ARGUMENT, "in use");
    model_close_session(session);
    return 0;
}

// It has just its size, so that a byte too many lands on the guard, and starts as NaN.
static void use_own_memory(void) {
    intarsia_session own = {0};
    intarsia_request r = request_of(540, expected);
    REQUIRE(!model_prepare_session(&model, &r, &own.memory_bytes));
    unsigned char *memory = own.memory = aligned_alloc(INTARSIA_ALIGNMENT, own.memory_bytes + 4096);
    memset(memory, 0xff, own.memory_bytes + 4096);
    answer_alike(&own), answer_alike(&own);
    for (int i = 0; i < 4096; i++) REQUIRE(memory[own.memory_bytes + i] == 0xff);
    for (own.memory_bytes /= 2; own.memory_bytes; own.memory_bytes /= 8)
        REQUIRE(model_generate(&model, &own, &r) == INTARSIA_NO_MEMORY && strstr(r.message, "model_prepare_session"));
    own.memory = memory + 8;
    FAILS(&own, INTARSIA_BAD_ARGUMENT, "INTARSIA_ALIGNMENT");
    model_close_session(&own), free(memory);
}

int main(void) {
    for (int i = 0; i <= LIMIT; i++) prompt[i] = 3 + i * i % 317;
    FAILS(0, INTARSIA_BAD_ARGUMENT, "not open");
    REQUIRE(!model_open(&model, &(intarsia_options){.weights_path = "model.weights", .threads = 2}));
    const intarsia_generation *about = model_describe_generation();
    REQUIRE(about->vocabulary == 330 && about->most_tokens == LIMIT && about->stop_count == 1 && about->stops[0] == 2 && !about->source);

    // The second turn outgrows the session's first memory.
    intarsia_session session = {0};
    print_answer(&session, 110, 0), print_answer(&session, 540, 110);
    pthread_t threads[2];
    for (int i = 0; i < 2; i++) REQUIRE(!pthread_create(threads + i, 0, answer_alike, i ? &session : 0));
    for (int i = 0; i < 2; i++) pthread_join(threads[i], 0);
    use_own_memory();

    int count = 0;
    intarsia_request r = request_of(540, 0);
    r.on_token = stop_at_the_third, r.context = &count;
    REQUIRE(!model_generate(&model, &session, &r) && r.ending == INTARSIA_AT_CALLBACK && r.new_count == 3 && r.reused_count == 539);
    r.on_token = reenter, r.context = &session, r.stops = expected, r.stop_count = 1;
    REQUIRE(!model_generate(&model, &session, &r) && r.ending == INTARSIA_AT_STOP_TOKEN && r.new_count == 1);
    r = request_of(LIMIT - 2, 0), r.most_new_tokens = 0;
    REQUIRE(!model_generate(&model, &session, &r) && r.ending == INTARSIA_AT_MODELS_LIMIT && r.new_count == 3);

    FAILS(&session, INTARSIA_BAD_ARGUMENT, "at least one token", .prompt_count = 0);
    FAILS(&session, INTARSIA_BAD_ARGUMENT, "null", .prompt = 0);
    FAILS(&session, INTARSIA_BAD_SHAPE, "601 tokens", .prompt_count = LIMIT + 1);
    FAILS(&session, INTARSIA_BAD_INDEX, "Token 1 of the prompt is 330", .prompt = (int32_t[]){1, 330, 1, 1, 1});
    FAILS(&session, INTARSIA_BAD_ARGUMENT, "how many fit", .new_tokens = expected);
    FAILS(&session, INTARSIA_BAD_ARGUMENT, "most_new_tokens is -1", .most_new_tokens = -1);
    FAILS(&session, INTARSIA_BAD_ARGUMENT, "stop_count", .stop_count = 2);
    FAILS(&session, INTARSIA_BAD_ARGUMENT, "temperature", .sampling.temperature = NAN);
    FAILS(&session, INTARSIA_BAD_ARGUMENT, "no encoder", .source = &(intarsia_tensor){0});
    FAILS(&(intarsia_session){.internal = {8}}, INTARSIA_BAD_ARGUMENT, "zeros");
    REQUIRE(model_generate(&model, &session, 0) && model_prepare_session(&model, &r, 0));
    // The step writes to an input, so only the library may call it.
    intarsia_call call = {.method = model_describe()->method_count};
    REQUIRE(model_run(&model, &call) == INTARSIA_BAD_ARGUMENT && strstr(call.message, "The method is 1"));
    answer_alike(&session);

    model_close(&model);
    model_close_session(&session), model_close_session(&session), model_close_session(0);
    return 0;
}
