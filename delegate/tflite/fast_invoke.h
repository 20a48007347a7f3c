/* What the native prepare and invoke read; see fast_invoke.py. The build makes the cffi module fast_invoke_h.py of it. */

/* What one tensor is like while a program runs. */
typedef struct {
  int64_t tensor_offset; /* in bytes, from TfLiteContext.tensors */
  void *dims;            /* a TfLiteIntArray */
  void *values;          /* NULL, unless they follow from shapes and so are known while preparing */
  int64_t value_bytes;
} Expectation;

/* Where a free size is read. */
typedef struct {
  int64_t tensor_offset, index;
  int64_t element_bytes; /* of the tensor's values, or 0 if the index is that of an axis */
} Source;

/* A number in an Expectation that depends on the free sizes. */
typedef struct {
  void *address;
  int64_t byte_count, register_index;
} Patch;

/* Takes a general program from one set of sizes to the next; see size_plan.py. */
typedef struct {
  void *update; /* int32 (TfLiteContext *, SizePlan *): 1 if it could read the sizes and apply the patches */
  void *resize; /* of the program's Entry */
  Source *sources;
  Patch *patches;
  int64_t *instructions, *registers; /* of a SizeCode, whose first registers are the free sizes */
  int64_t source_count, patch_count, instruction_count;
} SizePlan;

/* A program that may run without Python while its inputs are as it expects. */
typedef struct {
  void *function, *state;    /* the program's Entry */
  Expectation *expectations; /* first the inputs, and then the outputs */
  int64_t input_count, expectation_count;
  int64_t *argument_offsets; /* of the tensors that the program takes */
  void **addresses;          /* room for their data pointers */
  int64_t argument_count;
  SizePlan *size_plan; /* NULL for a program with no free sizes */
  int64_t last_use;    /* Dispatcher.selections when it was last selected */
} FastPath;

/* What a delegated node's user_data points to. */
typedef struct {
  FastPath *selected; /* or NULL */
  FastPath **paths;   /* in the order in which they are tried */
  int64_t path_count, selections;
  void *prepare, *finish; /* of Callbacks */
  int32_t least_threads, most_threads;
} Dispatcher;
