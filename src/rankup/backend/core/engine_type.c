/* The types Engine and Request.
 *
 * No Python code runs under the engine's lock, and its holder never waits for the GIL. So any thread may call,
 * also in a signal handler or a finalizer, and no exception can leave a frame half written.
 */
#include "bindings.h"
#include "engine.h"

typedef struct {
    PyObject_HEAD
    Engine engine;
    PyObject *channels; /* By connection. */
} EngineObject;

/* The engine holds a reference from the post until it is released. */
typedef struct {
    PyObject_HEAD
    Request request;
    EngineObject *owner;
    PyObject *tensor, *error, *watchers;
} RequestObject;

static RequestObject *object_of(Request *request) {
    return (RequestObject *)((char *)request - offsetof(RequestObject, request));
}

/* With `callbacks`, a list that takes their watchers. */
static void release(Node *requests, PyObject *callbacks) {
    FOR_EACH(Request, request, requests) {
        RequestObject *object = object_of(request);
        if (callbacks && object->watchers) PyList_SetSlice(callbacks, PY_SSIZE_T_MAX, PY_SSIZE_T_MAX, object->watchers);
        Py_CLEAR(object->watchers);
        Py_CLEAR(object->tensor);
        Py_DECREF(object);
    }
}

/* Unlock, and let go of the tensors of the requests that have ended. */
static void leave(Engine *engine) {
    Node ended;
    list_move(&engine->ended, &ended);
    engine_unlock(engine);
    release(&ended, NULL);
}

/* Request */

static void request_dealloc(RequestObject *self) {
    Py_XDECREF(self->tensor);
    Py_XDECREF(self->error);
    Py_XDECREF(self->watchers);
    Py_DECREF(self->owner);
    free_object((PyObject *)self);
}

static RequestState state_of(RequestObject *self) { return atomic_load(&self->request.state); }

static PyObject *attend(RequestObject *self, PyObject *unused) {
    Engine *engine = &self->owner->engine;
    if (state_of(self) == REQUEST_OPEN) {
        Py_BEGIN_ALLOW_THREADS
        engine_attend(engine, &self->request);
        Py_END_ALLOW_THREADS
    }
    if (self->tensor) engine_lock(engine), leave(engine);
    return PyBool_FromLong(state_of(self) == REQUEST_DONE);
}

static PyObject *sleep_method(RequestObject *self, PyObject *seconds) {
    double limit = PyFloat_AsDouble(seconds);
    if (PyErr_Occurred()) return NULL;
    if (!(limit >= 0 && limit < INT32_MAX)) return refuse("that is no time to sleep for");
    Py_BEGIN_ALLOW_THREADS
    request_sleep(&self->request, limit);
    Py_END_ALLOW_THREADS
    bool has_ended = state_of(self) != REQUEST_OPEN;
    if (has_ended) engine_lock(&self->owner->engine), leave(&self->owner->engine);
    return PyBool_FromLong(has_ended);
}

static PyObject *cancel(RequestObject *self, PyObject *error) {
    Engine *engine = &self->owner->engine;
    engine_lock(engine);
    if (state_of(self) == REQUEST_OPEN && !engine->closed) {
        self->error = Py_NewRef(error);
        request_end(engine, &self->request, REQUEST_CANCELLED);
        engine_notice(engine, NULL);
    }
    leave(engine);
    Py_RETURN_NONE;
}

static PyObject *watch(RequestObject *self, PyObject *callback) {
    PyObject *fresh = PyList_New(0);
    if (!fresh) return NULL;
    engine_lock(&self->owner->engine);
    bool is_open = state_of(self) == REQUEST_OPEN;
    if (is_open && !self->watchers) self->watchers = Py_NewRef(fresh);
    self->request.watched |= is_open;
    int failed = is_open && PyList_Append(self->watchers, callback);
    engine_unlock(&self->owner->engine);
    Py_DECREF(fresh);
    return failed ? NULL : PyBool_FromLong(is_open);
}

static PyObject *has_ended(RequestObject *self, void *unused) {
    return PyBool_FromLong(state_of(self) != REQUEST_OPEN);
}
static PyObject *is_done(RequestObject *self, void *unused) { return PyBool_FromLong(state_of(self) == REQUEST_DONE); }

