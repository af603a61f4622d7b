// The custom calls that Python has prepared, so that XLA's threads can launch them without it.
#pragma once

#include "launcher.h"

// All that a plan depends on.
typedef struct {
  const char* text;
  const int64_t* words;
  size_t text_bytes, word_count;
} CallKey;

typedef struct KnownCall {
  Launcher* launcher;
  Scalar* scalars;
  size_t workspace_bytes;  // that each run must allocate
  CallKey key;
  size_t users;
  struct KnownCall* next;
} KnownCall;

// Before any other. This and `known_call_add` need the GIL, and set an exception if they fail.
int known_calls_start(void);

// What these two return stays valid until it is released.
KnownCall* known_call_add(CallKey key, PyObject* launcher, PyObject* scalars, size_t workspace_bytes);
KnownCall* known_call_find(CallKey key);
void known_call_release(KnownCall* call);
