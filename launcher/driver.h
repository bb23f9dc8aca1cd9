// The few calls that trilith makes of the CUDA driver or the HIP runtime. The library is opened at run time, so that
// the package builds with no toolkit. A function that gives `false` has set a Python exception.
#pragma once

#define PY_SSIZE_T_CLEAN
#include <Python.h>
#include <stdbool.h>
#include <stdint.h>

enum { MAX_MAP_RANK = 5 };

// A CUtensorMap.
typedef struct {
  _Alignas(128) unsigned char opaque[128];
} TensorMap;

// The fields of plan.encode_tensor_map.
typedef struct {
  uint64_t address, sizes[MAX_MAP_RANK], strides[MAX_MAP_RANK];
  uint32_t rank, element_bytes, swizzle_bytes, box[MAX_MAP_RANK];
} MapShape;

// A CUlaunchAttribute whose value is an int.
typedef struct {
  int id;
  _Alignas(8) int value;
  char rest_of_value[60];
} LaunchAttribute;

// A CUlaunchConfig.
typedef struct {
  unsigned grid[3], block[3], shared_bytes;
  void *stream;
  LaunchAttribute *attributes;
  unsigned attribute_count;
} LaunchConfig;

// One launch. A kernel that `waits` for the grids ahead of it in its own code may start before they end.
typedef struct {
  void *kernel;
  bool waits;
  unsigned blocks, threads, shared_bytes;
} Launch;

// The entry points, each of which gives 0 or an error code. HIP has only the first four.
// A kernel is a CUkernel, which belongs to no context, or a hipFunction_t.
typedef struct {
  int (*load_module)(void **module, const void *image, unsigned count, int *options, void **values);
  int (*get_function)(void **function, void *module, const char *name);
  int (*launch)(void *kernel, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x, unsigned block_y,
                unsigned block_z, unsigned shared_bytes, void *stream, void **parameters, void **extra);
  const char *(*hip_error_text)(int error);
  int (*cuda_error_text)(int error, const char **text);
  int (*launch_with_attributes)(const LaunchConfig *config, void *kernel, void **parameters, void **extra);
  int (*get_version)(int *version);
  int (*get_device)(int *device, int index);
  int (*retain_context)(void **context, int device);
  int (*get_context)(void **context);
  int (*get_context_device)(int *device);
  int (*push_context)(void *context);
  int (*pop_context)(void **context);
  int (*load_library)(void **library, const void *image, int *jit_options, void **jit_values, unsigned jit_count,
                      int *options, void **values, unsigned count);
  int (*get_kernel)(void **kernel, void *library, const char *name);
  int (*load_in_context)(void **function, void *kernel);
  int (*set_attribute)(int attribute, int value, void *kernel, int device);
  int (*encode_tiled)(TensorMap *map, int type, uint32_t rank, void *address, const uint64_t *sizes,
                      const uint64_t *strides, const uint32_t *box, const uint32_t *element_strides, int interleave,
                      int swizzle, int promotion, int fill);
} Calls;

// One GPU.
typedef struct {
  PyObject ob_base;
  Calls calls;
  int index;
  int handle;     // a CUdevice
  int version;    // of CUDA's driver; 0 for HIP
  void *primary;  // CUDA's primary context; NULL for HIP
} Device;

extern PyTypeObject DeviceType;

// Sees that one of the device's contexts is current on this thread. `device_leave` takes back what `pushed` is set to.
bool device_enter(const Device *device, bool *pushed);
void device_leave(const Device *device, bool pushed);

bool device_encode(const Device *device, const MapShape *shape, TensorMap *map);
bool device_launch(const Device *device, const Launch *launch, void *stream, void **parameters);
