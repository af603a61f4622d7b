// The extension's Python types. _extension.pyi describes them.
#pragma once

#include <Python.h>

extern PyType_Spec launcher_spec, tensor_reader_spec;

static inline PyObject* allocate_instance(PyTypeObject* type) {
  return ((allocfunc)PyType_GetSlot(type, Py_tp_alloc))(type, 0);
}

static inline void free_instance(PyObject* self) {
  PyTypeObject* type = Py_TYPE(self);
  ((freefunc)PyType_GetSlot(type, Py_tp_free))(self);
  Py_DECREF((PyObject*)type);
}
