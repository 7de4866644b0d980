// One call of the model, with no heap and no files. The weights stay where the linker put them, as in flash.
#include <stdio.h>

#include "${name}_static.h"

static intarsia_model model;
static _Alignas(INTARSIA_ALIGNMENT) char memory[${NAME}_MEMORY_BYTES];

// Your own data goes into the inputs. State with no data starts as it was exported.
${arrays}

static const intarsia_tensor inputs[] = {
${inputs}
};
static intarsia_tensor outputs[] = {
${outputs}
};

int main(void) {
    const intarsia_options options = {.weights = ${name}_weights, .weights_bytes = sizeof ${name}_weights};
    if (${name}_open(&model, &options)) return puts(model.message), 1;

    intarsia_call call = {
        .inputs = inputs, .input_count = sizeof inputs / sizeof *inputs,
        .outputs = outputs, .output_count = sizeof outputs / sizeof *outputs,
        .memory = memory, .memory_bytes = sizeof memory,
    };
    if (${name}_run(&model, &call)) return puts(call.message), 1;

    for (int i = 0; i < call.output_count; i++) {
        const float *values = outputs[i].data;
        printf("%s", ${name}_describe()->methods->outputs[i].name);
        for (size_t k = 0; outputs[i].type == INTARSIA_FLOAT32 && k < 4 && k < outputs[i].bytes / 4; k++) printf(" %g", values[k]);
        printf("\n");
    }
    return 0;
}
