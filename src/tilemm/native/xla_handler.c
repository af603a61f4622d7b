// Python reads a call's text, checks it against the buffers, and prepares it. On a GPU that happens once, and later
// runs take neither the GIL nor any Python object. Nothing here interprets the text.
#include "xla_handler.h"

#include "known_calls.h"
#include "plan_parser.h"
#include "python_gate.h"
#include "xla_abi.h"

#include <stdlib.h>
#include <string.h>

enum { VECTOR_BYTES = 16 };                           // a plan depends on an address modulo this
enum { WORDS_OF_A_CALL = 4, WORDS_OF_A_BUFFER = 3 };  // in a key, beside the sizes
static const char TEXT_ATTRIBUTE[] = "call";

static PyObject* prepare;  // never released, since a handler can be inside it

typedef struct {
  const XlaFrame* frame;
  int on_gpu;
  int reserves;  // the last result is the workspace
  size_t buffer_count;
  uint64_t* addresses;  // of the operands, of the results, and of a workspace that is allocated here
  CallKey key;
  void* stream;
} Call;

static XlaError* new_error(const Call* call, int code, const char* message) {
  return call->frame->api->new_error(&XLA_ARGUMENTS(XlaNewError, message, code));
}

static XlaError* python_has_ended(const Call* call) {
  return new_error(call, XLA_FAILED_PRECONDITION, "tilemm cannot run this call, since Python is exiting.");
}

static XlaError* error_from_exception(const Call* call) {
  PyObject *type, *value, *traceback;
  PyErr_Fetch(&type, &value, &traceback);
  PyErr_NormalizeException(&type, &value, &traceback);
  PyObject* name = PyType_GetName((PyTypeObject*)type);
  PyObject* text = name ? PyUnicode_FromFormat("tilemm raised %U: %S", name, value) : NULL;
  const char* message = text ? PyUnicode_AsUTF8AndSize(text, NULL) : NULL;
  XlaError* error = new_error(call, XLA_INVALID_ARGUMENT, message ? message : "tilemm raised an unprintable error.");
  PyErr_Clear();
  PyObject* owned[] = {text, name, type, value, traceback};
  for (size_t i = 0; i < sizeof owned / sizeof *owned; ++i) Py_XDECREF(owned[i]);
  return error;
}

// ---- Reading a frame

static const XlaBuffer* buffer_at(const Call* call, size_t number) {
  size_t operands = (size_t)call->frame->operands.count;
  return number < operands ? call->frame->operands.buffers[number] : call->frame->results.buffers[number - operands];
}

static int are_buffers(const XlaBuffers* list) {
  for (int64_t i = 0; i < list->count; ++i) {
    if (list->kinds[i] != XLA_BUFFER) return 0;
  }
  return 1;
}

static const XlaString* find_text(const XlaAttributes* attributes) {
  for (int64_t i = 0; i < attributes->count; ++i) {
    const XlaString* name = attributes->names[i];
    int is_named_so = name->size == strlen(TEXT_ATTRIBUTE) && !memcmp(name->start, TEXT_ATTRIBUTE, name->size);
    if (is_named_so && attributes->kinds[i] == XLA_STRING) return attributes->values[i];
  }
  return NULL;
}

static uint64_t address_of(const XlaBuffer* buffer) {
  for (int64_t axis = 0; axis < buffer->rank; ++axis) {
    if (!buffer->sizes[axis]) return 0;  // XLA gives an empty buffer any address
  }
  return (uintptr_t)buffer->data;
}

// Fills in the addresses and the key's words, which share one block.
static int read_buffers(Call* call, int32_t ordinal) {
  size_t word_count = WORDS_OF_A_CALL;
  for (size_t i = 0; i < call->buffer_count; ++i) word_count += WORDS_OF_A_BUFFER + (size_t)buffer_at(call, i)->rank;
  call->addresses = calloc(call->buffer_count + 1 + word_count, sizeof(uint64_t));
  if (!call->addresses) return 0;
  int64_t* word = (int64_t*)(call->addresses + call->buffer_count + 1);
  call->key.words = word;
  call->key.word_count = word_count;
  *word++ = (intptr_t)call->frame->api;  // each XLA in the process numbers the devices in its own way
  *word++ = ordinal;
  *word++ = call->reserves;
  *word++ = call->frame->operands.count;
  for (size_t i = 0; i < call->buffer_count; ++i) {
    const XlaBuffer* buffer = buffer_at(call, i);
    call->addresses[i] = address_of(buffer);
    *word++ = buffer->type;
    *word++ = (int64_t)(call->addresses[i] % VECTOR_BYTES);
    *word++ = buffer->rank;
    for (int64_t axis = 0; axis < buffer->rank; ++axis) *word++ = buffer->sizes[axis];
  }
  return 1;
}

