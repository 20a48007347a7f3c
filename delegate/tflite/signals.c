/* Keeps the exceptions of the application's signal handlers out of litekiln's Python, and raises them afterwards.

   Python raises such an exception at any bytecode of the main thread. Inside litekiln, an `except` clause or a
   finalizer might swallow it, it might leave a lock taken, and it could never pass through TfLite's frames. So
   while litekiln's Python runs, each handler is wrapped: it runs on time, but its exception is held until the
   application's own code runs again. This is C because Python could be interrupted while it wraps them. */
#include "loader.inc"

#include <signal.h>

static __thread int depth;       /* of nested calls to `hold_signals` */
static __thread bool is_holding; /* only ever on Python's main thread, which alone uses all that follows */

static PyObject *get_handler, *set_handler; /* signal.getsignal and signal.signal, in their C forms */
static PyObject *handlers[NSIG], *wrappers[NSIG];
static Exception held[NSIG]; /* as `handlers`: repeats merge, like those of a pending signal; 0 is for any */
static int held_count;
static bool is_scheduled;

static void hold_exception(int number) {
  if (held[number].type) return PY(PyErr_Clear)();
  PY(PyErr_Fetch)(&held[number].type, &held[number].value, &held[number].traceback);
  held_count++;
}

static PyObject *run_handler(PyObject *handler, PyObject *arguments) {
  PyObject *result = PY(PyObject_Call)(handler, arguments, NULL);
  if (result || !is_holding) return result;
  int number = NSIG - 1;
  while (number && handlers[number] != handler) number--;
  hold_exception(number);
  return none();
}

static PyMethodDef wrapper_definition = {"litekiln_signal_handler", run_handler, METH_VARARGS};

/* Changes only Python's table, so SA_RESTART and a native handler that chains to Python's both stay. */
static void replace_handler(int number, PyObject *handler) {
  struct sigaction native;
  sigaction(number, NULL, &native);
  PyObject *previous = NULL;
  /* Python first runs the handlers of pending signals, and gives up if one raises. */
  for (int tries = 0; !previous && tries < NSIG; tries++) {
    previous = PY(PyObject_CallFunction)(set_handler, "iO", number, handler);
    if (!previous) hold_exception(0);
  }
  PY(Py_DecRef)(previous);
  sigaction(number, &native, NULL);
}

/* Whether Python runs signal handlers on this thread. */
static bool handles_signals(void) {
  if (!set_handler) {
    PyObject *module = imported_module("_signal"); /* importing it would take SIGINT from the host */
    if (!module) return false;
    get_handler = PY(PyObject_GetAttrString)(module, "getsignal");
    set_handler = PY(PyObject_GetAttrString)(module, "signal");
  }
  /* A string is no handler, but any other thread is refused before that is noticed, with a ValueError. */
  PY(PyObject_CallFunction)(set_handler, "is", SIGINT, "");
  bool is_main_thread = PY(PyErr_ExceptionMatches)(*PY(PyExc_TypeError));
  PY(PyErr_Clear)();
  return is_main_thread;
}

void hold_signals(void) {
  if (depth++ || !handles_signals()) return;
  is_holding = true;
  for (int number = 1; number < NSIG; number++) {
    PyObject *handler = PY(PyObject_CallFunction)(get_handler, "i", number);
    if (PY(PyCallable_Check)(handler)) {
      handlers[number] = handler;
      wrappers[number] = PY(PyCFunction_NewEx)(&wrapper_definition, handler, NULL);
      replace_handler(number, wrappers[number]);
    } else {
      PY(Py_DecRef)(handler);
    }
  }
}

static void unwrap_handler(int number) {
  PyObject *current = PY(PyObject_CallFunction)(get_handler, "i", number);
  if (current == wrappers[number]) replace_handler(number, handlers[number]); /* or a handler has set another */
  PY(Py_DecRef)(current);
  PY(Py_DecRef)(wrappers[number]);
  PY(Py_DecRef)(handlers[number]);
  wrappers[number] = handlers[number] = NULL;
}

/* Whether a `__del__` method is running, such as the one that destroys a delegate. It would swallow an exception. */
static bool is_in_finalizer(void) {
  bool is_found = false;
  PyObject *top = PY(PyEval_GetFrame)(), *bottom = none();
  PyObject *frame = PY(Py_BuildValue)("O", top ? top : bottom);
  while (frame != bottom && !is_found) {
    PyObject *code = PY(PyFrame_GetCode)(frame), *name = PY(PyObject_GetAttrString)(code, "co_name");
    PyObject *caller = PY(PyObject_GetAttrString)(frame, "f_back");
    is_found = !PY(PyUnicode_CompareWithASCIIString)(name, "__del__");
    PY(Py_DecRef)(name);
    PY(Py_DecRef)(code);
    PY(Py_DecRef)(frame);
    frame = caller;
  }
  PY(Py_DecRef)(frame);
  PY(Py_DecRef)(bottom);
  return is_found;
}

static int raise_held_exception(void *);

static void schedule_raising(void) {
  if (held_count && !is_scheduled) is_scheduled = !PY(Py_AddPendingCall)(raise_held_exception, NULL);
}

/* Python calls this between two bytecodes of the main thread, just as it does a signal handler. */
static int raise_held_exception(void *unused) {
  is_scheduled = false;
  if (is_holding || !held_count) return 0;
  bool is_raising = !is_in_finalizer();
  if (is_raising) {
    Exception *first = held;
    while (!first->type) first++;
    PY(PyErr_Restore)(first->type, first->value, first->traceback);
    first->type = NULL;
    held_count--;
  }
  schedule_raising();
  return is_raising ? -1 : 0;
}

void release_signals(void) {
  if (depth == 1 && is_holding) {
    for (int number = 1; number < NSIG; number++)
      if (handlers[number]) unwrap_handler(number);
    is_holding = false;
    schedule_raising();
  }
  depth--;
}

/* For a child that was forked under `hold_signals`. What the parent's handlers raised is the parent's. */
void reset_signals_in_child(void) {
  for (int number = 0; number < NSIG; number++) held[number].type = NULL;
  held_count = 0;
  is_holding = true; /* this is now the main thread, and the parent's may have left handlers wrapped */
}

bool is_interrupted(void) { return is_holding && held_count; }
