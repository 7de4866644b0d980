// Compares the library with PyTorch's stored answers, on each instruction set that this processor has.
// Usage: self_test [FOLDER]. It exits with 0 only if they all agree.
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "${name}.h"

static char folder[4096] = ".";

static const char *in_folder(const char *name) {
    static char path[sizeof folder + 128];
    snprintf(path, sizeof path, "%s/%s", folder, name);
    return path;
}

static void *read_file(const char *path, size_t *bytes) {
    FILE *file = fopen(path, "rb");
    if (!file) return NULL;
    long end = fseek(file, 0, SEEK_END) ? -1 : ftell(file);
    void *data = end > 0 ? malloc(end) : NULL;
    rewind(file);
    if (data) *bytes = fread(data, 1, end, file);
    fclose(file);
    return data;
}

int main(int argc, char **argv) {
    const char *slash = strrchr(argv[0], '/') ? strrchr(argv[0], '/') : strrchr(argv[0], '\\');
    if (argc > 1) snprintf(folder, sizeof folder, "%s", argv[1]);
    else if (slash) snprintf(folder, sizeof folder, "%.*s", (int)(slash - argv[0]), argv[0]);
    intarsia_check check = {0};
    void *checks = read_file(in_folder("checks.npz"), &check.checks_bytes);
    if (!(check.checks = checks)) return printf("FAILED: can't read %s\n", in_folder("checks.npz")), 1;

    const intarsia_description *description = ${name}_describe();
    intarsia_options options = {0};
    options.weights_path = in_folder("${name}.weights");
    int passed = 0, failed = 0;
    for (int i = 0; i < description->instruction_set_count; i++) {
        intarsia_model model;
        options.instruction_set = description->instruction_sets[i];
        intarsia_status status = ${name}_open(&model, &options);
        printf("%-12s ", options.instruction_set);
        if (status == INTARSIA_BAD_PROCESSOR) printf("skipped: %s\n", model.message);
        else if (status) failed++, printf("FAILED: %s\n", model.message);
        else if (${name}_check(&model, &check)) failed++, printf("FAILED: error %.1e, limit %.1e. %s\n", check.error, check.limit, check.message);
        else passed++, printf("passed: error %.1e, limit %.1e\n", check.error, check.limit);
        ${name}_close(&model);
    }
    free(checks);
    return failed || !passed;
}
