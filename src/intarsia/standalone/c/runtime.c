// The functions of the header, over a model's tables. Nothing that a caller gives is used before it is checked.
#include <stdarg.h>

#define COUNT(array) (int)(sizeof(array) / sizeof *(array))
_Static_assert(sizeof(Model) <= sizeof((intarsia_model *)0)->internal, "The model has no room for its state");

// ---- Messages.

#define SMALL_SESSION "The session's memory is too small for this text. ${name}_prepare_session says how much it needs"

static char *append(char *to, const char *end, const char *text) {
    while (*text && to < end) *to++ = *text++;
    return to;
}

static char *append_number(char *to, const char *end, i64 number) {
    char digits[21] = {0}, *first = digits + 20;
    uint64_t rest = number < 0 ? -(uint64_t)number : (uint64_t)number;
    do *--first = '0' + rest % 10;
    while (rest /= 10);
    if (number < 0) *--first = '-';
    return append(to, end, first);
}

// In the format, %s takes a string and %d an i64. Some platforms have no snprintf.
static intarsia_status fail(char *message, intarsia_status status, const char *format, ...) {
    const char *end = message + INTARSIA_MESSAGE_BYTES - 1;
    va_list values;
    va_start(values, format);
    for (; *format && message < end; format++) {
        if (*format != '%') *message++ = *format;
        else if (*++format == 's') message = append(message, end, va_arg(values, const char *));
        else message = append_number(message, end, va_arg(values, i64));
    }
    va_end(values);
    *message = 0;
    return status;
}

static intarsia_status failure_of_program(char *message, i64 status) {
    if (status == DONE) return INTARSIA_OK;
    if (status == BAD_SIZE) return fail(message, INTARSIA_BAD_SHAPE, "At these shapes, a size overflows, outgrows the address space, or divides by zero");
    if (status == OUT_OF_BOUNDS) return fail(message, INTARSIA_BAD_SHAPE, "At these shapes, the model reaches outside a tensor");
    if (status == ZERO_DIVISOR) return fail(message, INTARSIA_ZERO_DIVISOR, "The model divides an integer by zero");
    return fail(message, INTARSIA_BAD_INDEX, "An index, such as a token id, lies outside its table");
}

// ---- Opening.

static int is_aligned(const void *memory, size_t alignment) { return (uintptr_t)memory % alignment == 0; }

static size_t in_lines(size_t bytes) { return ceil_div(bytes, INTARSIA_ALIGNMENT) * INTARSIA_ALIGNMENT; }

static int are_equal(const char *a, const char *b) {
    while (*a && *a == *b) a++, b++;
    return *a == *b;
}

static const char *missing_feature(const InstructionSet *set) {
    const char *const *feature = set->features;
    while (*feature && has_feature(*feature)) feature++;
    return *feature;
}

static intarsia_status choose_set(intarsia_model *model, const char *wanted, const InstructionSet **set) {
    const char *missing = 0;
    for (int i = 0; i < COUNT(SETS); i++) {
        if (wanted && *wanted && !are_equal(wanted, SET_NAMES[i])) continue;
        model->instruction_set = SET_NAMES[i], *set = SETS + i;
        if (!(missing = missing_feature(*set))) return INTARSIA_OK;
    }
    if (missing) return fail(model->message, INTARSIA_BAD_PROCESSOR, "The %s kernels need %s, which this processor lacks", model->instruction_set, missing);
    return fail(model->message, INTARSIA_BAD_PROCESSOR, "This library has kernels for %s, and none for the instruction set %s", SET_LIST, wanted);
}

// So many chunks of the file are in the process's memory at once.
enum { MOST_CHUNKS = 8 };
typedef struct { Queue queues[MOST_CHUNKS]; uint64_t sums[MOST_CHUNKS]; const Model *model; i64 threads; } Summing;

