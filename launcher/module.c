// The module `_launcher`, whose `Launcher` issues a whole plan in one call.
//
// A launcher takes only calls that are in perfect order. To any other it answers None, before it has allocated or
// launched anything, and _runtime/program.py then explains the fault or mends it. So each message is written once.

#include "call.h"
#include "formulas.h"

Names names;

// The Python type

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
