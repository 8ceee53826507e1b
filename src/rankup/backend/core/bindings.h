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
    Py_ssize_t buffer_size;
    PyObject *held; /* Whatever the steps point into. */
    bool in_use;
} ScheduleObject;

typedef struct {
    char *at;
    size_t size;
} Bytes;

extern PyTypeObject *KernelType, *ChannelType, *ScheduleType;
extern PyType_Spec schedule_spec, runner_spec;

/* Converters for "O&". The memory is valid for as long as the memoryview is held and not released. */
int readable(PyObject *view, Bytes *bytes);
int writable(PyObject *view, Bytes *bytes);
void free_object(PyObject *self);
bool intern_names(void);

static inline void *refuse(const char *why) {
    PyErr_SetString(PyExc_ValueError, why);
    return NULL;
}
