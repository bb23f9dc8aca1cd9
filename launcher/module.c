// The module `_launcher`, whose `Launcher` issues a whole plan in one call.
//
// A launcher takes only calls that are in perfect order. To any other it answers None, before it has allocated or
// launched anything, and _runtime/program.py then explains the fault or mends it. So each message is written once.
//
// The plan is a sequence of 64-bit words, which _runtime/gpu.py writes in the order in which a call needs them.

#include "driver.h"
#include "formulas.h"

enum { NONE = -1, STRIDED = -2, LOOP = -3, ALIGNMENT = 16, ARENA_ALIGNMENT = 512 };
enum { POINTER, INTEGER, TENSOR_MAP, TURN };

static struct {
  PyObject *device, *dtype, *shape, *is_contiguous, *stride, *data_ptr, *view;
} names;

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

// Two inputs are apart if the one ends before the other starts, or if they lie as the examples did.
typedef struct {
  int64_t first, second;
  int64_t first_bytes, second_bytes;
  int64_t distance;  // from the first example to the second
} Neighbours;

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

typedef union {
  uint64_t pointer;
  int32_t integer;
  TensorMap map;
} Parameter;

static int64_t read_word(Call *call) { return *call->next++; }
static int64_t read_slot(Call *call) { return call->slots[read_word(call)]; }

// Consumes the result of a Python call. A failure gives -1 and leaves its exception set.
static int64_t take_integer(PyObject *object) {
  if (!object) return -1;
  int64_t value = (int64_t)PyLong_AsUnsignedLongLongMask(object);
  Py_DECREF(object);
  return value;
}

static bool add_buffer(Call *call, PyObject *tensor) {
  int64_t address = take_integer(PyObject_CallMethodNoArgs(tensor, names.data_ptr));
  call->tensors[call->buffer_count] = Py_NewRef(tensor);
  call->addresses[call->buffer_count++] = (uint64_t)address;
  return address != -1;
}

// Deciding whether to take a call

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

