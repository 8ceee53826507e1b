/* The type Schedule: checks the steps that Python has worked out, and runs them. */
#include "bindings.h"

#include <poll.h>

enum { WATCH_MILLISECONDS = 100 };

static void schedule_dealloc(ScheduleObject *self) {
    free(self->schedule.steps);
    free(self->schedule.active);
    free(self->schedule.polled);
    Py_XDECREF(self->held);
    free_object((PyObject *)self);
}

/* A view of the buffer is not held, so that a schedule keeps no tensor alive. */
static bool place_of(ScheduleObject *self, PyObject *view, size_t size, Bytes buffer, Place *place) {
    Bytes bytes;
    if (!readable(view, &bytes)) return false;
    if (bytes.size != size) return refuse("the operands of a step differ in size");
    uintptr_t offset = (uintptr_t)bytes.at - (uintptr_t)buffer.at;
    bool relative = offset < buffer.size;
    if (relative && size > buffer.size - offset) return refuse("a step runs past the end of the buffer");
    *place = (Place){relative ? offset : (uintptr_t)bytes.at, relative};
    return relative || !PyList_Append(self->held, view);
}

/* Queue a transfer behind the one before it in its direction of its channel. */
static void queue(Step *round, Step *step) {
    for (Step *other = step; other > round;) {
        other--;
        if (other->channel == step->channel && (other->kind == STEP_SEND) == (step->kind == STEP_SEND)) {
            other->next = step;
            return;
        }
    }
    step->is_first = true;
}

static bool read_step(ScheduleObject *self, PyObject *fields, Bytes buffer, Step *round, Step *step) {
    int kind, own_first;
    PyObject *channel, *data, *left, *right, *kernel;
    Py_ssize_t after;
    Bytes bytes;
    if (!PyTuple_Check(fields)) return refuse("a step is a tuple");
    if (!PyArg_ParseTuple(fields, "iOOOOOnp", &kind, &channel, &data, &left, &right, &kernel, &after, &own_first))
        return false;
    if (kind < STEP_SEND || kind > STEP_COMBINE) return refuse("no such kind of step");
    if (!(kind == STEP_SEND ? readable : writable)(data, &bytes)) return false;
    if (bytes.size < (kind == STEP_CHECK ? STAMP_BYTES : 1)) return refuse("a step is too short");
    if (after < -1 || after >= step - round || (after >= 0 && round[after].size < bytes.size))
        return refuse("a step can trail only an earlier one of its round that is as long");
    *step = (Step){.kind = kind, .size = bytes.size, .own_first = own_first, .after = after < 0 ? NULL : round + after};

    if (!place_of(self, data, step->size, buffer, &step->data)) return false;
    if (kind != STEP_SEND && kind != STEP_RECEIVE &&
        !place_of(self, left, kind == STEP_CHECK ? STAMP_BYTES : step->size, buffer, &step->left))
        return false;
    if (kind == STEP_COMBINE && !place_of(self, right, step->size, buffer, &step->right)) return false;
    if (kind == STEP_REDUCE || kind == STEP_COMBINE) {
        if (!Py_IS_TYPE(kernel, KernelType) || step->size % ((KernelObject *)kernel)->entry->item_size)
            return refuse("a reduction needs a kernel, and whole elements");
        step->kernel = ((KernelObject *)kernel)->entry->run;
    }
    if (kind == STEP_COPY || kind == STEP_COMBINE) return true;
    if (!Py_IS_TYPE(channel, ChannelType)) return refuse("a transfer needs a channel");
    step->channel = &((ChannelObject *)channel)->channel;
    queue(round, step);
    return !PyList_Append(self->held, channel);
}

