// Fills a Plan from Python's description of it, which backends/cuda/launcher.py writes.
#pragma once

#include "plan.h"

// `plan` starts zeroed. On a fault this returns 0 with an exception set, and the plan must still be released.
// No description can make a run write outside a parameter block.
int plan_parse(Plan* plan, PyObject* entry_points, PyObject* launches);

// Converters for PyArg_ParseTuple's "O&". Its own unsigned formats would drop high bits silently.
int to_u32(PyObject* number, void* result);
int to_u64(PyObject* number, void* result);
int to_pointer(PyObject* number, void* result);