static void sum_share(void *data, i64 round, i64 thread) {
    Summing *s = data;
    Team *team = &(Team){thread, s->threads, 0, s->queues};
    const i64 bytes = DESCRIPTION.weights_bytes, run = MOST_CHUNKS / s->threads * CHUNK_BYTES;
    EACH_TASK(task, ceil_div(bytes, run)) {
        const i64 first = task * run, end = least(bytes, first + run);
        for (i64 at = first; at < end; at += CHUNK_BYTES) s->sums[thread] += chunk_checksum((const uint64_t *)s->model->weights, bytes, at / CHUNK_BYTES);
        // A call reads only a part of the file.
        if (s->model->is_mapped) forget_pages(s->model->weights + first, end - first);
    }
}

static uint64_t checksum(const Model *model) {
    Summing s = {.model = model, .threads = least(least(model->threads, MOST_CHUNKS), ceil_div(DESCRIPTION.weights_bytes, CHUNK_BYTES))};
    if (s.threads > 1) loops_of(model)(sum_share, &s, 1, s.threads);
    else sum_share(&s, 0, 0);
    for (int thread = 1; thread < s.threads; thread++) s.sums[0] += s.sums[thread];
    return s.sums[0];
}

static intarsia_status find_weights(Model *model, const intarsia_options *options, char *message) {
    const char *path = options->weights_path, *name = path ? path : "the memory";
    size_t bytes = path ? 0 : options->weights_bytes;
    if (!path == !options->weights) return fail(message, INTARSIA_BAD_ARGUMENT, "Give either weights_path or weights");
    model->weights = options->weights, model->is_mapped = path != 0;
    const char *failure = path ? map_file(path, &model->weights, &bytes) : 0;
    if (failure) return fail(message, INTARSIA_BAD_WEIGHTS, "Can't read the weights: %s: %s", failure, path);
    intarsia_status status = INTARSIA_OK;
    if (!is_aligned(model->weights, INTARSIA_ALIGNMENT))
        status = fail(message, INTARSIA_BAD_ARGUMENT, "The weights must start at a multiple of INTARSIA_ALIGNMENT");
    else if (bytes != DESCRIPTION.weights_bytes)
        status = fail(message, INTARSIA_BAD_WEIGHTS, "The weights have %d bytes, not %d. They are cut off, or from another export: %s",
                      (i64)bytes, (i64)DESCRIPTION.weights_bytes, name);
    else if (!options->skips_checksum && checksum(model) != WEIGHTS_CHECKSUM)
        status = fail(message, INTARSIA_BAD_WEIGHTS, "The weights fail their checksum. They are damaged, or from another export: %s", name);
    if (status && path) unmap_file(model->weights, bytes);
    return status;
}

const intarsia_description *${name}_describe(void) { return &DESCRIPTION; }

intarsia_status ${name}_open(intarsia_model *handle, const intarsia_options *options) {
    if (!handle) return INTARSIA_BAD_ARGUMENT;
    memset(handle, 0, sizeof *handle);
    Model *model = (Model *)handle->internal;
    if (!options) return fail(handle->message, INTARSIA_BAD_ARGUMENT, "The options are null, and must say where the weights are");
    if (options->threads < 0) return fail(handle->message, INTARSIA_BAD_ARGUMENT, "threads is %d, and must be 0 or more", (i64)options->threads);
    handle->threads = model->threads = threads_for(options->threads);
    model->parallel_for = options->parallel_for, model->context = options->context;
    intarsia_status status = choose_set(handle, options->instruction_set ? options->instruction_set : forced_set(), &model->set);
    if (!status) status = find_weights(model, options, handle->message);
    if (!status) model->identity = &DESCRIPTION;
    return status;
}

static Model *opened(intarsia_model *handle) {
    Model *model = handle ? (Model *)handle->internal : 0;
    return model && model->identity == &DESCRIPTION ? model : 0;
}

void ${name}_close(intarsia_model *handle) {
    Model *model = opened(handle);
    if (!model) return;
    if (model->is_mapped) unmap_file(model->weights, DESCRIPTION.weights_bytes);
    free_memory(&model->idle);
    memset(model, 0, sizeof *model);
}

// ---- Shapes.

// The words of a `Binding` with so many sizes.
#define BINDING_WORDS(sizes) (sizeof(Binding) / sizeof(i64) + (sizes))

