/* featcache.format.memory._kernel: the Python types File, Copier and Job. format/memory/numpy_kernel.py describes them.
   Every offset and size is checked here, on the kernel's own copy of it, before any thread sees it. */
#include "module.h"

#include <stdlib.h>
#include <string.h>

#define INTERFACE 8                    /* as in format/memory/kernel.py */
#define MOVE_BYTES ((size_t)512 << 10) /* A longer range is shared between threads. */
#define MOST_BYTES ((int64_t)1 << 56)  /* Sums and decoded sizes below this cannot overflow. */
#define STREAMED_BYTES ((size_t)512 << 10)
#define ARMED_NANOSECONDS 100000

static PyTypeObject *FileType, *JobType;

static void *allocate(size_t count, size_t size) {
    void *memory = calloc(count ? count : 1, size);
    return memory ? memory : PyErr_NoMemory();
}

static void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* File */

typedef struct {
    PyObject_HEAD
    File file;
    PyObject *path;
    size_t users;    /* The descriptors are closed when the last has gone. */
    size_t checkers; /* those of them that look at its checksums */
} FileObject;

static PyObject *file_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *path;
    long long size;
    int mappable;
    if (!PyArg_ParseTuple(arguments, "O&Lp", PyUnicode_FSConverter, &path, &size, &mappable)) return NULL;
    FileObject *self = size < 1 || size > MOST_BYTES ? refuse("no file has that size") : (void *)PyType_GenericAlloc(type, 0);
    if (!self) {
        Py_DECREF(path);
        return NULL;
    }
    self->path = path;
    self->file = (File){.path = PyBytes_AsString(path), .size = size, .mappable = mappable, .descriptors = {-1, -1}};
    return (PyObject *)self;
}

static void file_free(FileObject *self) {
    file_unmap(&self->file);
    forget_sums(&self->file);
    free(self->file.sound);
    free((void *)self->file.sum_pages);
    Py_DECREF(self->path);
    free_object((PyObject *)self);
}

static PyObject *file_cover(FileObject *self, PyObject *arguments) {
    long long covered;
    unsigned salt;
    if (!PyArg_ParseTuple(arguments, "LI", &covered, &salt)) return NULL;
    File *file = &self->file;
    int64_t blocks = covered / BLOCK_BYTES + (covered % BLOCK_BYTES > 0);
    if (covered < 1 || covered > file->size - blocks * SUM_BYTES) return refuse("the checksums lie outside the file");
    if (file->covered) Py_RETURN_NONE;
    if (self->checkers) return refuse("the file is being checked already");
    free(file->sound);
    if (!(file->sound = allocate((size_t)blocks / 8 + 1, 1))) return NULL;
    if (!(file->sum_pages = allocate((size_t)blocks / PAGE_BLOCKS + 1, sizeof *file->sum_pages))) return NULL;
    file->covered = covered, file->salt = salt;
    Py_RETURN_NONE;
}

/* Whether a range lies within a source, and if it is checked, within what the checksums cover. */
static bool lies_within(const Route *route, const Source *source, int64_t offset, int64_t size) {
    int64_t end = route->checks && source->file && source->file->covered ? source->file->covered : source->size;
    return offset >= 0 && size >= 0 && size <= end && offset <= end - size;
}

static size_t decoded(const Route *route, size_t stored) {
    return route->width ? stored / route->stored_line * route->line : stored;
}

static bool set_lines(Route *route, long long width, long long dtype) {
    if (width < 0 || width > INT32_MAX || dtype < 0 || dtype > 2) return refuse("no such lines can be decoded");
    route->width = (size_t)width, route->dtype = (int)dtype;
    route->stored_line = width ? route->width + 2 * ((route->width + 31) / 32) : 1;
    route->line = width ? route->width * (dtype ? 2 : 4) : 1;
    return true;
}

static void hold_file(FileObject *file, bool checks) { file->users++, file->checkers += checks; }

static void release_file(FileObject *file, bool checks) {
    file->checkers -= checks;
    if (!--file->users) file_close(&file->file);
}

