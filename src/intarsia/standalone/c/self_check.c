// The self-test: stored calls, whose results are compared with PyTorch's by the measure that verified the plan.

static int is_finite(double value) { return value - value == 0; }

// The root mean square of the difference, over the answer's scale. Logits are centred along their rows first.
static double error_of(const intarsia_tensor *result, const void *answer, const Array *array) {
    const intarsia_type type = result->type;
    if (type != INTARSIA_FLOAT32 && type != INTARSIA_FLOAT64 && type != INTARSIA_COMPLEX64) {
        for (size_t i = 0; i < result->bytes; i++)
            if (((const char *)result->data)[i] != ((const char *)answer)[i]) return INFINITY;
        return 0;
    }
    const i64 count = result->bytes / (type == INTARSIA_FLOAT64 ? 8 : 4), width = array->is_centred ? array->shape[array->rank - 1] : count;
    double squares = 0;
    for (i64 row = 0; row < count; row += width) {
        double sum = 0, finite = 0;
        for (i64 i = row; i < row + width; i++) {
            double got = element(result->data, type, i), wanted = element(answer, type, i);
            if (is_finite(got) && is_finite(wanted)) sum += got - wanted, squares += (got - wanted) * (got - wanted), finite++;
            else if (got != wanted && (got == got || wanted == wanted)) return INFINITY;
        }
        if (array->is_centred && finite) squares -= sum * sum / finite;
    }
    return squares <= 0 ? 0 : sqrt(squares / count) / array->scale;
}

static intarsia_tensor stored_input(const char *file, const Array *array, intarsia_type type) {
    intarsia_tensor tensor = {(void *)(file + array->at), array->bytes, type, array->rank, {0}};
    memcpy(tensor.shape, array->shape, sizeof array->shape);
    return tensor;
}

// Returns whether the error is within the limit.
static int note_error(intarsia_check *check, const Check *stored, double error) {
    if (!(error * check->limit < check->error * stored->limit)) check->error = error, check->limit = stored->limit;
    return error <= stored->limit;
}

// Sets up the stored call, and gives the memory that it needs with its outputs.
static intarsia_status prepare_stored(intarsia_model *model, const Check *stored, const char *file, intarsia_tensor *tensors, intarsia_call *call, size_t *bytes) {
    const intarsia_method *method = METHODS + stored->method;
    for (int i = 0; i < method->input_count; i++) tensors[i] = stored_input(file, stored->arrays + i, method->inputs[i].type);
    *call = (intarsia_call){.inputs = tensors, .outputs = tensors + method->input_count, .method = stored->method, .ignores_padding = stored->ignores_padding,
                            .input_count = method->input_count, .output_count = method->output_count};
    intarsia_status status = ${name}_prepare(model, call, &call->memory_bytes);
    *bytes = call->memory_bytes;
    for (int i = 0; !status && i < call->output_count; i++) *bytes += in_lines(call->outputs[i].bytes);
    return status;
}

static intarsia_status run_stored(intarsia_model *model, intarsia_check *check, const Check *stored, intarsia_call *call, char *memory) {
    call->memory = memory, memory += call->memory_bytes;
    for (int i = 0; i < call->output_count; i++) call->outputs[i].data = memory, memory += in_lines(call->outputs[i].bytes);
    const intarsia_status status = ${name}_run(model, call);
    if (status) return fail(check->message, status, "%s", call->message);
    for (int i = 0; i < call->output_count; i++) {
        const Array *answer = stored->arrays + call->input_count + i;
        const int fits = call->outputs[i].bytes == (size_t)answer->bytes;
        double error = fits ? error_of(call->outputs + i, (const char *)check->checks + answer->at, answer) : INFINITY;
        if (!note_error(check, stored, error))
            return fail(check->message, INTARSIA_WRONG_ANSWER, "In stored call %d, %s differs from PyTorch's by more than the limit",
                        (i64)(stored - CHECKS), METHODS[call->method].outputs[i].name);
    }
    return INTARSIA_OK;
}