// A graph at a call's shapes. With `tokens`, it runs so many end to end.
typedef struct { const Graph *graph; i64 tokens, words[BINDING_WORDS(MOST_SHAPE_SIZES)]; } Fit;

// What a call's memory starts with. The program's scratch memory follows.
typedef struct {
    _Alignas(INTARSIA_ALIGNMENT) i64 binding[BINDING_WORDS(MOST_SIZES)];
    uintptr_t links[MOST_LINKS], tensors[MOST_TENSORS];
} Preamble;

static i64 size_in(const Fit *fit, i64 number) { return ((const Binding *)fit->words)->sizes[number]; }
static const Image *image_of(const Model *model, const Fit *fit) { return model->set->images + (fit->tokens ? fit->graph->packing.image : fit->graph - GRAPHS); }

// Or -1, if they are more than an object can have.
static i64 bytes_of(const intarsia_port *port, int rank, const i64 *shape) {
    i64 bytes = port->element_bytes;
    for (int axis = 0; axis < rank; axis++)
        if (shape[axis] < 0 || __builtin_mul_overflow(bytes, shape[axis], &bytes)) return -1;
    return bytes <= PTRDIFF_MAX ? bytes : -1;
}

static int starts_afresh(const intarsia_port *port, const intarsia_tensor *input) { return port->is_state && !input->data; }

// Gives all the dimensions of the inputs. Only so many `methods` may be called: the rest are the library's own.
static intarsia_status read_call(const Model *model, intarsia_call *call, int methods, i64 *dimensions) {
    char *message = call->message;
    *message = 0;
    if (!model) return fail(message, INTARSIA_BAD_ARGUMENT, "The model is not open, or is another library's");
    if (stack_left() < INTARSIA_STACK_BYTES || stack_left() < 2 * sizeof(Preamble))
        return fail(message, INTARSIA_NO_MEMORY, "This thread has only %d bytes of stack left. Start it with 1 MB", (i64)stack_left());
    if (call->method < 0 || call->method >= methods)
        return fail(message, INTARSIA_BAD_ARGUMENT, "The method is %d, but the model has only %d", (i64)call->method, (i64)methods);
    const intarsia_method *method = METHODS + call->method;
    if (!call->inputs || !call->outputs || call->input_count != method->input_count || call->output_count != method->output_count)
        return fail(message, INTARSIA_BAD_ARGUMENT, "A call of %s needs %d inputs and %d outputs, with their counts", method->name,
                    (i64)method->input_count, (i64)method->output_count);
    for (int i = 0; i < method->input_count; i++) {
        const intarsia_port *port = method->inputs + i;
        const intarsia_tensor *input = call->inputs + i;
        const int is_given = !starts_afresh(port, input);
        if (is_given && input->type != port->type) return fail(message, INTARSIA_BAD_ARGUMENT, "%s has the wrong type. It must be %s", port->name, port->text);
        if (is_given && input->rank != port->rank)
            return fail(message, INTARSIA_BAD_SHAPE, "%s has rank %d, but must be %s", port->name, (i64)input->rank, port->text);
        if (is_given && bytes_of(port, port->rank, input->shape) < 0) return fail(message, INTARSIA_BAD_SHAPE, "%s has a size that is negative or too large", port->name);
        for (int axis = 0; axis < port->rank; axis++) *dimensions++ = (is_given ? input->shape : port->shape)[axis];
    }
    return INTARSIA_OK;
}

// Finds the method's next graph, after the fit's own, that takes these dimensions. The message is its first graph's.
static intarsia_status next_fit(intarsia_call *call, const i64 *dimensions, Fit *fit) {
    char later[INTARSIA_MESSAGE_BYTES];
    for (fit->graph = fit->graph ? fit->graph + 1 : GRAPHS; fit->graph < GRAPHS + COUNT(GRAPHS); fit->graph++) {
        const Graph *graph = fit->graph;
        if (graph->method != call->method) continue;
        char *message = *call->message ? later : call->message;
        if (failure_of_program(message, bind_program((const Program *)graph->shapes, dimensions, 1, (Binding *)fit->words))) continue;
        const Condition *c = graph->conditions, *end = c + graph->condition_count;
        while (c < end && c->low <= size_in(fit, c->size) && size_in(fit, c->size) <= c->high) c++;
        if (c == end) return INTARSIA_OK;
        fail(message, INTARSIA_BAD_SHAPE, "%s %d", c->complaint, size_in(fit, c->shown));
    }
    return INTARSIA_BAD_SHAPE;
}