static bool accept_inputs(Call *call, PyObject *inputs) {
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
static bool accept_like_examples(Call *call, PyObject *inputs, int64_t slot_count) {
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

static bool is_current(const Launcher *launcher) {
  return take_integer(PyObject_CallNoArgs(launcher->current_device)) == launcher->device->index;
}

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

// The Python type

static PyObject *issue(Call *call) {
  return allocate_buffers(call) && launch_kernels(call) ? read_results(call) : NULL;
}

static PyObject *specialize(Call *call) {
  const Launcher *general = call->launcher;
  Py_ssize_t count = call->buffer_count;
  Launcher *launcher = (Launcher *)PyObject_CallFunctionObjArgs(
      (PyObject *)Py_TYPE(general), general->device, general->torch_device, general->words, general->dtypes,
      general->allocate, general->current_device, general->current_stream, NULL);
  if (!launcher) return NULL;
  launcher->first_allocation = call->next;
  if ((launcher->known = PyMem_New(int64_t, call->slot_count + count))) {
    memcpy(launcher->known, call->slots, (size_t)call->slot_count * sizeof(int64_t));
    for (Py_ssize_t number = 0; number < count && !PyErr_Occurred(); number++) {
      int64_t address = take_integer(PyObject_CallMethodNoArgs(call->tensors[number], names.data_ptr));
      launcher->known[call->slot_count + number] = (int64_t)((uint64_t)address % ALIGNMENT);
    }
  } else {
    PyErr_NoMemory();
  }
  if (PyErr_Occurred()) Py_CLEAR(launcher);
  return (PyObject *)launcher;
}

// Gives what `action` does, or None if the launcher cannot take the inputs.
static PyObject *with_inputs(PyObject *self, PyObject *inputs, PyObject *(*action)(Call *)) {
  const Launcher *launcher = (Launcher *)self;
  Call call = {.launcher = launcher, .next = (const int64_t *)PyBytes_AS_STRING(launcher->words)};
  if (read_word(&call) != PyTuple_GET_SIZE(inputs)) Py_RETURN_NONE;
  int64_t slot_count = read_word(&call);
  call.most_parameters = read_word(&call);
  int64_t slots[slot_count];
  uint64_t addresses[PyTuple_GET_SIZE(launcher->dtypes) + 1];
  PyObject *tensors[PyTuple_GET_SIZE(launcher->dtypes) + 1];
  call.slots = slots;
  call.addresses = addresses;
  call.tensors = tensors;

  PyObject *results = NULL;
  bool fit = launcher->known ? accept_like_examples(&call, inputs, slot_count) : accept_inputs(&call, inputs);
  if (fit && is_current(launcher)) {
    results = action(&call);
  } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {
    PyErr_Clear();
    results = Py_NewRef(Py_None);
  }
  // The workspace goes back at once: torch's allocator reuses it only for later work on the same stream.
  while (call.buffer_count > 0) Py_XDECREF(tensors[--call.buffer_count]);
  return results;
}

static PyObject *launcher_call(PyObject *self, PyObject *inputs, PyObject *Py_UNUSED(keywords)) {
  return with_inputs(self, inputs, issue);
}

static PyObject *launcher_specialized(PyObject *self, PyObject *examples) {
  return with_inputs(self, examples, specialize);
}

static PyObject *launcher_keep_apart(PyObject *self, PyObject *arguments) {
  PyObject *neighbours;
  if (!PyArg_ParseTuple(arguments, "S", &neighbours)) return NULL;
  Py_XSETREF(((Launcher *)self)->neighbours, Py_NewRef(neighbours));
  Py_RETURN_NONE;
}

static PyObject *launcher_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  PyObject *device, *torch_device, *words, *dtypes, *allocate, *current_device, *current_stream;
  if (!PyArg_ParseTuple(arguments, "O!OSO!OOO", &DeviceType, &device, &torch_device, &words, &PyTuple_Type, &dtypes,
                        &allocate, &current_device, &current_stream))
    return NULL;
  Launcher *launcher = (Launcher *)type->tp_alloc(type, 0);
  if (!launcher) return NULL;
  launcher->device = (Device *)Py_NewRef(device);
  launcher->torch_device = Py_NewRef(torch_device);
  launcher->words = Py_NewRef(words);
  launcher->dtypes = Py_NewRef(dtypes);
  launcher->allocate = Py_NewRef(allocate);
  launcher->current_device = Py_NewRef(current_device);
  launcher->current_stream = Py_NewRef(current_stream);
  return (PyObject *)launcher;
}

static void launcher_free(PyObject *self) {
  Launcher *launcher = (Launcher *)self;
  Py_DECREF(launcher->device);
  Py_DECREF(launcher->torch_device);
  Py_DECREF(launcher->words);
  Py_DECREF(launcher->dtypes);
  Py_DECREF(launcher->allocate);
  Py_DECREF(launcher->current_device);
  Py_DECREF(launcher->current_stream);
  Py_XDECREF(launcher->neighbours);
  PyMem_Free(launcher->known);
  Py_TYPE(self)->tp_free(self);
}

static PyMethodDef launcher_methods[] = {
    {"specialized", launcher_specialized, METH_VARARGS,
     "specialized(*examples): a launcher that trusts its inputs to have their device, dtypes, shapes and strides."},
    {"keep_apart", launcher_keep_apart, METH_VARARGS,
     "keep_apart(neighbours): a specialized launcher then declines inputs that may share memory."},
    {0},
};

static PyTypeObject LauncherType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "trilith._runtime._launcher.Launcher",
    .tp_doc = "A plan on one device. Called with its inputs, it gives the results, or None if it cannot take them.",
    .tp_basicsize = sizeof(Launcher),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = launcher_new,
    .tp_dealloc = launcher_free,
    .tp_call = launcher_call,
    .tp_methods = launcher_methods,
};

// The module

static bool intern_names(void) {
#define INTERN(name) (names.name = PyUnicode_InternFromString(#name))
  return INTERN(device) && INTERN(dtype) && INTERN(shape) && INTERN(is_contiguous) && INTERN(stride) &&
         INTERN(data_ptr) && INTERN(view);
}

// OPERATIONS names the steps in the order of their codes.
static bool add_operations(PyObject *module) {
#define FORMAT(name) "s"
#define TEXT(name) , #name
  PyObject *operations = Py_BuildValue(FOR_EACH_OPERATION(FORMAT) FOR_EACH_OPERATION(TEXT));
  bool added = PyModule_AddObjectRef(module, "OPERATIONS", operations) == 0;
  Py_XDECREF(operations);
  return added;
}

PyMODINIT_FUNC PyInit__launcher(void) {
  static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "trilith._runtime._launcher", .m_size = -1};
  PyObject *module = PyModule_Create(&definition);
  if (module && !(intern_names() && add_operations(module) && PyModule_AddType(module, &DeviceType) == 0 &&
                  PyModule_AddType(module, &LauncherType) == 0))
    Py_CLEAR(module);
  return module;
}
