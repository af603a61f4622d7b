// `TensorReader`: takes a call's arguments apart as runtime/arguments.py does, where its arrays are ordinary torch
// tensors. It declines all else, and judges nothing: the general path has the rules and the errors.
#include "dlpack_abi.h"
#include "types.h"

#include <string.h>

enum { MAX_WORDS = 1024, MAX_DEPTH = 8, ALIGNMENT = 16, HOST = -1 };
static const int64_t BEYOND_ANY_OFFSET = (int64_t)1 << 44;  // 16 TiB. Most addresses are, which spares asking for it.
enum {
  DTYPE, REQUIRES_GRAD, IS_NEG, OFFSET, ITEMSIZE, DATA_PTR, SHAPE, STRIDE, IS_CUDA, IS_CPU, GET_DEVICE, PLAIN, NAMES
};
static const char* const spellings[NAMES] = {"dtype", "requires_grad", "is_neg",  "storage_offset",
                                             "itemsize", "data_ptr", "shape", "stride",
                                             "is_cuda", "is_cpu", "get_device", "_tilemm_plain"};

typedef struct {
  PyObject_HEAD
  PyObject* classes;
  PyObject* names[NAMES];
  int (*view)(void* tensor, DLTensor* out);  // null where torch has no exchange table
} TensorReader;

// Each value's words begin with its type, and say how many follow, so different calls never give the same words.
// Types and dtypes stand there by their addresses: none of them is ever freed.
typedef struct {
  const TensorReader* reader;
  PyObject *tensors, *addresses, *numbers;
  size_t count;
  int64_t words[MAX_WORDS];
} Reading;

// Each function that returns an int gives 0 to decline, perhaps with an exception set.

static int put(Reading* reading, int64_t word) {
  if (reading->count == MAX_WORDS) return 0;
  reading->words[reading->count++] = word;
  return 1;
}

static int put_identity(Reading* reading, const void* object) { return put(reading, (int64_t)(intptr_t)object); }

static PyObject* attribute(const Reading* reading, PyObject* tensor, int name) {
  return PyObject_GetAttr(tensor, reading->reader->names[name]);
}

static PyObject* called(const Reading* reading, PyObject* tensor, int name) {
  return PyObject_CallMethodObjArgs(tensor, reading->reader->names[name], NULL);
}

// Each `take` consumes a new reference, which may be null.
static int take_integer(PyObject* number, int64_t* result) {
  if (!number) return 0;
  *result = PyLong_AsLongLong(number);
  Py_DECREF(number);
  return *result != -1 || !PyErr_Occurred();
}

static int take_identity(Reading* reading, PyObject* object) {
  int is_put = object && put_identity(reading, object);
  Py_XDECREF(object);
  return is_put;
}

static int take_sizes(Reading* reading, PyObject* sizes) {
  int is_put = sizes && PyTuple_Check(sizes) && put(reading, PyTuple_Size(sizes));
  for (Py_ssize_t axis = 0; is_put && axis < PyTuple_Size(sizes); ++axis) {
    PyObject* item = PyTuple_GetItem(sizes, axis);
    int64_t size;
    is_put = PyLong_CheckExact(item) && take_integer(Py_NewRef(item), &size) && put(reading, size);
  }
  Py_XDECREF(sizes);
  return is_put;
}

static int put_layout_by_dlpack(Reading* reading, PyObject* tensor, int64_t* address) {
  DLTensor view;
  if (reading->reader->view(tensor, &view) || (view.ndim && !view.strides)) return 0;
  if (view.device_type != DLPACK_CPU && view.device_type != DLPACK_CUDA) return 0;
  *address = (int64_t)((uintptr_t)view.data + view.byte_offset);
  int is_put = put(reading, view.device_type == DLPACK_CPU ? HOST : view.device_id) && put(reading, view.ndim);
  for (int axis = 0; is_put && axis < view.ndim; ++axis) {
    is_put = put(reading, view.shape[axis]) && put(reading, view.strides[axis]);
  }
  return is_put;
}

