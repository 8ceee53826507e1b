/* The module, with its types Kernel and CoreChannel. _core.pyi describes them. */
#include "bindings.h"

PyTypeObject *KernelType, *ChannelType, *ScheduleType, *RequestType;
struct Names names;

/* Py_buffer joined the stable ABI only in 3.11. These two stay in it, though 3.13 drops them from its headers. */
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
PyAPI_FUNC(int) PyObject_AsReadBuffer(PyObject *, const void **, Py_ssize_t *);
PyAPI_FUNC(int) PyObject_AsWriteBuffer(PyObject *, void **, Py_ssize_t *);

/* Any other object could move its memory while the GIL is released. */
static bool is_view(PyObject *view) {
    if (!PyMemoryView_Check(view)) PyErr_SetString(PyExc_TypeError, "expected a memoryview");
    return PyMemoryView_Check(view);
}

int readable(PyObject *view, Bytes *bytes) {
    const void *at;
    Py_ssize_t size;
    if (!is_view(view) || PyObject_AsReadBuffer(view, &at, &size)) return 0;
    *bytes = (Bytes){(char *)at, size};
    return 1;
}

int writable(PyObject *view, Bytes *bytes) {
    void *at;
    Py_ssize_t size;
    if (!is_view(view) || PyObject_AsWriteBuffer(view, &at, &size)) return 0;
    *bytes = (Bytes){at, size};
    return 1;
}

Py_ssize_t read_buffers(PyObject *views, Bytes buffers[MOST_BUFFERS]) {
    Py_ssize_t count = PyList_Size(views);
    if (count > MOST_BUFFERS) return refuse("there are too many buffers"), -1;
    for (Py_ssize_t index = 0; index < count; index++)
        if (!writable(PyList_GetItem(views, index), &buffers[index])) return -1;
    return count;
}

void free_object(PyObject *self) {
    PyTypeObject *type = Py_TYPE(self);
    PyObject_Free(self);
    Py_DECREF(type);
}

/* Kernel */

static PyObject *kernel_call(KernelObject *self, PyObject *args, PyObject *keywords) {
    Bytes left, right, out;
    if (!PyArg_ParseTuple(args, "O&O&O&", readable, &left, readable, &right, writable, &out)) return NULL;
    if (left.size != out.size || right.size != out.size || out.size % self->entry->item_size)
        return refuse("the operands must be whole elements, and of one size");
    self->entry->run(left.at, right.at, out.at, out.size);
    Py_RETURN_NONE;
}

static PyType_Spec kernel_spec = {
    "rankup.backend._core.Kernel", sizeof(KernelObject), 0, Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_call, kernel_call}, {Py_tp_dealloc, free_object}, {0}},
};

/* Takes over the references to `key` and `value`, either of which may have failed. */
static bool store(PyObject *dict, PyObject *key, PyObject *value) {
    bool stored = key && value && !PyDict_SetItem(dict, key, value);
    Py_XDECREF(key);
    Py_XDECREF(value);
    return stored;
}

static PyObject *kernels_of(const KernelEntry *entry) {
    PyObject *found = PyDict_New();
    for (; found && entry->op; entry++) {
        KernelObject *kernel = (KernelObject *)PyType_GenericAlloc(KernelType, 0);
        if (kernel) kernel->entry = entry;
        if (!store(found, Py_BuildValue("ss", entry->op, entry->dtype), (PyObject *)kernel)) Py_CLEAR(found);
    }
    return found;
}

static PyObject *kernels(PyObject *module, PyObject *unused) {
    InstructionSet sets[MOST_INSTRUCTION_SETS];
    PyObject *found = PyDict_New();
    for (int index = 0, count = instruction_sets(sets); found && index < count; index++)
        if (!store(found, PyUnicode_FromString(sets[index].name), kernels_of(sets[index].kernels))) Py_CLEAR(found);
    return found;
}

/* Channel */

enum { ALIGNMENT = 64, PAGE = 4096, LARGEST_PIECE = 1 << 24 };

static ChannelObject *new_channel(int peer, int socket) {
    ChannelObject *self = (ChannelObject *)PyType_GenericAlloc(ChannelType, 0);
    if (self) self->peer = peer, self->channel.socket = socket;
    return self;
}

static PyObject *socket_channel(PyObject *module, PyObject *args) {
    int peer, socket, piece;
    if (!PyArg_ParseTuple(args, "iii", &peer, &socket, &piece)) return NULL;
    if (piece <= 0 || piece > LARGEST_PIECE || piece % GRAIN) return refuse("a piece must be whole grains");
    ChannelObject *self = new_channel(peer, socket);
    if (!self) return NULL;
    self->channel.piece = piece;
    if ((self->channel.landing = aligned_alloc(ALIGNMENT, piece))) return (PyObject *)self;
    Py_DECREF(self);
    return PyErr_NoMemory();
}

