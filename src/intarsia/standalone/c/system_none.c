// A platform with no files, heap or threads. The caller supplies the weights and all memory.

static int has_feature(const char *name) { return 0; }
static const char *forced_set(void) { return 0; }

static const char *map_file(const char *path, const char **data, size_t *bytes) { return "this target has no files, so give them as `weights`"; }
static void unmap_file(const char *data, size_t bytes) {}
static void forget_pages(const char *data, size_t bytes) {}

static void *take_memory(Idle *idle, size_t bytes) { return 0; }
static void give_back_memory(Idle *idle, void *memory) {}
static void free_memory(Idle *idle) {}

static int threads_for(int wanted) { return 1; }
static ParallelFor *loops_of(const Model *model) { return 0; }
static size_t stack_left(void) { return SIZE_MAX; }