static bool read_rounds(ScheduleObject *self, PyObject *rounds, Bytes buffer) {
    Schedule *schedule = &self->schedule;
    size_t count = 1;
    for (Py_ssize_t index = 0; index < PyList_Size(rounds); index++) {
        Py_ssize_t size = PyList_Size(PyList_GetItem(rounds, index));
        if (size < 0) return false;
        count += size;
    }
    schedule->steps = calloc(count, sizeof(Step));
    schedule->active = calloc(count, sizeof(Step *));
    schedule->polled = calloc(count, sizeof(struct pollfd));
    if (!schedule->steps || !schedule->active || !schedule->polled) return PyErr_NoMemory();
    for (Py_ssize_t index = 0; index < PyList_Size(rounds); index++) {
        PyObject *steps = PyList_GetItem(rounds, index);
        Step *round = schedule->steps + schedule->count;
        for (Py_ssize_t at = 0; at < PyList_Size(steps); at++, schedule->count++) {
            if (!read_step(self, PyList_GetItem(steps, at), buffer, round, round + at)) return false;
            round[at].ends_round = at == PyList_Size(steps) - 1;
        }
    }
    return true;
}

static PyObject *schedule_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *rounds;
    Bytes buffer;
    if (!PyArg_ParseTuple(args, "O!O&", &PyList_Type, &rounds, writable, &buffer)) return NULL;
    ScheduleObject *self = (ScheduleObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->buffer_size = buffer.size;
    self->schedule.state = RUN_DONE;
    if (!(self->held = PyList_New(0)) || !read_rounds(self, rounds, buffer)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int peer_of(Step *step) {
    return ((ChannelObject *)((char *)step->channel - offsetof(ChannelObject, channel)))->peer;
}

static PyObject *awaited(Schedule *schedule) {
    PyObject *peers = PySet_New(NULL);
    for (size_t index = 0; peers && index < schedule->active_count; index++) {
        if (schedule->active[index]->waits_for_step) continue;
        PyObject *peer = PyLong_FromLong(peer_of(schedule->active[index]));
        if (!peer || PySet_Add(peers, peer)) Py_CLEAR(peers);
        Py_XDECREF(peer);
    }
    PyObject *list = peers ? PySequence_List(peers) : NULL;
    Py_XDECREF(peers);
    return list;
}

static PyObject *resume(ScheduleObject *self, PyObject *watch) {
    Schedule *schedule = &self->schedule;
    if (self->in_use) return refuse("the schedule is running");
    self->in_use = true;
    bool raised = false;
    while (schedule->state == RUN_WAITING && !raised) {
        Py_BEGIN_ALLOW_THREADS
        schedule_advance(schedule, WATCH_MILLISECONDS);
        Py_END_ALLOW_THREADS
        if (schedule->state != RUN_WAITING) break;
        PyObject *answer = PyErr_CheckSignals() ? NULL : PyObject_CallFunction(watch, "dN", schedule->idle, awaited(schedule));
        raised = !answer;
        Py_XDECREF(answer);
    }
    self->in_use = false;
    if (!raised) return Py_BuildValue("ii", schedule->state, schedule->state == RUN_DONE ? -1 : peer_of(schedule->failed));
    schedule->state = RUN_DONE; /* The buffer may be freed now. */
    return NULL;
}

static PyObject *run(ScheduleObject *self, PyObject *args) {
    Bytes buffer;
    PyObject *watch;
    if (!PyArg_ParseTuple(args, "O&O", writable, &buffer, &watch)) return NULL;
    if (buffer.size != (size_t)self->buffer_size) return refuse("the schedule is for a buffer of another size");
    if (self->in_use) return refuse("the schedule is running");
    schedule_start(&self->schedule, buffer.at);
    return resume(self, watch);
}

static PyObject *has_checked(ScheduleObject *self, PyObject *unused) {
    for (Step *step = self->schedule.steps; step < self->schedule.steps + self->schedule.count; step++)
        if (step->kind == STEP_CHECK && step->done < STAMP_BYTES) Py_RETURN_FALSE;
    Py_RETURN_TRUE;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)run, METH_VARARGS},
    {"resume", (PyCFunction)resume, METH_O},
    {"has_checked", (PyCFunction)has_checked, METH_NOARGS},
    {0},
};

PyType_Spec schedule_spec = {
    "rankup.backend._core.Schedule", sizeof(ScheduleObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, schedule_new}, {Py_tp_dealloc, schedule_dealloc}, {Py_tp_methods, methods}, {0}},
};
