// All that the compiler, in Python, and the C have to agree on: a program, its host, and each kernel's arguments.
//
// `native/abi.py` reads this file. So a struct has only plain fields, and those that Python writes are all of
// 64 bits: an i64, a double, a WIDE pointer, or another such struct.
#include <stdint.h>

typedef int64_t i64;

// A pointer of 32 bits is the low half of its word.
#define WIDE _Alignas(8)
#if UINTPTR_MAX < UINT64_MAX
_Static_assert(_Alignof(i64) == 8 && __BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "words must be aligned and little-endian");
#endif

// ---- A program: data with no address in it.

// Sizes are numbered in order, and `left` and `right` are earlier ones. NUMBER is `left` itself, and SYMBOL is
// that one of the caller's. FLOORDIV and MOD round as Python does.
enum { NUMBER, SYMBOL, ADD, MULTIPLY, FLOORDIV, MOD, MIN, MAX };
typedef struct { i64 operation, left, right; } Size;

// The elements of a buffer that some kernel may touch. The fields are sizes, and then a run of axes.
typedef struct { i64 numel, offset, first_axis, end_axis; } Footprint;
typedef struct { i64 length, stride; } Axis;

// A size that must be above zero, such as that of a table that bad indices are clamped into.
typedef struct { i64 size; } Positive;

// A size plus a base. From FIRST_TENSOR on, the bases are the inputs, the outputs, and then the links: the
// constants and functions that the loader found.
enum { NO_BASE, ARENA, FIRST_TENSOR };
typedef struct { i64 size, base; } Word;

// The word that holds a kernel, which its arguments follow. The steps of a phase don't wait for each other.
typedef struct { i64 word; } Step;
typedef struct { i64 first_step, end_step; } Phase;

// `count` items that start `at` so many bytes into the program.
typedef struct { i64 at, count; } Table;

// `arena_bytes` is a size. Each thread has `thread_bytes` more, which last for one step.
typedef struct { i64 tensors, links, arena_bytes, thread_bytes; Table sizes, footprints, axes, positives, words, steps, phases; } Program;

// A program at one shape, for at most so many threads.
typedef struct { i64 threads, scratch_bytes, sizes[]; } Binding;

// ---- Its host.

// Calls `task` for each index below `count`, on any threads and in any order, and does so `rounds` times. A round
// starts when the last has ended. No task waits for one that hasn't started, so two plain loops are a valid host.
typedef void Task(void *data, i64 round, i64 index);
typedef void ParallelFor(Task *task, void *data, i64 rounds, i64 count);

enum { DONE, BAD_SIZE, OUT_OF_BOUNDS, EMPTY_TABLE, BAD_INDEX, ZERO_DIVISOR };

// Fills `binding`, which has room for all the program's sizes. Unless this gives DONE, the program must not run.
// Scratch memory that the address space can't hold is a BAD_SIZE.
i64 bind_program(const Program *program, const i64 *symbols, i64 threads, Binding *binding);

// When a step had `finished`, in seconds, and into how many tasks it cut its work.
typedef struct { double finished; i64 tasks; } StepRecord;

// `scratch` starts on a cache line. With `records`, the steps run one by one. It gets the start, and then each of them.
i64 run_program(const Program *program, const Binding *binding, const uintptr_t *links, const uintptr_t *tensors, char *scratch,
                ParallelFor *parallel_for, i64 threads, StepRecord *records);

// ---- The kernels.

typedef struct Team Team;
typedef void Kernel(const void *arguments, Team *team);

// A generated elementwise loop, over a rectangle of its rows and columns.
typedef void Map(const i64 *arguments, i64 row, i64 row_end, i64 column, i64 column_end, volatile int *bad_index);
typedef struct { WIDE Map *map; i64 arguments[]; } Formula;

typedef struct { i64 rows, columns; Formula formula; } MapStep;
void map(const MapStep *, Team *);