// Sets the output's type and shape, and gives the bytes that those take.
static intarsia_status shape_output(intarsia_call *call, const Fit *fit, int index, size_t *bytes) {
    const intarsia_port *port = METHODS[call->method].outputs + index;
    const Shape *shape = fit->graph->outputs + index;
    intarsia_tensor *output = call->outputs + index;
    output->type = port->type, output->rank = shape->rank;
    for (int axis = 0; axis < shape->rank; axis++) output->shape[axis] = size_in(fit, shape->sizes[axis]);
    i64 needed = bytes_of(port, output->rank, output->shape);
    if (needed < 0) return fail(call->message, INTARSIA_BAD_SHAPE, "At these shapes, %s has a size that is negative or too large", port->name);
    *bytes = needed;
    return INTARSIA_OK;
}

// Gives the bytes of memory that the call needs.
static intarsia_status bind_image(const Model *model, intarsia_call *call, const Fit *fit, Binding *binding, size_t *bytes) {
    i64 threads = size_in(fit, fit->graph->work) >= PARALLEL_WORK ? model->threads : 1;
    i64 symbols[MOST_SYMBOLS];
    for (int i = 0; i < fit->graph->symbol_count; i++) symbols[i] = size_in(fit, fit->graph->symbols[i]);
    if (fit->tokens) symbols[fit->graph->symbol_count] = fit->tokens;
    i64 status = bind_program((const Program *)image_of(model, fit)->program, symbols, threads, binding);
    if (!status && binding->scratch_bytes > PTRDIFF_MAX - (i64)sizeof(Preamble) - INTARSIA_ALIGNMENT) status = BAD_SIZE;
    if (!status) *bytes = sizeof(Preamble) + in_lines(binding->scratch_bytes);
    return failure_of_program(call->message, status);
}

// Its frame is as large as the model, and is gone before any kernel's.
OUTLINED intarsia_status measure(const Model *model, intarsia_call *call, const Fit *fit, size_t *bytes) {
    i64 binding[BINDING_WORDS(MOST_SIZES)];
    return bind_image(model, call, fit, (Binding *)binding, bytes);
}

static intarsia_status prepare_call(const Model *model, intarsia_call *call, int methods, size_t *memory_bytes) {
    i64 dimensions[MOST_DIMENSIONS];
    Fit fit = {0};
    size_t needed = 0, bytes = 0;
    intarsia_status status = read_call(model, call, methods, dimensions);
    if (!status) status = next_fit(call, dimensions, &fit);
    for (int i = 0; !status && i < call->output_count; i++) status = shape_output(call, &fit, i, &call->outputs[i].bytes);
    // The mask is not read here, so there must be room for whichever graph it leads to.
    while (!status && !(status = measure(model, call, &fit, &bytes))) {
        needed = most(needed, bytes);
        if (fit.graph->packing.image) {
            const i64 *shape = call->inputs[fit.graph->packing.mask].shape;
            fit.tokens = shape[0] * shape[1];
            if ((status = measure(model, call, &fit, &bytes))) break;
            needed = most(needed, bytes), fit.tokens = 0;
        }
        if (fit.graph->mask < 0 || next_fit(call, dimensions, &fit)) break;
    }
    if (status) return status;
    if (memory_bytes) *memory_bytes = needed;
    *call->message = 0;
    return INTARSIA_OK;
}

intarsia_status ${name}_prepare(intarsia_model *handle, intarsia_call *call, size_t *memory_bytes) {
    return call ? prepare_call(opened(handle), call, DESCRIPTION.method_count, memory_bytes) : INTARSIA_BAD_ARGUMENT;
}

// ---- Running.

