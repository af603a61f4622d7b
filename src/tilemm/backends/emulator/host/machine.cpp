// The model's one translation unit.
#include "scheduler.cpp"
#include "threads.cpp"
#include "memory.cpp"
#include "numbers.cpp"
#include "tma.cpp"
#include "tensor_cores.cpp"
