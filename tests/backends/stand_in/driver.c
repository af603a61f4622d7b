// A stand-in for libcuda.so.1, with two H100s whose memory is the host's. It runs no kernel: each launch goes to a
// hook. It knows nothing of the launch structs, which the hook reads through cuda-bindings.
#include <pthread.h>
#include <stdint.h>
#include <stdlib.h>
#include <string.h>

enum { INVALID_VALUE = 1, NOT_INITIALIZED = 3, INVALID_CONTEXT = 201 };
enum { DEVICES = 2, CONTEXTS_OF_A_DEVICE = 0x100, MAX_DEPTH = 8 };

// The tests set and read these.
int (*launch_hook)(const void* config, void* function, void** parameters, void** extra);
int driver_version = 13000, map_status, push_status, encodings, replacements;

static int is_forked;
static _Thread_local uintptr_t contexts[MAX_DEPTH];  // a stack. Device d's primary context is 0x100 * (d + 1).
static _Thread_local int depth;

#define UNLESS_FORKED if (is_forked) return NOT_INITIALIZED

static void note_fork(void) { is_forked = 1; }

int cuInit(unsigned flags) { return pthread_atfork(NULL, NULL, note_fork); }
int cuDriverGetVersion(int* version) { return *version = driver_version, 0; }
int cuDeviceGetCount(int* count) { return *count = DEVICES, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int room, int device) { return strncpy(name, "a stand-in", room), 0; }

int cuDeviceGetAttribute(int* value, int attribute, int device) {
  enum { SMS = 16, MAJOR = 75, MINOR = 76, SHARED_BYTES = 97 };
  enum { CLOCK = 13, MEMORY_CLOCK = 36, BUS_WIDTH = 37, L2_BYTES = 38 };
  static const int h100[256] = {[SMS] = 132,       [MAJOR] = 9,        [SHARED_BYTES] = 232448, [L2_BYTES] = 50 << 20,
                                [CLOCK] = 1980000, [BUS_WIDTH] = 5120, [MEMORY_CLOCK] = 2619000};
  *value = h100[attribute];
  return *value || attribute == MINOR ? 0 : INVALID_VALUE;
}

int cuDevicePrimaryCtxRetain(uintptr_t* context, int device) {
  return *context = CONTEXTS_OF_A_DEVICE * (device + 1), 0;
}

int cuCtxGetCurrent(uintptr_t* context) {
  UNLESS_FORKED;
  return *context = depth ? contexts[depth - 1] : 0, 0;
}

int cuCtxGetDevice(int* device) {
  UNLESS_FORKED;
  if (!depth) return INVALID_CONTEXT;
  return *device = contexts[depth - 1] / CONTEXTS_OF_A_DEVICE - 1, 0;
}

int cuCtxPushCurrent(uintptr_t context) {
  UNLESS_FORKED;
  if (push_status || depth == MAX_DEPTH) return push_status ? push_status : INVALID_VALUE;
  return contexts[depth++] = context, 0;
}

int cuCtxPopCurrent(uintptr_t* context) { return depth ? *context = contexts[--depth], 0 : INVALID_CONTEXT; }

int cuLibraryLoadData(uintptr_t* library) {
  static _Atomic uintptr_t loaded;
  return *library = 0x10000 + 0x10 * loaded++, 0;
}

