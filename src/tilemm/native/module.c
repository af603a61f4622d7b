// The module `tilemm.native._extension`.
#include "types.h"
#include "xla_handler.h"

static int add_type(PyObject* module, PyType_Spec* spec) {
  PyObject* type = PyType_FromSpec(spec);
  int status = type ? PyModule_AddType(module, (PyTypeObject*)type) : -1;
  Py_XDECREF(type);
  return status;
}

static int fill_module(PyObject* module) {
  if (add_type(module, &launcher_spec) || add_type(module, &tensor_reader_spec)) return -1;
  if (PyModule_AddFunctions(module, xla_functions)) return -1;
  return PyModule_AddStringConstant(module, "BUILT_FROM", "sources " Py_STRINGIFY(SOURCE_DIGEST));  // for build.py
}

static PyModuleDef_Slot slots[] = {{Py_mod_exec, fill_module}, {0, NULL}};
static PyModuleDef definition = {PyModuleDef_HEAD_INIT, .m_name = "tilemm.native._extension", .m_slots = slots};

PyMODINIT_FUNC PyInit__extension(void) { return PyModuleDef_Init(&definition); }