static XlaError* read_frame(Call* call) {
  const XlaFrame* frame = call->frame;
  const XlaString* text = find_text(&frame->attributes);
  if (!text || !are_buffers(&frame->operands) || !are_buffers(&frame->results)) {
    return new_error(call, XLA_INVALID_ARGUMENT, "This custom call holds no tilemm program. Export it again.");
  }
  call->key.text = text->start;
  call->key.text_bytes = text->size;
  call->buffer_count = (size_t)(frame->operands.count + frame->results.count);

  XlaGetStream stream = XLA_ARGUMENTS(XlaGetStream, frame->context);
  XlaGetDevice device = XLA_ARGUMENTS(XlaGetDevice, frame->context);
  if (call->on_gpu) {
    if (frame->api->head.struct_size < sizeof(XlaApi)) {
      return new_error(call, XLA_FAILED_PRECONDITION, "This XLA is too old for tilemm. Upgrade JAX or TensorFlow.");
    }
    XlaError* error = frame->api->get_stream(&stream);
    if (error || (error = frame->api->get_device(&device))) return error;
  }
  call->stream = stream.stream;
  return read_buffers(call, device.ordinal) ? NULL : new_error(call, XLA_RESOURCE_EXHAUSTED, "Out of host memory.");
}

// ---- The workspace of a call that reserves none. XLA's allocator is ordered by its stream, so it is freed at once.

static XlaError* allocate_workspace(Call* call, size_t bytes) {
  if (!bytes) return NULL;
  XlaAllocate request = XLA_ARGUMENTS(XlaAllocate, call->frame->context, bytes, XLA_MAX_ALIGNMENT);
  XlaError* error = call->frame->api->allocate(&request);
  call->addresses[call->buffer_count] = (uintptr_t)request.data;
  return error;
}

// Returns the earlier error, if there is one.
static XlaError* free_workspace(Call* call, size_t bytes, XlaError* earlier) {
  if (!bytes) return earlier;
  const XlaApi* api = call->frame->api;
  void* data = (void*)(uintptr_t)call->addresses[call->buffer_count];
  XlaError* error = api->free(&XLA_ARGUMENTS(XlaFree, call->frame->context, bytes, data));
  if (error && earlier) api->free_error(&XLA_ARGUMENTS(XlaFreeError, error));
  return earlier ? earlier : error;
}

// ---- Running

static XlaError* launch(Call* call, KnownCall* known) {
  XlaError* error = allocate_workspace(call, known->workspace_bytes);
  if (error) return error;
  Outcome outcome = plan_run(&known->launcher->plan, call->addresses, known->scalars, call->stream);
  if (outcome.fault != SUCCEEDED) {
    PyGILState_STATE gil;
    if (enter_python(&gil)) {
      raise_outcome(known->launcher, outcome);
      error = error_from_exception(call);
      leave_python(gil);
    } else {
      error = python_has_ended(call);
    }
  }
  return free_workspace(call, known->workspace_bytes, error);
}

static PyObject* tuple_of(const int64_t* numbers, size_t count) {
  PyObject* tuple = PyTuple_New((Py_ssize_t)count);
  for (size_t i = 0; tuple && i < count; ++i) {
    PyObject* number = PyLong_FromLongLong(numbers[i]);
    if (!number || PyTuple_SetItem(tuple, (Py_ssize_t)i, number)) Py_CLEAR(tuple);
  }
  return tuple;
}

static PyObject* described_buffers(const Call* call, size_t first, size_t count) {
  PyObject* tuple = PyTuple_New((Py_ssize_t)count);
  for (size_t i = 0; tuple && i < count; ++i) {
    const XlaBuffer* buffer = buffer_at(call, first + i);
    PyObject* described = Py_BuildValue("iNK", buffer->type, tuple_of(buffer->sizes, (size_t)buffer->rank),
                                        (unsigned long long)call->addresses[first + i]);
    if (!described || PyTuple_SetItem(tuple, (Py_ssize_t)i, described)) Py_CLEAR(tuple);
  }
  return tuple;
}

static XlaError* run_in_python(Call* call, PyObject* run, size_t workspace_bytes) {
  PyThreadState* thread = PyEval_SaveThread();  // the allocator can wait for memory that another thread must free
  XlaError* error = allocate_workspace(call, workspace_bytes);
  PyEval_RestoreThread(thread);
  if (error) return error;
  PyObject* done = PyObject_CallFunction(run, "KK", (unsigned long long)call->addresses[call->buffer_count],
                                         (unsigned long long)(uintptr_t)call->stream);
  if (!done) error = error_from_exception(call);
  Py_XDECREF(done);
  return free_workspace(call, workspace_bytes, error);
}

// Either this makes the call known, or Python has run it.
static XlaError* ask_python(Call* call, KnownCall** known) {
  size_t operands = (size_t)call->frame->operands.count;
  PyObject* answer = PyObject_CallFunction(prepare, "NNNNN",
                                           PyBytes_FromStringAndSize(call->key.text, (Py_ssize_t)call->key.text_bytes),
                                           described_buffers(call, 0, operands),
                                           described_buffers(call, operands, call->buffer_count - operands),
                                           PyBool_FromLong(call->on_gpu), PyBool_FromLong(call->reserves));
  uint64_t workspace_bytes;
  PyObject *launcher, *scalars, *run;
  XlaError* error = NULL;
  if (!answer || !PyArg_ParseTuple(answer, "O&OOO", to_u64, &workspace_bytes, &launcher, &scalars, &run)) {
    error = error_from_exception(call);
  } else if (launcher == Py_None) {
    error = run_in_python(call, run, workspace_bytes);
  } else if (is_launcher(launcher) && ((Launcher*)launcher)->plan.buffer_count > call->buffer_count + 1) {
    error = new_error(call, XLA_INVALID_ARGUMENT, "tilemm's plan needs more buffers than its custom call has.");
  } else if (!(*known = known_call_add(call->key, launcher, scalars, workspace_bytes))) {
    error = error_from_exception(call);
  }
  Py_XDECREF(answer);
  return error;
}

