/* Makes a fork wait until no other thread is inside litekiln's Python.

   A child has only the thread that forked it. Whatever another thread was in the middle of would stay locked or
   half done there: an import, a cached property, a call into LLVM, a log record. This is C so that it covers
   litekiln's own first import, and so that no signal's exception can cut the wait short. The GIL guards the counts. */
#include "loader.inc"

#include <unistd.h>

enum { POLL_MICROSECONDS = 500 };

static int working_threads, forking_threads;
static __thread int depth; /* of nested calls to `hold_forks` */
static __thread bool is_forking;
static __thread PyObject *held_locks; /* from kernels.host.acquire_fork_locks */

/* Polling needs no lock, so the child has none to repair. */
static void wait_for_zero(const int *count) {
  while (*count) {
    void *thread = PY(PyEval_SaveThread)();
    usleep(POLL_MICROSECONDS);
    PY(PyEval_RestoreThread)(thread);
  }
}

void hold_forks(void) {
  if (depth++) return;
  if (!is_forking) wait_for_zero(&forking_threads); /* or threads that load in turns would starve the fork */
  working_threads++;
}

void release_forks(void) {
  if (!--depth) working_threads--;
}

static PyObject *before_fork(PyObject *self, PyObject *arguments) {
  hold_signals(); /* Python would swallow an exception in any hook that runs after the wait */
  is_forking = true;
  forking_threads++;
  if (depth) working_threads--; /* a fork from inside litekiln must not wait for itself */
  wait_for_zero(&working_threads);
  PyObject *host = imported_module("litekiln.kernels.host");
  held_locks = host ? PY(PyObject_CallMethod)(host, "acquire_fork_locks", NULL) : NULL;
  return host && !held_locks ? NULL : none();
}

static PyObject *after_fork_in_parent(PyObject *self, PyObject *arguments) {
  if (!is_forking) return none(); /* the hooks were added during this fork */
  if (held_locks) PY(Py_DecRef)(PY(PyObject_CallMethod)(held_locks, "close", NULL));
  PY(Py_DecRef)(held_locks);
  if (depth) working_threads++;
  forking_threads--;
  is_forking = false;
  release_signals();
  return none();
}

static PyObject *after_fork_in_child(PyObject *self, PyObject *arguments) {
  working_threads = 0;
  forking_threads = is_forking ? 1 : 0;
  if (is_forking) reset_signals_in_child();
  return after_fork_in_parent(self, arguments);
}

static PyMethodDef hooks[] = {
    {"before", before_fork, METH_VARARGS},
    {"after_in_parent", after_fork_in_parent, METH_VARARGS},
    {"after_in_child", after_fork_in_child, METH_VARARGS},
};

static PyObject *register_hook(PyMethodDef *hook) {
  PyObject *function = PY(PyObject_GetAttrString)(imported_module("posix"), "register_at_fork");
  PyObject *arguments = PY(Py_BuildValue)("()");
  PyObject *keywords = PY(Py_BuildValue)("{sN}", hook->name, PY(PyCFunction_NewEx)(hook, NULL, NULL));
  PyObject *result = PY(PyObject_Call)(function, arguments, keywords);
  PY(Py_DecRef)(keywords);
  PY(Py_DecRef)(arguments);
  PY(Py_DecRef)(function);
  return result;
}

void watch_forks(void) {
  static bool is_watching;
  if (is_watching) return;
  /* The hook that is added last runs first. That of `logging` takes a lock that the working threads need. */
  PY(Py_DecRef)(PY(PyImport_ImportModule)("logging"));
  if (is_watching) return; /* another thread came while this one imported */
  is_watching = true;
  for (size_t position = 0; position < sizeof hooks / sizeof *hooks; position++)
    PY(Py_DecRef)(register_hook(&hooks[position]));
}