/* Fill `sources` and `moves` from two lists. Each file is held, and `*held` counts them even if one is refused. */
static bool take_rows(Route *route, Move *moves, FileObject **files, size_t *held, PyObject *const *lists, int64_t size) {
    size_t count = (size_t)PyList_Size(lists[0]);
    for (*held = 0; *held < count; ++*held) {
        PyObject *file = PyList_GetItem(lists[0], (Py_ssize_t)*held);
        PyObject *number = PyList_GetItem(lists[1], (Py_ssize_t)*held);
        if (!Py_IS_TYPE(file, FileType) || !PyLong_Check(number)) return refuse("rows are read from files, at offsets");
        File *opened = &((FileObject *)file)->file;
        long long offset = PyLong_AsLongLong(number);
        route->sources[*held] = (Source){NULL, opened, opened->size};
        if (!lies_within(route, &route->sources[*held], offset, size)) return refuse("a range lies outside its source");
        moves[*held] = (Move){.source = *held, .offset = offset, .size = (size_t)size};
        files[*held] = (FileObject *)Py_NewRef(file);
        hold_file(files[*held], route->checks);
    }
    return true;
}

static Failure read_now(Route *route, const Move *moves, size_t count) {
    /* Asking for the handler is a system call, which takes as long as copying a small row. */
    static int64_t armed_at;
    int64_t time = now();
    if (route->maps && time - armed_at > ARMED_NANOSECONDS) arm_guard(), armed_at = time;
    /* Getting the GIL back can take far longer than a short copy. */
    bool quick = route->maps && count * moves->size < MOVE_BYTES;
    for (size_t at = 0; at < count; at++) quick &= route->sources[at].file->map != NULL;
    PyThreadState *thread = quick ? NULL : PyEval_SaveThread();
    Failure failure = carry_out(route, moves, count, COPYING);
    if (!failure.error && route->has_read) failure = confirm_reads(route, moves, count);
    if (thread) PyEval_RestoreThread(thread);
    return failure;
}

/* `read_rows(out, files, offsets, size, cold, checks, width, dtype)`. It makes no tuple, Copier or job. */
static PyObject *read_rows(PyObject *Py_UNUSED(module), PyObject *const *arguments, Py_ssize_t given) {
    enum { SIZE, COLD, CHECKS, WIDTH, DTYPE, NUMBERS };
    long long numbers[NUMBERS];
    if (given != 3 + NUMBERS) return refuse("read_rows takes eight arguments");
    for (int at = 0; at < NUMBERS; at++)
        if ((numbers[at] = PyLong_AsLongLong(arguments[3 + at])) == -1 && PyErr_Occurred()) return NULL;
    Source sources[MOST_MOVES];
    Move moves[MOST_MOVES];
    FileObject *files[MOST_MOVES];
    Route route = {.sources = sources, .maps = !numbers[COLD], .checks = numbers[CHECKS], .fill_size = 1};
    Py_buffer out;
    if (!set_lines(&route, numbers[WIDTH], numbers[DTYPE])) return NULL;
    if (PyObject_GetBuffer(arguments[0], &out, PyBUF_WRITABLE) < 0) return NULL;
    Py_ssize_t count = PyList_Check(arguments[1]) && PyList_Check(arguments[2]) ? PyList_Size(arguments[1]) : 0;
    size_t held = 0;
    bool fine = 0 < count && count <= MOST_MOVES && count == PyList_Size(arguments[2]);
    if (!fine) refuse("files and offsets must be lists of one length, from 1 to 128");
    fine = fine && take_rows(&route, moves, files, &held, arguments + 1, numbers[SIZE]);
    size_t row = fine ? decoded(&route, moves->size) : 0;
    if (fine && (moves->size % route.stored_line || out.len % count || row != (size_t)(out.len / count)))
        fine = refuse("the values do not fit the output");
    for (size_t at = 0; fine && at < held; at++) moves[at].to = (uint8_t *)out.buf + at * row;
    int error = fine ? read_now(&route, moves, held).error : 0;
    while (held--) {
        release_file(files[held], route.checks);
        Py_DECREF((PyObject *)files[held]);
    }
    PyBuffer_Release(&out);
    return fine ? PyLong_FromLong(error) : NULL;
}

/* Copier */

typedef struct { int64_t source, offset, size; } Range;

typedef struct {
    Py_buffer view;
    FileObject *file;
} Held;