static XlaError* run(Call* call) {
  XlaError* error = NULL;
  KnownCall* known = call->on_gpu ? known_call_find(call->key) : NULL;
  if (!known) {
    PyGILState_STATE gil;
    if (!enter_python(&gil)) return python_has_ended(call);
    error = ask_python(call, &known);
    leave_python(gil);
  }
  if (known) {
    error = launch(call, known);
    known_call_release(known);
  }
  return error;
}

// XLA refuses a version that is newer than its own, or too old. So this claims its own, unless that broke the ABI.
static void answer_query(const XlaFrame* frame, XlaMetadata* answer, int is_replayable) {
  int is_compatible = frame->api && frame->api->version.major == XLA_MAJOR_VERSION;
  int minor = is_compatible ? frame->api->version.minor : XLA_OLDEST_MINOR_VERSION;
  answer->version = XLA_ARGUMENTS(XlaVersion, XLA_MAJOR_VERSION, minor);
  answer->traits = is_replayable ? XLA_COMMAND_BUFFER_COMPATIBLE : 0;
}

static XlaError* handle(const XlaFrame* frame, int on_gpu, int reserves) {
  const XlaExtension* extension = frame->head.extensions;
  if (extension && extension->type == XLA_METADATA_QUERY) {
    // A replay would use a workspace that was allocated for its capture, and freed.
    answer_query(frame, ((const XlaMetadataQuery*)extension)->answer, on_gpu && reserves);
    return NULL;
  }
  Call call = {.frame = frame, .on_gpu = on_gpu, .reserves = reserves};
  XlaError* error = read_frame(&call);
  if (!error) error = run(&call);
  free(call.addresses);
  return error;
}

// XLA tells a handler neither its platform nor its target's name, so each pair has an entry point.
static XlaError* on_host(XlaFrame* frame) { return handle(frame, 0, 0); }
static XlaError* on_host_reserved(XlaFrame* frame) { return handle(frame, 0, 1); }
static XlaError* on_gpu(XlaFrame* frame) { return handle(frame, 1, 0); }
static XlaError* on_gpu_reserved(XlaFrame* frame) { return handle(frame, 1, 1); }

// ---- For Python

static PyObject* connect_xla(PyObject* Py_UNUSED(module), PyObject* function) {
  if (!known_calls_start() || !open_gate()) return NULL;
  prepare = Py_NewRef(function);
#define ADDRESS(entry_point) (unsigned long long)(uintptr_t)entry_point
  return Py_BuildValue("{(OO)K(OO)K(OO)K(OO)K}", Py_False, Py_False, ADDRESS(on_host), Py_False, Py_True,
                       ADDRESS(on_host_reserved), Py_True, Py_False, ADDRESS(on_gpu), Py_True, Py_True,
                       ADDRESS(on_gpu_reserved));
#undef ADDRESS
}

static PyObject* disconnect_xla(PyObject* Py_UNUSED(module), PyObject* Py_UNUSED(arguments)) {
  close_gate();
  return Py_NewRef(Py_None);
}

static PyObject* register_with_xla(PyObject* Py_UNUSED(module), PyObject* arguments) {
  const XlaApi* api;
  const char *name, *platform;
  XlaHandler* entry_point;
  if (!PyArg_ParseTuple(arguments, "O&ssO&", to_pointer, &api, &name, &platform, to_pointer, &entry_point)) return NULL;
  if (api->version.major != XLA_MAJOR_VERSION) {
    return PyUnicode_FromFormat("its FFI has version %d.%d", api->version.major, api->version.minor);
  }
  XlaError* error = api->register_handler(&XLA_ARGUMENTS(XlaRegister, .name = {name, strlen(name)},
                                                         .platform = {platform, strlen(platform)},
                                                         .execute = entry_point));
  if (!error) return Py_NewRef(Py_None);
  XlaReadError read = XLA_ARGUMENTS(XlaReadError, error);
  api->read_error(&read);
  PyObject* reason = PyUnicode_FromString(read.message);
  api->free_error(&XLA_ARGUMENTS(XlaFreeError, error));
  return reason;
}

PyMethodDef xla_functions[] = {
    {"connect_xla", connect_xla, METH_O, NULL},
    {"disconnect_xla", disconnect_xla, METH_NOARGS, NULL},
    {"register_with_xla", register_with_xla, METH_VARARGS, NULL},
    {NULL, NULL, 0, NULL},
};
