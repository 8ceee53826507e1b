/* Reads the arguments of torch's calls into a key. */
#include "bindings.h"

static PyObject *options;

enum { A_TENSOR = -1, AN_INTEGER = -2, A_LIST = -3, OVERLAPS = -4, DEEPEST = 3 };

PyObject *know_options(PyObject *module, PyObject *by_type) {
    options = Py_NewRef(by_type);
    Py_RETURN_NONE;
}

static int add(Fingerprint *fingerprint, int64_t word) {
    if (fingerprint->word_count == MOST_WORDS) return 0;
    fingerprint->words[fingerprint->word_count++] = word;
    return 1;
}

static int add_tensor(Fingerprint *fingerprint, PyObject *tensor) {
    FlatTensor flat;
    int outcome = fingerprint->tensor_count < MOST_BUFFERS ? read_tensor(tensor, &flat) : 0;
    if (outcome <= 0) return outcome;
    fingerprint->buffers[fingerprint->tensor_count] = flat.bytes;
    fingerprint->tensors[fingerprint->tensor_count++] = Py_NewRef(tensor);
    outcome = flat.dimensions <= MOST_DIMENSIONS && add(fingerprint, A_TENSOR) &&
              add(fingerprint, (int64_t)flat.dimensions << 32 | flat.dtype);
    for (int index = 0; outcome && index < flat.dimensions; index++) outcome = add(fingerprint, flat.shape[index]);
    return outcome;
}

/* options.py has found where the fields lie. */
static int add_options(Fingerprint *fingerprint, PyObject *opts) {
    PyObject *offsets = options ? PyDict_GetItemWithError(options, (PyObject *)Py_TYPE(opts)) : NULL;
    const char *fields = offsets ? *(char **)(opts + 1) : NULL;
    if (!fields || fingerprint->options) return PyErr_Occurred() ? -1 : 0;
    long op_at = PyLong_AsLong(PyTuple_GetItem(offsets, 0)), root_at = PyLong_AsLong(PyTuple_GetItem(offsets, 1));
    long async_at = PyLong_AsLong(PyTuple_GetItem(offsets, 2));
    int64_t root = 0;
    if (root_at >= 0) memcpy(&root, fields + root_at, sizeof root);
    fingerprint->options = Py_NewRef(opts);
    /* Releases that do not say whether the caller will wait are served as if it will not. */
    fingerprint->blocking = async_at >= 0 && !fields[async_at];
    return add(fingerprint, (intptr_t)Py_TYPE(opts)) && add(fingerprint, op_at < 0 ? 0 : fields[op_at]) &&
           add(fingerprint, root);
}

static int add_argument(Fingerprint *fingerprint, PyObject *value, int depth) {
    bool is_list = PyList_CheckExact(value);
    if (is_list || PyTuple_CheckExact(value)) {
        Py_ssize_t length = Py_SIZE(value);
        int outcome = depth < DEEPEST && add(fingerprint, A_LIST) && add(fingerprint, length);
        for (Py_ssize_t index = 0; outcome > 0 && index < length; index++) {
            PyObject *item = Py_XNewRef((is_list ? PyList_GetItem : PyTuple_GetItem)(value, index));
            outcome = item ? add_argument(fingerprint, item, depth + 1) : -1;
            Py_XDECREF(item);
        }
        return outcome;
    }
    if (PyLong_CheckExact(value)) {
        int overflow;
        int64_t number = PyLong_AsLongLongAndOverflow(value, &overflow);
        return !overflow && add(fingerprint, AN_INTEGER) && add(fingerprint, number);
    }
    return (is_plain(value) ? add_tensor : add_options)(fingerprint, value);
}

/* A schedule is right only for buffers that overlap just as those did for which it was made. */
static int add_overlaps(Fingerprint *fingerprint, const Bytes *buffers, size_t count) {
    for (size_t second = 1; second < count; second++)
        for (size_t first = 0; first < second; first++) {
            uintptr_t ahead = (uintptr_t)buffers[second].at - (uintptr_t)buffers[first].at;
            bool overlap = buffers[first].size && buffers[second].size &&
                           (ahead < buffers[first].size || -ahead < buffers[second].size);
            if (overlap && !(add(fingerprint, OVERLAPS) && add(fingerprint, first * MOST_BUFFERS + second) &&
                             add(fingerprint, ahead)))
                return 0;
        }
    return 1;
}

static PyObject *key_of(Fingerprint *fingerprint) {
    return PyBytes_FromStringAndSize((char *)fingerprint->words, fingerprint->word_count * sizeof(int64_t));
}

int fingerprint_read(Fingerprint *fingerprint, PyObject *name, PyObject *args, PyObject **key) {
    fingerprint->word_count = fingerprint->tensor_count = 0;
    fingerprint->options = NULL;
    add(fingerprint, (intptr_t)name);
    int outcome = add_argument(fingerprint, args, 0);
    if (outcome <= 0) return outcome;
    if (!fingerprint->options || !add_overlaps(fingerprint, fingerprint->buffers, fingerprint->tensor_count)) return 0;
    return (*key = key_of(fingerprint)) ? 1 : -1;
}

PyObject *fingerprint_tensors(Fingerprint *fingerprint) {
    PyObject *tensors = PyList_New(fingerprint->tensor_count);
    for (size_t index = 0; tensors && index < fingerprint->tensor_count; index++)
        PyList_SetItem(tensors, index, Py_NewRef(fingerprint->tensors[index]));
    return tensors;
}

void fingerprint_clear(Fingerprint *fingerprint) {
    while (fingerprint->tensor_count) Py_DECREF(fingerprint->tensors[--fingerprint->tensor_count]);
    Py_CLEAR(fingerprint->options);
}

PyObject *fingerprint_of(PyObject *module, PyObject *args) {
    PyObject *name, *arguments, *key;
    Fingerprint fingerprint;
    if (!PyArg_ParseTuple(args, "UO", &name, &arguments)) return NULL;
    int outcome = fingerprint_read(&fingerprint, name, arguments, &key);
    PyObject *answer = outcome > 0 ? Py_BuildValue("NN", key, fingerprint_tensors(&fingerprint))
                       : outcome   ? NULL
                                   : Py_NewRef(Py_None);
    fingerprint_clear(&fingerprint);
    return answer;
}

PyObject *layout_of(PyObject *module, PyObject *views) {
    Fingerprint layout;
    layout.word_count = 0;
    if (PyList_Check(views) && PyList_Size(views) > MOST_BUFFERS) Py_RETURN_NONE;
    Py_ssize_t count = read_buffers(views, layout.buffers);
    if (count < 0) return NULL;
    for (Py_ssize_t index = 0; index < count; index++) add(&layout, layout.buffers[index].size);
    return add_overlaps(&layout, layout.buffers, count) ? key_of(&layout) : Py_NewRef(Py_None);
}
