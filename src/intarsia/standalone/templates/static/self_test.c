// Compares the library with PyTorch's stored answers, which are linked in. It gives 0 only if they agree.
#include <stdio.h>

#include "${name}_static.h"

static intarsia_model model;
static _Alignas(INTARSIA_ALIGNMENT) char memory[${NAME}_CHECK_MEMORY_BYTES];

int main(void) {
    const intarsia_options options = {.weights = ${name}_weights, .weights_bytes = sizeof ${name}_weights};
    intarsia_check check = {.checks = ${name}_checks, .checks_bytes = sizeof ${name}_checks, .memory = memory, .memory_bytes = sizeof memory};
    if (${name}_open(&model, &options)) return printf("FAILED: %s\n", model.message), 1;
    if (${name}_check(&model, &check)) return printf("FAILED: error %.1e, limit %.1e. %s\n", check.error, check.limit, check.message), 1;
    printf("passed: error %.1e, limit %.1e\n", check.error, check.limit);
    return 0;
}