// BF16 is fp32 arithmetic on weights that bf16 holds exactly.
enum { FP32, BF16, INT16, INT8 };

// A row holds `groups` runs of `depth` values, which meet different weights.
typedef struct { i64 format, groups, depth, blocks, block_size; } Blocking;

// A value is its integer times `step`, plus `offset`. The step is NaN for an irregular block: one that holds
// NaN or Inf, or that is so large or small that no fp32 step serves.
typedef struct { float step, offset; } Scale;

// The rows that a plan was verified on: the most `squares`, and the largest `share` of them in one value.
typedef struct { double squares, share; } Envelope;

// Inputs lie as [group][block][row][word], with one more row of zeros for the padding of a convolution.
// Each channel is multiplied by its `balance`, if there is one, and its weights have been divided by that.
// If it `rotates`, which only int8 in blocks of whole runs of 64 may, both then pass through Hadamard's matrix.
// Any `marks` get two words for each scale, with a bit for each word that isn't zero.
typedef struct { Blocking blocking; i64 rows; WIDE const float *x; i64 x_row; WIDE const float *balance; Envelope envelope; WIDE int32_t *words; WIDE Scale *scales; WIDE i64 *marks; i64 rotates; } Stage;
void stage(const Stage *, Team *);
// A kernel whose struct starts with a `next` stages its result for a product, if that has `words`.

// The original values are [column][tap][depth], each column times its `gain` if there is one.
// A panel starts at its first column times `column`, and its columns lie `lane` apart.
typedef struct { WIDE const int32_t *panels; i64 format, irregular; WIDE const float *original; i64 column, lane, tap, step; WIDE const float *gain; i64 streamed; } Weights;

typedef struct {
    Stage next, input;
    i64 rows, taps;
    WIDE const int32_t *sources;  // [tap][row], or none for a linear layer.
    i64 columns;                  // Of one group.
    Weights weights;
    WIDE const float *bias;       // Each group's is padded to whole panels.
    WIDE float *out;
    i64 out_row, out_group;
    Formula epilogue;
} Linear;
void linear(const Linear *, Team *);

// The weights are a stack of matrices, [column][expert][depth]. An expert's rows end where `ends` says.
typedef struct { WIDE const int32_t *ends; i64 experts; Linear linear; } Experts;
void experts(const Experts *, Team *);

enum { LSTM, GRU, RNN_TANH, RNN_RELU };

// A product inside a recurrent step, with a stack of matrices. Without `columns`, there is none.
typedef struct { Blocking blocking; Envelope envelope; i64 columns; Weights weights; WIDE const float *bias; } StateProduct;

// `given` is the inputs' share of the gates. Only an LSTM has a `memory`, and only a projection reads `shown`.
typedef struct { StateProduct gates, projection; WIDE const float *given, *first_state, *first_memory; WIDE float *out, *memory, *shown; } Direction;

// The second direction runs backwards.
typedef struct { i64 cell, ways, steps, batch, given_step, given_row, out_step, out_row; Direction directions[2]; } Recurrent;
void recurrent(const Recurrent *, Team *);

enum { BAG_SUM, BAG_MEAN, BAG_MAX };

// A bag ends at the next offset, or else with the indices. The row `padding` counts as absent.
typedef struct {
    WIDE const float *table, *factors;
    WIDE const i64 *indices, *offsets;
    i64 table_rows, table_row, width, count, offset_count, bags, mode, padding;
    WIDE float *out;
} Bags;
void bags(const Bags *, Team *);

// Rows of `given` points are padded with zeros to `length`, and the first `kept` results are multiplied by
// length^-shrinking. With no `im` the signal is real. With no `out_im` the result is, and its spectrum has one side.
typedef struct {
    WIDE const float *re, *im;
    i64 re_row, im_row, rows, given, length, kept, inverse;
    double shrinking;
    WIDE float *out_re, *out_im, *scratch;
    i64 slots, slot_size;
} Fourier;
void fourier(const Fourier *, Team *);

