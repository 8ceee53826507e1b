/* Finds the memory of a tensor. The core does not link libtorch, so it asks through Python. */
#include "bindings.h"

/* Of DLPack 1: a tensor, and the table of functions through which torch 2.10 and later describe one. */
typedef struct {
    char *data;
    int32_t device_type, device_index, dimensions;
    uint32_t dtype;
    int64_t *shape, *strides;
    uint64_t offset;
} Description;

typedef struct {
    uint32_t major, minor;
    void *others[4];
    int (*describe)(PyObject *tensor, Description *description);
} Exchange;

enum { ON_CPU = 1 };

static PyObject *plain_types, *dtypes;
static const Exchange *exchange;

PyObject *know_tensors(PyObject *module, PyObject *args) {
    PyObject *types, *by_dtype, *capsule;
    if (!PyArg_ParseTuple(args, "O!O!O", &PyTuple_Type, &types, &PyDict_Type, &by_dtype, &capsule)) return NULL;
    plain_types = Py_NewRef(types), dtypes = Py_NewRef(by_dtype);
    exchange =
        PyCapsule_IsValid(capsule, "dlpack_exchange_api") ? PyCapsule_GetPointer(capsule, "dlpack_exchange_api") : NULL;
    if (exchange && (exchange->major != 1 || !exchange->describe)) exchange = NULL;
    Py_RETURN_NONE;
}

bool is_plain(PyObject *tensor) {
    for (Py_ssize_t index = 0; plain_types && index < PyTuple_Size(plain_types); index++)
        if ((PyObject *)Py_TYPE(tensor) == PyTuple_GetItem(plain_types, index)) return true;
    return false;
}

/* It takes over the reference, which may have failed. */
static bool is(PyObject *answer, PyObject *expected) {
    Py_XDECREF(answer);
    return answer == expected;
}

static PyObject *ask(PyObject *object, PyObject *method) { return PyObject_CallMethodObjArgs(object, method, NULL); }

/* These two give a lazy clone memory of its own, and return whether the tensor is contiguous and on the CPU. */
static bool locate(PyObject *tensor, FlatTensor *flat) {
    if (!is(PyObject_GetAttr(tensor, names.is_cpu), Py_True) || !is(ask(tensor, names.is_contiguous), Py_True))
        return false;
    PyObject *shape = PyObject_GetAttr(tensor, names.shape);
    flat->dimensions = shape ? PyTuple_Size(shape) : -1;
    for (int index = 0; index < flat->dimensions && index < MOST_DIMENSIONS; index++)
        flat->shape[index] = PyLong_AsLongLong(PyTuple_GetItem(shape, index));
    Py_XDECREF(shape);
    PyObject *size = PyErr_Occurred() ? NULL : PyObject_GetAttr(tensor, names.nbytes);
    PyObject *address = size ? ask(tensor, names.data_ptr) : NULL;
    if (address) flat->bytes = (Bytes){PyLong_AsVoidPtr(address), PyLong_AsSize_t(size)};
    Py_XDECREF(size);
    Py_XDECREF(address);
    return !PyErr_Occurred();
}

static bool locate_at_once(const Description *description, size_t item_size, FlatTensor *flat) {
    int64_t count = 1;
    bool is_contiguous = true;
    flat->dimensions = description->dimensions;
    for (int index = description->dimensions - 1; index >= 0; index--) {
        int64_t length = description->shape[index];
        is_contiguous &= length == 1 || !description->strides || description->strides[index] == count;
        if (index < MOST_DIMENSIONS) flat->shape[index] = length;
        count *= length;
    }
    flat->bytes = (Bytes){description->data ? description->data + description->offset : NULL, count * item_size};
    return description->device_type == ON_CPU && (is_contiguous || !count);
}

static bool is_flat(PyObject *tensor, FlatTensor *flat) {
    PyObject *dtype = PyObject_GetAttr(tensor, names.dtype);
    PyObject *facts = dtype ? PyDict_GetItemWithError(dtypes, dtype) : NULL;
    Py_XDECREF(dtype);
    if (!facts || !is(ask(tensor, names.is_neg), Py_False)) return false;
    if (PyTuple_GetItem(facts, 2) == Py_True && !is(ask(tensor, names.is_conj), Py_False)) return false;
    flat->dtype = PyLong_AsUnsignedLong(PyTuple_GetItem(facts, 0));
    Description description;
    if (exchange && !exchange->describe(tensor, &description))
        return locate_at_once(&description, PyLong_AsSize_t(PyTuple_GetItem(facts, 1)), flat);
    PyErr_Clear(); /* DLPack lacks some dtypes. */
    return locate(tensor, flat);
}

int read_tensor(PyObject *tensor, FlatTensor *flat) {
    if (is_plain(tensor) && is_flat(tensor, flat) && (flat->bytes.at || !flat->bytes.size)) return 1;
    /* Torch raises for what a sparse or nested tensor lacks. Python's checks will say more. */
    if (PyErr_Occurred() && !PyErr_ExceptionMatches(PyExc_RuntimeError)) return -1;
    PyErr_Clear();
    return 0;
}