static double element(const void *data, intarsia_type type, i64 index) {
    switch (type) {
        case INTARSIA_FLOAT32: case INTARSIA_COMPLEX64: return ((const float *)data)[index];
        case INTARSIA_FLOAT64: return ((const double *)data)[index];
        case INTARSIA_INT64: return ((const int64_t *)data)[index];
        case INTARSIA_INT32: return ((const int32_t *)data)[index];
        case INTARSIA_INT16: return ((const int16_t *)data)[index];
        case INTARSIA_INT8: return ((const int8_t *)data)[index];
        default: return ((const uint8_t *)data)[index];
    }
}

static int shows_padding(const intarsia_call *call, const Graph *graph) {
    if (graph->mask < 0 || (graph->may_ignore_padding && call->ignores_padding)) return 0;
    const intarsia_tensor *mask = call->inputs + graph->mask;
    const intarsia_port *port = METHODS[call->method].inputs + graph->mask;
    for (i64 i = bytes_of(port, mask->rank, mask->shape) / port->element_bytes; i--;)
        if (element(mask->data, mask->type, i) != graph->unpadded) return 1;
    return 0;
}

// Or 0, unless the call may skip padding, and has some: each row of its mask is ones, and then only zeros.
static i64 tokens_to_pack(const intarsia_call *call, const Packing *packing) {
    if (!packing->image || (packing->outputs_by_token && !call->ignores_padding)) return 0;
    const intarsia_tensor *mask = call->inputs + packing->mask;
    const i64 width = mask->shape[1], count = mask->shape[0] * width;
    i64 tokens = 0;
    for (i64 start = 0; start < count; start += width) {
        i64 at = start;
        while (at < start + width && element(mask->data, mask->type, at) == 1) at++;
        if (at == start) return 0;
        for (tokens += at - start; at < start + width; at++)
            if (element(mask->data, mask->type, at) != 0) return 0;
    }
    return tokens < count ? tokens : 0;
}

typedef struct { uintptr_t start; size_t bytes; } Extent;

static int overlap(Extent a, Extent b) { return a.bytes && b.bytes && (a.start < b.start ? b.start - a.start < a.bytes : a.start - b.start < b.bytes); }

static intarsia_status locate(char *message, const intarsia_port *port, const intarsia_tensor *tensor, size_t bytes, Extent *extent) {
    *extent = (Extent){(uintptr_t)tensor->data, bytes};
    if (bytes && !tensor->data) return fail(message, INTARSIA_BAD_ARGUMENT, "%s has no data", port->name);
    if (!is_aligned(tensor->data, port->type == INTARSIA_COMPLEX64 ? 4 : port->element_bytes))
        return fail(message, INTARSIA_BAD_ARGUMENT, "The data of %s is not aligned for its type", port->name);
    if (tensor->bytes < bytes) return fail(message, INTARSIA_BAD_ARGUMENT, "%s has %d bytes, but its shape needs %d", port->name, (i64)tensor->bytes, (i64)bytes);
    return INTARSIA_OK;
}

static intarsia_status locate_inputs(const Model *model, intarsia_call *call, Extent *extents) {
    intarsia_status status = INTARSIA_OK;
    for (int i = 0; !status && i < call->input_count; i++) {
        const intarsia_port *port = METHODS[call->method].inputs + i;
        const intarsia_tensor *input = call->inputs + i;
        if (starts_afresh(port, input)) extents[i] = (Extent){(uintptr_t)(model->weights + FIRST_STATES[call->method][i]), 0};
        else status = locate(call->message, port, input, bytes_of(port, input->rank, input->shape), extents + i);
    }
    return status;
}

static intarsia_status locate_outputs(intarsia_call *call, const Fit *fit, Extent *extents) {
    for (int i = 0; i < call->output_count; i++) {
        const intarsia_port *port = METHODS[call->method].outputs + i;
        Extent *extent = extents + call->input_count + i;
        size_t bytes = 0;
        intarsia_status status = shape_output(call, fit, i, &bytes);
        if (status || (status = locate(call->message, port, call->outputs + i, bytes, extent))) return status;
        for (const Extent *other = extents; other < extent; other++)
            if (overlap(*extent, *other)) return fail(call->message, INTARSIA_BAD_ARGUMENT, "The output %s overlaps another tensor", port->name);
    }
    return INTARSIA_OK;
}

