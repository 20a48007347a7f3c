/* What the loader's three C files share. Being no .h file, it gets no cffi module. */
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

/* The part of Python's stable ABI that the loader uses. PY(name) looks one of these up in the process. */
#define PY(name)                                                \
  ({                                                            \
    static __typeof__(&name) found;                             \
    found ? found : (found = dlsym(RTLD_DEFAULT, #name));       \
  })

typedef struct PyObject PyObject;
typedef struct {
  const char *name;
  PyObject *(*function)(PyObject *self, PyObject *arguments);
  int flags;
  const char *documentation;
} PyMethodDef;
enum { METH_VARARGS = 1 };

int Py_IsInitialized(void);
void Py_InitializeEx(int installs_signal_handlers);
void Py_SetProgramName(wchar_t *);
wchar_t *Py_DecodeLocale(const char *, size_t *);
int PyGILState_Ensure(void);
void PyGILState_Release(int);
void *PyEval_SaveThread(void);
void PyEval_RestoreThread(void *);
PyObject *PyEval_GetFrame(void);
int Py_AddPendingCall(int (*)(void *), void *);

void Py_DecRef(PyObject *);
PyObject *Py_BuildValue(const char *format, ...);
void *PyLong_AsVoidPtr(PyObject *);
int PyUnicode_CompareWithASCIIString(PyObject *, const char *);
PyObject *PyDict_GetItemString(PyObject *, const char *);
PyObject *PyImport_GetModuleDict(void);
PyObject *PyImport_ImportModule(const char *);
PyObject *PyCFunction_NewEx(PyMethodDef *, PyObject *self, PyObject *module);
int PyCallable_Check(PyObject *);
PyObject *PyObject_GetAttrString(PyObject *, const char *);
PyObject *PyObject_Call(PyObject *, PyObject *arguments, PyObject *keywords);
PyObject *PyObject_CallFunction(PyObject *, const char *format, ...);
PyObject *PyObject_CallMethod(PyObject *, const char *name, const char *format, ...);
PyObject *PyFrame_GetCode(PyObject *);

void PyErr_Clear(void);
int PyErr_ExceptionMatches(PyObject *);
void PyErr_Fetch(PyObject **type, PyObject **value, PyObject **traceback);
void PyErr_Restore(PyObject *type, PyObject *value, PyObject *traceback);
void PyErr_WriteUnraisable(PyObject *);
extern PyObject *PyExc_TypeError;

typedef struct {
  PyObject *type, *value, *traceback;
} Exception;

/* A borrowed reference to a module, or NULL if nothing has imported it. */
static inline PyObject *imported_module(const char *name) {
  return PY(PyDict_GetItemString)(PY(PyImport_GetModuleDict)(), name);
}

static inline PyObject *none(void) { return PY(Py_BuildValue)(""); }

/* All of these need the GIL, but for `is_interrupted`. */
#pragma GCC visibility push(hidden)
void hold_signals(void);
void release_signals(void);
void reset_signals_in_child(void);
bool is_interrupted(void);

void watch_forks(void);
void hold_forks(void);
void release_forks(void);
#pragma GCC visibility pop
