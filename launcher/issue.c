// Carrying out a call that has been accepted.

#include "call.h"

enum { ARENA_ALIGNMENT = 512 };
enum { POINTER, INTEGER, TENSOR_MAP, TURN };

typedef union {
  uint64_t pointer;
  int32_t integer;
  TensorMap map;
} Parameter;

// Allocating

static PyObject *tuple_of(const int64_t *values, int64_t count) {
  PyObject *tuple = PyTuple_New(count);
  for (int64_t position = 0; tuple && position < count; position++) {
    PyObject *value = PyLong_FromLongLong(values[position]);
    if (value)
      PyTuple_SET_ITEM(tuple, position, value);
    else
      Py_CLEAR(tuple);
  }
  return tuple;
}

static void read_shape(Call *call, int64_t rank, int64_t *sizes) {
  for (int64_t axis = 0; axis < rank; axis++) sizes[axis] = read_slot(call);
}

static bool allocate_buffer(Call *call, const int64_t *sizes, int64_t rank) {
  int64_t strides[rank + 1];
  PyObject *shape = tuple_of(sizes, rank);
  uint64_t stride = 1;  // If this wraps, the shape is one that torch refuses.
  for (int64_t axis = rank - 1; axis >= 0; axis--) {
    strides[axis] = (int64_t)stride;
    stride *= sizes[axis] > 1 ? (uint64_t)sizes[axis] : 1;
  }
  PyObject *dtype = PyTuple_GET_ITEM(call->launcher->dtypes, call->buffer_count);
  PyObject *arguments[] = {shape, shape ? tuple_of(strides, rank) : NULL, dtype};
  PyObject *tensor = arguments[1] ? PyObject_Vectorcall(call->launcher->allocate, arguments, 3, NULL) : NULL;
  bool added = tensor && add_buffer(call, tensor);
  Py_XDECREF(tensor);
  Py_XDECREF(arguments[1]);
  Py_XDECREF(shape);
  return added;
}

// An allocation takes about as long as a launch, so the small workspaces share one: the arena.
static bool allocate_buffers(Call *call) {
  Py_ssize_t arena = PyTuple_GET_SIZE(call->launcher->dtypes) - 1;
  int64_t most_bytes = read_word(call), arena_bytes = 0;
  while (call->buffer_count < arena) {
    int64_t bytes = read_word(call), rank = read_word(call), sizes[rank + 1];  // A result's width is given as 0.
    read_shape(call, rank, sizes);
    for (int64_t axis = 0; axis < rank; axis++)
      if (__builtin_mul_overflow(bytes, sizes[axis], &bytes)) bytes = 0;
    if (0 < bytes && bytes <= most_bytes) {
      call->tensors[call->buffer_count] = NULL;
      call->addresses[call->buffer_count++] = (uint64_t)arena_bytes;
      arena_bytes += (bytes + ARENA_ALIGNMENT - 1) / ARENA_ALIGNMENT * ARENA_ALIGNMENT;
    } else if (!allocate_buffer(call, sizes, rank)) {
      return false;
    }
  }
  if (arena_bytes && !allocate_buffer(call, &arena_bytes, 1)) return false;
  for (Py_ssize_t buffer = 0; buffer < arena; buffer++)
    if (!call->tensors[buffer]) call->addresses[buffer] += call->addresses[arena];
  return true;
}

// Launching

// An empty tensor has no address, and TMA faults on a map without one even if it reads nothing. So its map borrows an
// address from torch's allocator. That memory stays mapped until the stream's work is done, whoever has it next.
static int64_t address_to_map(Call *call, int64_t buffer) {
  if (call->addresses[buffer]) return (int64_t)call->addresses[buffer];
  PyObject *dtype = PyTuple_GET_ITEM(call->launcher->dtypes, buffer);
  PyObject *spare = PyObject_CallFunction(call->launcher->allocate, "(i)(i)O", 1, 1, dtype);
  int64_t address = spare ? take_integer(PyObject_CallMethodNoArgs(spare, names.data_ptr)) : -1;
  Py_XDECREF(spare);
  return address;
}

