// The checks on every access: range and alignment, and in shared memory also races and reads of
// what nobody wrote. Races are found from barriers alone, so the order of the threads cannot hide
// one.
#pragma once
#include "emulator/threads.h"

namespace emulator {

inline void check_previous_kernel() {
  if (machine.too_early) fail("accesses global memory before it waits for the previous kernel");
}

inline void* check_global(const void* pointer, size_t size, size_t alignment) {
  check_previous_kernel();
  const auto address = reinterpret_cast<unsigned long long>(pointer);
  if (address % alignment) fail("makes a misaligned access of %zu bytes", size);
  const Launch& launch = *machine.launch;
  bool inside = launch.range_count == 0;
  for (long long i = 0; i < launch.range_count && !inside; ++i) {
    inside = launch.ranges[2 * i] <= address && address + size <= launch.ranges[2 * i + 1];
  }
  if (!inside) fail("accesses %zu bytes out of range, at %#llx", size, address);
  return const_cast<void*>(pointer);
}

// buffer_load_dwordx4 from a raw buffer, at any alignment. Past the buffer's size it gives zeros.
template <class FourWords>
FourWords raw_buffer_load(FourWords descriptor, unsigned offset, unsigned scalar_offset, unsigned) {
  FourWords loaded{};
  const uint64_t size = descriptor[2];
  if (descriptor[1] >> 16 || descriptor[3] != 0x20000 || scalar_offset)
    fail("uses a form of buffer load that is not emulated");
  if (offset >= size) return loaded;
  if (offset + sizeof loaded > size) fail("loads across the end of a buffer");
  const uint64_t address = (uint64_t{descriptor[1]} << 32 | descriptor[0]) + offset;
  __builtin_memcpy(&loaded, check_global(reinterpret_cast<void*>(address), sizeof loaded, 1),
                   sizeof loaded);
  return loaded;
}

constexpr unsigned kMostSharedBytes = 256 << 10;
constexpr unsigned kSeveralThreads = ~0u;

struct History {
  uint64_t written, read;  // The last interval in which the byte was.
  unsigned writer, reader;
  unsigned reading_wave, wave_barriers;  // How many of its own that wave had passed at the time.

  // A wave's own barrier puts its lanes' writes behind their reads.
  bool was_read_before_wave_barrier(unsigned thread) const {
    return reading_wave == thread / kLanes && wave_barriers < machine.wave_barriers[thread];
  }
};

alignas(128) inline unsigned char shared_memory[kMostSharedBytes];
inline History histories[kMostSharedBytes];

inline void* check_shared(unsigned offset, unsigned size, unsigned alignment, unsigned limit,
                          bool writing) {
  if (offset > limit || size > limit - offset)
    fail("accesses shared byte %u, out of range", offset);
  if (offset % alignment) fail("makes a misaligned access of %u bytes of shared memory", size);
  const uint64_t now = machine.interval;
  const unsigned me = machine.thread;
  for (unsigned byte = offset; byte < offset + size; ++byte) {
    History& history = histories[byte];
    const bool others_read = history.read == now && history.reader != me;
    if ((history.written == now && history.writer != me) ||
        (writing && others_read && !history.was_read_before_wave_barrier(me))) {
      fail("races with another thread for shared byte %u: a barrier is missing", byte);
    }
    if (writing) {
      history.written = now, history.writer = me;
    } else {
      if (history.written < machine.block_began)
        fail("reads shared byte %u before it is written", byte);
      const bool other_waves_read = others_read && history.reading_wave != me / kLanes;
      history.reader = others_read ? kSeveralThreads : me;
      history.reading_wave = other_waves_read ? kSeveralThreads : me / kLanes;
      history.wave_barriers = machine.wave_barriers[me];
      history.read = now;
    }
  }
  return shared_memory + offset;
}

// Atomic updates of a word do not race with each other, but do with any other access.
inline unsigned* check_shared_atomic(unsigned offset, unsigned limit) {
  const History& first = histories[offset < limit ? offset : 0];
  if (offset < limit && first.written == machine.interval && first.writer == kSeveralThreads)
    return reinterpret_cast<unsigned*>(shared_memory + offset);
  check_shared(offset, 4, 4, limit, false);
  void* word = check_shared(offset, 4, 4, limit, true);
  for (unsigned byte = offset; byte < offset + 4; ++byte) histories[byte].writer = kSeveralThreads;
  return static_cast<unsigned*>(word);
}

// A copy straight to shared memory (cp.async, or gfx950's direct load) may land at any time until
// it is waited for. So it counts as a write at both ends, and its place holds NaNs in between.
constexpr unsigned kMostCopies = 1024;
constexpr unsigned kMostDirectLoads = 63;  // What vmcnt can count.

inline struct Copy {
  unsigned to;
  unsigned age;  // How many groups have been committed since it began.
  unsigned char bytes[16];
} copies[kMostThreads][kMostCopies];

inline void start_copy(unsigned to, const void* bytes, unsigned limit) {
  unsigned& count = machine.copies[machine.thread];
  if (count == kMostCopies) fail("has more copies in flight than are emulated");
  Copy& copy = copies[machine.thread][count++];
  copy.to = to;
  copy.age = 0;
  __builtin_memcpy(copy.bytes, bytes, 16);
  __builtin_memset(check_shared(to, 16, 16, limit, true), 0xff, 16);
}

inline void commit_copies() {
  for (unsigned i = 0; i < machine.copies[machine.thread]; ++i) ++copies[machine.thread][i].age;
}

inline void finish_copies(unsigned least_age = 0) {
  unsigned& count = machine.copies[machine.thread];
  unsigned kept = 0;
  for (unsigned i = 0; i < count; ++i) {
    const Copy copy = copies[machine.thread][i];
    if (copy.age < least_age) {
      copies[machine.thread][kept++] = copy;
    } else {
      __builtin_memcpy(check_shared(copy.to, 16, 16, kMostSharedBytes, true), copy.bytes, 16);
    }
  }
  count = kept;
}

template <class FourWords>
void start_direct_load(unsigned wave_start, FourWords descriptor, unsigned offset, unsigned limit) {
  if (machine.copies[machine.thread] == kMostDirectLoads)
    fail("has too many direct loads in flight");
  if (descriptor[2] && (descriptor[0] + offset) % 16) fail("makes a misaligned direct load");
  const FourWords loaded = raw_buffer_load(descriptor, offset, 0, 0);
  start_copy(wave_start + 16 * lane(), &loaded, limit);
}

}  // namespace emulator
