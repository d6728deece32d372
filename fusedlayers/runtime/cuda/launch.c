/* Launches a run of kernels whose arguments change from call to call. launch.py fills in the tables.
   Every field is 64 bits wide, so that the tables are plain integer arrays there. No header is needed. */

typedef long long i64;
typedef unsigned u32;

typedef struct { i64 address, size, constant; } Term;

typedef struct {
    void *function;
    i64 threads, shared_bytes;
    void **arguments;          /* each points into Run.bound or at an encoded tensor map */
    i64 first_term, end_term;  /* the first is the grid */
    i64 first_map, end_map;
    void *node;
} Launch;

typedef struct {
    i64 *encoded;
    i64 address, rows, columns; /* indices of Run.bound */
    i64 dtype, item_bytes, box_rows, box_columns, swizzle;
} TensorMap;

typedef struct {
    void *handle;
    i64 *bound; /* each term's value in its nodes */
    i64 last_fit; /* the call in which it last needed few updates */
} Executable;

typedef struct {
    void *context;
    i64 count;
    Launch *launches;
    Term *terms;
    i64 *bound; /* each term's value in the latest call */
    TensorMap *maps;
    i64 calls_before_graph; /* negative for never */
    Executable *executables;
    i64 most_executables, executable_count;
    void *graph;
    i64 is_bound, calls;
} Run;

typedef struct { void *function; u32 grid[3], block[3], shared_bytes; void **arguments, **extra; } Node;

/* In the order of launch.py's _DRIVER_FUNCTIONS. */
struct {
    int (*get_context)(void **);
    int (*push_context)(void *);
    int (*pop_context)(void **);
    int (*is_capturing)(void *, int *);
    int (*exchange_capture_mode)(int *);
    int (*encode_map)(void *, int, u32, void *, i64 *, i64 *, u32 *, u32 *, int, int, int, int);
    int (*launch)(void *, u32, u32, u32, u32, u32, u32, u32, void *, void **, void **);
    int (*create_graph)(void **, u32);
    int (*add_node)(void **, void *, void **, i64, Node *);
    int (*instantiate)(void **, void *, i64);
    int (*update_node)(void *, void *, Node *);
    int (*launch_graph)(void *, void *);
    int (*destroy_executable)(void *);
    int (*destroy_graph)(void *);
} driver;

enum { RELAXED_CAPTURE = 2, L2_PROMOTION_128 = 2, SMALL_MAP_BYTES = 128 * 1024 };

#define TRY(call) do { int status = (call); if (status) return status; } while (0)

static int encode(TensorMap *map, i64 *bound) {
    i64 sizes[] = {bound[map->columns], bound[map->rows]}, stride = sizes[0] * map->item_bytes;
    u32 box[] = {map->box_columns, map->box_rows}, steps[] = {1, 1};
    TRY(driver.encode_map(map->encoded, map->dtype, 2, (void *)bound[map->address], sizes, &stride, box, steps,
                          0, map->swizzle, L2_PROMOTION_128, 0));
    /* Drivers up to CUDA 13.1 set a bit that CUTLASS and Triton clear for small matrices. */
    if (stride * sizes[1] < SMALL_MAP_BYTES) map->encoded[1] &= ~(1LL << 21);
    return 0;
}

static int bind(Run *run, Launch *launch, const i64 *values, i64 count, int afresh) {
    int changed = afresh;
    for (i64 index = launch->first_term; index < launch->end_term; index++) {
        Term term = run->terms[index];
        i64 value = (term.address ? values[count + term.address] : 0) + values[term.size] + term.constant;
        changed |= value != run->bound[index];
        run->bound[index] = value;
    }
    for (i64 index = launch->first_map; changed && index < launch->end_map; index++)
        TRY(encode(run->maps + index, run->bound));
    return 0;
}

static Node node_of(Run *run, Launch *launch) {
    return (Node){launch->function, {run->bound[launch->first_term], 1, 1}, {launch->threads, 1, 1},
                  launch->shared_bytes, launch->arguments, 0};
}

