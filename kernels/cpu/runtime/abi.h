/* The records through which a program drives the native runtime.
   The build makes the cffi module abi_h.py of this file. cffi has no preprocessor. */

enum { RUN, REPEAT, IMAGES, BANDS, WHILE, IF }; /* the kinds of Node */

/* A call of `void kernel(arguments, begin, end, frame)`. */
typedef struct {
  void *kernel;
  int64_t *arguments;
  int64_t begin, end;      /* the items that this call has */
  int64_t total;           /* threads share out range(total) */
  int64_t rate, lead, lag; /* in a chain, its Pace, counted in its own items */
} Call;

/* A node of the schedule, together with the Parallel around it. */
typedef struct Node {
  int64_t kind;
  int64_t most_threads, most_regions;
  Call *calls; /* RUN: they may run at the same time */
  int64_t call_count;
  int64_t workload; /* RUN: its place in the profile */
  struct Node *children;
  int64_t child_count;
  int64_t count;    /* of rounds, groups of images, or items */
  int32_t *counter; /* REPEAT; for WHILE and IF, the flag */
  int64_t band, warm_up;
} Node;

/* A field of these records that follows the free sizes. */
typedef struct {
  int64_t *field;
  int64_t value;       /* a register of the size code */
  int64_t is_in_arena; /* then the field is an address, and the value its offset */
} Update;

/* See PitchedTable. */
typedef struct {
  int32_t *entries, *template;
  int64_t count, plane_bytes, row_bytes;
} Table;

/* How a general program adapts to new sizes. */
typedef struct {
  int64_t *instructions, *registers; /* see size_code.py */
  int64_t instruction_count, free_count;
  Update *updates;
  int64_t update_count;
  Table *tables;
  int64_t table_count;
  int64_t shared_bytes, thread_bytes; /* the registers that hold these */
  int64_t threads, slack_bytes;       /* that the arena has room for */
  char *arena;
  int64_t capacity;
  int64_t is_ready; /* for the sizes in the first registers */
} Sizing;

typedef struct {
  Sizing *sizing; /* or NULL */
  Node *nodes;
  int64_t node_count;
  int64_t most_threads; /* of any node */
  int64_t thread_bytes; /* between one thread's part of the arena and the next's */
  int32_t *status;
  struct Pool *pool;
  int64_t *profile; /* each workload's nanoseconds so far, or NULL */
} Program;

/* Where a thread is in the schedule. Kernels find their operands by it. */
typedef struct {
  void **tensors;
  int64_t image, band;   /* the counters of the loops: a group of images, and the band's first item */
  int64_t image_offset;  /* from the first thread's part of the arena to that of the thread that has the images */
  int64_t thread_offset; /* and to this thread's own */
  Program *program;
  struct Pool *pool; /* NULL unless this thread may hand work out */
  int64_t sharers;   /* how many threads are at work on the enclosing node */
  /* The bands that this thread's memory holds: of which job, from which item, and up to which. */
  int64_t job, origin, reached;
} Frame;

/* One thread's share of a job. It all lies in one cache line, which is all that passes between two cores. */
typedef struct {
  int32_t left;   /* regions that nobody has taken; whoever lowers it from above zero has one */
  int32_t done;
  int32_t asleep; /* a futex */
  int32_t holder; /* the thread that took the latest region */
  /* The job. These stay as they are while a region that was taken is not done. */
  int32_t parts, regions; /* the threads, and the regions of each */
  int32_t extent;         /* the items of a loop that are shared */
  int32_t image;
  int64_t serial;
  Node *node;
  Program *program;
  void **tensors;
  /* Processors fetch lines in pairs, so the next slot starts after one more. */
  struct Pool *pool;
  int64_t index;
  int64_t padding[6];
} Slot;

/* What a worker has cost, in nanoseconds, by being off its processor while others waited for it. */
typedef struct {
  int64_t debt, since; /* it gets no work until `since` */
  int32_t clock;       /* of its processor time */
} Account;

typedef struct Pool {
  Slot slots[64]; /* the first is the caller's */
  Account accounts[64];
  int64_t in_use;  /* a caller has the pool, and the fields below */
  int64_t workers; /* how many threads have been started */
  int64_t threads; /* how many this inference is using, the caller included */
  int64_t serial;
  int64_t most_threads;    /* that an arena has room for */
  int64_t has_fine_clocks; /* some sandboxes count processor time in whole ticks */
} Pool;
