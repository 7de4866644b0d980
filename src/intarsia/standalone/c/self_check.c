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

static size_t in_lines(size_t bytes) { return ceil_div(bytes, INTARSIA_ALIGNMENT) * INTARSIA_ALIGNMENT; }

// Sets up the stored call, and gives the memory that it needs with its outputs.
static intarsia_status prepare_stored(intarsia_model *model, const Check *stored, const char *file, intarsia_tensor *tensors, intarsia_call *call, size_t *bytes) {
    const intarsia_method *method = METHODS + stored->method;
    for (int i = 0; i < method->input_count; i++) {
        const Array *array = stored->arrays + i;
        tensors[i] = (intarsia_tensor){(void *)(file + array->at), array->bytes, method->inputs[i].type, array->rank, {0}};
        memcpy(tensors[i].shape, array->shape, sizeof array->shape);
    }
    *call = (intarsia_call){.inputs = tensors, .outputs = tensors + method->input_count, .method = stored->method,
                            .input_count = method->input_count, .output_count = method->output_count};
    intarsia_status status = ${name}_prepare(model, call, &call->memory_bytes);
    *bytes = call->memory_bytes;
    for (int i = 0; !status && i < call->output_count; i++) *bytes += in_lines(call->outputs[i].bytes);
    return status;
}

static intarsia_status run_stored(intarsia_model *model, intarsia_check *check, const Check *stored, char *memory) {
    intarsia_tensor tensors[MOST_TENSORS];
    intarsia_call call;
    size_t bytes;
    intarsia_status status = prepare_stored(model, stored, check->checks, tensors, &call, &bytes);
    call.memory = memory, memory += call.memory_bytes;
    for (int i = 0; !status && i < call.output_count; i++) call.outputs[i].data = memory, memory += in_lines(call.outputs[i].bytes);
    if (status || (status = ${name}_run(model, &call))) return fail(check->message, status, "%s", call.message);
    for (int i = 0; i < call.output_count; i++) {
        const Array *answer = stored->arrays + call.input_count + i;
        const int fits = call.outputs[i].bytes == (size_t)answer->bytes;
        double error = fits ? error_of(call.outputs + i, (const char *)check->checks + answer->at, answer) : INFINITY;
        if (!(error * check->limit < check->error * stored->limit)) check->error = error, check->limit = stored->limit;
        if (!(error <= stored->limit))
            return fail(check->message, INTARSIA_WRONG_ANSWER, "In stored call %d, %s differs from PyTorch's by more than the limit",
                        (i64)(stored - CHECKS), METHODS[call.method].outputs[i].name);
    }
    return INTARSIA_OK;
}

intarsia_status ${name}_check(intarsia_model *handle, intarsia_check *check) {
    if (!check) return INTARSIA_BAD_ARGUMENT;
    check->error = check->limit = 0, check->memory_needed = 0, *check->message = 0;
    if (!CHECK_COUNT) return fail(check->message, INTARSIA_BAD_ARGUMENT, "This library was written without a self-test");
    if (!check->checks || !is_aligned(check->checks, 8) || check->checks_bytes != CHECKS_BYTES)
        return fail(check->message, INTARSIA_BAD_ARGUMENT, "The checks must be the %d bytes of this export's checks.npz, at a multiple of 8", (i64)CHECKS_BYTES);
    for (int i = 0; i < CHECK_COUNT; i++) {
        intarsia_tensor tensors[MOST_TENSORS];
        intarsia_call call;
        size_t bytes;
        intarsia_status status = prepare_stored(handle, CHECKS + i, check->checks, tensors, &call, &bytes);
        if (status) return fail(check->message, status, "%s", call.message);
        check->memory_needed = most(check->memory_needed, bytes);
    }
    Model *model = opened(handle);
    void *memory = check->memory ? check->memory : take_memory(&model->idle, check->memory_needed);
    if (!memory || (check->memory && check->memory_bytes < check->memory_needed))
        return fail(check->message, INTARSIA_NO_MEMORY, "The self-test needs %d bytes of memory", (i64)check->memory_needed);
    intarsia_status status = INTARSIA_OK;
    for (int i = 0; !status && i < CHECK_COUNT; i++) status = run_stored(handle, check, CHECKS + i, memory);
    if (!check->memory) give_back_memory(&model->idle, memory);
    return status;
}
