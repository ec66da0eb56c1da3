// How the host runtime calls a kernel: once for each block of its grid, as on a GPU.
#pragma once
#include "host/call.h"

namespace host {

struct Block {
  long long index;
  long long count;
  void* shared;  // Scratch memory of the thread that runs the block, aligned to 64 bytes.
};

using Entry = void (*)(void* const* arguments, const Block* block);

inline thread_local Block this_block;

}  // namespace host
