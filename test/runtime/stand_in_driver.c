// Stands in for the CUDA driver. It holds its caller to the driver's documented rules, and shows each launch to the
// test. NVIDIA's own header supplies the signatures, the versioned names and the constants.

#include <cuda.h>
#include <stdint.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

struct CUctx_st { int device, destroyed; };
struct CUlib_st { char *text; };
struct CUkern_st { char name[64]; unsigned most_shared[2]; };

// What an "encoded" tensor map holds.
typedef struct {
  uint64_t address, sizes[5], strides[4];
  uint32_t box[5], rank, element_bytes, swizzle_bytes;
} Map;

int (*observer)(const char *name, unsigned blocks, unsigned threads, unsigned shared, void *stream, void **parameters);
int libraries_loaded, refuse_ptx, driver_version, early_launches;
CUcontext launch_context;  // the one that was current at the last launch

static struct CUctx_st contexts[2] = {{.device = 0}, {.device = 1}};
static _Thread_local CUcontext stack[8];
static _Thread_local int depth;

int context_depth(void) { return depth; }
static CUcontext current(void) { return depth ? stack[depth - 1] : NULL; }

CUcontext create_green_context(int device) {
  CUcontext context = calloc(1, sizeof *context);
  context->device = device;
  return context;
}

void destroy_green_context(CUcontext context) { context->destroyed = 1; }

CUresult cuGetErrorString(CUresult error, const char **text) {
  *text = error == CUDA_ERROR_INVALID_PTX ? "a PTX JIT compilation failed"
        : error == CUDA_ERROR_INVALID_VALUE ? "invalid argument" : NULL;
  return *text ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuDriverGetVersion(int *version) { *version = driver_version; return CUDA_SUCCESS; }

CUresult cuDeviceGet(CUdevice *device, int index) {
  *device = 100 + index;  // A handle is not an index.
  return index < 2 ? CUDA_SUCCESS : CUDA_ERROR_INVALID_DEVICE;
}

CUresult cuDevicePrimaryCtxRetain(CUcontext *context, CUdevice device) {
  if (device < 100) return CUDA_ERROR_INVALID_DEVICE;
  *context = &contexts[device - 100];
  return CUDA_SUCCESS;
}

CUresult cuCtxGetCurrent(CUcontext *context) { *context = current(); return CUDA_SUCCESS; }
CUresult cuCtxPushCurrent(CUcontext context) { stack[depth++] = context; return CUDA_SUCCESS; }
CUresult cuCtxPopCurrent(CUcontext *context) { *context = stack[--depth]; return CUDA_SUCCESS; }

CUresult cuCtxGetDevice(CUdevice *device) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  *device = 100 + current()->device;
  return current()->destroyed ? CUDA_ERROR_CONTEXT_IS_DESTROYED : CUDA_SUCCESS;
}

// It gives no module, since one would serve a single context.
CUresult cuModuleLoadDataEx(CUmodule *module, const void *image, unsigned count, CUjit_option *options, void **values) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (!refuse_ptx) return CUDA_ERROR_NOT_SUPPORTED;
  char *log = NULL;
  size_t size = 0;
  for (unsigned i = 0; i < count; i++) {
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER) log = values[i];
    if (options[i] == CU_JIT_ERROR_LOG_BUFFER_SIZE_BYTES) size = (size_t)values[i];
  }
  snprintf(log, size, "line 1: the assembler's complaint");
  return CUDA_ERROR_INVALID_PTX;
}

CUresult cuLibraryLoadData(CUlibrary *library, const void *image, CUjit_option *jit_options, void **jit_values,
                           unsigned jit_count, CUlibraryOption *options, void **values, unsigned count) {
  if (jit_count || count) return CUDA_ERROR_INVALID_VALUE;
  *library = malloc(sizeof **library);
  (*library)->text = strdup(image);
  return CUDA_SUCCESS;
}

CUresult cuLibraryGetKernel(CUkernel *kernel, CUlibrary library, const char *name) {
  char entry[80];
  snprintf(entry, sizeof entry, ".entry %s(", name);
  if (!strstr(library->text, entry)) return CUDA_ERROR_NOT_FOUND;
  *kernel = calloc(1, sizeof **kernel);
  snprintf((*kernel)->name, sizeof (*kernel)->name, "%s", name);
  (*kernel)->most_shared[0] = (*kernel)->most_shared[1] = 48 * 1024;
  return CUDA_SUCCESS;
}

