/* The type Runner: repeats a collective whose schedule is known, in one step as Python sees it. So it has what
 * that step needs of the scheduler and the recorder: the group's turn, its counts, and a record of its calls.
 *
 * No bytecode runs between taking the turn and giving it back, so no signal handler or finalizer can come in
 * between. Whatever does not end here, because it is asynchronous, waits long or fails, is left to the group's
 * worker thread. That sleeps in `wait`, and so goes on with it without needing the GIL.
 */
#include "bindings.h"

#include <semaphore.h>
#include <time.h>

/* How long a blocking call sleeps before it is left to the worker, and the worker before it asks Python. */
enum { CALLER_MILLISECONDS = 20, WORKER_MILLISECONDS = 100 };
/* An asynchronous call on no more than this may well end before the worker has woken, so the caller tries it. */
enum { MOST_TRIED_AT_ONCE = 64 * 1024 };
enum { KEPT = 256 }; /* As in recorder.py. */
/* The fields of a `Repeat` in repeats.py. */
enum { SCHEDULE, DIGEST, ORDER, RECORDED };

typedef struct {
    long long number, nanoseconds;
    PyObject *recorded;
} Record;

typedef struct {
    PyObject_HEAD
    PyObject *repeats, *queues[2], *stamp_view;
    char *stamp;
    bool closed;
    sem_t turn, bell;
    PyObject *job;           /* What was left to the worker, or NULL. It keeps the tensors and the schedule alive. */
    Schedule *schedule;      /* The job's. */
    atomic_bool untouched;   /* Whether the worker has yet to see the job. */
    _Atomic long long ended; /* The number of the latest job that ended well in `wait`. */
    long long started, completed;
    size_t record_count;
    Record records[KEPT];
} RunnerObject;

static PyObject *runner_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    PyObject *repeats, *view, *queues[2];
    Bytes stamp;
    if (!PyArg_ParseTuple(args, "O!OOO", &PyDict_Type, &repeats, &view, &queues[0], &queues[1]) ||
        !writable(view, &stamp))
        return NULL;
    if (stamp.size != STAMP_BYTES) return refuse("that is no stamp");
    RunnerObject *self = (RunnerObject *)PyType_GenericAlloc(type, 0);
    if (!self) return NULL;
    sem_init(&self->turn, 0, 1), sem_init(&self->bell, 0, 0);
    self->repeats = Py_NewRef(repeats), self->stamp_view = Py_NewRef(view), self->stamp = stamp.at;
    self->queues[0] = Py_NewRef(queues[0]), self->queues[1] = Py_NewRef(queues[1]);
    return (PyObject *)self;
}

static void runner_dealloc(RunnerObject *self) {
    sem_destroy(&self->turn), sem_destroy(&self->bell);
    PyObject *held[] = {self->job, self->repeats, self->stamp_view, self->queues[0], self->queues[1]};
    for (size_t index = 0; index < sizeof held / sizeof *held; index++) Py_XDECREF(held[index]);
    for (size_t index = 0; index < KEPT; index++) Py_XDECREF(self->records[index].recorded);
    free_object((PyObject *)self);
}

/* Point the repeat's schedule at the call's tensors. Returns NULL if they do not fit. */
static Schedule *prepare(PyObject *repeat, Fingerprint *fingerprint, size_t *total) {
    PyObject *object = PyTuple_GetItem(repeat, SCHEDULE), *order = PyTuple_GetItem(repeat, ORDER);
    if (!PyTuple_GetItem(repeat, RECORDED) || !Py_IS_TYPE(object, ScheduleType) ||
        PyBytes_Size(PyTuple_GetItem(repeat, DIGEST)) != DIGEST_BYTES)
        return refuse("that is no repeat");
    Schedule *schedule = &((ScheduleObject *)object)->schedule;
    if (PyBytes_Size(order) != (Py_ssize_t)schedule->buffer_count) return refuse("the schedule is for other buffers");
    const unsigned char *places = (unsigned char *)PyBytes_AsString(order);
    for (size_t index = 0; index < schedule->buffer_count; index++) {
        if (places[index] >= fingerprint->tensor_count ||
            fingerprint->buffers[places[index]].size != schedule->buffers[index].size)
            return refuse("the schedule is for other buffers");
        schedule->buffers[index] = fingerprint->buffers[places[index]];
        *total += schedule->buffers[index].size;
    }
    return schedule;
}

/* Give it the next number, in the stamp and in the record. */
static void begin(RunnerObject *self, PyObject *repeat) {
    long long number = ++self->started;
    memcpy(self->stamp, PyBytes_AsString(PyTuple_GetItem(repeat, DIGEST)), DIGEST_BYTES);
    for (int at = DIGEST_BYTES; at < STAMP_BYTES; at++) self->stamp[at] = number >> 8 * (STAMP_BYTES - 1 - at);
    struct timespec now;
    clock_gettime(CLOCK_REALTIME, &now);
    Record *record = &self->records[self->record_count++ % KEPT];
    Py_XDECREF(record->recorded);
    *record = (Record){number, now.tv_sec * 1000000000LL + now.tv_nsec, Py_NewRef(PyTuple_GetItem(repeat, RECORDED))};
}

