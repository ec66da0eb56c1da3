// A dependent launch starts while the kernel before it in the stream is still running.
#pragma once
#include "common/platform.h"

#if !defined(CKTUNE_EMULATOR)

// No thread may touch global memory before this.
CKTUNE_INLINE void wait_for_previous_kernel() {
#if defined(CKTUNE_SM) && CKTUNE_SM >= 90
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

CKTUNE_INLINE void release_next_kernel() {
#if defined(CKTUNE_SM) && CKTUNE_SM >= 90
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#endif
