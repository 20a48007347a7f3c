/* The records through which a program drives the native runtime.
   The build makes the cffi module abi_h.py of this file. cffi has no preprocessor. */

/* Tasks that may run at the same time. With a counter, it is instead the end of a loop. */
typedef struct {
  void *tasks;
  int64_t task_count;
  int64_t most_parts; /* how many threads it is worth */
  int32_t *trigger;   /* a flag without which the step is skipped, or NULL */
  int32_t *counter;   /* or NULL */
  int64_t rounds;
  int64_t body_steps;
} Step;
