// Two loops that find the processor's roofline: multiply-adds from registers, and a plain read.
#include "common/platform.h"

using Vector = float __attribute__((vector_size(4 * kLanes)));

static void keep(Vector value) {
  volatile Vector kept = value;
  (void)kept;
}

CKTUNE_KERNEL multiply_add(const Vector* data, i64 steps) {
  const Vector factor = data[0] + 0.5f, term = data[1] + 1.0f;
  Vector chains[kChains];
  CKTUNE_UNROLL
  for (int i = 0; i < kChains; ++i) chains[i] = data[i];
  for (i64 step = 0; step < steps; ++step) {
    CKTUNE_UNROLL
    for (int i = 0; i < kChains; ++i) chains[i] = chains[i] * factor + term;
  }
  CKTUNE_UNROLL
  for (int i = 0; i < kChains; ++i) keep(chains[i]);
}
CKTUNE_EXPORT(multiply_add)

// Several streams a thread, since one alone does not keep enough cache misses in flight.
CKTUNE_KERNEL read_memory(const Vector* data, i64 bytes) {
  constexpr int kStreams = 8;
  const i64 length = bytes / sizeof(Vector) / host::this_block.count / kStreams;
  data += host::this_block.index * kStreams * length;
  Vector sums[kStreams] = {};
  for (i64 at = 0; at < length; ++at) {
    CKTUNE_UNROLL
    for (int i = 0; i < kStreams; ++i) sums[i] += data[i * length + at];
  }
  CKTUNE_UNROLL
  for (int i = 0; i < kStreams; ++i) keep(sums[i]);
}
CKTUNE_EXPORT(read_memory)
