/* What the Python types share. They use the stable ABI of 3.10, so one build serves every later release. */
#pragma once

#define Py_LIMITED_API 0x030a0000
#include <Python.h>
#include <structmember.h>

#include "core.h"

typedef struct {
    PyObject_HEAD
    const KernelEntry *entry;
} KernelObject;

typedef struct {
    PyObject_HEAD
    Channel channel;
    int peer;
    PyObject *memory;
} ChannelObject;

typedef struct {
    PyObject_HEAD
    Schedule schedule;
    PyObject *held; /* Whatever the steps point into. */
    bool in_use;
} ScheduleObject;

extern PyTypeObject *KernelType, *ChannelType, *ScheduleType, *RequestType;
extern PyType_Spec schedule_spec, runner_spec, engine_spec, request_spec;

#define NAMES(X) X(channel) X(is_cpu) X(is_contiguous) X(is_neg) X(is_conj) X(dtype) X(shape) X(nbytes) X(data_ptr)
#define DECLARE_NAME(name) PyObject *name;
extern struct Names {
    NAMES(DECLARE_NAME)
} names;

/* module.c */

/* Converters for "O&". The memory is valid for as long as the memoryview is held and not released. */
int readable(PyObject *view, Bytes *bytes);
int writable(PyObject *view, Bytes *bytes);
/* From a list of at most MOST_BUFFERS writable views. Returns their number, or -1. */
Py_ssize_t read_buffers(PyObject *views, Bytes buffers[MOST_BUFFERS]);
void free_object(PyObject *self);

static inline void *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}

/* tensors.c */

enum { MOST_DIMENSIONS = 16 };

typedef struct {
    Bytes bytes;
    uint32_t dtype;
    int dimensions;
    int64_t shape[MOST_DIMENSIONS]; /* Or its start. */
} FlatTensor;

bool is_plain(PyObject *tensor);
/* As `is_flat` in staging.py. Returns 1 if it is, 0 if not, and -1 after an error. */
int read_tensor(PyObject *tensor, FlatTensor *flat);
PyObject *know_tensors(PyObject *module, PyObject *args);

/* fingerprint.c */

enum { MOST_WORDS = 512 };

/* All of a call that decides what is done, apart from where its tensors lie. */
typedef struct {
    int64_t words[MOST_WORDS];
    size_t word_count, tensor_count;
    PyObject *tensors[MOST_BUFFERS], *options;
    Bytes buffers[MOST_BUFFERS];
    bool blocking;
} Fingerprint;

/* From a method's name and arguments. Returns as `read_tensor`. Clear the fingerprint whatever the outcome. */
int fingerprint_read(Fingerprint *fingerprint, PyObject *name, PyObject *args, PyObject **key);
PyObject *fingerprint_tensors(Fingerprint *fingerprint);
void fingerprint_clear(Fingerprint *fingerprint);
PyObject *know_options(PyObject *module, PyObject *by_type);
PyObject *fingerprint_of(PyObject *module, PyObject *args);
PyObject *layout_of(PyObject *module, PyObject *views);
