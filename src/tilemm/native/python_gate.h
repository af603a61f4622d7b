// The way into Python for XLA's threads. They can outlive it, and one that asks for the GIL after its end is killed.
#pragma once

#include <Python.h>

// These two need the GIL. Opening returns 0 with an exception set, if it fails. Closing waits for those inside.
int open_gate(void);
void close_gate(void);

// Takes the GIL, or returns 0 if the gate is closed.
int enter_python(PyGILState_STATE* gil);
void leave_python(PyGILState_STATE gil);
