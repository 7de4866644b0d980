// One call of the model, on inputs of their usual shapes. Usage: example [WEIGHTS]
#include <stdio.h>
#include <stdlib.h>

#include "${name}.h"

#ifndef FOLDER
#define FOLDER "."
#endif

static void stop_if(int failed, const char *message) {
    if (!failed) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static void *allocate(size_t bytes) {
    void *memory = calloc(bytes + 1, 1);
    stop_if(!memory, "Out of memory");
    return memory;
}

// Your own data goes here. This gives ones to ids and masks, and zeros to the rest.
static intarsia_tensor make_input(const intarsia_port *port) {
    intarsia_tensor input = {NULL, (size_t)port->element_bytes, port->type, port->rank, {0}};
    for (int axis = 0; axis < port->rank; axis++) input.bytes *= input.shape[axis] = port->usual_shape[axis];
    input.data = allocate(input.bytes);
    for (size_t i = 0; port->type == INTARSIA_INT64 && i < input.bytes / 8; i++) ((int64_t *)input.data)[i] = 1;
    return input;
}

static void print(const char *name, const intarsia_tensor *output) {
    printf("%s [", name);
    for (int axis = 0; axis < output->rank; axis++) printf("%s%lld", axis ? ", " : "", (long long)output->shape[axis]);
    printf("]");
    for (size_t i = 0; output->type == INTARSIA_FLOAT32 && i < 4 && i < output->bytes / 4; i++) printf(" %g", ((float *)output->data)[i]);
    printf("\n");
}

int main(int argc, char **argv) {
    intarsia_options options = {0};
    options.weights_path = argc > 1 ? argv[1] : FOLDER "/${name}.weights";
    intarsia_model model;
    stop_if(${name}_open(&model, &options), model.message);

    const intarsia_method *forward = ${name}_describe()->methods;
    const int count = forward->input_count + forward->output_count;
    intarsia_tensor *tensors = (intarsia_tensor *)allocate(count * sizeof *tensors);
    intarsia_call call = {0};
    call.inputs = tensors, call.input_count = forward->input_count;
    call.outputs = tensors + forward->input_count, call.output_count = forward->output_count;
    for (int i = 0; i < call.input_count; i++) tensors[i] = make_input(forward->inputs + i);

    stop_if(${name}_prepare(&model, &call, NULL), call.message);
    for (int i = 0; i < call.output_count; i++) call.outputs[i].data = allocate(call.outputs[i].bytes);
    stop_if(${name}_run(&model, &call), call.message);
    for (int i = 0; i < call.output_count; i++) print(forward->outputs[i].name, call.outputs + i);

    for (int i = 0; i < count; i++) free(tensors[i].data);
    free(tensors);
    ${name}_close(&model);
    return 0;
}
