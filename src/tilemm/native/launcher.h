// `Launcher`: a Plan as a Python object. These functions need the GIL.
#pragma once

#include "plan.h"

typedef struct {
  PyObject_HEAD
  Plan plan;
  PyObject* error_for;
} Launcher;

int is_launcher(PyObject* object);

// `scalars` has room for the plan's. On a fault this returns 0 with an exception set.
int read_scalars(const Plan* plan, PyObject* given, Scalar* scalars);

// Sets the exception for a run that failed.
void raise_outcome(Launcher* self, Outcome outcome);
