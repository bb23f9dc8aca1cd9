// Deciding whether to take a call.

#include "call.h"
#include "formulas.h"

// Two inputs are apart if the one ends before the other starts, or if they lie as the examples did.
typedef struct {
  int64_t first, second;
  int64_t first_bytes, second_bytes;
  int64_t distance;  // from the first example to the second
} Neighbours;

static bool attribute_equals(PyObject *object, PyObject *name, PyObject *expected) {
  PyObject *found = PyObject_GetAttr(object, name);
  bool equal = found && PyObject_RichCompareBool(found, expected, Py_EQ) == 1;
  Py_XDECREF(found);
  return equal;
}

static bool accept_shape(Call *call, PyObject *tensor) {
  int64_t rank = read_word(call);
  PyObject *shape = PyObject_GetAttr(tensor, names.shape);
  bool fits = shape && PyTuple_Check(shape) && PyTuple_GET_SIZE(shape) == rank;
  for (int64_t axis = 0; fits && axis < rank; axis++) {
    int64_t expected = read_word(call), size = PyLong_AsLongLong(PyTuple_GET_ITEM(shape, axis));
    call->slots[call->slot_count++] = size;
    fits = size >= 0 && (expected == NONE || size == expected);
  }
  Py_XDECREF(shape);
  return fits;
}

// As `_layout` in _runtime/arguments.py. The tensor's sizes are the last `rank` slots so far.
static bool accept_layout(Call *call, PyObject *tensor, int64_t rank, uint64_t *address) {
  const int64_t *sizes = call->slots + call->slot_count - rank;
  uint64_t width = (uint64_t)read_word(call), aligned = (uint64_t)read_word(call), expected = 1, places = *address;
  call->slot_count += read_word(call);  // the free axes
  int64_t *slot = call->slots + call->slot_count, *unknown = NULL;
  PyObject *strides = PyObject_CallMethodNoArgs(tensor, names.stride);
  bool fits = strides && PyTuple_Check(strides) && PyTuple_GET_SIZE(strides) == rank;
  for (int64_t axis = rank - 1; fits && axis >= 0; axis--) {
    if (read_word(call)) *(unknown = --slot) = 0;
    if (sizes[axis] <= 1) continue;
    int64_t stride = PyLong_AsLongLong(PyTuple_GET_ITEM(strides, axis));
    if (unknown) {
      *unknown = stride;
      expected = (uint64_t)stride;
      places |= expected * width;
    }
    fits = stride >= 0 && (uint64_t)stride == expected;
    unknown = NULL;
    expected *= (uint64_t)sizes[axis];
  }
  Py_XDECREF(strides);
  if (aligned) return fits && places % ALIGNMENT == 0;
  call->slots[call->slot_count++] = (int64_t)(*address % ALIGNMENT / width);
  *address -= *address % ALIGNMENT;
  return fits;
}

static bool accept_tensor(Call *call, PyObject *tensor) {
  Py_ssize_t buffer = call->buffer_count, first = call->slot_count;
  bool strided = *call->next == STRIDED;
  call->next += strided;
  if (!attribute_equals(tensor, names.device, call->launcher->torch_device) ||
      !attribute_equals(tensor, names.dtype, PyTuple_GET_ITEM(call->launcher->dtypes, buffer)) ||
      !accept_shape(call, tensor) || !add_buffer(call, tensor))
    return false;
  if (strided) return accept_layout(call, tensor, call->slot_count - first, &call->addresses[buffer]);
  return take_integer(PyObject_CallMethodNoArgs(tensor, names.is_contiguous)) == 1 &&
         call->addresses[buffer] % ALIGNMENT == 0;
}

static bool accept_sizes(Call *call) {
  call->slots[call->slot_count++] = read_word(call);  // the multiprocessors
  for (int64_t count = read_word(call); count > 0; count--) {
    Step step;
    memcpy(&step, call->next, sizeof step);
    call->next += sizeof step / sizeof *call->next;
    if (!evaluate(&step, call->slots, &call->slots[call->slot_count++])) return false;
  }
  return true;
}

bool accept_inputs(Call *call, PyObject *inputs) {
  for (Py_ssize_t number = 0; number < PyTuple_GET_SIZE(inputs); number++)
    if (!accept_tensor(call, PyTuple_GET_ITEM(inputs, number))) return false;
  return accept_sizes(call);
}

static bool lie_apart(const Call *call) {
  PyObject *bytes = call->launcher->neighbours;
  if (!bytes) return true;
  const Neighbours *pair = (const Neighbours *)PyBytes_AS_STRING(bytes);
  for (const Neighbours *end = pair + (size_t)PyBytes_GET_SIZE(bytes) / sizeof *pair; pair < end; pair++) {
    int64_t distance = (int64_t)(call->addresses[pair->second] - call->addresses[pair->first]);
    if (-pair->second_bytes < distance && distance < pair->first_bytes && distance != pair->distance) return false;
  }
  return true;
}

// The caller vouches for all but the addresses.
bool accept_like_examples(Call *call, PyObject *inputs, int64_t slot_count) {
  const int64_t *offsets = call->launcher->known + slot_count;
  for (Py_ssize_t number = 0; number < PyTuple_GET_SIZE(inputs); number++)
    if (!add_buffer(call, PyTuple_GET_ITEM(inputs, number))) return false;
  if (!lie_apart(call)) return false;
  for (Py_ssize_t number = 0; number < call->buffer_count; number++)
    if ((call->addresses[number] -= (uint64_t)offsets[number]) % ALIGNMENT) return false;
  call->slots = call->launcher->known;
  call->slot_count = slot_count;
  call->next = call->launcher->first_allocation;
  return true;
}

bool is_current(const Launcher *launcher) {
  return take_integer(PyObject_CallNoArgs(launcher->current_device)) == launcher->device->index;
}