typedef struct { i64 size, outputs, taps, stride, padding, dilation; } Slide;
typedef struct { i64 batches; Slide z, y, x; } Window;

// For each tap and each output pixel, the input pixel. The padding is one pixel past the last.
typedef struct { Window w; WIDE int32_t *sources; } WindowSources;
void window_sources(const WindowSources *, Team *);

// A copy of [batch][z][y][x][inner] with zeros around it. Each axis grows to its `outputs`.
typedef struct { Window w; WIDE const float *x; i64 inner; WIDE float *out; } ZeroBorder;
void zero_border(const ZeroBorder *, Team *);

// A product in fp32 that reads `x` in place: a row for each of the `places`, whose depth is the `taps`.
// The weights lie as [group][panel][depth][PANEL], or in fewer vectors if those hold all the columns.
// A first layer may have them `transformed` too, as [panel][place][depth], with the matrix for `spreading` its input.
typedef struct {
    Stage next;
    WIDE const float *x;
    Axis places[4], taps[4];
    i64 groups, x_group, columns;
    WIDE const float *panels, *bias, *transformed, *spreading;
    WIDE float *out;
    Formula epilogue;
} Direct;
void direct(const Direct *, Team *);

// MIXED is WEIGHTED for groups of channels that divide a vector.
enum { WEIGHTED, MIXED, LARGEST, MEAN };

typedef struct { WIDE const float *x; i64 x_row, channels; } Pixels;

typedef struct {
    Stage next;
    Window w;
    Pixels input;
    i64 kind, divisor, counts_padding;  // A mean with no divisor counts its taps.
    i64 group;                          // Each channel meets so many: itself, with each number below this as an exclusive or.
    WIDE const float *weights;          // [tap][that number][channel], and then the bias.
    WIDE float *out;
    Formula epilogue;
} ChannelWindows;
void channel_windows(const ChannelWindows *, Team *);

// `words` holds a Direct or a Linear, and then the ChannelWindows that alone read it. It is called twice, and
// the second call `finishes`. The product takes the first `source_bytes` of a thread's memory.
typedef struct { i64 finishes, is_direct, source_words, source_bytes, words[]; } Bands;
void bands(const Bands *, Team *);

// Each window's largest value, and its place in the image. Windows that are `adaptive` divide the image evenly.
typedef struct { Window w; Pixels input; i64 adaptive; WIDE float *out; WIDE i64 *places; } LargestPlaces;
void largest_places(const LargestPlaces *, Team *);

// The reverse of taking windows: each row of `input` is [tap][channel], and is added to the pixels that it covers.
typedef struct { Window w; Pixels input; WIDE float *out; Formula epilogue; } OverlapAdd;
void overlap_add(const OverlapAdd *, Team *);

// The SMOOTH ones widen as they shrink a picture, against aliasing. AREA is adaptive average pooling.
enum { NEAREST, LINEAR, CUBIC, SMOOTH_LINEAR, SMOOTH_CUBIC, AREA };

// For each output along an axis, `taps` sources and their weights. A negative source ends the list early.
typedef struct { i64 size, outputs, taps; WIDE int32_t *sources; WIDE float *weights; } Blend;

// `scale` is the factor that was asked for, or else 0. If `snaps` is above 0, sizes as 1:1 or 1:2 overrule it.
typedef struct { Blend blend; i64 method, align_corners, snaps; double scale; } BlendWeights;
void blend_weights(const BlendWeights *, Team *);

// From [outer][size][inner] to [outer][outputs][inner]. The epilogue's rows are `columns` wide.
typedef struct { Blend blend; WIDE const float *x; i64 outer, inner, columns; WIDE float *out; Formula epilogue; } Resize;
void resize(const Resize *, Team *);

