// A stand-in for XLA's GPU runtime, which calls a handler. It is built on XLA's own header, and not on tilemm's copy.
#define _GNU_SOURCE
#include <pthread.h>
#include <string.h>
#include <time.h>

#include "xla/ffi/api/c_api.h"

enum { MAX_BUFFERS = 16, PATIENCE_SECONDS = 20 };

typedef struct {
  int type;
  void* data;
  int64_t rank, sizes[8];
} Buffer;

// The tests set and read these.
char message[4096];
void *stream, *next_allocation, *freed;
size_t allocated_bytes, freed_bytes;
int ordinal, attribute_type = XLA_FFI_AttrType_STRING, operand_type = XLA_FFI_ArgType_BUFFER;

static char context;

static XLA_FFI_Error* fail(const char* text) { return (XLA_FFI_Error*)strncpy(message, text, sizeof message - 1); }

#define CHECK(Name) \
  if (args->struct_size < XLA_FFI_##Name##_Args_STRUCT_SIZE || (char*)args->ctx != &context) return fail("bad " #Name)

static XLA_FFI_Error* create_error(XLA_FFI_Error_Create_Args* args) {
  return fail(args->struct_size >= XLA_FFI_Error_Create_Args_STRUCT_SIZE && args->errc ? args->message : "bad error");
}

static XLA_FFI_Error* get_stream(XLA_FFI_Stream_Get_Args* args) {
  CHECK(Stream_Get);
  return args->stream = stream, NULL;
}

static XLA_FFI_Error* get_ordinal(XLA_FFI_DeviceOrdinal_Get_Args* args) {
  CHECK(DeviceOrdinal_Get);
  return args->device_ordinal = ordinal, NULL;
}

static XLA_FFI_Error* allocate(XLA_FFI_DeviceMemory_Allocate_Args* args) {
  CHECK(DeviceMemory_Allocate);
  if (args->alignment != 16) return fail("unsupported alignment");
  if (!next_allocation) return fail("out of memory");
  return allocated_bytes += args->size, args->data = next_allocation, NULL;
}

static XLA_FFI_Error* release(XLA_FFI_DeviceMemory_Free_Args* args) {
  CHECK(DeviceMemory_Free);
  return freed_bytes += args->size, freed = args->data, NULL;
}

static XLA_FFI_Api api = {
    .struct_size = XLA_FFI_Api_STRUCT_SIZE,
    .XLA_FFI_Error_Create = create_error,
    .XLA_FFI_Stream_Get = get_stream,
    .XLA_FFI_DeviceOrdinal_Get = get_ordinal,
    .XLA_FFI_DeviceMemory_Allocate = allocate,
    .XLA_FFI_DeviceMemory_Free = release,
};

// For an XLA of this version, the handler's version and whether a command buffer may hold it.
void query(XLA_FFI_Handler* handler, int major, int minor, int* answer) {
  XLA_FFI_Metadata metadata = {XLA_FFI_Metadata_STRUCT_SIZE};
  XLA_FFI_Metadata_Extension extension = {{.type = XLA_FFI_Extension_Metadata}, &metadata};
  XLA_FFI_Api versioned = {XLA_FFI_Api_STRUCT_SIZE, .api_version = {.major_version = major, .minor_version = minor}};
  handler(&(XLA_FFI_CallFrame){XLA_FFI_CallFrame_STRUCT_SIZE, &extension.extension_base, &versioned});
  answer[0] = metadata.api_version.major_version;
  answer[1] = metadata.api_version.minor_version;
  answer[2] = metadata.traits == XLA_FFI_HANDLER_TRAITS_COMMAND_BUFFER_COMPATIBLE;
}

typedef struct {
  XLA_FFI_Handler* handler;
  XLA_FFI_CallFrame frame;
} Job;

static void* work(void* job) { return ((Job*)job)->handler(&((Job*)job)->frame); }

// On a thread of its own, as XLA's are. Gives 0, or 1 with a message, or 2 if the handler is stuck.
int execute(XLA_FFI_Handler* handler, const char* text, size_t text_bytes, Buffer* given, int operands, int results) {
  XLA_FFI_Buffer buffers[MAX_BUFFERS];
  void* pointers[MAX_BUFFERS];
  XLA_FFI_ArgType operand_types[MAX_BUFFERS];
  XLA_FFI_RetType result_types[MAX_BUFFERS];
  for (int i = 0; i < operands + results; ++i) {
    Buffer* one = &given[i];
    buffers[i] = (XLA_FFI_Buffer){XLA_FFI_Buffer_STRUCT_SIZE, NULL, one->type, one->data, one->rank, one->sizes};
    pointers[i] = &buffers[i], operand_types[i] = operand_type, result_types[i] = XLA_FFI_RetType_BUFFER;
  }
  XLA_FFI_ByteSpan name = {"call", 4}, value = {text, text_bytes}, *names[] = {&name};
  XLA_FFI_AttrType attribute_types[] = {attribute_type};
  void* values[] = {&value};
  Job job = {handler, {XLA_FFI_CallFrame_STRUCT_SIZE, NULL, &api, (void*)&context, XLA_FFI_ExecutionStage_EXECUTE,
                       {XLA_FFI_Args_STRUCT_SIZE, NULL, operands, operand_types, pointers},
                       {XLA_FFI_Rets_STRUCT_SIZE, NULL, results, result_types, pointers + operands},
                       {XLA_FFI_Attrs_STRUCT_SIZE, NULL, 1, attribute_types, names, values}}};
  pthread_t thread;
  void* error;
  pthread_create(&thread, NULL, work, &job);
  return pthread_timedjoin_np(thread, &error, &(struct timespec){time(NULL) + PATIENCE_SECONDS}) ? 2 : error != NULL;
}
