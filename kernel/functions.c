/* The module's plain functions. Each checks its buffers against each other, and fills the first. */
#include "module.h"

static PyObject *has_io_uring(PyObject *Py_UNUSED(module), PyObject *Py_UNUSED(nothing)) {
    return PyBool_FromLong(rings_allowed());
}

/* The next three keep the GIL. They take a millisecond or so for a run of batches, and getting it back can take five. */

static PyObject *released(Py_buffer *views, int count, bool fine) {
    while (count--) PyBuffer_Release(&views[count]);
    return fine ? Py_NewRef(Py_None) : refuse("the arrays do not match, or hold a number that is out of range");
}

static PyObject *call_last_not_above(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer views[3], *out = views, *bounds = views + 1, *values = views + 2;
    if (!PyArg_ParseTuple(arguments, "w*y*y*", out, bounds, values)) return NULL;
    bool fine = out->len == values->len;
    if (fine) last_not_above(out->buf, bounds->buf, (size_t)bounds->len / 8, values->buf, (size_t)values->len / 8);
    return released(views, 3, fine);
}

static PyObject *call_permute(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer views[2], *out = views, *index = views + 1;
    long long size, width;
    unsigned long long key;
    if (!PyArg_ParseTuple(arguments, "w*y*LLK", out, index, &size, &width, &key)) return NULL;
    /* The rectangle is about square, so that both its sides fit 32 bits and little of it lies outside `size`. */
    bool fine = out->len == index->len && 0 < width && width <= size && width <= 1LL << 32 && size / width <= 2 * width
        && permute(out->buf, index->buf, (size_t)index->len / 8, (uint64_t)size, (uint64_t)width, key);
    return released(views, 2, fine);
}

/* `files` holds three int64 for each footer: its size, where it lies in its file, and its number of row groups. */
static PyObject *read_footers(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer views[5], *out = views, *footers = views + 1, *files = views + 2, *schema = views + 3, *flags = views + 4;
    if (!PyArg_ParseTuple(arguments, "w*y*y*y*y*", out, footers, files, schema, flags)) return NULL;
    Wanted wanted = {schema->buf, flags->buf, (size_t)schema->len, (size_t)flags->len, 0};
    for (size_t leaf = 0; leaf < wanted.leaves; leaf++) wanted.count += wanted.flags[leaf] != 0;
    int64_t read = 0, written = 0, row = (int64_t)(wanted.count * sizeof(Chunk));
    bool fine = row > 0;
    for (size_t at = 0; fine && at < (size_t)files->len / 24; at++) {
        int64_t size = item(files, 3 * at), end = item(files, 3 * at + 1), groups = item(files, 3 * at + 2);
        fine = 0 <= size && size <= footers->len - read && 0 <= groups && groups <= (out->len - written) / row
            && read_footer((uint8_t *)footers->buf + read, (size_t)size, end, (size_t)groups, &wanted, (uint8_t *)out->buf + written);
        if (fine) read += size, written += groups * row;
    }
    return released(views, 5, fine && written == out->len);
}

/* The bytes of each of `count` integers that fill the buffer, or 0. */
static size_t integer_size(const Py_buffer *view, Py_ssize_t count) {
    Py_ssize_t size = count > 0 && view->len % count == 0 ? view->len / count : 0;
    return size == 1 || size == 2 || size == 4 || size == 8 ? (size_t)size : 0;
}

/* It keeps the GIL, so that no other thread changes the lengths once they are checked. */
static PyObject *call_pack_bins(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer views[2], *out = views, *lengths = views + 1;
    Py_ssize_t count, most, window;
    long long room, spare;
    if (!PyArg_ParseTuple(arguments, "w*y*nLnnL", out, lengths, &count, &room, &most, &window, &spare)) return NULL;
    Packing given = {out->buf, lengths->buf, (size_t)count, integer_size(out, count), integer_size(lengths, count),
                     (size_t)most, (size_t)window, room, spare};
    uintptr_t to = (uintptr_t)out->buf, from = (uintptr_t)lengths->buf;
    bool fine = given.bin_size && given.length_size && (to + (size_t)out->len <= from || from + (size_t)lengths->len <= to)
        && 0 < room && room <= 1LL << 60 && most > 0 && window >= 0 && 0 <= spare && spare <= (window ? 2 * room : 0)
        && lengths_fit(&given);
    if (!fine || pack_bins(&given)) return released(views, 2, fine);
    PyBuffer_Release(out), PyBuffer_Release(lengths);
    return PyErr_NoMemory();
}

/* `runs` holds pairs of int64: a number of lines, and their width. False unless they fill both buffers exactly. */
static bool recode_runs(const Py_buffer *numbers, const Py_buffer *stored, const Py_buffer *runs, int dtype, bool decoding) {
    int64_t size = dtype ? 2 : 4, number = 0, byte = 0;
    for (size_t at = 0; at < (size_t)runs->len / 16; at++) {
        int64_t lines = item(runs, 2 * at), width = item(runs, 2 * at + 1);
        if (!lines || !width) continue;
        if (lines < 0 || width < 0 || width > (numbers->len - number) / size / lines) return false;
        int64_t bytes = lines * (width + 2 * ((width + 31) / 32));
        if (bytes > stored->len - byte) return false;
        uint8_t *plain = (uint8_t *)numbers->buf + number, *blocks = (uint8_t *)stored->buf + byte;
        if (decoding) decode_int8(plain, blocks, (size_t)lines, (size_t)width, dtype);
        else encode_int8(blocks, plain, (size_t)lines, (size_t)width, dtype);
        number += lines * width * size, byte += bytes;
    }
    return number == numbers->len && byte == stored->len;
}

/* For `encode` and `decode` in format/memory/int8.py. */
static PyObject *recode_int8(PyObject *Py_UNUSED(module), PyObject *arguments) {
    Py_buffer out, given, runs;
    int dtype, decoding;
    if (!PyArg_ParseTuple(arguments, "w*y*y*ip", &out, &given, &runs, &dtype, &decoding)) return NULL;
    bool done = dtype >= 0 && dtype <= 2;
    Py_BEGIN_ALLOW_THREADS
    done = done && recode_runs(decoding ? &out : &given, decoding ? &given : &out, &runs, dtype, decoding);
    Py_END_ALLOW_THREADS
    PyBuffer_Release(&out), PyBuffer_Release(&given), PyBuffer_Release(&runs);
    return done ? Py_NewRef(Py_None) : refuse("the runs do not fit the buffers, or the dtype is unknown");
}

PyMethodDef functions[] = {
    {"decode_thrift", decode_thrift, METH_O, NULL},
    {"has_io_uring", has_io_uring, METH_NOARGS, NULL},
    {"last_not_above", call_last_not_above, METH_VARARGS, NULL},
    {"pack_bins", call_pack_bins, METH_VARARGS, NULL},
    {"permute", call_permute, METH_VARARGS, NULL},
    {"read_footers", read_footers, METH_VARARGS, NULL},
    {"recode_int8", recode_int8, METH_VARARGS, NULL},
    {0},
};
