#include "launcher.h"

#include "plan_parser.h"
#include "types.h"

#include <string.h>

enum { ON_THE_STACK = 64 };  // addresses, and scalars. Few plans have more.

static PyObject* launcher_new(PyTypeObject* type, PyObject* args, PyObject* keywords) {
  static char* names[] = {"entry_points", "device", "context", "launches", "error_for", NULL};
  Launcher* self = (Launcher*)allocate_instance(type);
  if (!self) return NULL;
  PyObject *entry_points, *launches, *error_for;
  if (!PyArg_ParseTupleAndKeywords(args, keywords, "OiO&O!O", names, &entry_points, &self->plan.device, to_pointer,
                                   &self->plan.context, &PyTuple_Type, &launches, &error_for) ||
      !plan_parse(&self->plan, entry_points, launches)) {
    Py_DECREF((PyObject*)self);
    return NULL;
  }
  self->error_for = Py_NewRef(error_for);
  return (PyObject*)self;
}

static void launcher_dealloc(PyObject* object) {
  Launcher* self = (Launcher*)object;
  plan_release(&self->plan);
  Py_XDECREF(self->error_for);
  free_instance(object);
}

int is_launcher(PyObject* object) { return PyType_GetSlot(Py_TYPE(object), Py_tp_dealloc) == (void*)launcher_dealloc; }

static int has_at_least(PyObject* sequence, size_t count, const char* what) {
  Py_ssize_t given = PySequence_Size(sequence);
  if (given >= 0 && (size_t)given < count) {
    PyErr_Format(PyExc_ValueError, "This plan needs %zu %s, and got %zd.", count, what, given);
    return 0;
  }
  return given >= 0;
}

static int read_addresses(const Plan* plan, PyObject* given, uint64_t* addresses) {
  for (size_t i = 0; i < plan->buffer_count; ++i) {
    PyObject* address = PySequence_GetItem(given, (Py_ssize_t)i);
    int is_read = address && to_u64(address, &addresses[i]);
    Py_XDECREF(address);
    if (!is_read) return 0;
  }
  return 1;
}

static int read_scalar(const ScalarHole* hole, PyObject* given, Scalar* scalars) {
  Py_buffer view;
  PyObject* scalar = PySequence_GetItem(given, hole->number);
  int is_viewed = scalar && PyObject_GetBuffer(scalar, &view, PyBUF_SIMPLE) == 0;
  Py_XDECREF(scalar);  // the view holds it
  if (!is_viewed) return 0;
  int fits = view.len == (Py_ssize_t)hole->size;
  if (fits) {
    memcpy(scalars[hole->number].bytes, view.buf, hole->size);
  } else {
    PyErr_Format(PyExc_ValueError, "Scalar %u must have %u bytes, and has %zd.", hole->number, hole->size, view.len);
  }
  PyBuffer_Release(&view);
  return fits;
}

int read_scalars(const Plan* plan, PyObject* given, Scalar* scalars) {
  for (const Launch* launch = plan->launches; launch < plan->launches + plan->launch_count; ++launch) {
    for (size_t i = 0; i < launch->scalar_count; ++i) {
      if (!read_scalar(&launch->scalars[i], given, scalars)) return 0;
    }
  }
  return 1;
}

void raise_outcome(Launcher* self, Outcome outcome) {
  static const char* const faults[] = {
      [NO_CONTEXT] = "context", [NO_ADDRESS] = "address", [MAP_REFUSED] = "map", [LAUNCH_REFUSED] = "launch"};
  PyObject* error = PyObject_CallFunction(self->error_for, "sinn", faults[outcome.fault], outcome.status,
                                          (Py_ssize_t)outcome.launch, (Py_ssize_t)outcome.map);
  if (error) PyErr_SetObject((PyObject*)Py_TYPE(error), error);
  Py_XDECREF(error);
}

static PyObject* run_with(Launcher* self, PyObject* const* args, uint64_t* addresses, Scalar* scalars) {
  CUstream stream;
  if (!read_addresses(&self->plan, args[0], addresses) || !read_scalars(&self->plan, args[1], scalars) ||
      !to_pointer(args[2], &stream)) {
    return NULL;
  }
  // A launch blocks while the stream's queue is full, and what it waits for can be a callback that needs the GIL.
  PyThreadState* thread = PyEval_SaveThread();
  Outcome outcome = plan_run(&self->plan, addresses, scalars, stream);
  PyEval_RestoreThread(thread);
  if (outcome.fault == SUCCEEDED) return Py_NewRef(Py_None);
  raise_outcome(self, outcome);
  return NULL;
}

static PyObject* launcher_run(PyObject* object, PyObject* const* args, Py_ssize_t count) {
  Launcher* self = (Launcher*)object;
  const Plan* plan = &self->plan;
  if (count != 3) return PyErr_Format(PyExc_TypeError, "run takes addresses, scalars and a stream.");
  if (!has_at_least(args[0], plan->buffer_count, "addresses") ||
      !has_at_least(args[1], plan->scalar_count, "scalars")) {
    return NULL;
  }
  if (plan->buffer_count <= ON_THE_STACK && plan->scalar_count <= ON_THE_STACK) {
    uint64_t addresses[ON_THE_STACK];
    Scalar scalars[ON_THE_STACK];
    return run_with(self, args, addresses, scalars);
  }
  uint64_t* addresses = PyMem_Calloc(plan->buffer_count, sizeof(uint64_t));
  Scalar* scalars = PyMem_Calloc(plan->scalar_count, sizeof(Scalar));
  PyObject* result = addresses && scalars ? run_with(self, args, addresses, scalars) : PyErr_NoMemory();
  PyMem_Free(addresses);
  PyMem_Free(scalars);
  return result;
}

static PyMethodDef methods[] = {
    {"run", (PyCFunction)(void (*)(void))launcher_run, METH_FASTCALL, NULL},
    {NULL, NULL, 0, NULL},
};

static PyType_Slot slots[] = {
    {Py_tp_new, launcher_new},
    {Py_tp_dealloc, launcher_dealloc},
    {Py_tp_methods, methods},
    {0, NULL},
};

PyType_Spec launcher_spec = {"tilemm.native._extension.Launcher", sizeof(Launcher), 0, Py_TPFLAGS_DEFAULT, slots};
