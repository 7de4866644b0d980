// Two turns of a conversation in token ids. Usage: generate_example [ID...]
// The ids are the first prompt. For a model with an encoder they are its source, if it reads ids.
#include <stdio.h>
#include <stdlib.h>

#include "${name}.h"

#ifndef FOLDER
#define FOLDER "."
#endif

enum { MOST_IDS = 1024, TURNS = 2, NEW_TOKENS = 16 };

static void stop_if(int failed, const char *message) {
    if (!failed) return;
    fprintf(stderr, "%s\n", message);
    exit(1);
}

static int print_token(void *file, int32_t token) {
    fprintf((FILE *)file, "%d ", (int)token);
    return fflush((FILE *)file);
}

// Your own sound or picture goes here. This gives zeros for those.
static intarsia_tensor make_source(const intarsia_port *port, const int32_t *ids, int count) {
    intarsia_tensor source = {NULL, (size_t)port->element_bytes, port->type, port->rank, {0}};
    for (int axis = 0; axis < port->rank; axis++) source.bytes *= source.shape[axis] = port->shape[axis] < 0 ? count : port->shape[axis];
    stop_if(!(source.data = calloc(source.bytes, 1)), "Out of memory");
    for (size_t i = 0; port->type == INTARSIA_INT64 && i < source.bytes / 8; i++) ((int64_t *)source.data)[i] = ids[i % count];
    return source;
}

int main(int argc, char **argv) {
    static int32_t text[MOST_IDS + TURNS * NEW_TOKENS] = {1};
    int count = argc > 1 ? argc - 1 : 1;
    stop_if(count > MOST_IDS, "This example takes at most 1024 ids");
    for (int i = 1; i < argc; i++) {
        char *end;
        const long long id = strtoll(argv[i], &end, 10);
        stop_if(*end || end == argv[i] || id != (text[i - 1] = (int32_t)id), "This example takes token ids, as in: 1 504 2365");
    }

    intarsia_options options = {0};
    options.weights_path = FOLDER "/${name}.weights";
    intarsia_model model;
    stop_if(${name}_open(&model, &options), model.message);

    const intarsia_generation *generation = ${name}_describe_generation();
    intarsia_session session = {0};
    intarsia_request request = {0};
    intarsia_tensor source = {0};
    if (generation->source) {
        source = make_source(generation->source, text, count), request.source = &source;
        for (count = 0; count < generation->start_count; count++) text[count] = generation->start[count];
    }
    request.sampling = generation->sampling;
    request.prompt = text, request.most_new_tokens = NEW_TOKENS;
    request.on_token = print_token, request.context = stdout;
    for (int turn = 0; turn < TURNS; turn++) {
        request.prompt_count = count, request.new_tokens = text + count;
        stop_if(${name}_generate(&model, &session, &request), request.message);
        printf("(read %d of %d)\n", count - request.reused_count, count);
        // The user's next words would follow the answer in `text`.
        count += request.new_count, request.source = NULL;
    }

    free(source.data);
    ${name}_close_session(&session);
    ${name}_close(&model);
    return 0;
}
