// A plan whose kernels are loaded. Running one touches no Python object and needs no GIL, so any thread may do it.
#pragma once

#include <Python.h>

#include "cuda_abi.h"

enum { MAX_ATTRIBUTES = 4, MAP_RANK = 4 };

typedef struct {
  unsigned char bytes[16];  // from the first on, as many as its type has
} Scalar;

// Each hole has a place in its launch's parameter block, which a run fills in.
typedef struct {
  uint32_t place, buffer;
  int64_t offset;
} PointerHole;

typedef struct {
  uint32_t place, number, size;
} ScalarHole;

typedef struct {
  PointerHole at;
  cuuint32_t type, interleave, swizzle, promotion, fill;
  cuuint64_t sizes[MAP_RANK], strides[MAP_RANK - 1];
  cuuint32_t box[MAP_RANK];
  uint64_t address;  // that the map in the block has, or 0 until it is first encoded
} MapHole;

typedef struct {
  CUfunction function;
  CUlaunchConfig config;
  CUlaunchAttribute attributes[MAX_ATTRIBUTES];
  char* memory;
  char* block;  // inside `memory`, aligned for tensor maps
  size_t block_bytes;
  PointerHole* pointers;
  ScalarHole* scalars;
  MapHole* maps;
  size_t pointer_count, scalar_count, map_count;
} Launch;

typedef struct {
  Driver driver;
  CUdevice device;
  CUcontext context;  // the device's primary one
  Launch* launches;
  size_t launch_count;
  size_t buffer_count, scalar_count;  // that a run must supply
  PyThread_type_lock lock;            // runs share the parameter blocks
} Plan;

typedef enum { SUCCEEDED, NO_CONTEXT, NO_ADDRESS, MAP_REFUSED, LAUNCH_REFUSED } Fault;

typedef struct {
  Fault fault;
  CUresult status;
  size_t launch, map;  // where it stopped
} Outcome;

// Puts the plan's kernels on the stream, and leaves the thread's context as it was.
Outcome plan_run(Plan* plan, const uint64_t* addresses, const Scalar* scalars, CUstream stream);

// Also for a plan that is zeroed, or partly filled.
void plan_release(Plan* plan);