/* With the turn. */
static PyObject *run(RunnerObject *self, PyObject *repeat, Fingerprint *fingerprint) {
    size_t total = 0;
    bool blocking = fingerprint->blocking;
    Schedule *schedule = prepare(repeat, fingerprint, &total);
    if (!schedule) return NULL;
    begin(self, repeat);
    schedule_start(schedule);
    bool ended = false;
    if (blocking || total <= MOST_TRIED_AT_ONCE) {
        Py_BEGIN_ALLOW_THREADS
        ended = schedule_advance(schedule, blocking ? CALLER_MILLISECONDS : 0) == RUN_DONE;
        Py_END_ALLOW_THREADS
    }
    if (ended) self->completed = self->started;
    if (ended && blocking) Py_RETURN_TRUE;

    int collects = PyGC_Disable(); /* An allocation could run finalizers. */
    PyObject *job =
        Py_BuildValue("OLNO[]", repeat, self->started, fingerprint_tensors(fingerprint), fingerprint->options);
    PyObject *answer = job ? Py_BuildValue("ON", ended ? Py_True : Py_False, job) : NULL;
    if (collects) PyGC_Enable();
    if (answer && !ended) {
        self->job = Py_NewRef(job), self->schedule = schedule;
        atomic_store(&self->untouched, true);
        sem_post(&self->bell);
    }
    return answer;
}

static PyObject *run_if_idle(RunnerObject *self, PyObject *repeat, Fingerprint *fingerprint) {
    /* A job is left only under the GIL and with the turn, so none can appear in the middle of this line. */
    if (self->closed || PyObject_Size(self->queues[0]) || PyObject_Size(self->queues[1]) || self->job ||
        sem_trywait(&self->turn))
        return PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    PyObject *answer = run(self, repeat, fingerprint);
    sem_post(&self->turn);
    return answer;
}

static PyObject *repeat_method(RunnerObject *self, PyObject *const *args, Py_ssize_t count) {
    if (count != 2) return refuse("expected a name and arguments");
    Fingerprint fingerprint;
    PyObject *key, *repeat = NULL;
    if (fingerprint_read(&fingerprint, args[0], args[1], &key) > 0) {
        repeat = Py_XNewRef(PyDict_GetItemWithError(self->repeats, key));
        Py_DECREF(key);
    }
    PyObject *answer = repeat ? run_if_idle(self, repeat, &fingerprint) : PyErr_Occurred() ? NULL : Py_NewRef(Py_None);
    Py_XDECREF(repeat);
    fingerprint_clear(&fingerprint);
    return answer;
}

static PyObject *records(RunnerObject *self, PyObject *unused) {
    int collects = PyGC_Disable(); /* A finalizer could let another thread add one. */
    PyObject *found = PyList_New(0);
    for (size_t index = self->record_count - smaller(self->record_count, KEPT); found && index < self->record_count;
         index++) {
        Record *record = &self->records[index % KEPT];
        PyObject *item = Py_BuildValue("LOL", record->number, record->recorded, record->nanoseconds);
        if (!item || PyList_Append(found, item)) Py_CLEAR(found);
        Py_XDECREF(item);
    }
    if (collects) PyGC_Enable();
    return found;
}

static PyObject *acquire(RunnerObject *self, PyObject *blocking) {
    if (!sem_trywait(&self->turn)) Py_RETURN_TRUE;
    if (blocking != Py_True) Py_RETURN_FALSE;
    Py_BEGIN_ALLOW_THREADS
    while (sem_wait(&self->turn)) continue;
    Py_END_ALLOW_THREADS
    Py_RETURN_TRUE;
}

static PyObject *release(RunnerObject *self, PyObject *unused) {
    sem_post(&self->turn);
    Py_RETURN_NONE;
}

static PyObject *locked(RunnerObject *self, PyObject *unused) {
    int value;
    sem_getvalue(&self->turn, &value);
    return PyBool_FromLong(value <= 0);
}

static PyObject *ring(RunnerObject *self, PyObject *unused) {
    sem_post(&self->bell);
    Py_RETURN_NONE;
}

/* Nothing starts while there is a job, so it has the latest number. */
static PyObject *wait_method(RunnerObject *self, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    sem_wait(&self->bell);
    if (atomic_exchange(&self->untouched, false) && schedule_advance(self->schedule, WORKER_MILLISECONDS) == RUN_DONE)
        atomic_store(&self->ended, self->started);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *has_ended(RunnerObject *self, PyObject *number) {
    long long value = PyLong_AsLongLong(number);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(atomic_load(&self->ended) == value);
}

static PyObject *take(RunnerObject *self, PyObject *unused) {
    PyObject *job = self->job;
    atomic_store(&self->untouched, false);
    self->job = NULL, self->schedule = NULL;
    return job ? job : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"repeat", (PyCFunction)(void (*)(void))repeat_method, METH_FASTCALL},
    {"records", (PyCFunction)records, METH_NOARGS},
    {"acquire", (PyCFunction)acquire, METH_O},
    {"release", (PyCFunction)release, METH_NOARGS},
    {"locked", (PyCFunction)locked, METH_NOARGS},
    {"ring", (PyCFunction)ring, METH_NOARGS},
    {"wait", (PyCFunction)wait_method, METH_NOARGS},
    {"has_ended", (PyCFunction)has_ended, METH_O},
    {"take", (PyCFunction)take, METH_NOARGS},
    {0},
};

static PyMemberDef members[] = {
    {"job", T_OBJECT, offsetof(RunnerObject, job), READONLY},
    {"closed", T_BOOL, offsetof(RunnerObject, closed)},
    {"started", T_LONGLONG, offsetof(RunnerObject, started)},
    {"completed", T_LONGLONG, offsetof(RunnerObject, completed)},
    {0},
};

PyType_Spec runner_spec = {
    "rankup.backend._core.Runner",
    sizeof(RunnerObject),
    0,
    Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){{Py_tp_new, runner_new},
                    {Py_tp_dealloc, runner_dealloc},
                    {Py_tp_methods, methods},
                    {Py_tp_members, members},
                    {0}},
};
