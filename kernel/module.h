/* What the files that know Python share. They keep to the stable ABI of Python 3.11. */
#define Py_LIMITED_API 0x030B0000
#include <Python.h>

#include "kernel.h"

#include <string.h>

static inline void *refuse(const char *reason) {
    PyErr_SetString(PyExc_ValueError, reason);
    return NULL;
}

/* Of an array of int64. */
static inline int64_t item(const Py_buffer *view, size_t at) {
    int64_t value;
    memcpy(&value, (const char *)view->buf + 8 * at, 8);
    return value;
}

extern PyMethodDef functions[];
PyObject *decode_thrift(PyObject *module, PyObject *data);
