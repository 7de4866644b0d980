// Runs the model on the image in image.h, and prints what it gave and took. It uses no stdio, so as to stay small.
#include <string.h>
#include <unistd.h>

#include "image.h"
#include "model_static.h"

enum { PAINT = 0x5a, PAINTED_BYTES = 32768 };

static intarsia_model model;
static intarsia_call call;
static _Alignas(INTARSIA_ALIGNMENT) char memory[MODEL_MEMORY_BYTES];
static float logits[MODEL_OUTPUT_0_COUNT];

static void say(const char *text) { write(1, text, strlen(text)), write(1, "\n", 1); }

static void say_word(uint32_t word) {
    char digits[9] = {0};
    for (int i = 0; i < 8; i++) digits[i] = "0123456789abcdef"[word >> (28 - 4 * i) & 15];
    say(digits);
}

int main(void) {
    volatile char *top;
    __asm__ volatile("mov %0, sp" : "=r"(top));
    for (int depth = 1; depth <= PAINTED_BYTES; depth++) top[-depth] = PAINT;

    const intarsia_tensor input = {(void *)IMAGE, sizeof IMAGE, INTARSIA_FLOAT32, 4, {1, 1, 28, 28}};
    intarsia_tensor output = {logits, sizeof logits};
    size_t needed;
    call = (intarsia_call){.inputs = &input, .outputs = &output, .input_count = 1, .output_count = 1, .memory = memory, .memory_bytes = sizeof memory};
    if (model_open(&model, &(intarsia_options){.weights = model_weights, .weights_bytes = sizeof model_weights})) return say(model.message), 1;
    if (model_prepare(&model, &call, &needed) || model_run(&model, &call)) return say(call.message), 1;

    int depth = PAINTED_BYTES;
    while (top[-depth] == PAINT) depth--;
    say_word(needed), say_word(MODEL_MEMORY_BYTES), say_word(depth), say_word(MODEL_STACK_BYTES);
    for (int i = 0; i < MODEL_OUTPUT_0_COUNT; i++) say_word((union { float value; uint32_t bits; }){logits[i]}.bits);

    call.memory_bytes--, model_run(&model, &call), say(call.message);
    call.memory = NULL, model_run(&model, &call), say(call.message);
    model_open(&model, &(intarsia_options){.weights_path = "model.weights"}), say(model.message);
    return 0;
}
