/* TfLite's C structs, as far as every runtime since 2.7 agrees on them, and the loader's callbacks.
   loader.c includes this file, and the build makes the cffi module abi_h.py of it. cffi has no preprocessor. */

enum { STATUS_OK = 0, STATUS_ERROR = 1 };

/* The one flag with which a delegate may infer shapes, and claim unresolved custom operators. */
enum { ALLOW_DYNAMIC_TENSORS = 1 };

enum {
  ALLOCATION_CONSTANT = 1,
  ALLOCATION_ARENA = 2,
  ALLOCATION_DYNAMIC = 4,
  ALLOCATION_FOLDED = 5, /* on the heap, and filled while preparing */
  ALLOCATION_CUSTOM = 6  /* not TfLite's to free */
};

enum { QUANTIZATION_NONE = 0, QUANTIZATION_AFFINE = 1, QUANTIZATION_BLOCKWISE = 2, QUANTIZATION_MULTI_AXIS = 3 };

typedef struct TfLiteContext TfLiteContext;
typedef struct TfLiteDelegate TfLiteDelegate;

typedef struct {
  int size;
  int data[];
} TfLiteIntArray;

typedef struct {
  int size;
  float data[];
} TfLiteFloatArray;

typedef struct {
  TfLiteFloatArray *scales;
  TfLiteIntArray *zero_points;
  int axis;
} TfLiteAffineQuantization;

typedef struct {
  int is_compressed;
  int size; /* of a level that is not compressed */
  TfLiteIntArray *segments, *indices;
} TfLiteDimensionMetadata;

typedef struct {
  TfLiteIntArray *traversal_order, *block_map;
  TfLiteDimensionMetadata *levels;
  int level_count;
} TfLiteSparsity;

/* A C++ `tflite::Allocation`: the memory that holds the model's file. */
typedef struct Allocation Allocation;

typedef struct {
  void *destructors[2];
  const char *(*base)(const Allocation *);
  size_t (*bytes)(const Allocation *);
} AllocationMethods;

struct Allocation {
  AllocationMethods *methods;
};

typedef struct {
  const char *container, *shared_name;
} TfLiteVarHandleParams;

/* A runtime's own may be longer, so an array of them is indexed by context.find_stride. */
typedef struct {
  int type;
  void *data;
  TfLiteIntArray *dims;
  float scale;
  int zero_point;
  int allocation_type;
  size_t bytes;
  const Allocation *allocation;
  const char *name;
  TfLiteDelegate *delegate;
  int buffer_handle;
  bool data_is_stale, is_variable;
  int quantization_type;
  void *quantization; /* not initialised under QUANTIZATION_NONE */
  TfLiteSparsity *sparsity;
  TfLiteIntArray *dims_signature;
} TfLiteTensor;

typedef struct {
  TfLiteIntArray *inputs, *outputs, *intermediates, *temporaries;
  void *user_data, *builtin_data;
  const void *custom_data;
  int custom_data_size;
} TfLiteNode;

typedef struct {
  TfLiteDelegate *delegate;
  TfLiteIntArray *nodes, *inputs, *outputs;
} TfLiteDelegateParams;

typedef int (*ClaimFunction)(TfLiteContext *, TfLiteDelegate *);
typedef void *(*InitFunction)(TfLiteContext *, TfLiteDelegateParams *, size_t);
typedef void (*FreeFunction)(TfLiteContext *, void *user_data);
typedef int (*NodeFunction)(TfLiteContext *, TfLiteNode *);
typedef void (*ErrorReporter)(const char *message);

typedef struct {
  InitFunction init;
  FreeFunction free;
  NodeFunction prepare, invoke;
  void *profiling_string;
  int builtin_code;
  const char *custom_name;
  int version;
  int64_t zeros[16]; /* it is passed by value, so it must outgrow every runtime's */
} TfLiteRegistration;

struct TfLiteDelegate {
  void *data;
  ClaimFunction prepare;
  void *copy_from_handle, *copy_to_handle, *free_handle;
  int64_t flags;
  int64_t zeros[8]; /* what later runtimes have added must be NULL */
};

struct TfLiteContext {
  size_t tensor_count;
  int (*get_execution_plan)(TfLiteContext *, TfLiteIntArray **plan);
  TfLiteTensor *tensors;
  void *implementation;
  int (*resize_tensor)(TfLiteContext *, TfLiteTensor *, TfLiteIntArray *dims);
  void (*report_error)(TfLiteContext *, const char *format, ...);
  int (*add_tensors)(TfLiteContext *, int count, int *first_index);
  int (*get_node)(TfLiteContext *, int index, TfLiteNode **, TfLiteRegistration **);
  int (*replace_nodes)(TfLiteContext *, TfLiteRegistration, TfLiteIntArray *nodes, TfLiteDelegate *);
  int thread_count;
  void *unused[9];
  int (*preview_partitions)(TfLiteContext *, TfLiteIntArray *nodes, TfLiteDelegateParams **, int *count);
  void *unused_too[3];
  /* Since 2.14. In an older runtime, other data lies here. */
  int (*acquire_subgraph)(TfLiteContext *, int number, TfLiteContext **);
  int (*release_subgraph)(TfLiteContext *, int number);
};

/* The loader's functions, which it hands to plugin.create. */
typedef struct {
  ClaimFunction claim;
  InitFunction init;
  FreeFunction release;
  NodeFunction prepare, invoke;
  int (*finish)(TfLiteContext *, TfLiteNode *, int status); /* `invoke`, after a program has given this status */
  bool (*is_interrupted)(void); /* whether a signal handler's exception waits for this thread's call to return */
} Callbacks;
