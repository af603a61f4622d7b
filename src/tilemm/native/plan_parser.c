#include "plan_parser.h"

#include <stdlib.h>
#include <string.h>

typedef int (*ItemParser)(PyObject* fields, Plan* plan, Launch* launch, size_t index);

static int refuse(const char* fault) {
  PyErr_Format(PyExc_ValueError, "This plan cannot be launched: %s. That is a fault in tilemm: please report it.",
               fault);
  return 0;
}

int to_u64(PyObject* number, void* result) {
  PyObject* plain = PyNumber_Index(number);
  if (!plain) return 0;
  uint64_t value = PyLong_AsUnsignedLongLong(plain);
  Py_DECREF(plain);
  *(uint64_t*)result = value;
  return value != UINT64_MAX || !PyErr_Occurred();
}

int to_u32(PyObject* number, void* result) {
  uint64_t value;
  if (!to_u64(number, &value)) return 0;
  *(uint32_t*)result = (uint32_t)value;
  return value <= UINT32_MAX || refuse("a number needs more than 32 bits");
}

int to_pointer(PyObject* number, void* result) {
  uint64_t value;
  if (!to_u64(number, &value)) return 0;
  void* pointer = (void*)(uintptr_t)value;
  memcpy(result, &pointer, sizeof pointer);
  return 1;
}

// Zeroed, with room for each item of the tuple. `count` is set only once they exist.
static void* array_for(PyObject* items, size_t item_bytes, size_t* count) {
  void* array = calloc((size_t)PyTuple_Size(items) + 1, item_bytes);
  if (!array) return PyErr_NoMemory();
  *count = (size_t)PyTuple_Size(items);
  return array;
}

static int parse_each(PyObject* items, ItemParser parse, Plan* plan, Launch* launch) {
  for (Py_ssize_t index = 0; index < PyTuple_Size(items); ++index) {
    PyObject* fields = PyTuple_GetItem(items, index);
    if (!PyTuple_Check(fields)) return refuse("an item is not a tuple");
    if (!parse(fields, plan, launch, (size_t)index)) return 0;
  }
  return 1;
}

static int fits(const Launch* launch, size_t place, size_t bytes) {
  return place + bytes <= launch->block_bytes || refuse("a hole lies outside its parameter block");
}

static void include(size_t* count, size_t number) {
  if (number >= *count) *count = number + 1;
}

static int parse_attribute(PyObject* fields, Plan* Py_UNUSED(plan), Launch* launch, size_t index) {
  if (index >= MAX_ATTRIBUTES) return refuse("a launch has too many attributes");
  CUlaunchAttribute* attribute = &launch->attributes[index];
  unsigned int* value = attribute->value.numbers;
  launch->config.attrs = launch->attributes;
  launch->config.numAttrs = (unsigned int)index + 1;
  return PyArg_ParseTuple(fields, "iO&|O&O&", &attribute->id, to_u32, value, to_u32, value + 1, to_u32, value + 2);
}

static int parse_address(PyObject* fields, Plan* plan, const Launch* launch, PointerHole* hole, size_t bytes) {
  long long offset;
  if (!PyArg_ParseTuple(fields, "O&O&L", to_u32, &hole->place, to_u32, &hole->buffer, &offset)) return 0;
  hole->offset = offset;
  include(&plan->buffer_count, hole->buffer);
  return fits(launch, hole->place, bytes);
}

static int parse_pointer(PyObject* fields, Plan* plan, Launch* launch, size_t index) {
  return parse_address(fields, plan, launch, &launch->pointers[index], sizeof(uint64_t));
}

static int parse_scalar(PyObject* fields, Plan* plan, Launch* launch, size_t index) {
  ScalarHole* hole = &launch->scalars[index];
  if (!PyArg_ParseTuple(fields, "O&O&O&", to_u32, &hole->place, to_u32, &hole->number, to_u32, &hole->size)) return 0;
  if (hole->size > sizeof(Scalar)) return refuse("a scalar is too wide");
  include(&plan->scalar_count, hole->number);
  return fits(launch, hole->place, hole->size);
}

