// Dividing steps of K among the workers of a grid, which are blocks or clusters.
#pragma once
#include "common/platform.h"

// `total` things in `parts` consecutive ranges, whose sizes differ by at most one.
struct EvenSplit {
  u32 total, parts;

  CKTUNE_INLINE u32 size(u32 part) const { return total / parts + (part < total % parts); }
  CKTUNE_INLINE u32 begin(u32 part) const {
    return part * (total / parts) + smaller(part, total % parts);
  }
};

// Consecutive steps of K for one unit, which is a tile or a cluster's tiles. With no steps, the
// worker is done.
struct WorkItem {
  u32 unit, first_step, steps;
};

// Stream-K. The steps of the last, partial wave of units, and of one full wave beside it, are
// divided evenly, whatever unit they belong to. The other units follow whole.
//
// A worker goes through its range from the end backwards. So the only item that does not finish its
// unit comes first, and its partial sums are in the workspace before the worker waits for anything.
// The worker that does finish a unit waits only for earlier ones, which a GPU has started before
// it: even a grid that is not all resident cannot deadlock.
struct StreamK {
  u32 units, unit_steps, workers, worker;

  // How many units have their steps divided.
  CKTUNE_INLINE u32 streamed() const {
    return units % workers ? smaller(units, units % workers + workers) : 0;
  }
  CKTUNE_INLINE u32 begin(u32 of) const {
    return EvenSplit{streamed() * unit_steps, workers}.begin(of);
  }

  CKTUNE_INLINE WorkItem whole(u32 unit) const { return {unit, 0, unit < units ? unit_steps : 0}; }

  CKTUNE_INLINE WorkItem ending_at(u32 end) const {
    if (end == begin(worker)) return whole(streamed() + worker);
    const u32 unit = (end - 1) / unit_steps, start = larger(begin(worker), unit * unit_steps);
    return {unit, start - unit * unit_steps, end - start};
  }

  CKTUNE_INLINE WorkItem first() const { return ending_at(begin(worker + 1)); }

  CKTUNE_INLINE WorkItem next(WorkItem item) const {
    return item.unit < streamed() ? ending_at(item.unit * unit_steps + item.first_step)
                                  : whole(item.unit + workers);
  }

  CKTUNE_INLINE bool finishes(WorkItem item) const {
    return item.first_step + item.steps == unit_steps;
  }

  // Calls visit(worker) for each that wrote partial sums of the item's unit, in a fixed order.
  template <class Visit>
  CKTUNE_INLINE void for_each_peer(WorkItem item, Visit visit) const {
    if (item.first_step == 0) return;
    CKTUNE_NO_UNROLL
    for (u32 other = worker; begin(other) > item.unit * unit_steps;) visit(--other);
  }
};

// Stream-K flags hold this sentinel while they are set, and each launch clears those that it sets.
// No other data will spell these 64 bits, which are two odd NaNs, so the workspace needs no memset.
constexpr u64 kFlagSet = 0x7fa5c3e1'ff96d2b7;