// Loading is lazy, so bad PTX shows only here.
CUresult cuKernelGetFunction(CUfunction *function, CUkernel kernel) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  if (refuse_ptx) return CUDA_ERROR_INVALID_PTX;
  libraries_loaded++;
  *function = NULL;
  return CUDA_SUCCESS;
}

CUresult cuKernelSetAttribute(CUfunction_attribute attribute, int value, CUkernel kernel, CUdevice device) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_ERROR_INVALID_VALUE;
  if (device < 100) return CUDA_ERROR_INVALID_DEVICE;
  kernel->most_shared[device - 100] = value;
  return CUDA_SUCCESS;
}

CUresult cuTensorMapEncodeTiled(CUtensorMap *encoded, CUtensorMapDataType type, cuuint32_t rank, void *address,
                                const cuuint64_t *sizes, const cuuint64_t *strides, const cuuint32_t *box,
                                const cuuint32_t *element_strides, CUtensorMapInterleave interleave,
                                CUtensorMapSwizzle swizzle, CUtensorMapL2promotion promotion,
                                CUtensorMapFloatOOBfill fill) {
  if (!current()) return CUDA_ERROR_INVALID_CONTEXT;
  Map map = {.address = (uint64_t)address, .rank = rank};
  map.element_bytes = type == CU_TENSOR_MAP_DATA_TYPE_UINT16 ? 2 : type == CU_TENSOR_MAP_DATA_TYPE_UINT32 ? 4 : 0;
  map.swizzle_bytes = swizzle == CU_TENSOR_MAP_SWIZZLE_128B ? 128 : swizzle == CU_TENSOR_MAP_SWIZZLE_64B ? 64
                    : swizzle == CU_TENSOR_MAP_SWIZZLE_32B ? 32 : swizzle == CU_TENSOR_MAP_SWIZZLE_NONE ? 0 : 1;
  int valid = (uintptr_t)encoded % _Alignof(CUtensorMap) == 0 && map.address % 16 == 0 && rank >= 1 && rank <= 5 &&
              interleave == CU_TENSOR_MAP_INTERLEAVE_NONE && promotion == CU_TENSOR_MAP_L2_PROMOTION_L2_128B &&
              fill == CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE;
  for (unsigned axis = 0; valid && axis < rank; axis++) {
    map.sizes[axis] = sizes[axis];
    map.box[axis] = box[axis];
    if (axis) map.strides[axis - 1] = strides[axis - 1];
    valid = sizes[axis] > 0 && element_strides[axis] == 1 && (!axis || strides[axis - 1] % 16 == 0);
  }
  memcpy(encoded, &map, sizeof map);
  return valid ? CUDA_SUCCESS : CUDA_ERROR_INVALID_VALUE;
}

CUresult cuLaunchKernel(CUfunction function, unsigned grid_x, unsigned grid_y, unsigned grid_z, unsigned block_x,
                        unsigned block_y, unsigned block_z, unsigned shared, CUstream stream, void **parameters,
                        void **extra) {
  CUkernel kernel = (CUkernel)function;
  if (!kernel) return CUDA_ERROR_INVALID_HANDLE;
  if (!(launch_context = current())) return CUDA_ERROR_INVALID_CONTEXT;
  int flat = grid_y == 1 && grid_z == 1 && block_y == 1 && block_z == 1;
  if (!grid_x || !flat || extra || shared > kernel->most_shared[current()->device]) return CUDA_ERROR_INVALID_VALUE;
  return observer ? observer(kernel->name, grid_x, block_x, shared, stream, parameters) : CUDA_SUCCESS;
}

CUresult cuLaunchKernelEx(const CUlaunchConfig *config, CUfunction function, void **parameters, void **extra) {
  for (unsigned i = 0; i < config->numAttrs; i++) {
    CUlaunchAttribute attribute = config->attrs[i];
    if (attribute.id != CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION) return CUDA_ERROR_INVALID_VALUE;
    early_launches += attribute.value.programmaticStreamSerializationAllowed == 1;
  }
  return cuLaunchKernel(function, config->gridDimX, config->gridDimY, config->gridDimZ, config->blockDimX,
                        config->blockDimY, config->blockDimZ, config->sharedMemBytes, config->hStream, parameters, extra);
}