typedef struct {
    PyObject_HEAD
    Route route;
    Held *held;
    Range *ranges;
    int64_t *bounds; /* Value i is ranges bounds[i] to bounds[i + 1]. */
    size_t source_count, range_count, value_count;
    unsigned threads;
    bool touches_files, maps_files;
} Copier;

static void copier_free(Copier *self) {
    for (size_t at = 0; at < self->source_count; at++) {
        FileObject *file = self->held[at].file;
        if (!file) PyBuffer_Release(&self->held[at].view);
        else release_file(file, self->route.checks);
        Py_XDECREF((PyObject *)file);
    }
    free(self->held), free(self->route.sources), free(self->ranges), free(self->bounds);
    free_object((PyObject *)self);
}

static bool hold_sources(Copier *self, PyObject *sources) {
    size_t count = (size_t)PyTuple_Size(sources);
    Route *route = &self->route;
    if (!(self->held = allocate(count, sizeof(Held))) || !(route->sources = allocate(count, sizeof(Source)))) return false;
    for (size_t at = 0; at < count; self->source_count = ++at) {
        PyObject *source = PyTuple_GetItem(sources, (Py_ssize_t)at);
        Held *held = &self->held[at];
        if (Py_IS_TYPE(source, FileType)) {
            held->file = (FileObject *)Py_NewRef(source);
            hold_file(held->file, route->checks);
            route->sources[at] = (Source){NULL, &held->file->file, held->file->file.size};
            route->reads |= !(route->maps && held->file->file.mappable);
            route->ring &= held->file->file.mappable, route->direct &= held->file->file.mappable;
            self->touches_files = true, self->maps_files |= route->maps && held->file->file.mappable;
        } else if (PyObject_GetBuffer(source, &held->view, PyBUF_SIMPLE) == 0) {
            route->sources[at] = (Source){held->view.buf, NULL, held->view.len};
        } else {
            return false;
        }
    }
    return true;
}

/* `given` holds which, offsets, sizes and bounds. */
static bool take_ranges(Copier *self, const Py_buffer given[4]) {
    if (given[0].len % 8 || given[1].len != given[0].len || given[2].len != given[0].len || given[3].len % 8 || !given[3].len)
        return refuse("which, offsets and sizes must be int64 arrays of one length, and bounds one that is not empty");
    self->range_count = (size_t)given[0].len / 8, self->value_count = (size_t)given[3].len / 8 - 1;
    if (!(self->ranges = allocate(self->range_count, sizeof(Range)))) return false;
    if (!(self->bounds = allocate(self->value_count + 1, sizeof(int64_t)))) return false;
    int64_t total = 0, line = (int64_t)self->route.stored_line;
    for (size_t at = 0; at < self->range_count; at++) {
        Range range = {item(&given[0], at), item(&given[1], at), item(&given[2], at)};
        if (!range.size) continue;
        if (range.source < 0 || (size_t)range.source >= self->source_count
            || !lies_within(&self->route, &self->route.sources[range.source], range.offset, range.size))
            return refuse("a range lies outside its source");
        if ((total += range.size) > MOST_BYTES) return refuse("the ranges are too large");
        if (line > 1 && range.size % line) return refuse("a range is not made of whole lines");
        self->ranges[at] = range;
    }
    for (size_t at = 0; at <= self->value_count; at++) {
        int64_t bound = self->bounds[at] = item(&given[3], at);
        if (bound < (at ? self->bounds[at - 1] : 0) || (size_t)bound > self->range_count)
            return refuse("bounds must ascend within the ranges");
    }
    return true;
}

static bool set_route(Route *route, const Py_buffer *fill, int cold, bool ring, bool checks) {
    if (fill->len < 1 || fill->len > (Py_ssize_t)sizeof route->fill) return refuse("the fill must have 1 to 8 bytes");
    memcpy(route->fill, fill->buf, route->fill_size = (size_t)fill->len);
    route->maps = !cold, route->direct = cold > 1, route->ring = cold && ring, route->checks = checks;
    return true;
}