static int put_layout_by_attributes(Reading* reading, PyObject* tensor, int64_t* address) {
  int64_t is_cuda, is_cpu, device = HOST;
  if (!take_integer(attribute(reading, tensor, IS_CUDA), &is_cuda)) return 0;
  int is_placed = is_cuda ? take_integer(called(reading, tensor, GET_DEVICE), &device)
                          : take_integer(attribute(reading, tensor, IS_CPU), &is_cpu) && is_cpu;
  return is_placed && put(reading, device) && take_integer(called(reading, tensor, DATA_PTR), address) &&
         take_sizes(reading, attribute(reading, tensor, SHAPE)) && take_sizes(reading, called(reading, tensor, STRIDE));
}

// Once a tensor's memory is freed, its address is only its offset.
static int has_memory(const Reading* reading, PyObject* tensor, int64_t address) {
  if (address >= BEYOND_ANY_OFFSET) return 1;
  int64_t offset, itemsize = 0;
  return take_integer(called(reading, tensor, OFFSET), &offset) &&
         (!offset || take_integer(attribute(reading, tensor, ITEMSIZE), &itemsize)) && address &&
         (uint64_t)address != (uint64_t)offset * (uint64_t)itemsize;
}

static int put_tensor(Reading* reading, PyObject* tensor) {
  int64_t address, is_negated;  // lazily, so not in its memory
  if (!take_integer(called(reading, tensor, IS_NEG), &is_negated) || is_negated) return 0;
  if (!(reading->reader->view ? put_layout_by_dlpack : put_layout_by_attributes)(reading, tensor, &address) ||
      !has_memory(reading, tensor, address) || !put(reading, address % ALIGNMENT) ||
      !take_identity(reading, attribute(reading, tensor, DTYPE)) ||
      !take_identity(reading, attribute(reading, tensor, REQUIRES_GRAD))) {
    return 0;
  }
  PyObject* number = PyLong_FromUnsignedLongLong((uint64_t)address);
  int is_put = number && !PyList_Append(reading->addresses, number) && !PyList_Append(reading->tensors, tensor);
  Py_XDECREF(number);
  return is_put;
}

static int put_text(Reading* reading, PyObject* text) {
  Py_ssize_t size;
  const char* bytes = PyUnicode_AsUTF8AndSize(text, &size);
  if (!bytes || !put(reading, size)) return 0;
  size_t words = ((size_t)size + sizeof(int64_t) - 1) / sizeof(int64_t);
  if (words > MAX_WORDS - reading->count) return 0;
  memset(reading->words + reading->count, 0, words * sizeof(int64_t));
  memcpy(reading->words + reading->count, bytes, (size_t)size);
  reading->count += words;
  return 1;
}

static int put_value(Reading* reading, PyObject* value, int depth);

// Reading a tensor can run Python, which could change the nest. So each item is held while it is read.
static int put_sequence(Reading* reading, PyObject* sequence, int depth) {
  Py_ssize_t size = PySequence_Size(sequence);
  int is_put = put(reading, size);
  for (Py_ssize_t index = 0; is_put && index < size; ++index) {
    PyObject* item = PySequence_GetItem(sequence, index);
    is_put = item && put_value(reading, item, depth + 1);
    Py_XDECREF(item);
  }
  return is_put;
}

static int put_dict(Reading* reading, PyObject* dict, int depth) {
  PyObject *name, *item;
  Py_ssize_t position = 0;
  int is_put = put(reading, PyDict_Size(dict));
  while (is_put && PyDict_Next(dict, &position, &name, &item)) {
    Py_INCREF(item);
    is_put = PyUnicode_CheckExact(name) && put_text(reading, name) && put_value(reading, item, depth + 1);
    Py_DECREF(item);
  }
  return is_put;
}