static PyObject *ring_channel(PyObject *module, PyObject *args) {
    int peer, socket, first;
    PyObject *view;
    Bytes memory;
    if (!PyArg_ParseTuple(args, "iiOp", &peer, &socket, &view, &first) || !writable(view, &memory)) return NULL;
    if (!memory.size || memory.size > LARGEST_PIECE || (memory.size | (uintptr_t)memory.at) % PAGE ||
        memory.size < SMALLEST_RING_MEMORY)
        return refuse("the rings need whole pages, at least four");
    ChannelObject *self = new_channel(peer, socket);
    if (!self) return NULL;
    self->memory = Py_NewRef(view);
    channel_use_rings(&self->channel, memory.at, memory.size, first);
    return (PyObject *)self;
}

static void channel_dealloc(ChannelObject *self) {
    free(self->channel.landing);
    Py_XDECREF(self->memory);
    free_object((PyObject *)self);
}

/* At most one ring's worth, since the GIL is held. If some bytes have moved, a failure is for the next call. */
static PyObject *move_slots(Channel *channel, Bytes bytes, bool writing) {
    size_t done = 0;
    for (int slots = 0; slots < RING_SLOTS && done < bytes.size; slots++) {
        Bytes rest = {bytes.at + done, bytes.size - done};
        ssize_t count = writing ? channel_write(channel, (Bytes){0}, rest) : channel_read(channel, rest.at, rest.size);
        if (count <= 0) return PyLong_FromSsize_t(done ? (ssize_t)done : count);
        done += count;
    }
    return PyLong_FromSize_t(done);
}

static PyObject *write_method(ChannelObject *self, PyObject *view) {
    Bytes data;
    if (!readable(view, &data)) return NULL;
    return move_slots(&self->channel, data, true);
}

static PyObject *read_method(ChannelObject *self, PyObject *view) {
    Bytes into;
    if (!writable(view, &into)) return NULL;
    return move_slots(&self->channel, into, false);
}

static PyObject *events_method(ChannelObject *self, PyObject *writing) {
    return PyLong_FromLong(channel_events(&self->channel, writing == Py_True ? TO_WRITE : TO_READ));
}

static PyObject *close_method(ChannelObject *self, PyObject *unused) {
    atomic_store(&self->channel.closed, true);
    Py_RETURN_NONE;
}

static PyMethodDef channel_methods[] = {
    {"write", (PyCFunction)write_method, METH_O},
    {"read", (PyCFunction)read_method, METH_O},
    {"events", (PyCFunction)events_method, METH_O},
    {"close", (PyCFunction)close_method, METH_NOARGS},
    {0},
};

static PyMemberDef channel_members[] = {
    {"piece", T_PYSSIZET, offsetof(ChannelObject, channel.piece), READONLY},
    {0},
};

static PyType_Spec channel_spec = {
    "rankup.backend._core.CoreChannel",
    sizeof(ChannelObject),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){
        {Py_tp_dealloc, channel_dealloc}, {Py_tp_methods, channel_methods}, {Py_tp_members, channel_members}, {0}},
};

/* The module */

static PyMethodDef functions[] = {
    {"kernels", kernels, METH_NOARGS},
    {"socket_channel", socket_channel, METH_VARARGS},
    {"ring_channel", ring_channel, METH_VARARGS},
    {"know_tensors", know_tensors, METH_VARARGS},
    {"know_options", know_options, METH_O},
    {"fingerprint", fingerprint_of, METH_VARARGS},
    {"layout", layout_of, METH_O},
    {0},
};

static PyModuleDef definition = {PyModuleDef_HEAD_INIT, "rankup.backend._core", NULL, -1, functions};

static PyTypeObject *add_type(PyObject *module, PyType_Spec *spec) {
    PyTypeObject *type = (PyTypeObject *)PyType_FromSpec(spec);
    return type && !PyModule_AddType(module, type) ? type : NULL;
}

#define ADD(name) !PyModule_AddIntConstant(module, #name, name)
#define INTERN(name) &&(names.name = PyUnicode_InternFromString(#name))

PyMODINIT_FUNC PyInit__core(void) {
    PyObject *module = PyModule_Create(&definition);
    if (module NAMES(INTERN) && (KernelType = add_type(module, &kernel_spec)) &&
        (ChannelType = add_type(module, &channel_spec)) && (ScheduleType = add_type(module, &schedule_spec)) &&
        (RequestType = add_type(module, &request_spec)) && add_type(module, &runner_spec) &&
        add_type(module, &engine_spec) && ADD(STEP_SEND) && ADD(STEP_RECEIVE) && ADD(STEP_CHECK) && ADD(STEP_REDUCE) &&
        ADD(STEP_LEND) && ADD(STEP_REDUCE_LENT) && ADD(STEP_TAKE_BACK) && ADD(STEP_COPY) && ADD(STEP_COMBINE) &&
        ADD(STEP_COMPARE) && ADD(RUN_WAITING) && ADD(RUN_DONE) && ADD(RUN_CLOSED) && ADD(RUN_MISMATCH))
        return module;
    Py_XDECREF(module);
    return NULL;
}
