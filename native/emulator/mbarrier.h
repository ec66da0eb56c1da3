// mbarriers, and the writes to shared memory that they count. A phase completes when no arrival is
// pending and as many bytes have landed as were expected.
#pragma once
#include "emulator/cluster.h"

namespace emulator {

constexpr unsigned kMostCount = (1 << 20) - 1;  // Of arrivals, and of bytes.

inline void initialise_mbarrier(unsigned address, unsigned arrivals) {
  shared_bytes(own_rank(), address, 8, 8);
  Block& block = own_block();
  if (arrivals < 1 || arrivals > kMostCount) fail("gives an mbarrier %u arrivals", arrivals);
  if (block.mbarrier_count == kMostMBarriers) fail("has more mbarriers than are emulated");
  block.mbarriers[block.mbarrier_count++] = {address, arrivals, arrivals, 0, 0};
}

inline MBarrier& mbarrier(unsigned rank, unsigned address) {
  shared_bytes(rank, address, 8, 8);
  Block& block = cluster->blocks[rank];
  for (unsigned i = 0; i < block.mbarrier_count; ++i) {
    if (block.mbarriers[i].address == address) return block.mbarriers[i];
  }
  fail("uses the mbarrier at byte %u before it is initialised", address - kSharedBase);
}

inline void settle(MBarrier& barrier) {
  if (barrier.pending || barrier.bytes) return;
  barrier.pending = barrier.arrivals, ++barrier.phase;
  cluster->phase_completed = true;
}

inline void arrive_at(MBarrier& barrier, unsigned expected_bytes) {
  if (!barrier.pending) fail("arrives at an mbarrier that expects no more arrivals");
  if (expected_bytes > kMostCount) fail("has a wrong expect_tx of %u bytes", expected_bytes);
  barrier.bytes += expected_bytes, --barrier.pending;
  settle(barrier);
}

inline void await_phase(unsigned address, unsigned parity) {
  const MBarrier& barrier = mbarrier(own_rank(), address);
  while (barrier.phase % 2 == parity) await_change(barrier.phase, "an mbarrier");
}

// Runs the action for this thread, after all earlier transfers, when no thread can go on without.
template <class Action>
void defer(Action action) {
  cluster->transfers.add([=, block = machine.block, thread = machine.thread] {
    machine.block = block, machine.thread = thread, machine.too_early = false;
    action();
  });
}

// The destination is poisoned now, and write(destination) fills it only when no thread can go on
// without. So a kernel gets NaN both if it refills a buffer too early and if it reads one too
// early.
template <class Write>
void start_transfer(unsigned rank, unsigned to, unsigned size, unsigned alignment, unsigned landed,
                    Write write) {
  memset(shared_bytes(rank, to, size, alignment), kPoison, size);
  mbarrier(rank, landed);
  defer([=] {
    write(shared_bytes(rank, to, size, alignment));
    MBarrier& barrier = mbarrier(rank, landed);
    barrier.bytes -= size;
    settle(barrier);
  });
}

}  // namespace emulator