static int put_value(Reading* reading, PyObject* value, int depth) {
  PyTypeObject* type = Py_TYPE(value);
  if (depth > MAX_DEPTH || !put_identity(reading, type)) return 0;
  if (type == &PyFloat_Type || type == &PyLong_Type) return !PyList_Append(reading->numbers, value);
  if (type == &PyBool_Type || value == Py_None) return put_identity(reading, value);
  if (type == &PyUnicode_Type) return put_text(reading, value);
  if (type == &PyTuple_Type || type == &PyList_Type) return put_sequence(reading, value, depth);
  if (type == &PyDict_Type) return put_dict(reading, value, depth);
  PyObject* classes = reading->reader->classes;
  for (Py_ssize_t index = 0; index < PyTuple_Size(classes); ++index) {
    if (PyTuple_GetItem(classes, index) == (PyObject*)type) return put_tensor(reading, value);
  }
  PyObject* plain = attribute(reading, value, PLAIN);  // a quantised array has one: see tracing/pytree.py
  int is_put = plain && put_value(reading, plain, depth + 1);
  Py_XDECREF(plain);
  return is_put;
}

static PyObject* reader_read(PyObject* self, PyObject* const* args, Py_ssize_t count) {
  Reading reading;
  reading.reader = (TensorReader*)self;
  reading.count = 0;
  reading.tensors = PyList_New(0);
  reading.addresses = PyList_New(0);
  reading.numbers = PyList_New(0);
  int is_read = reading.tensors && reading.addresses && reading.numbers;
  for (Py_ssize_t index = 0; is_read && index < count; ++index) is_read = put_value(&reading, args[index], 0);

  PyObject* result = NULL;
  if (is_read) {
    PyObject* key = PyBytes_FromStringAndSize((char*)reading.words, (Py_ssize_t)(reading.count * sizeof(int64_t)));
    result = key ? PyTuple_Pack(4, key, reading.tensors, reading.addresses, reading.numbers) : NULL;
    Py_XDECREF(key);
  } else if (!PyErr_Occurred() || PyErr_ExceptionMatches(PyExc_Exception)) {  // Ctrl-C goes on
    PyErr_Clear();
    result = Py_NewRef(Py_None);
  }
  Py_XDECREF(reading.tensors);
  Py_XDECREF(reading.addresses);
  Py_XDECREF(reading.numbers);
  return result;
}

static PyObject* reader_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static char* names[] = {"classes", "exchange", NULL};
  PyObject *classes, *exchange;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "O!O", names, &PyTuple_Type, &classes, &exchange)) return NULL;
  TensorReader* self = (TensorReader*)allocate_instance(type);
  if (!self) return NULL;
  self->classes = Py_NewRef(classes);
  for (int name = 0; name < NAMES; ++name) {
    if (!(self->names[name] = PyUnicode_InternFromString(spellings[name]))) {
      Py_DECREF((PyObject*)self);
      return NULL;
    }
  }
  if (PyCapsule_IsValid(exchange, "dlpack_exchange_api")) {
    const DLPackExchangeAPI* table = PyCapsule_GetPointer(exchange, "dlpack_exchange_api");
    if (table->major_version == DLPACK_MAJOR_VERSION) self->view = table->view;
  }
  return (PyObject*)self;
}

static void reader_dealloc(PyObject* object) {
  TensorReader* self = (TensorReader*)object;
  Py_XDECREF(self->classes);
  for (int name = 0; name < NAMES; ++name) Py_XDECREF(self->names[name]);
  free_instance(object);
}

static PyMethodDef methods[] = {
    {"read", (PyCFunction)(void (*)(void))reader_read, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, reader_new},
    {Py_tp_dealloc, reader_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec tensor_reader_spec = {"tilemm.native._extension.TensorReader", sizeof(TensorReader), 0, Py_TPFLAGS_DEFAULT,
                                  slots};