void release(Run *run) {
    int mode = RELAXED_CAPTURE; /* or these calls would spoil a capture in another thread */
    driver.exchange_capture_mode(&mode);
    while (run->executable_count) /* the driver lets each finish first */
        driver.destroy_executable(run->executables[--run->executable_count].handle);
    if (run->graph) driver.destroy_graph(run->graph);
    run->graph = 0;
    driver.exchange_capture_mode(&mode);
}

static int is_stale(Run *run, Executable *executable, Launch *launch) {
    for (i64 index = launch->first_term; index < launch->end_term; index++)
        if (executable->bound[index] != run->bound[index]) return 1;
    return 0;
}

static void note_bound(Run *run, Executable *executable, Launch *launch) {
    for (i64 index = launch->first_term; index < launch->end_term; index++)
        executable->bound[index] = run->bound[index];
}

static int add_executable(Run *run) {
    Executable *added = run->executables + run->executable_count;
    int is_first = !run->graph;
    if (is_first) TRY(driver.create_graph(&run->graph, 0));
    for (Launch *launch = run->launches; launch < run->launches + run->count; launch++) {
        Node node = node_of(run, launch);
        int follows = launch > run->launches;
        if (is_first) TRY(driver.add_node(&launch->node, run->graph, follows ? &launch[-1].node : 0, follows, &node));
        note_bound(run, added, launch);
        if (!is_first) added->bound[launch->first_term] = -1; /* the graph holds an older call's arguments */
    }
    TRY(driver.instantiate(&added->handle, run->graph, 0));
    added->last_fit = ++run->calls;
    run->executable_count++;
    return 0;
}

/* One in which most nodes are up to date, or else a new one, or else the one whose last fit is the oldest.
   That one stays the oldest, so sizes that seldom recur all go through it, and it stays in the CPU's cache. */
static Executable *choose_executable(Run *run) {
    Executable *oldest = run->executables, *best = 0;
    i64 fewest = (run->count + 1) / 2;
    for (Executable *known = oldest; known < run->executables + run->executable_count; known++) {
        i64 stale = 0;
        for (i64 index = 0; index < run->count && stale <= fewest; index++)
            stale += is_stale(run, known, run->launches + index);
        if (stale <= fewest) best = known, fewest = stale;
        if (known->last_fit < oldest->last_fit) oldest = known;
    }
    if (best) best->last_fit = ++run->calls;
    if (best || run->executable_count == run->most_executables) return best ? best : oldest;

    int mode = RELAXED_CAPTURE;
    driver.exchange_capture_mode(&mode);
    int status = add_executable(run);
    driver.exchange_capture_mode(&mode);
    if (!status) return run->executables + run->executable_count - 1;
    release(run); /* most likely memory is short, and single launches need none */
    run->calls_before_graph = -1;
    return 0;
}

static int replay_in_context(Run *run, const i64 *values, i64 count, void *stream) {
    Launch *end = run->launches + run->count;
    int afresh = !run->is_bound, capturing = 1;
    run->is_bound = 0;
    for (Launch *launch = run->launches; launch < end; launch++) TRY(bind(run, launch, values, count, afresh));
    run->is_bound = 1;

    if (run->calls_before_graph > 0) run->calls_before_graph--;
    else if (!run->calls_before_graph && driver.is_capturing(stream, &capturing)) capturing = 1;
    Executable *executable = capturing ? 0 : choose_executable(run);
    for (Launch *launch = run->launches; launch < end; launch++) {
        Node node = node_of(run, launch);
        if (!executable) {
            TRY(driver.launch(node.function, node.grid[0], 1, 1, node.block[0], 1, 1, node.shared_bytes, stream,
                              node.arguments, 0));
        } else if (is_stale(run, executable, launch)) { /* its earlier launches keep their arguments */
            TRY(driver.update_node(executable->handle, launch->node, &node));
            note_bound(run, executable, launch);
        }
    }
    return executable ? driver.launch_graph(executable->handle, stream) : 0;
}

int replay(Run *run, const i64 *values, i64 count, void *stream) {
    void *current = 0; /* a thread that has not used the GPU yet, such as autograd's, has no context */
    TRY(driver.get_context(&current));
    if (current == run->context) return replay_in_context(run, values, count, stream);
    TRY(driver.push_context(run->context));
    int result = replay_in_context(run, values, count, stream);
    driver.pop_context(&current);
    return result;
}
