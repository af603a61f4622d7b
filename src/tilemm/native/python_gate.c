#include "python_gate.h"

static int is_open;
static size_t inside;
static PyThread_type_lock lock;      // guards those two
static PyThread_type_lock occupied;  // held while any thread is inside

static void set_open(int value) {
  PyThread_acquire_lock(lock, WAIT_LOCK);
  is_open = value;
  PyThread_release_lock(lock);
}

int open_gate(void) {
  if (!lock) lock = PyThread_allocate_lock();
  if (!occupied) occupied = PyThread_allocate_lock();
  if (!lock || !occupied) return PyErr_NoMemory() != NULL;
  set_open(1);
  return 1;
}

void close_gate(void) {
  if (!is_open) return;
  set_open(0);
  PyThreadState* thread = PyEval_SaveThread();
  PyThread_acquire_lock(occupied, WAIT_LOCK);
  PyThread_release_lock(occupied);
  PyEval_RestoreThread(thread);
}

int enter_python(PyGILState_STATE* gil) {
  PyThread_acquire_lock(lock, WAIT_LOCK);
  int enters = is_open;
  if (enters && !inside++) PyThread_acquire_lock(occupied, WAIT_LOCK);
  PyThread_release_lock(lock);
  if (enters) *gil = PyGILState_Ensure();
  return enters;
}

void leave_python(PyGILState_STATE gil) {
  PyGILState_Release(gil);
  PyThread_acquire_lock(lock, WAIT_LOCK);
  if (!--inside) PyThread_release_lock(occupied);
  PyThread_release_lock(lock);
}