static PyMethodDef request_methods[] = {
    {"attend", (PyCFunction)attend, METH_NOARGS},
    {"sleep", (PyCFunction)sleep_method, METH_O},
    {"cancel", (PyCFunction)cancel, METH_O},
    {"watch", (PyCFunction)watch, METH_O},
    {0},
};

#define FIELD(name, type) {#name, type, offsetof(RequestObject, request.name), READONLY}

static PyMemberDef request_members[] = {
    FIELD(sending, T_BOOL), FIELD(peer, T_INT), FIELD(tag, T_LONGLONG), FIELD(number, T_LONGLONG), FIELD(dtype, T_UINT),
    FIELD(size, T_PYSSIZET), {"error", T_OBJECT, offsetof(RequestObject, error), READONLY}, {0},
};

static PyGetSetDef request_getters[] = {{"has_ended", (getter)has_ended}, {"is_done", (getter)is_done}, {0}};

PyType_Spec request_spec = {
    "rankup.backend._core.Request",
    sizeof(RequestObject),
    0,
    Py_TPFLAGS_DEFAULT | Py_TPFLAGS_DISALLOW_INSTANTIATION,
    (PyType_Slot[]){{Py_tp_dealloc, request_dealloc},
                    {Py_tp_methods, request_methods},
                    {Py_tp_members, request_members},
                    {Py_tp_getset, request_getters},
                    {0}},
};

/* Engine */

enum { MOST_NUMBERED = 1 << 28 };

/* A converter for "O&": a slot, or the number of a connection. */
static int small_number(PyObject *object, int *number) {
    long value = PyLong_AsLong(object);
    if (value >= 0 && value < MOST_NUMBERED) return *number = value, 1;
    if (!PyErr_Occurred()) refuse("no such slot or connection");
    return 0;
}

static PyObject *engine_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    EngineObject *self = (EngineObject *)PyType_GenericAlloc(type, 0);
    if (self && !engine_init(&self->engine)) PyErr_SetFromErrno(PyExc_OSError);
    if (self && (PyErr_Occurred() || !(self->channels = PyDict_New()))) Py_CLEAR(self);
    return (PyObject *)self;
}

static void engine_dealloc(EngineObject *self) {
    engine_close(&self->engine);
    Py_XDECREF(self->channels);
    free_object((PyObject *)self);
}

static PyObject *connect_method(EngineObject *self, PyObject *args) {
    PyObject *key, *link;
    int number;
    if (!PyArg_ParseTuple(args, "OO", &key, &link) || !small_number(key, &number)) return NULL;
    PyObject *channel = PyObject_GetAttr(link, names.channel);
    if (!channel) return NULL;
    if (!Py_IS_TYPE(channel, ChannelType) || PyDict_Contains(self->channels, key))
        refuse("a connection takes one link, of the core's");
    else PyDict_SetItem(self->channels, key, channel);
    Py_DECREF(channel);
    if (PyErr_Occurred()) return NULL;
    Engine *engine = &self->engine;
    Channel *inside = &((ChannelObject *)channel)->channel;
    engine_lock(engine);
    int failure = engine->closed || connection_link(engine, connection_at(engine, number), inside) ? 0 : errno;
    engine_ring(engine);
    engine_unlock(engine);
    return (errno = failure) ? PyErr_SetFromErrno(PyExc_OSError) : Py_NewRef(Py_None);
}

static PyObject *disconnect(EngineObject *self, PyObject *key) {
    int number;
    if (!small_number(key, &number)) return NULL;
    engine_lock(&self->engine);
    if (!self->engine.closed) connection_unlink(&self->engine, connection_at(&self->engine, number));
    engine_unlock(&self->engine);
    return PyDict_DelItem(self->channels, key) ? NULL : Py_NewRef(Py_None);
}

