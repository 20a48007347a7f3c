/* What the native replay reads; see replay.py. The build makes the cffi module replay_h.py of this file. */

/* The replay's own statuses. A positive status is a failed check's. */
enum { FORKED = -1, DRIVER_ERROR = -2, UNFINISHED = -3 };

/* OpenCL's values. */
enum { CL_MAP_READ = 1, CL_MAP_WRITE = 2, CL_MAP_FAILURE = -12 };

/* The OpenCL functions that the replay calls. Every OpenCL object is an opaque pointer. */
typedef struct {
  void *clEnqueueWriteBuffer, *clEnqueueReadBuffer, *clEnqueueNDRangeKernel, *clFlush, *clFinish;
  void *(*clEnqueueMapBuffer)(void *queue, void *buffer, uint32_t is_blocking, uint64_t flags, size_t offset,
                              size_t size, uint32_t wait_count, void *wait_list, void *event, int32_t *error);
  int32_t (*clEnqueueUnmapMemObject)(void *queue, void *buffer, void *mapping, uint32_t wait_count,
                                     void *wait_list, void *event);
} Functions;

/* How an inference went. It lies in the exchange buffer, where the kernels write to it. */
typedef struct {
  int32_t status;           /* of the first check that failed, or 0 */
  uint32_t finished_groups; /* each work-group adds 1 as its last act */
} Report;

/* Between one of the caller's tensors and the exchange buffer. */
typedef struct {
  int64_t tensor, offset, byte_count;
} Copy;

typedef struct {
  void *kernel;
  size_t item_count, group_size;
  void **event; /* where to put the launch's event, or NULL */
  int32_t is_flushed;
} Launch;

/* One program. */
typedef struct State {
  Functions opencl;
  void *queue;
  int32_t process; /* a forked child has none of the driver's threads, and would wait for ever */

  void *exchange;
  void *host; /* the exchange buffer's mapping if it is_mapped, or else pinned memory to copy through */
  int32_t is_mapped;
  int64_t exchange_bytes, report_offset, upload_bytes, download_offset;

  Copy *copies_in, *copies_out;
  Launch *launches;
  int64_t copy_in_count, copy_out_count, launch_count;

  uint32_t group_count; /* of all the launches together */
  uint32_t ticket;      /* where finished_groups started in the latest inference */

  int32_t failure;      /* the status with which the device failed; it is not asked again */
  int32_t driver_error; /* OpenCL's code, after a DRIVER_ERROR */

  struct State *wider;     /* the same program with float32 activations, or NULL */
  int32_t overflow_status; /* the check's status that hands over to it, for good */
  int32_t has_overflowed;
} State;
