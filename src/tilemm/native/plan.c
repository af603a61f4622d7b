#include "plan.h"

#include <stdlib.h>
#include <string.h>

static uint64_t address_of(const PointerHole* hole, const uint64_t* addresses) {
  return addresses[hole->buffer] + (uint64_t)hole->offset;
}

// A map is encoded once. After that only its address changes.
static CUresult point_map(const Driver* driver, char* block, MapHole* hole, uint64_t address) {
  static const cuuint32_t element_strides[MAP_RANK] = {1, 1, 1, 1};
  if (address == hole->address) return 0;
  CUtensorMap* map = (CUtensorMap*)(block + hole->at.place);
  void* pointer = (void*)(uintptr_t)address;
  CUresult status = hole->address ? driver->cuTensorMapReplaceAddress(map, pointer)
                                  : driver->cuTensorMapEncodeTiled(map, hole->type, MAP_RANK, pointer, hole->sizes,
                                                                   hole->strides, hole->box, element_strides,
                                                                   hole->interleave, hole->swizzle, hole->promotion,
                                                                   hole->fill);
  hole->address = status ? 0 : address;  // a refusal can leave it half written
  return status;
}

static Outcome start(Plan* plan, size_t number, const uint64_t* addresses, const Scalar* scalars, CUstream stream) {
  Launch* launch = &plan->launches[number];
  for (size_t i = 0; i < launch->pointer_count; ++i) {
    uint64_t address = address_of(&launch->pointers[i], addresses);
    memcpy(launch->block + launch->pointers[i].place, &address, sizeof address);
  }
  for (size_t i = 0; i < launch->scalar_count; ++i) {
    const ScalarHole* hole = &launch->scalars[i];
    memcpy(launch->block + hole->place, scalars[hole->number].bytes, hole->size);
  }
  for (size_t i = 0; i < launch->map_count; ++i) {
    MapHole* hole = &launch->maps[i];
    if (!addresses[hole->at.buffer]) return (Outcome){NO_ADDRESS, 0, number, i};
    CUresult status = point_map(&plan->driver, launch->block, hole, address_of(&hole->at, addresses));
    if (status) return (Outcome){MAP_REFUSED, status, number, i};
  }
  launch->config.hStream = stream;
  void* parameters[] = {launch->block};
  CUresult status = plan->driver.cuLaunchKernelEx(&launch->config, launch->function, parameters, NULL);
  return (Outcome){status ? LAUNCH_REFUSED : SUCCEEDED, status, number, 0};
}

// Any context of the device will do, since the caller's streams may belong to it, as under a green context.
static int device_is_current(const Plan* plan) {
  CUcontext context;
  CUdevice device;
  if (!plan->driver.cuCtxGetCurrent(&context) && context == plan->context) return 1;
  return !plan->driver.cuCtxGetDevice(&device) && device == plan->device;
}

Outcome plan_run(Plan* plan, const uint64_t* addresses, const Scalar* scalars, CUstream stream) {
  Outcome outcome = {SUCCEEDED, 0, 0, 0};
  int enters = !device_is_current(plan);  // a worker thread can have no context, or another device's
  if (enters) {
    CUresult status = plan->driver.cuCtxPushCurrent(plan->context);
    if (status) return (Outcome){NO_CONTEXT, status, 0, 0};
  }
  PyThread_acquire_lock(plan->lock, WAIT_LOCK);
  for (size_t number = 0; number < plan->launch_count && outcome.fault == SUCCEEDED; ++number) {
    outcome = start(plan, number, addresses, scalars, stream);
  }
  PyThread_release_lock(plan->lock);
  if (enters) {
    CUcontext left;
    plan->driver.cuCtxPopCurrent(&left);
  }
  return outcome;
}

void plan_release(Plan* plan) {
  for (size_t number = 0; number < plan->launch_count; ++number) {
    Launch* launch = &plan->launches[number];
    free(launch->memory);
    free(launch->pointers);
    free(launch->scalars);
    free(launch->maps);
  }
  free(plan->launches);
  if (plan->lock) PyThread_free_lock(plan->lock);
}
