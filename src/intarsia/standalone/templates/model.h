// A model as a library, written by Intarsia. main.c shows a whole call.
//
//     ${name}_describe   Its inputs and outputs
//     ${name}_open       Maps and checks the weights, and chooses the kernels for this processor
//     ${name}_prepare    The outputs' shapes, and the memory that a call of these shapes needs
//     ${name}_run
//     ${name}_close
//
// Any number of threads may prepare and run on one open model, each with its own call. A forked child may too.
// A function that fails gives a status, and says why in the `message` of its last struct. It never aborts.
// Start every struct as zeros, which are the defaults. All exported models share the types.
#ifndef ${name}_INTARSIA_H
#define ${name}_INTARSIA_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#ifndef INTARSIA_INTERFACE
#define INTARSIA_INTERFACE 1

#define INTARSIA_MAX_RANK 8
#define INTARSIA_MESSAGE_BYTES 256
// Memory and weights that the caller supplies start at a multiple of this. Tensors need only their type's alignment.
#define INTARSIA_ALIGNMENT 64
// Kernels keep their tiles on the stack. A thread that calls them, or runs their tasks, needs this much of it free.
// A freestanding library needs far less, and its ${name}_static.h says how much.
#define INTARSIA_STACK_BYTES (384 * 1024)

typedef enum {
    INTARSIA_OK,
    INTARSIA_BAD_ARGUMENT,   // A null or misaligned pointer, a wrong count or type, or a model that is not open.
    INTARSIA_BAD_SHAPE,      // The model doesn't take inputs of these shapes.
    INTARSIA_BAD_INDEX,      // An index, such as a token id, lies outside its table. The outputs mean nothing.
    INTARSIA_ZERO_DIVISOR,   // The model divides an integer by zero. The outputs mean nothing.
    INTARSIA_BAD_WEIGHTS,    // They can't be read, are damaged, or come from another export.
    INTARSIA_NO_MEMORY,      // Too little was supplied, none could be allocated, or the thread's stack is too small.
    INTARSIA_BAD_PROCESSOR,  // The library has no kernels for it, or not those that were asked for.
    INTARSIA_WRONG_ANSWER,   // The self-test failed.
    INTARSIA_BAD_VALUE,      // The model's own check fails, or NaN or Inf reaches a kernel that can't take it.
    INTARSIA_WIDEST_STATUS = INT32_MAX,  // Makes the enum an int, whatever the compiler's habit.
} intarsia_status;

// A bool is a byte that holds 0 or 1. A complex number is two floats.
typedef enum {
    INTARSIA_FLOAT32 = 1, INTARSIA_FLOAT64, INTARSIA_INT64, INTARSIA_INT32, INTARSIA_INT16, INTARSIA_INT8,
    INTARSIA_UINT8, INTARSIA_BOOL, INTARSIA_COMPLEX64, INTARSIA_WIDEST_TYPE = INT32_MAX,
} intarsia_type;

// An input or an output.
typedef struct {
    const char *name;
    const char *text;  // Such as "int64[batch, length]".
    intarsia_type type;
    int element_bytes, rank;
    int is_state;                            // An input that the output "new_NAME" gives for the next call.
    int64_t shape[INTARSIA_MAX_RANK];        // With -1 for a size that varies.
    int64_t usual_shape[INTARSIA_MAX_RANK];  // The shape that the model was tuned for.
} intarsia_port;

typedef struct {
    const char *name;
    int input_count, output_count;
    const intarsia_port *inputs, *outputs;
} intarsia_method;

// The first method is "forward". Most models have no other. The instruction sets come best first.
typedef struct {
    int method_count, instruction_set_count;
    const intarsia_method *methods;
    const char *const *instruction_sets;
    uint64_t weights_bytes;
    const char *id;  // Differs between exports that differ.
} intarsia_description;

// Calls `task(data, index)` for each index below `count`, on any threads and in any order, and returns when all have.
typedef void intarsia_task(void *data, int index);
typedef void intarsia_parallel_for(void *context, intarsia_task *task, void *data, int count);

typedef struct {
    const char *weights_path;  // A file to map. It must not be changed in place while the model is open.
    const void *weights;       // Or its bytes, which are not copied, and so must outlast the model.
    size_t weights_bytes;
    int threads;                          // The most for one call. By default, one for each usable core.
    intarsia_parallel_for *parallel_for;  // Your threads. With this, the library starts none.
    void *context;                        // For `parallel_for`.
    const char *instruction_set;          // By default $INTARSIA_ISA, or else the best that the processor has.
    int skips_checksum;                   // Damaged weights then give wrong answers.
} intarsia_options;

// Yours to place anywhere, but not to copy while it is open.
typedef struct {
    const char *instruction_set;  // What `open` chose.
    int threads;
    char message[INTARSIA_MESSAGE_BYTES];
    void *internal[24];
} intarsia_model;

// Dense, with the last dimension innermost. `data` has room for `bytes`.
typedef struct {
    void *data;
    size_t bytes;
    intarsia_type type;
    int rank;
    int64_t shape[INTARSIA_MAX_RANK];
} intarsia_tensor;

// The tensors are in the order of the method's ports. State with no `data` starts as it was when exported.
// No output may overlap another tensor.
typedef struct {
    const intarsia_tensor *inputs;
    intarsia_tensor *outputs;
    int input_count, output_count;
    int method;
    int ignores_padding;  // You read no output at a masked position. Those may then be anything, which is faster.
    void *memory;         // To work in. With this, `run` allocates nothing. Without, the model keeps some until it closes.
    size_t memory_bytes;
    char message[INTARSIA_MESSAGE_BYTES];
} intarsia_call;

// The self-test. self_test.c shows its use.
typedef struct {
    const void *checks;  // The bytes of checks.npz, at a multiple of 8.
    size_t checks_bytes;
    void *memory;  // As in a call. If there is too little, `memory_needed` says how much will do.
    size_t memory_bytes, memory_needed;
    double error, limit;  // Of the call that came nearest to its limit.
    char message[INTARSIA_MESSAGE_BYTES];
} intarsia_check;

#endif

#ifndef INTARSIA_PUBLIC
#define INTARSIA_PUBLIC
#endif

INTARSIA_PUBLIC const intarsia_description *${name}_describe(void);

// After a failure the model is closed.
INTARSIA_PUBLIC intarsia_status ${name}_open(intarsia_model *model, const intarsia_options *options);

// Reads the inputs' types and shapes, and sets the outputs' types, shapes and bytes. It reads no data.
// `memory_bytes` may be null. It gets a multiple of INTARSIA_ALIGNMENT, which depends on the model's threads.
INTARSIA_PUBLIC intarsia_status ${name}_prepare(intarsia_model *model, intarsia_call *call, size_t *memory_bytes);

// Fills the outputs' data, and sets their types and shapes. It checks everything again, so `prepare` is optional.
INTARSIA_PUBLIC intarsia_status ${name}_run(intarsia_model *model, intarsia_call *call);

// Runs a few stored inputs, and compares the results with PyTorch's.
INTARSIA_PUBLIC intarsia_status ${name}_check(intarsia_model *model, intarsia_check *check);

// No call may be running. Closing twice is harmless.
INTARSIA_PUBLIC void ${name}_close(intarsia_model *model);
${generation}
#ifdef __cplusplus
}
#endif
#endif
