#include "known_calls.h"

#include <stdlib.h>
#include <string.h>

enum { BUCKETS = 1024, MAX_CALLS = 4096 };
enum { HASHED_BYTES = 64 };  // a text has its checksum near its start

static KnownCall* buckets[BUCKETS];
static size_t call_count;
static PyThread_type_lock lock;  // its holder never waits for the GIL

int known_calls_start(void) {
  if (!lock) lock = PyThread_allocate_lock();
  return lock || PyErr_NoMemory();
}

static KnownCall** bucket_of(CallKey key) {
  const uint64_t golden_ratio = 0x9E3779B97F4A7C15u;
  uint64_t hash = 0;
  for (size_t i = 0; i < key.text_bytes && i < HASHED_BYTES; ++i) hash = (hash + (uint8_t)key.text[i]) * golden_ratio;
  for (size_t i = 0; i < key.word_count; ++i) hash = (hash + (uint64_t)key.words[i]) * golden_ratio;
  return &buckets[(hash >> 32) % BUCKETS];
}

static int are_equal(CallKey a, CallKey b) {
  return a.word_count == b.word_count && a.text_bytes == b.text_bytes &&
         !memcmp(a.words, b.words, a.word_count * sizeof *a.words) && !memcmp(a.text, b.text, a.text_bytes);
}

KnownCall* known_call_find(CallKey key) {
  KnownCall** bucket = bucket_of(key);
  PyThread_acquire_lock(lock, WAIT_LOCK);
  KnownCall* call = *bucket;
  while (call && !are_equal(call->key, key)) call = call->next;
  if (call) ++call->users;
  PyThread_release_lock(lock);
  return call;
}

void known_call_release(KnownCall* call) {
  PyThread_acquire_lock(lock, WAIT_LOCK);
  --call->users;
  PyThread_release_lock(lock);
}

// Returns them as a list. A CUDA graph has its own copy of a launch, so it needs none of them.
static KnownCall* unlink_unused(void) {
  KnownCall* unused = NULL;
  for (KnownCall** bucket = buckets; bucket < buckets + BUCKETS; ++bucket) {
    for (KnownCall** link = bucket; *link;) {
      KnownCall* call = *link;
      if (call->users) {
        link = &call->next;
        continue;
      }
      *link = call->next;
      call->next = unused;
      unused = call;
      --call_count;
    }
  }
  return unused;
}

static void free_calls(KnownCall* call) {
  while (call) {
    KnownCall* next = call->next;
    Py_DECREF((PyObject*)call->launcher);
    free(call);
    call = next;
  }
}

// One block holds the call, its scalars and a copy of its key.
static KnownCall* new_call(CallKey key, Launcher* launcher) {
  size_t scalar_count = launcher->plan.scalar_count, word_bytes = key.word_count * sizeof *key.words;
  KnownCall* call = calloc(1, sizeof(KnownCall) + scalar_count * sizeof(Scalar) + word_bytes + key.text_bytes);
  if (!call) return (KnownCall*)PyErr_NoMemory();
  call->launcher = (Launcher*)Py_NewRef((PyObject*)launcher);
  call->scalars = (Scalar*)(call + 1);
  char* words = (char*)(call->scalars + scalar_count);
  call->key = key;
  call->key.words = memcpy(words, key.words, word_bytes);
  call->key.text = memcpy(words + word_bytes, key.text, key.text_bytes);
  return call;
}

KnownCall* known_call_add(CallKey key, PyObject* launcher, PyObject* scalars, size_t workspace_bytes) {
  if (!is_launcher(launcher)) return (KnownCall*)PyErr_Format(PyExc_TypeError, "%R is not a Launcher.", launcher);
  KnownCall* call = new_call(key, (Launcher*)launcher);
  if (!call || !read_scalars(&call->launcher->plan, scalars, call->scalars)) {
    free_calls(call);
    return NULL;
  }
  call->workspace_bytes = workspace_bytes;
  call->users = 1;

  KnownCall** bucket = bucket_of(key);
  PyThread_acquire_lock(lock, WAIT_LOCK);
  KnownCall* unused = call_count >= MAX_CALLS ? unlink_unused() : NULL;
  call->next = *bucket;
  *bucket = call;
  ++call_count;
  PyThread_release_lock(lock);
  free_calls(unused);  // only now, since it can run Python code, and so give up the GIL
  return call;
}
