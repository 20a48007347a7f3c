/* TfLite's plugin entry points and kernel callbacks, each forwarded to the module litekiln.plugin.
   It links nothing and looks Python up at run time, so one binary serves every CPython and C library
   of an architecture, and also hosts that have no Python of their own. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <limits.h>
#include <pthread.h>
#include <spawn.h>
#include <stdbool.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

#include "abi.h"

int Py_IsInitialized(void), PyGILState_Ensure(void), PyErr_ExceptionMatches(void *);
void Py_InitializeEx(int), PyGILState_Release(int), Py_DecRef(void *), Py_SetProgramName(wchar_t *);
void PyErr_Fetch(void **, void **, void **), PyErr_Restore(void *, void *, void *);
void PyErr_WriteUnraisable(void *), PyErr_SetInterrupt(void);
void *PyEval_SaveThread(void), *PyImport_ImportModule(const char *), *PyLong_AsVoidPtr(void *);
void *PyObject_CallMethod(void *, const char *, const char *, ...);
wchar_t *Py_DecodeLocale(const char *, size_t *);
extern void *PyExc_KeyboardInterrupt;
#define PY(name) ((__typeof__(&name))dlsym(RTLD_DEFAULT, #name))

static int is_running(void) { return PY(Py_IsInitialized) && PY(Py_IsInitialized)(); }

/* name(a, b, c, d, e), with integers in and out; `failure` if it raises or Python is shutting down. */
static intptr_t call(intptr_t failure, const char *name, void *a, void *b, intptr_t c, void *d, void *e) {
  if (!is_running()) return failure;
  int lock = PY(PyGILState_Ensure)();
  void *type, *value, *traceback; /* an interpreter may be freed while an exception propagates */
  PY(PyErr_Fetch)(&type, &value, &traceback);
  void *module = PY(PyImport_ImportModule)("litekiln.plugin");
  void *result = module ? PY(PyObject_CallMethod)(module, name, "nnnnn", a, b, c, d, e) : NULL;
  intptr_t answer = result ? (intptr_t)PY(PyLong_AsVoidPtr)(result) : failure;
  if (!result) { /* Ctrl-C is raised again once the application's own code runs */
    if (PY(PyErr_ExceptionMatches)(*PY(PyExc_KeyboardInterrupt))) PY(PyErr_SetInterrupt)();
    else PY(PyErr_WriteUnraisable)(module);
  }
  PY(Py_DecRef)(result);
  PY(Py_DecRef)(module);
  PY(PyErr_Restore)(type, value, traceback);
  PY(PyGILState_Release)(lock);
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

static Callbacks callbacks = {claim, init, release, prepare, invoke, finish};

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

static void start_python(void) {
  char path[PATH_MAX], answer[2 * PATH_MAX] = "";
  if (PY(Py_IsInitialized)) return; /* the host has its own */
  ask_python(find_python(path, sizeof path), answer, sizeof answer);
  if (!*answer || !dlopen(answer, RTLD_NOW | RTLD_GLOBAL)) return;
  PY(Py_SetProgramName)(PY(Py_DecodeLocale)(answer + strlen(answer) + 1, NULL));
  PY(Py_InitializeEx)(0);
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
