// The little of XLA's FFI that a handler needs, as versions 0.1 to 0.4 have it. Later ones only append to these structs.
#pragma once

#include <stddef.h>
#include <stdint.h>

enum { XLA_MAJOR_VERSION = 0, XLA_OLDEST_MINOR_VERSION = 1 };
enum { XLA_METADATA_QUERY = 1, XLA_BUFFER = 1, XLA_STRING = 4, XLA_COMMAND_BUFFER_COMPATIBLE = 1 };
enum { XLA_INVALID_ARGUMENT = 3, XLA_RESOURCE_EXHAUSTED = 8, XLA_FAILED_PRECONDITION = 9 };
enum { XLA_MAX_ALIGNMENT = 16 };  // that its allocator can be asked for

typedef struct XlaError XlaError;  // NULL is success
typedef struct XlaContext XlaContext;
typedef struct XlaFrame XlaFrame;
typedef XlaError* XlaHandler(XlaFrame*);

typedef struct XlaExtension {
  size_t struct_size;
  int type;
  struct XlaExtension* next;
} XlaExtension;

// Nearly every struct starts so.
typedef struct {
  size_t struct_size;
  XlaExtension* extensions;
} XlaHead;

typedef struct {
  const char* start;
  size_t size;
} XlaString;

typedef struct {
  XlaHead head;
  int major, minor;
} XlaVersion;

typedef struct {
  size_t struct_size;
  XlaVersion version;
  uint32_t traits;
} XlaMetadata;

typedef struct {
  XlaExtension extension;
  XlaMetadata* answer;
} XlaMetadataQuery;

typedef struct {
  XlaHead head;
  int type;
  void* data;
  int64_t rank;
  int64_t* sizes;
} XlaBuffer;

typedef struct {
  XlaHead head;
  int64_t count;
  int* kinds;
  XlaBuffer** buffers;
} XlaBuffers;

typedef struct {
  XlaHead head;
  int64_t count;
  int* kinds;
  XlaString** names;
  void** values;
} XlaAttributes;

// Each function of XLA's takes one struct, and writes its answer to the last field.
typedef struct {
  XlaHead head;
  const char* message;
  int code;
} XlaNewError;

typedef struct {
  XlaHead head;
  XlaError* error;
  const char* message;
  int code;  // from 0.4 on
} XlaReadError;

typedef struct {
  XlaHead head;
  XlaError* error;
} XlaFreeError;

typedef struct {
  XlaHead head;
  XlaString name, platform;
  XlaHandler *instantiate, *prepare, *initialize, *execute;
  void* zeros[8];  // further stages, whose number varies with the version, and then the traits
} XlaRegister;

typedef struct {
  XlaHead head;
  XlaContext* context;
  void* stream;
} XlaGetStream;

typedef struct {
  XlaHead head;
  XlaContext* context;
  int32_t ordinal;
} XlaGetDevice;

typedef struct {
  XlaHead head;
  XlaContext* context;
  size_t size, alignment;
  void* data;
} XlaAllocate;

typedef struct {
  XlaHead head;
  XlaContext* context;
  size_t size;
  void* data;
} XlaFree;

typedef struct {
  XlaHead head;
  XlaVersion version;
  const void* internal;
  XlaError* (*new_error)(XlaNewError*);
  void (*read_error)(XlaReadError*);
  void (*free_error)(XlaFreeError*);
  XlaError* (*register_handler)(XlaRegister*);
  XlaError* (*get_stream)(XlaGetStream*);
  void* for_types_and_state[4];
  XlaError* (*allocate)(XlaAllocate*);
  XlaError* (*free)(XlaFree*);
  void* for_threads_and_futures[6];
  XlaError* (*get_device)(XlaGetDevice*);
} XlaApi;

struct XlaFrame {
  XlaHead head;
  const XlaApi* api;
  XlaContext* context;
  int stage;
  XlaBuffers operands, results;
  XlaAttributes attributes;
};

#define XLA_ARGUMENTS(Type, ...) ((Type){.head = {sizeof(Type), NULL}, __VA_ARGS__})
