// The little of DLPack 1's C exchange interface that reading a tensor needs.
#pragma once

#include <stdint.h>

enum { DLPACK_MAJOR_VERSION = 1, DLPACK_CPU = 1, DLPACK_CUDA = 2 };

typedef struct {
  void* data;
  int32_t device_type, device_id;
  int32_t ndim;
  uint32_t dtype;
  int64_t* shape;
  int64_t* strides;
  uint64_t byte_offset;
} DLTensor;

// What the capsule in a type's `__dlpack_c_exchange_api__` points to.
typedef struct {
  uint32_t major_version, minor_version;
  void* older_table;
  void* allocate;
  void* export_managed;
  void* import_managed;
  int (*view)(void* tensor, DLTensor* out);  // 0, or else an exception is set. A library may leave it null.
  void* current_stream;
} DLPackExchangeAPI;
