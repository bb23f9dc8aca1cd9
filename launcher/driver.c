#include "driver.h"

#include <dlfcn.h>

// From cuda.h.
enum {
  JIT_ERROR_LOG_BUFFER = 5,
  JIT_ERROR_LOG_BUFFER_SIZE_BYTES = 6,
  FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES = 8,
  LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION = 6,
  TENSOR_MAP_INTERLEAVE_NONE = 0,
  TENSOR_MAP_L2_PROMOTION_L2_128B = 2,
  TENSOR_MAP_FLOAT_OOB_FILL_NONE = 0,  // which fills with zeros
};
// CUDA 12.3, the first whose graphs have an edge for a kernel that starts early.
enum { EARLY_START_VERSION = 12030 };
// CUtensorMapDataType's unsigned integers by their bytes, since a copy only moves bits; CUtensorMapSwizzle by its bytes.
static const int MAP_TYPES[] = {[1] = 0, [2] = 1, [4] = 2, [8] = 4};
static const int MAP_SWIZZLES[] = {[0] = 0, [32] = 1, [64] = 2, [128] = 3};

static const char *error_text(const Device *device, int error) {
  const char *text = NULL;
  if (device->calls.hip_error_text)
    text = device->calls.hip_error_text(error);
  else
    device->calls.cuda_error_text(error, &text);
  return text ? text : "unknown error";
}

static bool check(const Device *device, int error, const char *action) {
  if (error) PyErr_Format(PyExc_RuntimeError, "the driver could not %s: %s", action, error_text(device, error));
  return !error;
}

// Opening

static bool find(void *library, const char *name, void *entry) {
  void *address = dlsym(library, name);
  memcpy(entry, &address, sizeof address);
  if (!address) PyErr_Format(PyExc_RuntimeError, "the GPU driver has no %s: it may be too old", name);
  return address;
}

static bool open_hip(Device *device, void *library) {
  Calls *calls = &device->calls;
  return find(library, "hipModuleLoadDataEx", &calls->load_module) &&
         find(library, "hipModuleGetFunction", &calls->get_function) &&
         find(library, "hipModuleLaunchKernel", &calls->launch) &&
         find(library, "hipGetErrorString", &calls->hip_error_text);
}

// torch has initialised the driver by the time that a tensor is on the GPU.
static bool open_cuda(Device *device, void *library) {
  Calls *calls = &device->calls;
  return find(library, "cuModuleLoadDataEx", &calls->load_module) &&
         find(library, "cuLibraryLoadData", &calls->load_library) &&
         find(library, "cuLibraryGetKernel", &calls->get_kernel) &&
         find(library, "cuKernelGetFunction", &calls->load_in_context) &&
         find(library, "cuKernelSetAttribute", &calls->set_attribute) &&
         find(library, "cuLaunchKernel", &calls->launch) &&
         find(library, "cuLaunchKernelEx", &calls->launch_with_attributes) &&
         find(library, "cuDriverGetVersion", &calls->get_version) &&
         find(library, "cuGetErrorString", &calls->cuda_error_text) &&
         find(library, "cuDeviceGet", &calls->get_device) &&
         find(library, "cuDevicePrimaryCtxRetain", &calls->retain_context) &&
         find(library, "cuCtxGetCurrent", &calls->get_context) &&
         find(library, "cuCtxGetDevice", &calls->get_context_device) &&
         find(library, "cuCtxPushCurrent_v2", &calls->push_context) &&
         find(library, "cuCtxPopCurrent_v2", &calls->pop_context) &&
         find(library, "cuTensorMapEncodeTiled", &calls->encode_tiled) &&
         check(device, calls->get_version(&device->version), "give its version") &&
         check(device, calls->get_device(&device->handle, device->index), "find the device") &&
         check(device, calls->retain_context(&device->primary, device->handle), "open the device's context");
}

static PyObject *device_new(PyTypeObject *type, PyObject *arguments, PyObject *Py_UNUSED(keywords)) {
  const char *path;
  int is_hip, index;
  if (!PyArg_ParseTuple(arguments, "spi", &path, &is_hip, &index)) return NULL;
  void *library = dlopen(path, RTLD_NOW | RTLD_LOCAL);  // Never closed, like the kernels loaded through it.
  if (!library) return PyErr_Format(PyExc_RuntimeError, "cannot open the GPU driver: %s", dlerror());
  Device *device = (Device *)type->tp_alloc(type, 0);
  if (!device) return NULL;
  device->index = index;
  if (!(is_hip ? open_hip : open_cuda)(device, library)) Py_CLEAR(device);
  return (PyObject *)device;
}

// Calls

// The null stream, which is torch's default, means that of the current context. So a context of this device, such as a
// green one, must stay current. A thread on which torch has only reused cached memory has none yet.
bool device_enter(const Device *device, bool *pushed) {
  const Calls *calls = &device->calls;
  void *current = NULL;
  *pushed = false;
  if (!device->primary) return true;
  if (!check(device, calls->get_context(&current), "find the current context")) return false;
  if (current == device->primary) return true;
  if (current) {
    int owner;
    if (!check(device, calls->get_context_device(&owner), "find the current context's device")) return false;
    if (owner == device->handle) return true;
  }
  *pushed = check(device, calls->push_context(device->primary), "enter the device's context");
  return *pushed;
}

