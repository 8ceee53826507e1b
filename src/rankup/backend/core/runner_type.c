/* The type Runner: begins a collective whose schedule is known, in one step as Python sees it.
 *
 * No bytecode runs between taking the group's turn and giving it back, so no signal handler or finalizer can
 * come in between. Whatever does not end here, because it is asynchronous, waits long or fails, is left to the
 * group's worker thread. That sleeps in `wait`, and so goes on with it without needing the GIL.
 */
#include "bindings.h"

#include <semaphore.h>

/* How long a blocking call sleeps before it is left to the worker, and the worker before it asks Python. */
enum { CALLER_MILLISECONDS = 20, WORKER_MILLISECONDS = 100 };

typedef struct {
    PyObject_HEAD
    sem_t bell;
    PyObject *job;            /* What was left to the worker, or NULL. It keeps the tensor alive. */
    ScheduleObject *schedule; /* The job's. */
    long long number;         /* The job's. */
    atomic_bool untouched;    /* Whether the worker has yet to see the job. */
    _Atomic long long ended;  /* The number of the latest job that ended well in `wait`. */
} RunnerObject;

static PyObject *ACQUIRE, *RELEASE, *APPEND, *ENTRIES, *LATEST, *STARTED, *COMPLETED;

bool intern_names(void) {
#define INTERN(name, text) (name = PyUnicode_InternFromString(text))
    return INTERN(ACQUIRE, "acquire") && INTERN(RELEASE, "release") && INTERN(APPEND, "append") &&
           INTERN(ENTRIES, "begun") && INTERN(LATEST, "latest") && INTERN(STARTED, "started") &&
           INTERN(COMPLETED, "completed");
}

static PyObject *runner_new(PyTypeObject *type, PyObject *args, PyObject *keywords) {
    RunnerObject *self = (RunnerObject *)PyType_GenericAlloc(type, 0);
    if (self) sem_init(&self->bell, 0, 0);
    return (PyObject *)self;
}

static void runner_dealloc(RunnerObject *self) {
    sem_destroy(&self->bell);
    Py_XDECREF(self->job);
    Py_XDECREF((PyObject *)self->schedule);
    free_object((PyObject *)self);
}

/* Whether the method returned something other than False; -1 if it raised. */
static int call(PyObject *object, PyObject *method, PyObject *argument) {
    PyObject *answer = object ? PyObject_CallMethodObjArgs(object, method, argument, NULL) : NULL;
    int outcome = answer ? answer != Py_False : -1;
    Py_XDECREF(answer);
    return outcome;
}

/* As `Recorder.collective_started`. Returns the number, or 0 after an exception. */
static long long record(PyObject *recorder, PyObject *entry) {
    PyObject *started = PyObject_GetAttr(recorder, STARTED), *entries = NULL, *boxed = NULL;
    long long number = started ? PyLong_AsLongLong(started) + 1 : 0;
    bool recorded = number > 0 && (boxed = PyLong_FromLongLong(number)) && !PyList_SetItem(entry, 0, Py_NewRef(boxed)) &&
                    call(entries = PyObject_GetAttr(recorder, ENTRIES), APPEND, entry) > 0 &&
                    !PyObject_SetAttr(recorder, LATEST, entry) && !PyObject_SetAttr(recorder, STARTED, boxed);
    Py_XDECREF(started);
    Py_XDECREF(entries);
    Py_XDECREF(boxed);
    return recorded ? number : 0;
}

