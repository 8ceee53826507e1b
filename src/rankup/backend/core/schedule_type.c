/* The type Schedule: checks the steps that Python has worked out, and runs them. */
#include "bindings.h"

#include <poll.h>

enum { WATCH_MILLISECONDS = 100 };

static void schedule_dealloc(ScheduleObject *self) {
    free(self->schedule.steps);
    free(self->schedule.buffers);
    free(self->schedule.active);
    free(self->schedule.polled);
    Py_XDECREF(self->held);
    free_object((PyObject *)self);
}

/* A view of a buffer is not held, so that a schedule keeps no tensor alive. */
static bool place_of(ScheduleObject *self, PyObject *view, size_t size, Place *place) {
    Bytes bytes;
    if (!readable(view, &bytes)) return false;
    if (bytes.size != size) return refuse("the operands of a step differ in size");
    bool begins_inside = false;
    for (size_t index = 0; index < self->schedule.buffer_count; index++) {
        Bytes buffer = self->schedule.buffers[index];
        uintptr_t offset = (uintptr_t)bytes.at - (uintptr_t)buffer.at;
        begins_inside |= offset < buffer.size;
        if (offset < buffer.size && size <= buffer.size - offset) return *place = (Place){offset, index}, true;
    }
    if (begins_inside) return refuse("a step runs past the end of a buffer");
    *place = (Place){(uintptr_t)bytes.at, -1};
    return !PyList_Append(self->held, view);
}

/* Queue a transfer behind the one before it with the same need of its channel. */
static void queue(Step *round, Step *step) {
    for (Step *other = step; other > round;) {
        other--;
        if (other->channel == step->channel && other->need == step->need) {
            other->next = step;
            return;
        }
    }
    step->is_first = true;
}

static bool read_step(ScheduleObject *self, PyObject *fields, Step *round, Step *step) {
    int kind, own_first;
    PyObject *channel, *data, *left, *right, *kernel;
    Py_ssize_t after;
    Bytes bytes;
    if (!PyTuple_Check(fields)) return refuse("a step is a tuple");
    if (!PyArg_ParseTuple(fields, "iOOOOOnp", &kind, &channel, &data, &left, &right, &kernel, &after, &own_first))
        return false;
    if (kind < STEP_SEND || kind > STEP_COMPARE) return refuse("no such kind of step");
    Need need = kind == STEP_SEND || kind == STEP_LEND ? TO_WRITE : kind == STEP_TAKE_BACK ? TO_TAKE_BACK : TO_READ;
    if (!(need == TO_WRITE || kind == STEP_COMPARE ? readable : writable)(data, &bytes)) return false;
    if (bytes.size < (kind == STEP_CHECK ? STAMP_BYTES : 1)) return refuse("a step is too short");
    if (after < -1 || after >= step - round || (after >= 0 && round[after].size < bytes.size))
        return refuse("a step can trail only an earlier one of its round that is as long");
    *step = (Step){.kind = kind, .need = need, .left = {0, -1}, .size = bytes.size, .own_first = own_first};
    step->after = after < 0 ? NULL : round + after;

    if (!place_of(self, data, step->size, &step->data)) return false;
    if (need == TO_READ && kind != STEP_RECEIVE &&
        !place_of(self, left, kind == STEP_CHECK ? STAMP_BYTES : step->size, &step->left))
        return false;
    if (kind == STEP_COMBINE && !place_of(self, right, step->size, &step->right)) return false;
    if (kind == STEP_REDUCE || kind == STEP_REDUCE_LENT || kind == STEP_COMBINE) {
        if (!Py_IS_TYPE(kernel, KernelType) || step->size % ((KernelObject *)kernel)->entry->item_size)
            return refuse("a reduction needs a kernel, and whole elements");
        step->kernel = ((KernelObject *)kernel)->entry->run;
    }
    if (kind >= STEP_COPY) return true;
    if (!Py_IS_TYPE(channel, ChannelType)) return refuse("a transfer needs a channel");
    step->channel = &((ChannelObject *)channel)->channel;
    if (kind >= STEP_LEND && (!step->channel->incoming || step->after))
        return refuse("lending needs a ring, and trails nothing");
    queue(round, step);
    return !PyList_Append(self->held, channel);
}

static bool read_rounds(ScheduleObject *self, PyObject *rounds) {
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
            if (!read_step(self, PyList_GetItem(steps, at), round, round + at)) return false;
            round[at].ends_round = at == PyList_Size(steps) - 1;
        }
    }
    return true;
}

static PyObject *schedule_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *rounds, *views;
    Bytes buffers[MOST_BUFFERS];
    if (!PyArg_ParseTuple(args, "O!O!", &PyList_Type, &rounds, &PyList_Type, &views)) return NULL;
    Py_ssize_t count = read_buffers(views, buffers);
    ScheduleObject *self = count < 0 ? NULL : (ScheduleObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    self->schedule.state = RUN_DONE;
    self->schedule.buffer_count = count;
    if ((self->schedule.buffers = calloc(count + 1, sizeof(Bytes))))
        memcpy(self->schedule.buffers, buffers, count * sizeof(Bytes));
    else PyErr_NoMemory();
    if (!self->schedule.buffers || !(self->held = PyList_New(0)) || !read_rounds(self, rounds)) Py_CLEAR(self);
    return (PyObject *)self;
}

static int peer_of(Step *step) {
    return step ? ((ChannelObject *)((char *)step->channel - offsetof(ChannelObject, channel)))->peer : -1;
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
        PyObject *answer =
            PyErr_CheckSignals() ? NULL : PyObject_CallFunction(watch, "dN", schedule->idle, awaited(schedule));
        raised = !answer;
        Py_XDECREF(answer);
    }
    self->in_use = false;
    if (!raised) return Py_BuildValue("ii", schedule->state, peer_of(schedule->failed));
    schedule->state = RUN_DONE; /* The buffers may be freed now. */
    return NULL;
}

static PyObject *run(ScheduleObject *self, PyObject *args) {
    Schedule *schedule = &self->schedule;
    Bytes buffers[MOST_BUFFERS];
    PyObject *views, *watch;
    if (!PyArg_ParseTuple(args, "O!O", &PyList_Type, &views, &watch)) return NULL;
    Py_ssize_t count = read_buffers(views, buffers);
    if (count < 0) return NULL;
    bool fits = (size_t)count == schedule->buffer_count;
    for (Py_ssize_t index = 0; fits && index < count; index++)
        fits = buffers[index].size == schedule->buffers[index].size;
    if (!fits) return refuse("the schedule is for buffers of another size");
    if (self->in_use) return refuse("the schedule is running");
    memcpy(schedule->buffers, buffers, count * sizeof(Bytes));
    schedule_start(schedule);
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