void device_leave(const Device *device, bool pushed) {
  void *popped;
  if (pushed) device->calls.pop_context(&popped);
}

// A kernel to load, and what came of it.
typedef struct {
  const char *image, *name;
  int shared_bytes;
  void *kernel;
  char log[2048];
} Loading;

static int load_hip(const Device *device, Loading *loading) {
  void *module;
  int error = device->calls.load_module(&module, loading->image, 0, NULL, NULL);
  return error ? error : device->calls.get_function(&loading->kernel, module, loading->name);
}

// A library is assembled whenever a context first needs it, so it cannot be lent a log. A module is assembled at once.
static void log_assembly(const Device *device, Loading *loading) {
  int options[] = {JIT_ERROR_LOG_BUFFER, JIT_ERROR_LOG_BUFFER_SIZE_BYTES};
  void *module, *values[] = {loading->log, (void *)(sizeof loading->log - 1)};
  device->calls.load_module(&module, loading->image, 2, options, values);
}

// A library's kernel runs in the context of the stream that it is launched on, and outlives any context.
static int load_cuda(const Device *device, Loading *loading) {
  const Calls *calls = &device->calls;
  void *library, *function;
  int error = calls->load_library(&library, loading->image, NULL, NULL, 0, NULL, NULL, 0);
  if (!error) error = calls->get_kernel(&loading->kernel, library, loading->name);
  if (!error) error = calls->load_in_context(&function, loading->kernel);  // Or else the first launch would.
  if (error) {
    log_assembly(device, loading);
    return error;
  }
  // Without this, a launch may ask for 48 KB at most.
  return calls->set_attribute(FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES, loading->shared_bytes, loading->kernel,
                              device->handle);
}

static PyObject *device_load(PyObject *self, PyObject *arguments) {
  const Device *device = (Device *)self;
  Loading loading = {0};
  PyObject *image;
  bool pushed;
  if (!PyArg_ParseTuple(arguments, "Ssi", &image, &loading.name, &loading.shared_bytes)) return NULL;
  loading.image = PyBytes_AS_STRING(image);  // A zero follows it, which is how the driver finds the end of PTX.

  if (!device_enter(device, &pushed)) return NULL;
  PyThreadState *thread = PyEval_SaveThread();  // Assembling PTX takes seconds.
  int error = (device->primary ? load_cuda : load_hip)(device, &loading);
  PyEval_RestoreThread(thread);
  device_leave(device, pushed);
  if (!error) return PyLong_FromVoidPtr(loading.kernel);
  return PyErr_Format(PyExc_RuntimeError, "the driver could not load the kernel %s: %s%s%s", loading.name,
                      error_text(device, error), *loading.log ? "\n" : "", loading.log);
}

bool device_encode(const Device *device, const MapShape *shape, TensorMap *map) {
  static const uint32_t element_strides[MAX_MAP_RANK] = {1, 1, 1, 1, 1};
  int error = device->calls.encode_tiled(map, MAP_TYPES[shape->element_bytes], shape->rank, (void *)shape->address,
                                         shape->sizes, shape->strides, shape->box, element_strides,
                                         TENSOR_MAP_INTERLEAVE_NONE, MAP_SWIZZLES[shape->swizzle_bytes],
                                         TENSOR_MAP_L2_PROMOTION_L2_128B, TENSOR_MAP_FLOAT_OOB_FILL_NONE);
  return check(device, error, "encode a tensor map");
}

static int launch_in_turn(const Calls *calls, const Launch *launch, void *stream, void **parameters) {
  return calls->launch(launch->kernel, launch->blocks, 1, 1, launch->threads, 1, 1, launch->shared_bytes, stream,
                       parameters, NULL);
}

static int launch_early(const Calls *calls, const Launch *launch, void *stream, void **parameters) {
  LaunchAttribute early = {.id = LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION, .value = 1};
  LaunchConfig config = {{launch->blocks, 1, 1}, {launch->threads, 1, 1}, launch->shared_bytes, stream, &early, 1};
  return calls->launch_with_attributes(&config, launch->kernel, parameters, NULL);
}

bool device_launch(const Device *device, const Launch *launch, void *stream, void **parameters) {
  bool early = launch->waits && device->version >= EARLY_START_VERSION;
  PyThreadState *thread = PyEval_SaveThread();  // A launch waits when the stream's queue is full.
  int error = (early ? launch_early : launch_in_turn)(&device->calls, launch, stream, parameters);
  PyEval_RestoreThread(thread);
  return check(device, error, "launch a kernel");
}

static PyMethodDef device_methods[] = {
    {"load", device_load, METH_VARARGS, "load(image, name, shared_bytes): the handle of a kernel."},
    {0},
};

PyTypeObject DeviceType = {
    PyVarObject_HEAD_INIT(NULL, 0)
    .tp_name = "trilith._runtime._launcher.Device",
    .tp_doc = "Device(library, is_hip, index): one GPU of a driver.",
    .tp_basicsize = sizeof(Device),
    .tp_flags = Py_TPFLAGS_DEFAULT,
    .tp_new = device_new,
    .tp_methods = device_methods,
};
