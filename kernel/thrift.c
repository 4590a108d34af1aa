/* `decode` of format/parquet/thrift.py, for sound input. Footers are most of the cost of opening a data file.
   Anything else gives None, and the Python version then says what is wrong. */
#include "module.h"

#define MOST_DEPTH 32

enum { YES = 1, NO, BYTE, I16, I32, I64, DOUBLE, BINARY, LIST, SET, MAP, STRUCT };

typedef struct { const uint8_t *at, *end; } Input;

static bool read_varint(Input *in, uint64_t *number) {
    *number = 0;
    for (int shift = 0; shift < 63 && in->at < in->end; shift += 7) {
        *number |= (uint64_t)(*in->at & 0x7F) << shift;
        if (*in->at++ < 0x80) return true;
    }
    return false;
}

static int64_t unzigzag(uint64_t number) { return (int64_t)(number >> 1) ^ -(int64_t)(number & 1); }

/* `(kind, value)`. It takes over `value`, which may be NULL. */
static PyObject *with_kind(int kind, PyObject *value) {
    PyObject *first = value ? PyLong_FromLong(kind) : NULL, *pair = first ? PyTuple_Pack(2, first, value) : NULL;
    Py_XDECREF(first);
    Py_XDECREF(value);
    return pair;
}

static PyObject *read_value(Input *in, int kind, int depth);

static PyObject *read_struct(Input *in, int depth) {
    PyObject *fields = PyDict_New();
    for (int64_t number = 0; fields && in->at < in->end;) {
        int head = *in->at++, kind = head & 15;
        uint64_t spelled;
        if (!head) return fields;
        if (head >> 4) number += head >> 4;
        else if (read_varint(in, &spelled)) number = unzigzag(spelled);
        else break;
        PyObject *field = with_kind(kind, kind == YES || kind == NO ? Py_NewRef(Py_None) : read_value(in, kind, depth - 1));
        PyObject *key = field ? PyLong_FromLongLong(number) : NULL;
        if (!key || PyDict_SetItem(fields, key, field) < 0) Py_CLEAR(fields);
        Py_XDECREF(key);
        Py_XDECREF(field);
    }
    Py_XDECREF(fields);
    return NULL;
}

static PyObject *read_list(Input *in, int depth) {
    if (in->at == in->end) return NULL;
    int kind = *in->at & 15;
    uint64_t length = *in->at++ >> 4;
    if (length == 15 && !read_varint(in, &length)) return NULL;
    /* It grows as items come, so that a damaged length allocates nothing. */
    PyObject *items = PyList_New(0);
    while (items && length--) {
        PyObject *one = read_value(in, kind, depth - 1);
        if (!one || PyList_Append(items, one) < 0) Py_CLEAR(items);
        Py_XDECREF(one);
    }
    return with_kind(kind, items);
}

static PyObject *read_value(Input *in, int kind, int depth) {
    uint64_t number = kind == DOUBLE ? 8 : 1;
    if (I16 <= kind && kind <= I64) return read_varint(in, &number) ? PyLong_FromLongLong(unzigzag(number)) : NULL;
    if (!depth || kind < YES || kind == MAP || kind > STRUCT) return NULL;
    if (kind == STRUCT) return read_struct(in, depth);
    if (kind == LIST || kind == SET) return read_list(in, depth);
    if ((kind == BINARY && !read_varint(in, &number)) || number > (uint64_t)(in->end - in->at)) return NULL;
    in->at += number;
    return PyBytes_FromStringAndSize((const char *)in->at - number, (Py_ssize_t)number);
}

PyObject *decode_thrift(PyObject *Py_UNUSED(module), PyObject *data) {
    Py_buffer view;
    if (PyObject_GetBuffer(data, &view, PyBUF_SIMPLE) < 0) return NULL;
    PyObject *found = read_struct(&(Input){view.buf, (const uint8_t *)view.buf + view.len}, MOST_DEPTH);
    PyBuffer_Release(&view);
    return found || PyErr_Occurred() ? found : Py_NewRef(Py_None);
}