enum { ZEROS_OUTSIDE, BORDER_OUTSIDE, MIRROR_OUTSIDE };

// `grid` has `rank` coordinates for each point, from the last of `axes` backwards. Channels are contiguous.
typedef struct {
    WIDE const float *x;
    Axis batches, axes[3];
    WIDE const float *grid;
    i64 grid_row, channels, points, rank, method, outside, align_corners;
    WIDE float *out;
} SampleGrid;
void sample_grid(const SampleGrid *, Team *);

// For each of the `parts` of each image, each channel's sum, and then its sum of squares.
typedef struct { Pixels input; i64 batches, pixels, parts; WIDE double *sums; } ChannelSums;
void channel_sums(const ChannelSums *, Team *);

// For each image and channel, the mean of its group, and its `gain` over the group's deviation.
typedef struct { ChannelSums of; i64 groups; double epsilon; WIDE const float *gain; WIDE float *means, *scales; } GroupMoments;
void group_moments(const GroupMoments *, Team *);

// A task takes up to `strip` tiles through both transforms, `chunk` columns at a time.
// In int16 the transforms are rounded, after their `balance`, unless a tile's pixels have too many `squares` on average.
typedef struct {
    Stage next;
    Window w;
    Pixels input;
    Blocking blocking;
    i64 side, columns, strip, chunk;
    WIDE const float *balance;
    double squares;
    Weights weights;
    WIDE const float *bias;
    WIDE float *out;
    Formula epilogue;
} WinogradStrips;
void winograd_strips(const WinogradStrips *, Team *);

// `sources` is the table of a 4x4 window with stride 2.
typedef struct { WIDE const float *x; i64 pixels, x_row, channels, tiles; WIDE const int32_t *sources; } Tiling;

typedef struct { Tiling tiling; Stage stage; } WinogradIn;
void winograd_in(const WinogradIn *, Team *);

typedef struct {
    Stage next;
    Tiling tiling;
    i64 height, width, columns;
    WIDE const float *products;  // [16][tile][column]
    i64 products_group;
    Weights weights;
    WIDE const float *bias;
    WIDE float *out;
    Formula epilogue;
} WinogradOut;
void winograd_out(const WinogradOut *, Team *);

// Four dimensions: two of batch, then rows and columns.
typedef struct { WIDE float *data; i64 outer, inner, row, column; } Strided;

typedef struct { Strided a, b, out; i64 outers, inners, rows, depth, columns; } Matmul;
void matmul(const Matmul *, Team *);

// For a panel of queries: no key outside `first` to `end` is seen, and from `first` to `clear` the mask is 0.
typedef struct { i64 first, clear, end; } Span;

// An additive mask as [batch][panel of queries][key][PANEL], laid out once for all the layers that share it.
typedef struct { Strided mask; i64 outers, inners, queries, keys; WIDE float *panels; WIDE Span *spans; } MaskPanels;
void mask_panels(const MaskPanels *, Team *);

// Each row of the mask gets as many of the `tokens` as it has ones, while they last. `starts` ends with their count.
typedef struct { WIDE const i64 *mask; i64 batches, length, tokens; WIDE i64 *starts, *rows, *positions; } PlaceTokens;
void place_tokens(const PlaceTokens *, Team *);

// Keys and values. Unless the `format` is FP32, `stage_keys` rounds them into `words`.
// With `starts`, the batch's rows lie end to end in so many `tokens`, and `queries` and `keys` bound a row's length.
typedef struct {
    Strided key, value;
    i64 batches, heads, queries, keys, key_size, value_size;
    WIDE const i64 *starts;
    i64 tokens;
    Envelope query_envelope, key_envelope, value_envelope;
    WIDE int32_t *words;
    i64 format;
} Memory;
void stage_keys(const Memory *, Team *);

