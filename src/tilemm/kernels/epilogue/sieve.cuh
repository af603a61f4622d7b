// In a search, result 0 is a chunk of scores, and result 1 says of each whether it passes its row's bar.
//
// Result 1 is stored as one flag for each group of 64 scores, and only where it is true: the selection lowers the flags
// as it reads them. A group whose flag is raised must be stored whole, and the others need not be stored at all.
#pragma once
#include "common/arrays.cuh"

namespace tilemm {

constexpr u32 kSieveColumns = 64;

// For the score at this offset. The chunk's pitch is whole groups, so the kernel's axes do not matter.
template <class Epilogue>
TM_DEVICE void raise_flag(const Epilogue& epilogue, i64 offset) {
  ptx::store_global(epilogue.result1.data + u64(offset) / kSieveColumns, true);
}

}  // namespace tilemm
