/* A host without Python. It loads the library by path, plays a runtime with one node (sum = a + b), and
   prints the result. Its second round follows a dlclose, and both invoke from another thread. */
#include <dlfcn.h>
#include <pthread.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>

typedef struct { int size, data[2]; } Ints;
typedef struct {
  int type; float *data; Ints *dims; int quantization[2], allocation; size_t bytes;
  void *unused[3]; int buffer_handle; void *rest[4];
} Tensor;
typedef struct { Ints *inputs, *outputs, *unused[2]; void *user_data, *builtin_data, *rest[4]; } Node;
typedef struct {
  void *(*init)(void *, void *, size_t); void (*free)(void *, void *);
  int (*prepare)(void *, Node *), (*invoke)(void *, Node *); void *rest[7];
} Registration;
typedef struct { void *data; int (*prepare)(void *, void *); } Delegate;
typedef struct { void *delegate; Ints *nodes, *inputs, *outputs; } Partition;

static float a[2] = {1, 2}, b[2] = {10, 20}, sum[2];
static Ints dims = {1, {2}}, plan = {1, {0}}, inputs = {2, {0, 1}}, outputs = {1, {2}};
#define TENSOR(values) {1, values, &dims, .allocation = 2, .bytes = sizeof values, .buffer_handle = -1}
static Tensor tensors[] = {TENSOR(a), TENSOR(b), TENSOR(sum)};
static int add_options[2];
static Node node = {&inputs, &outputs, .builtin_data = add_options};
static Registration add, kernel; /* builtin code 0 is ADD */
static Partition partition = {NULL, &plan, &inputs, &outputs};

static int get_plan(void *context, Ints **found) { return *found = &plan, 0; }
static int get_node(void *context, int index, Node **found, Registration **code) { return *found = &node, *code = &add, 0; }
static int resize(void *context, Tensor *tensor, Ints *shape) { return tensor->dims = shape, 0; }
static int preview(void *context, Ints *nodes, Partition **found, int *count) { return *found = &partition, *count = 1, 0; }
static int replace(void *context, Registration registration, Ints *nodes, void *delegate) {
  kernel = registration, partition.delegate = delegate;
  node.user_data = kernel.init(context, &partition, 0);
  return 0;
}
static void report(const char *message) { fputs(message, stderr); }
static void report_error(void *context, const char *format, ...) {
  va_list arguments;
  va_start(arguments, format);
  vfprintf(stderr, format, arguments);
  va_end(arguments);
}
static void *context[25] = {(void *)3, get_plan, tensors, NULL, resize, report_error, NULL, get_node, replace, [19] = preview};
static void *invoke(void *status) { return *(int *)status = kernel.invoke(context, &node), NULL; }

int main(int count, char **arguments) {
  signal(SIGINT, SIG_DFL);
  for (int round = 0; round < 2; round++) {
    void *library = dlopen(arguments[1], RTLD_NOW | RTLD_LOCAL);
    if (!library) return report(dlerror()), 2;
    Delegate *(*create)(void *, void *, size_t, void *) = dlsym(library, "tflite_plugin_create_delegate");
    void (*destroy)(Delegate *) = dlsym(library, "tflite_plugin_destroy_delegate");
    Delegate *delegate = create(NULL, NULL, 0, report);
    if (!delegate || delegate->prepare(context, delegate) || kernel.prepare(context, &node)) return 1;
    int status;
    pthread_t thread;
    sum[0] = sum[1] = 0;
    pthread_create(&thread, NULL, invoke, &status), pthread_join(thread, NULL);
    printf("%d %g %g\n", status, sum[0], sum[1]);
    kernel.free(context, node.user_data), destroy(delegate), dlclose(library);
  }
  if (signal(SIGINT, SIG_DFL) != SIG_DFL) return report("Python has taken Ctrl-C\n"), 3;
}