static PyObject *open_group(EngineObject *self, PyObject *args) {
    int slot, rank;
    PyObject *peers;
    if (!PyArg_ParseTuple(args, "O&iO!", small_number, &slot, &rank, &PyList_Type, &peers)) return NULL;
    Py_ssize_t size = PyList_Size(peers);
    if (rank < 0 || rank >= size) return refuse("the rank is not in the group");
    int (*pairs)[2] = calloc(size, sizeof *pairs);
    if (!pairs) return PyErr_NoMemory();
    for (Py_ssize_t peer = 0; peer < size && !PyErr_Occurred(); peer++)
        PyArg_ParseTuple(PyList_GetItem(peers, peer), "O&O&", small_number, &pairs[peer][0], small_number,
                         &pairs[peer][1]);
    Engine *engine = &self->engine;
    engine_lock(engine);
    Group *group =
        PyErr_Occurred() || engine->closed || group_at(engine, slot) ? NULL : group_open(engine, slot, rank, size);
    for (Py_ssize_t peer = 0; group && peer < size; peer++)
        group->peers[peer] = (Peer){connection_at(engine, pairs[peer][0]), pairs[peer][1]};
    engine_unlock(engine);
    free(pairs);
    return group ? Py_NewRef(Py_None) : PyErr_Occurred() ? NULL : refuse("the group cannot be opened");
}

static PyObject *close_group(EngineObject *self, PyObject *object) {
    int slot;
    if (!small_number(object, &slot)) return NULL;
    engine_lock(&self->engine);
    group_close(&self->engine, slot);
    engine_notice(&self->engine, NULL);
    leave(&self->engine);
    Py_RETURN_NONE;
}

static PyObject *post(EngineObject *self, PyObject *const *args, Py_ssize_t count) {
    int slot;
    if (count != 5) return refuse("expected a slot, a direction, a peer, a tag and a tensor");
    if (!small_number(args[0], &slot)) return NULL;
    bool sending = args[1] == Py_True;
    long peer = PyLong_AsLong(args[2]);
    long long tag = PyErr_Occurred() ? 0 : PyLong_AsLongLong(args[3]);
    FlatTensor flat;
    int is_flat = PyErr_Occurred() ? -1 : read_tensor(args[4], &flat);
    if (is_flat <= 0) return is_flat ? NULL : Py_NewRef(Py_None);
    RequestObject *object = (RequestObject *)PyType_GenericAlloc(RequestType, 0);
    if (!object) return NULL;
    object->owner = (EngineObject *)Py_NewRef((PyObject *)self);
    Request *request = &object->request;
    *request = (Request){.sending = sending, .peer = peer, .tag = tag, .dtype = flat.dtype};
    request->data = flat.bytes.at, request->size = flat.bytes.size;

    engine_lock(&self->engine);
    Group *group = group_at(&self->engine, slot);
    bool is_stranger = group && (peer >= group->size || peer < (sending ? 0 : ANY_SOURCE));
    if (group && !is_stranger) {
        object->tensor = Py_NewRef(args[4]);
        Py_INCREF((PyObject *)object);
        request_post(&self->engine, group, request);
    } else {
        atomic_store(&request->state, REQUEST_CANCELLED);
    }
    leave(&self->engine);
    if (!is_stranger) return (PyObject *)object;
    Py_DECREF(object);
    return refuse("the peer is not in the group");
}

static PyObject *open_requests(EngineObject *self, PyObject *object) {
    int slot;
    PyObject *found = small_number(object, &slot) ? PyList_New(0) : NULL;
    if (!found) return NULL;
    bool failed = false;
    engine_lock(&self->engine);
    Group *group = group_at(&self->engine, slot);
    if (group) {
        Node *lists[] = {&group->sends, &group->unmatched, &group->matched};
        for (int index = 0; index < 3; index++)
            FOR_EACH(Request, request, lists[index])
                failed = failed || PyList_Append(found, (PyObject *)object_of(request));
    }
    engine_unlock(&self->engine);
    if (failed) Py_CLEAR(found);
    return found;
}

