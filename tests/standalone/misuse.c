// Uses two exported models in one program, rightly and then in every wrong way. It prints "done" if all held.
// `tagger` takes int64[batch, length] with ids under 100 and a length up to 64. `halver` halves float32[n].
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "halver.h"
#include "tagger.h"

#define REQUIRE(condition) do if (!(condition)) { printf("line %d: %s\n", __LINE__, #condition); exit(1); } while (0)
#define FAILS(result, status, where, words) do { REQUIRE((result) == (status)); REQUIRE(strstr((where).message, words)); } while (0)

enum { BATCH = 4, LENGTH = 61, COUNT = BATCH * LENGTH };
static intarsia_model model;
static float *expected;
static size_t expected_bytes;

// Each buffer has just its size, so that the sanitizer sees a byte too many.
typedef struct { intarsia_tensor input, output; intarsia_call call; size_t memory_bytes; } Request;

static void prepare(Request *r, intarsia_model *on) {
    *r = (Request){{malloc(8 * COUNT), 8 * COUNT, INTARSIA_INT64, 2, {BATCH, LENGTH}}};
    r->call = (intarsia_call){&r->input, &r->output, 1, 1};
    for (int i = 0; i < COUNT; i++) ((int64_t *)r->input.data)[i] = i * 7 % 100;
    REQUIRE(!tagger_prepare(on, &r->call, &r->memory_bytes));
    r->output.data = calloc(r->output.bytes, 1);
}

static void answer_rightly(Request *r, intarsia_model *on) {
    REQUIRE(!tagger_run(on, &r->call) && !*r->call.message && r->output.bytes == expected_bytes);
    REQUIRE(!memcmp(r->output.data, expected, expected_bytes));
    free(r->input.data), free(r->output.data);
}

static void *call_often(void *on) {
    Request r;
    for (int i = 0; i < 5; i++) prepare(&r, on), answer_rightly(&r, on);
    return 0;
}

static void *call_with_no_stack(void *request) {
    FAILS(tagger_run(&model, &((Request *)request)->call), INTARSIA_NO_MEMORY, ((Request *)request)->call, "stack");
    return 0;
}

static void in_thread(void *(*function)(void *), void *argument, size_t stack_bytes, pthread_t *thread) {
    pthread_attr_t attributes;
    pthread_attr_init(&attributes), pthread_attr_setstacksize(&attributes, stack_bytes);
    REQUIRE(!pthread_create(thread, &attributes, function, argument));
}

static void backwards(void *loops, intarsia_task *task, void *data, int count) {
    for (++*(int *)loops; count--;) task(data, count);
}

static void use_rightly(const char *halver_weights) {
    const intarsia_port *ids = tagger_describe()->methods->inputs;
    REQUIRE(ids->type == INTARSIA_INT64 && ids->rank == 2 && ids->shape[1] == -1 && !strcmp(ids->text, "int64[batch, length]"));
    Request r;
    prepare(&r, &model);
    REQUIRE(!tagger_run(&model, &r.call) && r.output.rank == 3 && r.output.shape[1] == LENGTH);
    expected = r.output.data, expected_bytes = r.output.bytes, free(r.input.data);
    REQUIRE(fwrite(expected, expected_bytes, 1, fopen("answer", "wb")));

    pthread_t threads[3];
    for (int i = 0; i < 3; i++) in_thread(call_often, &model, 1 << 20, threads + i);
    for (int i = 0; i < 3; i++) pthread_join(threads[i], 0);

    intarsia_model other;
    float x[3] = {2, 4, 6}, y[3];
    intarsia_tensor input = {x, sizeof x, INTARSIA_FLOAT32, 1, {3}}, output = {y, sizeof y};
    intarsia_call call = {&input, &output, 1, 1};
    REQUIRE(!halver_open(&other, &(intarsia_options){halver_weights}) && !halver_run(&other, &call) && y[2] == 3);
    FAILS(halver_run(&model, &call), INTARSIA_BAD_ARGUMENT, call, "another library's");
    halver_close(&other), halver_close(&other);
    FAILS(halver_run(&other, &call), INTARSIA_BAD_ARGUMENT, call, "not open");
    FAILS(tagger_open(&other, &(intarsia_options){halver_weights}), INTARSIA_BAD_WEIGHTS, other, "another export");
}

static void supply_everything(const char *path) {
    size_t bytes = tagger_describe()->weights_bytes;
    char *weights = aligned_alloc(64, bytes);
    REQUIRE(fread(weights, bytes, 1, fopen(path, "rb")));
    int loops = 0;
    intarsia_model own;
    intarsia_options options = {.weights = weights, .weights_bytes = bytes, .threads = 3, .parallel_for = backwards, .context = &loops};
    REQUIRE(!tagger_open(&own, &options));
    Request r;
    prepare(&r, &own);
    char *memory = r.call.memory = memset(aligned_alloc(64, r.memory_bytes), 0xff, r.memory_bytes);
    for (r.call.memory_bytes = r.memory_bytes - 1; r.call.memory_bytes; r.call.memory_bytes /= 3)
        FAILS(tagger_run(&own, &r.call), INTARSIA_NO_MEMORY, r.call, "too little");
    r.call.memory = memory + 4, r.call.memory_bytes = r.memory_bytes;
    FAILS(tagger_run(&own, &r.call), INTARSIA_BAD_ARGUMENT, r.call, "INTARSIA_ALIGNMENT");
    r.call.memory = memory;
    void *output = r.output.data;
    r.output.data = memory + 64;
    FAILS(tagger_run(&own, &r.call), INTARSIA_BAD_ARGUMENT, r.call, "overlaps");
    r.output.data = output;
    answer_rightly(&r, &own);
    REQUIRE(loops > 1);
    tagger_close(&own);

    for (size_t at = 0; at < bytes; at += bytes / 37 + 1) {
        weights[at] ^= 1 << at % 8;
        FAILS(tagger_open(&own, &options), INTARSIA_BAD_WEIGHTS, own, "checksum");
        weights[at] ^= 1 << at % 8;
    }
    // Unchecked, any bytes are only wrong.
    for (size_t at = 0; at < bytes; at++) weights[at] = rand();
    options.skips_checksum = 1;
    REQUIRE(!tagger_open(&own, &options));
    prepare(&r, &own), tagger_run(&own, &r.call), tagger_close(&own);
    options.weights_bytes--;
    FAILS(tagger_open(&own, &options), INTARSIA_BAD_WEIGHTS, own, "cut off");
    options.weights = weights + 1;
    FAILS(tagger_open(&own, &options), INTARSIA_BAD_ARGUMENT, own, "INTARSIA_ALIGNMENT");
    free(weights), free(memory), free(r.input.data), free(r.output.data);
}