typedef struct {
    Memory memory;
    Strided query, out;
    i64 heads_per_key, causal;
    double scale;
    WIDE const float *mask;
    WIDE const Span *spans;
    i64 mask_batch, mask_head;  // In panels.
    double filled_below;        // A mask under this replaces its score.
    double if_all_hidden;       // What a query gets that sees no key.
} Attention;
void attention(const Attention *, Team *);

typedef struct { Strided key, value; i64 keys; } KeyPart;

typedef struct {
    KeyPart parts[2];
    Strided query, out, mask;  // The mask is additive, and may have no data.
    i64 batches, heads, heads_per_key, queries, key_size, value_size;
    double scale;
} AttendFew;
void attend_few(const AttendFew *, Team *);

typedef struct { WIDE const float *x; i64 x_row, rows, width; WIDE float *out; } Rows;

// Unless it `widens`, squares overflow as they do when the formula is spelled out in fp32.
typedef struct { Stage next; Rows r; i64 centred, widens; double epsilon; WIDE const float *gain, *bias; } Normalize;
void normalize(const Normalize *, Team *);

typedef struct { Rows r; i64 logarithm; } Softmax;
void softmax(const Softmax *, Team *);

// Sums the middle dimension of [outer][count][inner].
typedef struct { WIDE const float *x; i64 outer, count, inner; WIDE float *out; } Sum;
void sum(const Sum *, Team *);

// Where each row, times `sign`, first has its largest value. NaN counts as the largest.
typedef struct { WIDE const float *x; i64 x_row, rows, width, sign; WIDE i64 *out; } FirstLargest;
void first_largest(const FirstLargest *, Team *);

typedef struct { WIDE const i64 *x; i64 x_row, rows, width; WIDE i64 *out; } IntegerRows;

// The positions of each row's keys, from the least up. Each of the `tasks` has four words of `scratch` for each key of a row.
typedef struct { IntegerRows r; i64 stable, tasks; WIDE i64 *scratch; } SortKeys;
void sort_keys(const SortKeys *, Team *);

// The same for only the least `count` keys.
typedef struct { SortKeys all; i64 count, sorted; } LeastKeys;
void least_keys(const LeastKeys *, Team *);

// ---- The kernels of generation, which are a library of their own. `graph/narrow.py` describes narrow weights.

// Inputs lie as [block][plane][row][word], with room for a whole block in each row.
typedef struct { i64 weight_bits, input_bits, rows, depth; WIDE const float *x; i64 x_row; WIDE const float *balance; WIDE int32_t *words; WIDE Scale *scales; } NarrowInput;
void stage_narrow(const NarrowInput *, Team *);

// With `ends`, each expert's rows end there, and meet its own matrix. The bias is padded as the columns are.
// Weights that outgrow the caches should not flush them, and so it `bypasses` those.
typedef struct { NarrowInput input; WIDE const int32_t *weights, *ends; i64 experts, columns, bypasses; WIDE const float *bias; WIDE float *out; Formula epilogue; } NarrowLinear;
void narrow_linear(const NarrowLinear *, Team *);

// One layer's keys and values, which lie from `start` on in each page. `graph/paged.py` describes the runs.
typedef struct { WIDE int32_t *words; i64 word_count, page_words, start, bits, heads, key_size, value_size; WIDE const int32_t *runs; i64 run_count, run_row, tokens; } Pages;

typedef struct { Pages pages; Strided key, value; } StoreKeys;
void store_keys(const StoreKeys *, Team *);

// `bias` is [head][distance]. With few tokens the threads split the keys, and their answers meet in `parts`.
typedef struct { Pages pages; Strided query; i64 heads_per_key, causal, window; double scale; WIDE const float *bias; i64 distances; WIDE float *parts, *out; } AttendPages;
void attend_pages(const AttendPages *, Team *);

// A temperature of 0 is greedy, and a `top_k` of 0 no limit. Each draw advances the `state`.
typedef struct { double temperature, top_p, min_p, repetition_penalty; i64 top_k, state; } Sampling;
