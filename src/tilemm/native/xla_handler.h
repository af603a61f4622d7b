// The handler of tilemm's custom call, for the XLA in JAX and the one in TensorFlow.
#pragma once

#include <Python.h>

extern PyMethodDef xla_functions[];  // _extension.pyi describes them