static PyObject *post_frame(EngineObject *self, PyObject *args) {
    int number;
    Header header = {0};
    long long frame_number;
    Bytes payload;
    if (!PyArg_ParseTuple(args, "O&IIiLO&", small_number, &number, &header.slot, &header.source, &header.kind,
                          &frame_number, readable, &payload))
        return NULL;
    if (header.kind <= RECEIPT || payload.size > MOST_PAYLOAD) return refuse("the frame is a message's, or too long");
    header.number = frame_number, header.size = payload.size;
    Engine *engine = &self->engine;
    engine_lock(engine);
    if (!engine->closed) {
        Connection *connection = connection_at(engine, number);
        connection_post(connection, frame_new(number, header, payload.at, NULL));
        engine_notice(engine, connection);
    }
    engine_unlock(engine);
    Py_RETURN_NONE;
}

static PyObject *has_backlog(EngineObject *self, PyObject *object) {
    int number;
    if (!small_number(object, &number)) return NULL;
    engine_lock(&self->engine);
    Connection *connection = self->engine.closed ? NULL : connection_at(&self->engine, number);
    bool answer = connection && connection->channel && !is_empty(&connection->outbox);
    engine_unlock(&self->engine);
    return PyBool_FromLong(answer);
}

static PyObject *serve(EngineObject *self, PyObject *patience) {
    long milliseconds = PyLong_AsLong(patience);
    if (PyErr_Occurred()) return NULL;
    Engine *engine = &self->engine;
    Py_BEGIN_ALLOW_THREADS
    engine_serve(engine, milliseconds);
    Py_END_ALLOW_THREADS
    Node frames, watched;
    engine_lock(engine);
    list_move(&engine->events, &frames), list_move(&engine->watched, &watched);
    leave(engine);
    PyObject *events = PyList_New(0), *callbacks = PyList_New(0);
    release(&watched, callbacks);
    FOR_EACH(Frame, frame, &frames) {
        Header *header = &frame->header;
        PyObject *event = PyErr_Occurred() ? NULL : Py_BuildValue(
            "iIIiLN", frame->connection, header->slot, header->source, header->kind, (long long)header->number,
            PyBytes_FromStringAndSize(frame->own, header->size));
        if (event) PyList_Append(events, event);
        Py_XDECREF(event);
    }
    frames_free(&frames);
    if (!PyErr_Occurred()) return Py_BuildValue("NN", events, callbacks);
    Py_XDECREF(events);
    Py_XDECREF(callbacks);
    return NULL;
}

static PyObject *summon(EngineObject *self, PyObject *unused) {
    engine_lock(&self->engine);
    self->engine.summoned = true;
    engine_ring(&self->engine);
    engine_unlock(&self->engine);
    Py_RETURN_NONE;
}

static PyObject *close_method(EngineObject *self, PyObject *unused) {
    Node watched;
    engine_lock(&self->engine);
    engine_close(&self->engine);
    list_move(&self->engine.watched, &watched);
    leave(&self->engine);
    release(&watched, NULL);
    PyDict_Clear(self->channels);
    Py_RETURN_NONE;
}

static PyObject *disown(EngineObject *self, PyObject *unused) {
    engine_disown(&self->engine);
    Py_RETURN_NONE;
}

static PyMethodDef engine_methods[] = {
    {"connect", (PyCFunction)connect_method, METH_VARARGS},
    {"disconnect", (PyCFunction)disconnect, METH_O},
    {"open_group", (PyCFunction)open_group, METH_VARARGS},
    {"close_group", (PyCFunction)close_group, METH_O},
    {"post", (PyCFunction)(void (*)(void))post, METH_FASTCALL},
    {"open_requests", (PyCFunction)open_requests, METH_O},
    {"post_frame", (PyCFunction)post_frame, METH_VARARGS},
    {"has_backlog", (PyCFunction)has_backlog, METH_O},
    {"serve", (PyCFunction)serve, METH_O},
    {"summon", (PyCFunction)summon, METH_NOARGS},
    {"close", (PyCFunction)close_method, METH_NOARGS},
    {"disown", (PyCFunction)disown, METH_NOARGS},
    {0},
};

PyType_Spec engine_spec = {
    "rankup.backend._core.Engine", sizeof(EngineObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, engine_new}, {Py_tp_dealloc, engine_dealloc}, {Py_tp_methods, engine_methods}, {0}},
};