static void open_wrongly(const char *path) {
    intarsia_model other;
    REQUIRE(tagger_open(0, 0) == INTARSIA_BAD_ARGUMENT);
    FAILS(tagger_open(&other, 0), INTARSIA_BAD_ARGUMENT, other, "null");
    FAILS(tagger_open(&other, &(intarsia_options){0}), INTARSIA_BAD_ARGUMENT, other, "either");
    FAILS(tagger_open(&other, &(intarsia_options){path, .threads = -1}), INTARSIA_BAD_ARGUMENT, other, "-1");
    FAILS(tagger_open(&other, &(intarsia_options){path, .instruction_set = "z80"}), INTARSIA_BAD_PROCESSOR, other, "z80");
    FAILS(tagger_open(&other, &(intarsia_options){"."}), INTARSIA_BAD_WEIGHTS, other, "not a file");
    char long_path[1000] = {0};
    FAILS(tagger_open(&other, &(intarsia_options){memset(long_path, '%', 999)}), INTARSIA_BAD_WEIGHTS, other, "%%%");
    tagger_close(&other), tagger_close(0);
}

#define SPOILED(change, status, words)                         \
    do {                                                       \
        const Request sound = r;                               \
        change;                                                \
        FAILS(tagger_run(&model, &r.call), status, r.call, words); \
        r = sound;                                             \
    } while (0)

static void call_wrongly(void) {
    Request r;
    prepare(&r, &model);
    REQUIRE(tagger_run(&model, 0) && tagger_prepare(&model, 0, 0) && tagger_check(&model, 0) && tagger_run(0, &r.call));
    SPOILED(r.call.method = 1, INTARSIA_BAD_ARGUMENT, "method");
    SPOILED(r.call.method = -1, INTARSIA_BAD_ARGUMENT, "method");
    SPOILED(r.call.inputs = 0, INTARSIA_BAD_ARGUMENT, "1 inputs");
    SPOILED(r.call.output_count = 2, INTARSIA_BAD_ARGUMENT, "1 outputs");
    SPOILED(r.input.type = INTARSIA_INT32, INTARSIA_BAD_ARGUMENT, "int64[batch, length]");
    SPOILED(r.input.rank = 1 << 30, INTARSIA_BAD_SHAPE, "rank");
    SPOILED(r.input.shape[1] = 65, INTARSIA_BAD_SHAPE, "1 to 64 (length), but is 65");
    SPOILED(r.input.shape[0] = 0, INTARSIA_BAD_SHAPE, "but is 0");
    SPOILED(r.input.shape[0] = -4, INTARSIA_BAD_SHAPE, "negative");
    SPOILED(r.input.shape[0] = 5, INTARSIA_BAD_ARGUMENT, "its shape needs");
    SPOILED(r.input.data = 0, INTARSIA_BAD_ARGUMENT, "no data");
    SPOILED(r.input.data = (char *)r.input.data + 1, INTARSIA_BAD_ARGUMENT, "aligned");
    SPOILED(r.output.data = 0, INTARSIA_BAD_ARGUMENT, "no data");
    SPOILED(r.output.bytes--, INTARSIA_BAD_ARGUMENT, "its shape needs");
    SPOILED(r.output.data = r.input.data, INTARSIA_BAD_ARGUMENT, "overlaps");

    const int64_t bad_ids[] = {100, -1, INT64_MAX, INT64_MIN}, last = ((int64_t *)r.input.data)[COUNT - 1];
    for (int i = 0; i < 4; i++) SPOILED(((int64_t *)r.input.data)[COUNT - 1] = bad_ids[i], INTARSIA_BAD_INDEX, "outside its table");
    ((int64_t *)r.input.data)[COUNT - 1] = last;

    for (int bits = 3; bits < 63; bits++) {
        const Request sound = r;
        r.input.shape[0] = (int64_t)1 << bits;
        REQUIRE(tagger_run(&model, &r.call));
        size_t bytes = 0;
        if (!tagger_prepare(&model, &r.call, &bytes)) REQUIRE(bytes >> bits && r.output.bytes >> bits);
        r = sound;
    }
    pthread_t thread;
    in_thread(call_with_no_stack, &r, 64 * 1024, &thread), pthread_join(thread, 0);
    answer_rightly(&r, &model);
}

int main(int argc, char **argv) {
    REQUIRE(!tagger_open(&model, &(intarsia_options){argv[1], .threads = 2}));
    use_rightly(argv[2]), supply_everything(argv[1]), open_wrongly(argv[1]), call_wrongly();
    tagger_close(&model), free(expected);
    puts("done");
    return 0;
}
