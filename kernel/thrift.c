/* `decode` of format/parquet/thrift.py, for sound input. Footers are most of the cost of opening a data file.
   Anything else gives None, and the Python version then says what is wrong. */
#include "module.h"

#include "compact.h"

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
    for (int64_t number = 0; fields;) {
        int kind = read_field(in, &number);
        if (!kind) return fields;
        PyObject *field = with_kind(kind, kind == YES || kind == NO ? Py_NewRef(Py_None) : read_value(in, kind, depth - 1));
        PyObject *key = field ? PyLong_FromLongLong(number) : NULL;
        if (!key || PyDict_SetItem(fields, key, field) < 0) Py_CLEAR(fields);
        Py_XDECREF(key);
        Py_XDECREF(field);
    }
    return NULL;
}

static PyObject *read_list(Input *in, int depth) {
    uint64_t length;
    int kind = read_list_head(in, &length);
    if (kind < 0) return NULL;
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
