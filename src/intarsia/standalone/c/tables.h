// What `sources.py` writes about a model. All that an address is computed from is here, and none of it in the weights.

// A size of a graph's `shapes` must lie from `low` to `high`. If it doesn't, the size `shown` follows the `complaint`.
typedef struct { i64 size, low, high, shown; const char *complaint; } Condition;

// The numbers of its sizes.
typedef struct { int rank, sizes[INTARSIA_MAX_RANK]; } Shape;

// Unless `image` is 0, that one runs a batch with its tokens end to end, and has their count as one more symbol.
// It writes zeros for the padding, which shows if the graph has `outputs_by_token`.
typedef struct { int image, mask, outputs_by_token; } Packing;

// `shapes` is a program of sizes alone, whose symbols are all the dimensions of the inputs. Among its sizes are
// the graph's own `symbols`, and its `work`, which says whether threads pay.
// A graph with a `mask` was verified only where that input holds nothing but `unpadded`.
typedef struct {
    const i64 *shapes;
    const Condition *conditions;
    const Shape *outputs;
    const int *symbols;
    const char *const *alarms;  // For each, the program has one more output: a byte that is 0 if it goes off.
    int method, condition_count, symbol_count, alarm_count, work, mask, may_ignore_padding;
    i64 unpadded;
    Packing packing;
} Graph;

// A graph for one instruction set. A link is a place in the weights, or as its complement a function's number:
// first the set's kernels, and then its formulas.
typedef struct { const i64 *program, *links; } Image;
typedef void Function(void);

typedef struct {
    const char *const *features;  // These end with a null.
    const Image *images;
    Function *const *kernels, *const *formulas;
    i64 kernel_count;
} InstructionSet;

// An array `at` so many bytes into checks.npz. An answer's error is relative to its `scale`.
typedef struct { i64 at, bytes; double scale; int is_centred, rank; i64 shape[INTARSIA_MAX_RANK]; } Array;

// The arrays are the inputs, and then the answers.
typedef struct { int method; const Array *arrays; double limit; int ignores_padding; } Check;
