// What the runtime needs of its platform. A platform's `runtime_files` define these.

// The blocks of memory that a model keeps between calls. They start as zeros.
typedef struct { void *blocks[8]; } Idle;

// What `internal` holds. `identity` shows that the model is open, and is this library's.
typedef struct {
    const void *identity;
    const InstructionSet *set;
    const char *weights;
    intarsia_parallel_for *parallel_for;
    void *context;
    int threads, is_mapped;
    Idle idle;
} Model;

// `name` is one of a `Target`'s features.
static int has_feature(const char *name);
// The instruction set that the environment names, or null.
static const char *forced_set(void);

// Returns why it failed, or null. An empty file gives no `data`.
static const char *map_file(const char *path, const char **data, size_t *bytes);
static void unmap_file(const char *data, size_t bytes);
// These pages of a mapped file no longer count as the process's, until they are read again.
static void forget_pages(const char *data, size_t bytes);

// Aligned memory, or null if there is none. Several threads may take and give back at once.
static void *take_memory(Idle *idle, size_t bytes);
static void give_back_memory(Idle *idle, void *memory);
static void free_memory(Idle *idle);

// The threads that a model gets if it wants so many. Wanting 0 leaves it to the platform.
static int threads_for(int wanted);
// What runs the calling thread's next loop for this model. It is used only with several threads.
static ParallelFor *loops_of(const Model *model);
// Of the calling thread, or SIZE_MAX if that is unknown.
static size_t stack_left(void);