int cuLibraryGetKernel(uintptr_t* kernel, uintptr_t library, const char* name) { return *kernel = library + 1, 0; }
int cuKernelGetFunction(uintptr_t* function, uintptr_t kernel) { return *function = kernel + 1, 0; }
int cuKernelSetAttribute(void) { return 0; }
int cuStreamSynchronize(void* stream) { return 0; }
int cuMemAlloc(void** address, size_t size) { return posix_memalign(address, 256, size); }
int cuMemFree(void* address) { return free(address), 0; }
int cuMemcpyHtoD(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuMemcpyDtoH(void* to, const void* from, size_t size) { return memcpy(to, from, size), 0; }
int cuThreadExchangeStreamCaptureMode(int* mode) { return 0; }

// The second device's addresses are those with bit 47 set, which no host's have.
int cuPointerGetAttribute(int* value, int attribute, uint64_t address) {
  enum { DEVICE_ORDINAL = 9 };
  return attribute == DEVICE_ORDINAL ? *value = address >> 47, 0 : INVALID_VALUE;
}

// A map is just the arguments that made it.
typedef struct {
  void* address;
  uint64_t sizes[4], strides[3];
  uint32_t box[4], element_strides[4], type, rank, interleave, swizzle, promotion, fill;
} TensorMap;

static int check_map(const TensorMap* map, const void* address) {
  if (map_status || !depth) return map_status ? map_status : INVALID_CONTEXT;
  return (uintptr_t)map % 64 || !address || (uintptr_t)address % 16 ? INVALID_VALUE : 0;
}

int cuTensorMapEncodeTiled(TensorMap* map, uint32_t type, uint32_t rank, void* address, const uint64_t* sizes,
                           const uint64_t* strides, const uint32_t* box, const uint32_t* element_strides,
                           uint32_t interleave, uint32_t swizzle, uint32_t promotion, uint32_t fill) {
  int status = rank == 4 ? check_map(map, address) : INVALID_VALUE;
  if (status) return status;
  memset(map, 0, 128);
  *map = (TensorMap){address, {0}, {0}, {0}, {0}, type, rank, interleave, swizzle, promotion, fill};
  memcpy(map->sizes, sizes, sizeof map->sizes);
  memcpy(map->strides, strides, sizeof map->strides);
  memcpy(map->box, box, sizeof map->box);
  memcpy(map->element_strides, element_strides, sizeof map->element_strides);
  return ++encodings, 0;
}

int cuTensorMapReplaceAddress(TensorMap* map, void* address) {
  int status = map->rank == 4 ? check_map(map, address) : INVALID_VALUE;
  if (status) return status;
  return map->address = address, ++replacements, 0;
}

int cuLaunchKernelEx(const void* config, void* function, void** parameters, void** extra) {
  if (!depth) return INVALID_CONTEXT;
  return launch_hook ? launch_hook(config, function, parameters, extra) : 0;
}

int cuGetProcAddress_v2(const char* name, void** function, int version, uint64_t flags, int* found) {
#define ENTRY(function) {#function, function}
  static const struct {
    const char* name;
    void* function;
  } entries[] = {
      ENTRY(cuInit), ENTRY(cuDriverGetVersion), ENTRY(cuDeviceGetCount), ENTRY(cuDeviceGet), ENTRY(cuDeviceGetName),
      ENTRY(cuDeviceGetAttribute), ENTRY(cuDevicePrimaryCtxRetain), ENTRY(cuCtxGetCurrent), ENTRY(cuCtxGetDevice),
      ENTRY(cuCtxPushCurrent), ENTRY(cuCtxPopCurrent), ENTRY(cuLibraryLoadData), ENTRY(cuLibraryGetKernel),
      ENTRY(cuKernelGetFunction), ENTRY(cuKernelSetAttribute), ENTRY(cuStreamSynchronize), ENTRY(cuMemAlloc),
      ENTRY(cuMemFree), ENTRY(cuMemcpyHtoD), ENTRY(cuMemcpyDtoH), ENTRY(cuThreadExchangeStreamCaptureMode),
      ENTRY(cuTensorMapEncodeTiled), ENTRY(cuTensorMapReplaceAddress), ENTRY(cuLaunchKernelEx),
      ENTRY(cuPointerGetAttribute), {"cuGetProcAddress", cuGetProcAddress_v2},
  };
  *function = NULL;
  for (size_t i = 0; i < sizeof entries / sizeof *entries; ++i) {
    if (!strcmp(name, entries[i].name)) *function = entries[i].function;
  }
  if (found) *found = !*function;
  return 0;
}