static int parse_map(PyObject* fields, Plan* plan, Launch* launch, size_t index) {
  MapHole* map = &launch->maps[index];
  PyObject* at;
  if (!PyArg_ParseTuple(fields, "O!(O&O&O&O&)(O&O&O&)(O&O&O&O&)O&O&O&O&O&", &PyTuple_Type, &at,
                        to_u64, &map->sizes[0], to_u64, &map->sizes[1], to_u64, &map->sizes[2], to_u64, &map->sizes[3],
                        to_u64, &map->strides[0], to_u64, &map->strides[1], to_u64, &map->strides[2],
                        to_u32, &map->box[0], to_u32, &map->box[1], to_u32, &map->box[2], to_u32, &map->box[3],
                        to_u32, &map->type, to_u32, &map->interleave, to_u32, &map->swizzle,
                        to_u32, &map->promotion, to_u32, &map->fill)) {
    return 0;
  }
  if (!parse_address(at, plan, launch, &map->at, TENSOR_MAP_BYTES)) return 0;
  return map->at.place % TENSOR_MAP_BYTES == 0 || refuse("a tensor map is not aligned");
}

static int copy_block(PyObject* data, Launch* launch) {
  launch->block_bytes = (size_t)PyBytes_Size(data);
  launch->memory = calloc(launch->block_bytes + TENSOR_MAP_BYTES, 1);
  if (!launch->memory) return PyErr_NoMemory() != NULL;
  launch->block = launch->memory + TENSOR_MAP_BYTES - (uintptr_t)launch->memory % TENSOR_MAP_BYTES;
  memcpy(launch->block, PyBytes_AsString(data), launch->block_bytes);
  return 1;
}

static int parse_launch(PyObject* fields, Plan* plan, Launch* launches, size_t index) {
  Launch* launch = &launches[index];
  CUlaunchConfig* config = &launch->config;
  config->gridDimY = config->gridDimZ = config->blockDimY = config->blockDimZ = 1;
  PyObject *attributes, *data, *pointers, *scalars, *maps;
  return PyArg_ParseTuple(fields, "O&O&O&O&O!SO!O!O!", to_pointer, &launch->function, to_u32, &config->gridDimX,
                          to_u32, &config->blockDimX, to_u32, &config->sharedMemBytes, &PyTuple_Type, &attributes,
                          &data, &PyTuple_Type, &pointers, &PyTuple_Type, &scalars, &PyTuple_Type, &maps) &&
         copy_block(data, launch) &&
         (launch->pointers = array_for(pointers, sizeof(PointerHole), &launch->pointer_count)) &&
         (launch->scalars = array_for(scalars, sizeof(ScalarHole), &launch->scalar_count)) &&
         (launch->maps = array_for(maps, sizeof(MapHole), &launch->map_count)) &&
         parse_each(attributes, parse_attribute, plan, launch) && parse_each(pointers, parse_pointer, plan, launch) &&
         parse_each(scalars, parse_scalar, plan, launch) && parse_each(maps, parse_map, plan, launch);
}

static int find_entry_point(PyObject* entry_points, const char* name, void* result) {
  PyObject* address = PyMapping_GetItemString(entry_points, name);
  if (!address) return 0;
  int found = to_pointer(address, result) && (PyObject_IsTrue(address) == 1 || refuse("a driver function is missing"));
  Py_DECREF(address);
  return found;
}

int plan_parse(Plan* plan, PyObject* entry_points, PyObject* launches) {
#define FIND(name) find_entry_point(entry_points, #name, &plan->driver.name)
  int found = FIND(cuCtxGetCurrent) && FIND(cuCtxGetDevice) && FIND(cuCtxPushCurrent) && FIND(cuCtxPopCurrent) &&
              FIND(cuTensorMapEncodeTiled) && FIND(cuTensorMapReplaceAddress) && FIND(cuLaunchKernelEx);
#undef FIND
  if (!found) return 0;
  if (!(plan->lock = PyThread_allocate_lock())) return PyErr_NoMemory() != NULL;
  return (plan->launches = array_for(launches, sizeof(Launch), &plan->launch_count)) &&
         parse_each(launches, parse_launch, plan, plan->launches);
}
