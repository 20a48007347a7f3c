/* What the native invoke reads; see fast_invoke.py. The build makes the cffi module fast_invoke_h.py of it. */

/* The shape that one tensor must have. */
typedef struct {
  int64_t tensor_offset; /* in bytes, from TfLiteContext.tensors */
  void *dims;            /* a TfLiteIntArray */
} Guard;

/* A program that may run without Python while all of its guards hold. */
typedef struct {
  void *function, *state; /* the program's Entry */
  Guard *guards;          /* first those of the program's arguments, in their order */
  int64_t guard_count, argument_count;
  void **addresses; /* room for the data pointer of each guard's tensor */
} FastPath;

/* What a delegated node's user_data points to. */
typedef struct {
  FastPath *fast_path; /* or NULL, which sends every inference to `finish` */
  void *finish;        /* Callbacks.finish */
  int32_t least_threads, most_threads;
} Dispatcher;
