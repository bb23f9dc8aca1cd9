// One call of a launcher, on its way through the plan.
//
// The plan is a sequence of 64-bit words, which _runtime/gpu.py writes in the order in which a call needs them.
#pragma once

#include "driver.h"

enum { NONE = -1, STRIDED = -2, LOOP = -3, ALIGNMENT = 16 };

typedef struct {
  PyObject *device, *dtype, *shape, *is_contiguous, *stride, *data_ptr, *view;
} Names;

extern Names names;

typedef struct {
  PyObject ob_base;
  Device *device;
  PyObject *torch_device, *words;
  PyObject *dtypes;  // one for each buffer, of which the last is the arena
  PyObject *allocate, *current_device, *current_stream;
  // Only a specialized launcher has these. They are what `accept_inputs` found in its examples.
  int64_t *known;  // the slots, and then how many bytes each input lay past an aligned address
  const int64_t *first_allocation;
  PyObject *neighbours;  // bytes that hold a Neighbours for each pair of inputs that must share no memory, or null
} Launcher;

// The state of one call. It lives on the stack, so that threads may share a launcher.
typedef struct {
  const Launcher *launcher;
  const int64_t *next;  // the first word not yet read
  int64_t *slots;
  Py_ssize_t slot_count;
  PyObject **tensors;  // by buffer, each a reference of the call's own, or null for one in the arena
  uint64_t *addresses;
  Py_ssize_t buffer_count;
  int64_t most_parameters;  // of any kernel
  int32_t turn;             // of the loop at hand
} Call;

static inline int64_t read_word(Call *call) { return *call->next++; }
static inline int64_t read_slot(Call *call) { return call->slots[read_word(call)]; }

// Consumes the result of a Python call. A failure gives -1 and leaves its exception set.
static inline int64_t take_integer(PyObject *object) {
  if (!object) return -1;
  int64_t value = (int64_t)PyLong_AsUnsignedLongLongMask(object);
  Py_DECREF(object);
  return value;
}

static inline bool add_buffer(Call *call, PyObject *tensor) {
  int64_t address = take_integer(PyObject_CallMethodNoArgs(tensor, names.data_ptr));
  call->tensors[call->buffer_count] = Py_NewRef(tensor);
  call->addresses[call->buffer_count++] = (uint64_t)address;
  return address != -1;
}

// accept.c: whether the call can be taken. If so, its inputs are its first buffers, and all its slots are known.
bool accept_inputs(Call *call, PyObject *inputs);
bool accept_like_examples(Call *call, PyObject *inputs, int64_t slot_count);
bool is_current(const Launcher *launcher);

// issue.c: allocates, launches and gives the results.
PyObject *issue(Call *call);
