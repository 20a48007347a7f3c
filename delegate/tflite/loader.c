/* TfLite's plugin entry points and kernel callbacks, each forwarded to the module litekiln.plugin.
   It links nothing and looks Python up at run time, so one binary serves every CPython and C library
   of an architecture, and also hosts that have no Python of their own. */
#include "loader.inc"

#include <limits.h>
#include <pthread.h>
#include <signal.h>
#include <spawn.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "abi.h"

static bool is_running(void) { return PY(Py_IsInitialized) && PY(Py_IsInitialized)(); }

/* name(a, b, c, d, e), with integers in and out; `failure` if it raises or Python is shutting down. */
static intptr_t call(intptr_t failure, const char *name, void *a, void *b, intptr_t c, void *d, void *e) {
  if (!is_running()) return failure;
  int gil = PY(PyGILState_Ensure)();
  Exception propagating; /* an interpreter may be freed while an exception propagates */
  PY(PyErr_Fetch)(&propagating.type, &propagating.value, &propagating.traceback);
  /* The garbage collector may release on a thread that a fork is waiting for, so releasing waits for no fork. */
  bool holds_forks = strcmp(name, "release") != 0;
  if (holds_forks) hold_forks();
  hold_signals();
  watch_forks();

  PyObject *module = PY(PyImport_ImportModule)("litekiln.plugin");
  PyObject *result = module ? PY(PyObject_CallMethod)(module, name, "nnnnn", a, b, c, d, e) : NULL;
  intptr_t answer = result ? (intptr_t)PY(PyLong_AsVoidPtr)(result) : failure;
  if (!result) PY(PyErr_WriteUnraisable)(module);
  PY(Py_DecRef)(result);
  PY(Py_DecRef)(module);

  release_signals();
  if (holds_forks) release_forks();
  PY(PyErr_Restore)(propagating.type, propagating.value, propagating.traceback);
  PY(PyGILState_Release)(gil);
  return answer;
}

static int claim(TfLiteContext *context, TfLiteDelegate *delegate) {
  return call(STATUS_ERROR, "claim", context, delegate, 0, 0, 0);
}

static void *init(TfLiteContext *context, TfLiteDelegateParams *params, size_t length) {
  return (void *)call(0, "init", context, params, 0, 0, 0);
}

static void release(TfLiteContext *context, void *user_data) { call(0, "release", user_data, 0, 0, 0, 0); }

static int prepare(TfLiteContext *context, TfLiteNode *node) {
  return call(STATUS_ERROR, "prepare", context, node, 0, 0, 0);
}

static int finish(TfLiteContext *context, TfLiteNode *node, int status) {
  return call(STATUS_ERROR, "invoke", context, node, status, 0, 0);
}

static int invoke(TfLiteContext *context, TfLiteNode *node) { return finish(context, node, 0); }

static Callbacks callbacks = {claim, init, release, prepare, invoke, finish, is_interrupted};

/* The Python that this library was installed for: PREFIX/lib/python3.N/... has PREFIX/bin/python3. */
static const char *find_python(char *path, size_t size) {
  Dl_info self;
  if (getenv("LITEKILN_PYTHON")) return getenv("LITEKILN_PYTHON");
  char resolved[PATH_MAX], *end = NULL;
  char *library = dladdr(&callbacks, &self) ? realpath(self.dli_fname, resolved) : NULL;
  for (char *at = library; at && (at = strstr(at, "/lib/python3")); at++) end = at;
  if (end) snprintf(path, size, "%.*s/bin/python3", (int)(end - library), library);
  return end && !access(path, X_OK) ? path : "python3";
}

/* Fills `answer`, which starts as zeros, with the paths of a Python's shared library and of itself. */
static void ask_python(const char *python, char *answer, size_t size) {
  char *arguments[] = {(char *)python, "-Ic",
                       "import os, sys; from sysconfig import get_config_var as get; "
                       "print(os.path.join(get('LIBDIR'), get('INSTSONAME')), sys.executable, sep='\\0', end='')",
                       NULL};
  int ends[2];
  pid_t child;
  posix_spawn_file_actions_t actions;
  if (pipe(ends)) return;
  posix_spawn_file_actions_init(&actions);
  posix_spawn_file_actions_adddup2(&actions, ends[1], STDOUT_FILENO);
  if (!posix_spawnp(&child, python, &actions, NULL, arguments, environ)) waitpid(child, NULL, 0);
  posix_spawn_file_actions_destroy(&actions);
  close(ends[1]);
  if (read(ends[0], answer, size - 2) < 0) *answer = 0;
  close(ends[0]);
}

/* Whatever first imports `signal` gives SIGINT a handler of Python's, and Ctrl-C would no longer stop the host. */
static void leave_sigint_to_host(void) {
  struct sigaction native;
  sigaction(SIGINT, NULL, &native);
  PyObject *module = PY(PyImport_ImportModule)("_signal");
  if (module && native.sa_handler == SIG_DFL) {
    PyObject *default_action = PY(PyObject_GetAttrString)(module, "SIG_DFL");
    PY(Py_DecRef)(PY(PyObject_CallMethod)(module, "signal", "iN", SIGINT, default_action));
  }
  PY(Py_DecRef)(module);
}

static void start_python(void) {
  char path[PATH_MAX], answer[2 * PATH_MAX] = "";
  if (PY(Py_IsInitialized)) return; /* the host has its own */
  ask_python(find_python(path, sizeof path), answer, sizeof answer);
  if (!*answer || !dlopen(answer, RTLD_NOW | RTLD_GLOBAL)) return;
  PY(Py_SetProgramName)(PY(Py_DecodeLocale)(answer + strlen(answer) + 1, NULL));
  PY(Py_InitializeEx)(0);
  leave_sigint_to_host();
  PY(PyEval_SaveThread)();
}

void *tflite_plugin_create_delegate(char **keys, char **values, int count, void (*report)(const char *)) {
  static pthread_once_t once = PTHREAD_ONCE_INIT;
  pthread_once(&once, start_python);
  if (!is_running() && report)
    report("litekiln: cannot start Python; set LITEKILN_PYTHON to one that has litekiln and a shared libpython\n");
  return (void *)call(0, "create", keys, values, count, report, &callbacks);
}

void tflite_plugin_destroy_delegate(void *delegate) { release(NULL, delegate); }