static intarsia_status run_in(const Model *model, intarsia_call *call, const Fit *fit, const Extent *extents, Preamble *memory, size_t bytes) {
    const int tensor_count = call->input_count + call->output_count;
    if (!is_aligned(memory, INTARSIA_ALIGNMENT)) return fail(call->message, INTARSIA_BAD_ARGUMENT, "The memory must start at a multiple of INTARSIA_ALIGNMENT");
    for (int i = 0; i < tensor_count; i++)
        if (overlap(extents[i], (Extent){(uintptr_t)memory, bytes})) return fail(call->message, INTARSIA_BAD_ARGUMENT, "The memory overlaps a tensor");
    size_t needed = sizeof *memory;
    intarsia_status status = bytes < needed ? INTARSIA_OK : bind_image(model, call, fit, (Binding *)memory->binding, &needed);
    if (status) return status;
    if (bytes < needed && call->method >= DESCRIPTION.method_count) return fail(call->message, INTARSIA_NO_MEMORY, SMALL_SESSION);
    if (bytes < needed) return fail(call->message, INTARSIA_NO_MEMORY, "The memory has %d bytes, which is too little. ${name}_prepare says how much", (i64)bytes);

    const InstructionSet *set = model->set;
    const Image *image = image_of(model, fit);
    const Program *program = (const Program *)image->program;
    for (int i = 0; i < tensor_count; i++) memory->tensors[i] = extents[i].start;
    for (i64 i = 0; i < program->links; i++) {
        const i64 link = image->links[i], function = ~link;
        if (link >= 0) memory->links[i] = (uintptr_t)(model->weights + link);
        else memory->links[i] = (uintptr_t)(function < set->kernel_count ? set->kernels[function] : set->formulas[function - set->kernel_count]);
    }
    char is_well[MOST_TENSORS];
    for (int i = 0; i < fit->graph->alarm_count; i++) memory->tensors[tensor_count + i] = (uintptr_t)(is_well + i);
    i64 outcome = run_program(program, (const Binding *)memory->binding, memory->links, memory->tensors, (char *)(memory + 1),
                              loops_of(model), model->threads, 0);
    *call->message = 0;
    for (int i = 0; outcome == DONE && i < fit->graph->alarm_count; i++)
        if (!is_well[i]) return fail(call->message, INTARSIA_BAD_VALUE, "%s", fit->graph->alarms[i]);
    return failure_of_program(call->message, outcome);
}

static intarsia_status run_call(Model *model, intarsia_call *call, int methods) {
    i64 dimensions[MOST_DIMENSIONS];
    Extent extents[MOST_TENSORS];
    Fit fit = {0};
    intarsia_status status = read_call(model, call, methods, dimensions);
    if (!status) status = next_fit(call, dimensions, &fit);
    if (!status) status = locate_inputs(model, call, extents);
    while (!status && shows_padding(call, fit.graph))
        if (next_fit(call, dimensions, &fit)) status = fail(call->message, INTARSIA_BAD_SHAPE, "At these shapes, the model takes no padding");
    if (!status) status = locate_outputs(call, &fit, extents);
    if (status) return status;
    fit.tokens = tokens_to_pack(call, &fit.graph->packing);
    if (call->memory) return run_in(model, call, &fit, extents, call->memory, call->memory_bytes);

    size_t bytes = 0;
    if ((status = measure(model, call, &fit, &bytes))) return status;
    void *memory = take_memory(&model->idle, bytes);
    if (!memory) return fail(call->message, INTARSIA_NO_MEMORY, "The call needs %d bytes of memory, which can't be allocated", (i64)bytes);
    status = run_in(model, call, &fit, extents, memory, bytes);
    give_back_memory(&model->idle, memory);
    return status;
}

intarsia_status ${name}_run(intarsia_model *handle, intarsia_call *call) {
    return call ? run_call(opened(handle), call, DESCRIPTION.method_count) : INTARSIA_BAD_ARGUMENT;
}