static PyObject *start(RunnerObject *self, PyObject *args) {
    ScheduleObject *schedule;
    unsigned long long address;
    Py_ssize_t size;
    Bytes stamp;
    PyObject *digest, *turn, *recorder, *entry, *job;
    int blocking;
    if (!PyArg_ParseTuple(args, "O!KnO&SOOO!Op", ScheduleType, &schedule, &address, &size, writable, &stamp, &digest,
                          &turn, &recorder, &PyList_Type, &entry, &job, &blocking))
        return NULL;
    if (size != schedule->buffer_size || (size && !address)) return refuse("the schedule is for another buffer");
    if (stamp.size != STAMP_BYTES || PyBytes_Size(digest) != DIGEST_BYTES) return refuse("that is no stamp");

    /* A job is left only under the GIL and with the turn, so none can appear between these two. */
    int has_turn = self->job ? 0 : call(turn, ACQUIRE, Py_False);
    if (has_turn <= 0) return has_turn ? NULL : Py_NewRef(Py_None);
    long long number = record(recorder, entry);
    bool ended = false;
    if (number) {
        memcpy(stamp.at, PyBytes_AsString(digest), DIGEST_BYTES);
        for (int at = DIGEST_BYTES; at < STAMP_BYTES; at++) stamp.at[at] = number >> 8 * (STAMP_BYTES - 1 - at);
        schedule_start(&schedule->schedule, (char *)(uintptr_t)address);
        if (blocking) {
            Py_BEGIN_ALLOW_THREADS
            ended = schedule_advance(&schedule->schedule, CALLER_MILLISECONDS) == RUN_DONE;
            Py_END_ALLOW_THREADS
        }
        if (ended) {
            PyObject_SetAttr(recorder, COMPLETED, PyList_GetItem(entry, 0));
        } else {
            self->job = Py_NewRef(job);
            self->schedule = (ScheduleObject *)Py_NewRef((PyObject *)schedule);
            self->number = number;
            atomic_store(&self->untouched, true);
            sem_post(&self->bell);
        }
    }
    PyObject *type, *value, *traceback;
    PyErr_Fetch(&type, &value, &traceback);
    call(turn, RELEASE, NULL);
    if (type) PyErr_Restore(type, value, traceback);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(ended);
}

static PyObject *ring(RunnerObject *self, PyObject *unused) {
    sem_post(&self->bell);
    Py_RETURN_NONE;
}

static PyObject *wait_method(RunnerObject *self, PyObject *unused) {
    Py_BEGIN_ALLOW_THREADS
    sem_wait(&self->bell);
    if (atomic_exchange(&self->untouched, false) &&
        schedule_advance(&self->schedule->schedule, WORKER_MILLISECONDS) == RUN_DONE)
        atomic_store(&self->ended, self->number);
    Py_END_ALLOW_THREADS
    Py_RETURN_NONE;
}

static PyObject *has_ended(RunnerObject *self, PyObject *number) {
    long long value = PyLong_AsLongLong(number);
    return PyErr_Occurred() ? NULL : PyBool_FromLong(atomic_load(&self->ended) == value);
}

static PyObject *take(RunnerObject *self, PyObject *unused) {
    PyObject *job = self->job, *schedule = (PyObject *)self->schedule;
    atomic_store(&self->untouched, false);
    self->job = NULL, self->schedule = NULL;
    Py_XDECREF(schedule);
    return job ? job : Py_NewRef(Py_None);
}

static PyMethodDef methods[] = {
    {"start", (PyCFunction)start, METH_VARARGS},
    {"ring", (PyCFunction)ring, METH_NOARGS},
    {"wait", (PyCFunction)wait_method, METH_NOARGS},
    {"has_ended", (PyCFunction)has_ended, METH_O},
    {"take", (PyCFunction)take, METH_NOARGS},
    {0},
};

static PyMemberDef members[] = {{"job", T_OBJECT, offsetof(RunnerObject, job), READONLY}, {0}};

PyType_Spec runner_spec = {
    "rankup.backend._core.Runner", sizeof(RunnerObject), 0, Py_TPFLAGS_DEFAULT,
    (PyType_Slot[]){
        {Py_tp_new, runner_new}, {Py_tp_dealloc, runner_dealloc}, {Py_tp_methods, methods}, {Py_tp_members, members}, {0}},
};