static bool read_tensor_map(Call *call, TensorMap *map) {
  int64_t address = address_to_map(call, read_word(call));
  if (address == -1) return false;
  MapShape shape = {.address = (uint64_t)address};
  shape.element_bytes = (uint32_t)read_word(call);
  shape.swizzle_bytes = (uint32_t)read_word(call);
  shape.rank = (uint32_t)read_word(call);
  for (uint32_t axis = 0; axis < shape.rank; axis++) shape.sizes[axis] = (uint64_t)read_slot(call);
  for (uint32_t axis = 1; axis < shape.rank; axis++) shape.strides[axis - 1] = (uint64_t)read_slot(call);
  for (uint32_t axis = 0; axis < shape.rank; axis++) shape.box[axis] = (uint32_t)read_word(call);
  return device_encode(call->launcher->device, &shape, map);
}

static bool read_parameter(Call *call, Parameter *parameter) {
  switch (read_word(call)) {
    case POINTER:
      parameter->pointer = call->addresses[read_word(call)];
      return true;
    case INTEGER:
      parameter->integer = (int32_t)read_slot(call);  // The plan's steps have checked that it fits.
      return true;
    case TURN:
      parameter->integer = call->turn;
      return true;
    default:
      return read_tensor_map(call, &parameter->map);
  }
}

static bool launch_kernel(Call *call, void *stream) {
  Launch launch = {.kernel = (void *)read_word(call)};
  launch.waits = read_word(call);
  launch.blocks = (unsigned)read_slot(call);
  launch.threads = (unsigned)read_word(call);
  launch.shared_bytes = (unsigned)read_word(call);
  int64_t length = read_word(call);
  const int64_t *end = call->next + length;
  if (launch.blocks == 0) {
    call->next = end;
    return true;
  }
  Parameter parameters[call->most_parameters + 1];
  void *pointers[call->most_parameters + 1];
  for (int number = 0; call->next < end; number++) {
    pointers[number] = &parameters[number];
    if (!read_parameter(call, &parameters[number])) return false;
  }
  return device_launch(call->launcher->device, &launch, stream, pointers);
}

static bool launch_loop(Call *call, void *stream) {
  call->next++;  // LOOP
  int64_t turns = read_slot(call), length = read_word(call);
  const int64_t *body = call->next, *end = body + length;
  for (call->turn = 0; call->turn < turns; call->turn++)
    for (call->next = body; call->next < end;)
      if (!launch_kernel(call, stream)) return false;
  call->next = end;
  return true;
}

static bool launch_kernels(Call *call) {
  const Device *device = call->launcher->device;
  int64_t stream = take_integer(PyObject_CallFunction(call->launcher->current_stream, "i", device->index));
  bool pushed;
  if (stream == -1 || !device_enter(device, &pushed)) return false;
  bool launched = true;
  for (int64_t count = read_word(call); launched && count > 0; count--)
    launched = (*call->next == LOOP ? launch_loop : launch_kernel)(call, (void *)stream);
  device_leave(device, pushed);
  return launched;
}

// Returning

static PyObject *read_result(Call *call) {
  PyObject *tensor = call->tensors[read_word(call)];
  int64_t rank = read_word(call);
  if (rank == NONE) return Py_NewRef(tensor);
  int64_t sizes[rank + 1];
  read_shape(call, rank, sizes);
  PyObject *shape = tuple_of(sizes, rank);
  PyObject *view = shape ? PyObject_CallMethodOneArg(tensor, names.view, shape) : NULL;
  Py_XDECREF(shape);
  return view;
}

static PyObject *read_results(Call *call) {
  int64_t count = read_word(call);
  if (count == 1) return read_result(call);
  PyObject *results = PyTuple_New(count);
  for (int64_t number = 0; results && number < count; number++) {
    PyObject *result = read_result(call);
    if (result)
      PyTuple_SET_ITEM(results, number, result);
    else
      Py_CLEAR(results);
  }
  return results;
}

PyObject *issue(Call *call) {
  return allocate_buffers(call) && launch_kernels(call) ? read_results(call) : NULL;
}