static PyObject *copier_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
    PyObject *sources;
    Py_buffer given[5];
    int cold, ring, checks, width, dtype, threads;
    if (!PyArg_ParseTuple(arguments, "O!y*y*y*y*y*ippiii", &PyTuple_Type, &sources, &given[0], &given[1], &given[2],
                          &given[3], &given[4], &cold, &ring, &checks, &width, &dtype, &threads))
        return NULL;
    Copier *self = (Copier *)PyType_GenericAlloc(type, 0);
    if (self) self->threads = threads < 0 ? 0 : (unsigned)threads;
    if (self && !(set_route(&self->route, &given[4], cold, ring, checks) && set_lines(&self->route, width, dtype)
                  && hold_sources(self, sources) && take_ranges(self, given)))
        Py_CLEAR(self);
    /* Some containers kill a process that asks for a ring, so none is asked for unless it would be used. */
    if (self) self->route.ring = self->route.ring && self->touches_files && rings_allowed();
    for (int at = 0; at < 5; at++) PyBuffer_Release(&given[at]);
    return (PyObject *)self;
}

/* Job */

typedef struct {
    PyObject_HEAD
    Job job;
    Copier *copier;
    Py_buffer out;
    bool started;
} JobObject;

static void finish(JobObject *self, bool cancel) {
    /* Letting go of the GIL can cost a whole switch interval, so a job that has ended does not. */
    if (!self->started || self->job.done) return;
    Py_BEGIN_ALLOW_THREADS
    pool_finish(&self->job, cancel);
    Py_END_ALLOW_THREADS
}

static void job_free(JobObject *self) {
    finish(self, true);
    free(self->job.moves);
    PyBuffer_Release(&self->out);
    Py_DECREF((PyObject *)self->copier);
    free_object((PyObject *)self);
}

static PyObject *job_wait(JobObject *self, PyObject *Py_UNUSED(nothing)) {
    finish(self, false);
    if (!self->job.failure.error) Py_RETURN_NONE;
    return Py_BuildValue("ni", (Py_ssize_t)self->job.failure.source, self->job.failure.error);
}

static JobObject *job_new(Copier *copier, PyObject *out, size_t most_moves) {
    JobObject *self = (JobObject *)PyType_GenericAlloc(JobType, 0);
    if (!self) return NULL;
    self->copier = (Copier *)Py_NewRef((PyObject *)copier);
    self->job.route = &copier->route;
    self->job.moves = malloc((most_moves + 1) * sizeof(Move));
    if (!self->job.moves) PyErr_NoMemory();
    if (!self->job.moves || PyObject_GetBuffer(out, &self->out, PyBUF_WRITABLE) < 0) Py_CLEAR(self);
    return self;
}

static PyObject *job_start(JobObject *self, bool fits) {
    if (!fits) {
        Py_DECREF((PyObject *)self);
        return refuse("the values do not fit the output");
    }
    if (self->copier->maps_files) arm_guard();
    self->started = true;
    pool_start(&self->job, self->copier->threads);
    return (PyObject *)self;
}

/* Add a range's moves. What goes on where the last move ended, in both source and output, is added to that move. */
static void add_range(Job *job, Range range, uint8_t *to, size_t longest) {
    Move *last = job->count ? &job->moves[job->count - 1] : NULL;
    size_t left = (size_t)range.size;
    if (last && !last->padding && last->source == (size_t)range.source
        && last->offset + (int64_t)last->size == range.offset && last->size + left <= longest) {
        last->size += left;
        return;
    }
    for (size_t size; left; left -= size, range.offset += (int64_t)size, to += decoded(job->route, size)) {
        size = left < longest ? left : longest;
        job->moves[job->count++] = (Move){(size_t)range.source, range.offset, size, 0, to};
    }
}

static void add_padding(Job *job, uint8_t *to, size_t size) {
    if (size && !job->count) job->moves[job->count++] = (Move){.to = to};
    if (size) job->moves[job->count - 1].padding += size;
}

