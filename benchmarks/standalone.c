// A C program's use of an exported library, or with -DONNXRUNTIME of ONNX Runtime. standalone.py writes case.h.
//
//     once FOLDER STARTED FILE [SETTING ...]   Answers the inputs in FOLDER, and prints the ms since STARTED and the peak bytes.
//     turns FOLDER SECONDS FILE [SETTING ...]  For each line that it reads, prints the median ms of a turn.
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <time.h>

typedef struct { const char *name; size_t bytes; int is_float, rank; int64_t shape[8]; void *data; } Tensor;
#include "case.h"
enum { INPUT_COUNT = sizeof inputs / sizeof *inputs, OUTPUT_COUNT = sizeof outputs / sizeof *outputs, MOST_CALLS = 4096 };

static double now(void) {
    struct timespec time;
    clock_gettime(CLOCK_MONOTONIC, &time);
    return time.tv_sec + 1e-9 * time.tv_nsec;
}

static void stop(const char *message) { fprintf(stderr, "%s\n", message), exit(1); }

#ifdef ONNXRUNTIME
// Its wheel has the library but no header. The interface is a table of functions, whose places never change.
enum {
    GET_ERROR_MESSAGE = 2, CREATE_ENV = 3, DISABLE_TELEMETRY = 6, CREATE_SESSION = 7, RUN = 9, CREATE_OPTIONS = 10,
    SET_OPTIMIZATION_LEVEL = 23, SET_THREADS = 24, CREATE_TENSOR = 49, CREATE_CPU_MEMORY_INFO = 69, ADD_SETTING = 130,
};
enum { VERSION = 16, ERRORS_ONLY = 3, FLOAT = 1, INT64 = 7 };
typedef void *Function();
const struct { Function **(*get)(uint32_t); } *OrtGetApiBase(void);
static Function **api;
static void *session, *values[INPUT_COUNT + OUTPUT_COUNT];
static const char *names[INPUT_COUNT + OUTPUT_COUNT];

static void check(void *status) { if (status) stop(api[GET_ERROR_MESSAGE](status)); }

static void open_model(char **arguments) {
    void *environment, *options, *memory;
    api = OrtGetApiBase()->get(VERSION);
    check(api[CREATE_ENV](ERRORS_ONLY, "", &environment));
    check(api[DISABLE_TELEMETRY](environment));
    check(api[CREATE_OPTIONS](&options));
    check(api[SET_THREADS](options, THREADS));
    for (char **setting = arguments + 1; *setting; setting++)
        check(strcmp(*setting, "optimized") ? api[ADD_SETTING](options, *setting, "1") : api[SET_OPTIMIZATION_LEVEL](options, 0));
    check(api[CREATE_SESSION](environment, *arguments, options, &session));
    check(api[CREATE_CPU_MEMORY_INFO](0, 0, &memory));
    for (int i = 0; i < INPUT_COUNT + OUTPUT_COUNT; i++) {
        Tensor *t = i < INPUT_COUNT ? inputs + i : outputs + i - INPUT_COUNT;
        names[i] = t->name;
        check(api[CREATE_TENSOR](memory, t->data, t->bytes, t->shape, (size_t)t->rank, t->is_float ? FLOAT : INT64, values + i));
    }
}

static void answer(void) {
    check(api[RUN](session, NULL, names, values, (size_t)INPUT_COUNT, names + INPUT_COUNT, (size_t)OUTPUT_COUNT, values + INPUT_COUNT));
}
#else
#include "model.h"

static intarsia_model model;
static intarsia_tensor tensors[INPUT_COUNT + OUTPUT_COUNT];

static void open_model(char **arguments) {
    if (model_open(&model, &(intarsia_options){.weights_path = *arguments, .threads = THREADS, .skips_checksum = !!arguments[1]})) stop(model.message);
    for (int i = 0; i < INPUT_COUNT + OUTPUT_COUNT; i++) {
        Tensor *t = i < INPUT_COUNT ? inputs : outputs + i - INPUT_COUNT;
        while (i < INPUT_COUNT && strcmp(t->name, model_describe()->methods->inputs[i].name)) t++;
        tensors[i] = (intarsia_tensor){t->data, t->bytes, t->is_float ? INTARSIA_FLOAT32 : INTARSIA_INT64, t->rank};
        memcpy(tensors[i].shape, t->shape, sizeof t->shape);
    }
}

static void answer(void) {
    intarsia_call call = {tensors, tensors + INPUT_COUNT, INPUT_COUNT, OUTPUT_COUNT};
    if (model_run(&model, &call)) stop(call.message);
}
#endif

static void transfer(const char *folder, Tensor *tensor, int is_output) {
    char path[4096];
    snprintf(path, sizeof path, "%s/%s", folder, tensor->name);
    FILE *file = fopen(path, is_output ? "wb" : "rb");
    if (!file || !(is_output ? fwrite(tensor->data, tensor->bytes, 1, file) : fread(tensor->data, tensor->bytes, 1, file))) stop(path);
    fclose(file);
}

static long peak_bytes(void) {
    char line[256];
    long kilobytes = 0;
    FILE *status = fopen("/proc/self/status", "r");
    while (fgets(line, sizeof line, status)) sscanf(line, "VmHWM: %ld", &kilobytes);
    return 1024 * kilobytes;
}

static int by_value(const void *a, const void *b) { return (*(double *)a > *(double *)b) - (*(double *)a < *(double *)b); }

static double turn_ms(double seconds) {
    static double times[MOST_CALLS];
    int count = 0;
    answer();
    for (double spent = 0; spent < seconds && count < MOST_CALLS; spent += times[count++]) {
        double start = now();
        answer();
        times[count] = now() - start;
    }
    qsort(times, count, sizeof *times, by_value);
    return 500 * (times[(count - 1) / 2] + times[count / 2]);
}

int main(int argc, char **argv) {
    double seconds = atof(argv[3]);
    for (Tensor *t = inputs; t < inputs + INPUT_COUNT; t++) t->data = aligned_alloc(64, (t->bytes + 63) / 64 * 64), transfer(argv[2], t, 0);
    for (Tensor *t = outputs; t < outputs + OUTPUT_COUNT; t++) t->data = aligned_alloc(64, (t->bytes + 63) / 64 * 64);
    const int is_once = !strcmp(argv[1], "once");
#ifdef ONNXRUNTIME
    // Its time leaves out the start of the process and the loading of its library.
    if (is_once) seconds = now();
#endif
    open_model(argv + 4);
    answer();
    if (is_once) {
        printf("%f %ld\n", 1e3 * (now() - seconds), peak_bytes());
        for (int i = 0; i < OUTPUT_COUNT; i++) transfer(argv[2], outputs + i, 1);
        return 0;
    }
    for (puts("ready"), fflush(stdout); getchar() != EOF; fflush(stdout)) printf("%f\n", turn_ms(seconds));
}