#ifdef STEP_METHOD
// The arrays are a text, any source, and the logits of the text's last tokens, which are read one at a time.
// Without `memory`, it only gives the bytes that this needs.
static intarsia_status check_step(Model *model, intarsia_check *check, const Check *stored, void *memory, size_t *bytes) {
    if (!model) return fail(check->message, INTARSIA_BAD_ARGUMENT, "The model is not open, or is another library's");
    const char *file = check->checks;
    const Array *text = stored->arrays, *logits = text + (GENERATION.source ? 2 : 1);
    const i64 count = text->shape[1], rows = logits->shape[0];
    const intarsia_tensor source = GENERATION.source ? stored_input(file, text + 1, GENERATION.source->type) : (intarsia_tensor){0};
    intarsia_status status = measure_session(model, count, GENERATION.source ? &source : 0, bytes, check->message);
    if (status || !memory) return status;
    Session s = {0};
    if ((status = resume(&s, model, memory, *bytes, check->message))) return status;
    if (GENERATION.source && (status = read_source(model, &s, &source, check->message))) return status;
    for (i64 i = 0; i < count; i++) tokens_of(&s)[i] = ((const i64 *)(file + text->at))[i];
    double squares = 0;
    for (i64 row = 0; row < rows; row++) {
        if ((status = read_tokens(model, &s, count - rows + row + 1, check->message))) return status;
        const intarsia_tensor result = flat_tensor(s.buffers->logits, INTARSIA_FLOAT32, 1, VOCABULARY);
        const double error = error_of(&result, file + logits->at + row * result.bytes, logits);
        squares += error * error;
    }
    if (note_error(check, stored, sqrt(squares / rows))) return INTARSIA_OK;
    return fail(check->message, INTARSIA_WRONG_ANSWER, "In the stored text, the logits of generate differ from PyTorch's by more than the limit");
}
#endif

// Runs the stored call in `memory`. Without that, it only gives the bytes that the call needs.
static intarsia_status check_one(intarsia_model *model, intarsia_check *check, const Check *stored, char *memory, size_t *bytes) {
#ifdef STEP_METHOD
    if (stored->method == STEP_METHOD) return check_step(opened(model), check, stored, memory, bytes);
#endif
    intarsia_tensor tensors[MOST_TENSORS];
    intarsia_call call;
    const intarsia_status status = prepare_stored(model, stored, check->checks, tensors, &call, bytes);
    return status ? fail(check->message, status, "%s", call.message) : memory ? run_stored(model, check, stored, &call, memory) : INTARSIA_OK;
}

intarsia_status ${name}_check(intarsia_model *handle, intarsia_check *check) {
    if (!check) return INTARSIA_BAD_ARGUMENT;
    check->error = check->limit = 0, check->memory_needed = 0, *check->message = 0;
    if (!CHECK_COUNT) return fail(check->message, INTARSIA_BAD_ARGUMENT, "This library was written without a self-test");
    if (!check->checks || !is_aligned(check->checks, 8) || check->checks_bytes != CHECKS_BYTES)
        return fail(check->message, INTARSIA_BAD_ARGUMENT, "The checks must be the %d bytes of this export's checks.npz, at a multiple of 8", (i64)CHECKS_BYTES);
    size_t bytes;
    for (int i = 0; i < CHECK_COUNT; i++) {
        const intarsia_status status = check_one(handle, check, CHECKS + i, 0, &bytes);
        if (status) return status;
        check->memory_needed = most(check->memory_needed, bytes);
    }
    Model *model = opened(handle);
    void *memory = check->memory ? check->memory : take_memory(&model->idle, check->memory_needed);
    if (!memory || (check->memory && check->memory_bytes < check->memory_needed))
        return fail(check->message, INTARSIA_NO_MEMORY, "The self-test needs %d bytes of memory", (i64)check->memory_needed);
    intarsia_status status = INTARSIA_OK;
    for (int i = 0; !status && i < CHECK_COUNT; i++) status = check_one(handle, check, CHECKS + i, memory, &bytes);
    if (!check->memory) give_back_memory(&model->idle, memory);
    return status;
}