static PyObject *copier_start(Copier *self, PyObject *arguments) {
    PyObject *out;
    Py_ssize_t first, last, slot;
    if (!PyArg_ParseTuple(arguments, "Onnn", &out, &first, &last, &slot)) return NULL;
    if (first < 0 || first > last || (size_t)last > self->value_count || slot < 0) return refuse("there are no such values");
    const Route *route = &self->route;
    size_t longest = (MOVE_BYTES / route->stored_line + !(MOVE_BYTES / route->stored_line)) * route->stored_line, bytes = 0;
    for (int64_t at = self->bounds[first]; at < self->bounds[last]; at++) bytes += (size_t)self->ranges[at].size;
    JobObject *job = job_new(self, out, (size_t)(self->bounds[last] - self->bounds[first]) + bytes / longest + 1);
    if (!job) return NULL;
    uint8_t *to = job->out.buf;
    size_t room = (size_t)job->out.len;
    job->job.work = room >= STREAMED_BYTES ? STREAMING : COPYING;
    for (Py_ssize_t value = first; value < last; value++) {
        size_t left = slot ? (size_t)slot : room;
        if (left > room) return job_start(job, false);
        for (int64_t at = self->bounds[value]; at < self->bounds[value + 1]; at++) {
            size_t size = decoded(route, (size_t)self->ranges[at].size);
            if (size > left) return job_start(job, false);
            add_range(&job->job, self->ranges[at], to, longest);
            to += size, room -= size, left -= size;
        }
        if (slot) add_padding(&job->job, to, left), to += left, room -= left;
    }
    add_padding(&job->job, to, room);
    return job_start(job, true);
}

static PyObject *copier_hash(Copier *self, PyObject *out) {
    JobObject *job = job_new(self, out, self->range_count);
    if (!job) return NULL;
    if ((size_t)job->out.len != 16 * self->range_count) return job_start(job, false);
    for (size_t at = 0; at < self->range_count; at++) {
        Range range = self->ranges[at];
        job->job.moves[at] = (Move){(size_t)range.source, range.offset, (size_t)range.size, 0, (uint8_t *)job->out.buf + 16 * at};
    }
    job->job.count = self->range_count, job->job.work = HASHING;
    return job_start(job, true);
}

/* The module */

static PyMethodDef copier_methods[] = {
    {"start", (PyCFunction)copier_start, METH_VARARGS, NULL}, {"hash", (PyCFunction)copier_hash, METH_O, NULL}, {0}};
static PyMethodDef file_methods[] = {{"cover", (PyCFunction)file_cover, METH_VARARGS, NULL}, {0}};
static PyMethodDef file_functions[] = {{"read_rows", (PyCFunction)(void (*)(void))read_rows, METH_FASTCALL, NULL}, {0}};
static PyMethodDef job_methods[] = {{"wait", (PyCFunction)job_wait, METH_NOARGS, NULL}, {0}};
static PyType_Slot file_slots[] = {{Py_tp_new, file_new}, {Py_tp_dealloc, file_free}, {Py_tp_methods, file_methods}, {0}};
static PyType_Slot copier_slots[] = {{Py_tp_new, copier_new}, {Py_tp_dealloc, copier_free}, {Py_tp_methods, copier_methods}, {0}};
static PyType_Slot job_slots[] = {{Py_tp_dealloc, job_free}, {Py_tp_methods, job_methods}, {0}};

#define NAME "featcache.format.memory._kernel"
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = NAME, .m_size = -1, .m_methods = functions};

static PyTypeObject *add_type(PyObject *module, const char *name, size_t size, unsigned flags, PyType_Slot *slots) {
    PyType_Spec spec = {name, (int)size, 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_IMMUTABLETYPE | flags, slots};
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(&spec);
    return type && PyModule_AddType(module, type) == 0 ? type : NULL;
}

PyMODINIT_FUNC PyInit__kernel(void) {
    if (pool_setup() != 0) return PyErr_NoMemory();
    PyObject *module = PyModule_Create(&definition);
    if (module && !(PyModule_AddIntMacro(module, INTERFACE) == 0 && PyModule_AddFunctions(module, file_functions) == 0
                    && (FileType = add_type(module, NAME ".File", sizeof(FileObject), 0, file_slots))
                    && add_type(module, NAME ".Copier", sizeof(Copier), 0, copier_slots)
                    && (JobType = add_type(module, NAME ".Job", sizeof(JobObject), Py_TPFLAGS_DISALLOW_INSTANTIATION, job_slots))))
        Py_CLEAR(module);
    return module;
}
