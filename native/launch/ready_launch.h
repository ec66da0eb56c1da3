// One launch of one kernel, with its arguments laid out but for the operands' addresses.
#pragma once
#include <algorithm>
#include <array>
#include <cstdint>
#include <cstring>
#include <string>
#include <vector>

namespace cktune::launch {

// A call's addresses, indexed by the slots of its plan.
using Addresses = const std::uintptr_t*;

constexpr std::size_t kTensorMapBytes = 128;  // Also its alignment.
constexpr std::size_t kMostArgumentBytes = 4096, kMostArguments = 256;

struct PlacedPointer {
  std::size_t place;  // Among the arguments' bytes.
  int slot;
  std::int64_t offset;  // Bytes from the slot's address.
};

// The recipe of a TMA descriptor. Dimensions are listed innermost first, and the innermost has no
// stride.
struct PlacedMap {
  std::size_t place;
  int slot;
  std::int64_t element_bytes, swizzle_bytes, offset;
  bool tf32;
  std::vector<std::uint64_t> sizes, stride_bytes;
  std::vector<std::uint32_t> box;    // For im2col, a number of channels and a number of pixels.
  std::vector<std::uint32_t> steps;  // Elements between positions. Empty means 1 along every axis.
  std::vector<int> lower_corner, upper_corner;  // Only an im2col map has them.
};

struct ReadyLaunch {
  // Arguments are laid out as a compiler lays out structs: each member is aligned to its own size,
  // and an argument's start and end to its largest member's.
  void begin_argument(std::size_t largest_member) { starts.push_back(align(largest_member)); }
  void end_argument(std::size_t largest_member) { align(largest_member); }

  // Returns the member's place.
  std::size_t add_member(std::size_t size) {
    const std::size_t place = align(size);
    bytes.resize(place + size);
    return place;
  }

  bool arguments_fit() const {
    return bytes.size() <= kMostArgumentBytes && starts.size() <= kMostArguments;
  }

  std::string entry;
  std::array<unsigned, 3> blocks, threads;
  unsigned shared_bytes, cluster;
  unsigned blocks_per_unit;  // Not zero for a persistent kernel, which strides over its work.
  bool dependent;            // The kernel itself waits for its predecessor.
  std::vector<char> bytes;
  std::vector<std::size_t> starts;
  std::vector<PlacedPointer> pointers;
  std::vector<PlacedMap> maps;
  void* function = nullptr;

 private:
  std::size_t align(std::size_t unit) {
    bytes.resize((bytes.size() + unit - 1) / unit * unit);
    return bytes.size();
  }
};

// A launch's arguments for one call. Each call has a copy on its stack, so threads need no lock.
struct Arguments {
  Arguments(const ReadyLaunch& launch, Addresses addresses) {
    std::copy(launch.bytes.begin(), launch.bytes.end(), bytes);
    for (const auto& [place, slot, offset] : launch.pointers) {
      const std::uintptr_t address = addresses[slot] + offset;
      std::memcpy(bytes + place, &address, sizeof address);
    }
    for (std::size_t i = 0; i < launch.starts.size(); ++i) table[i] = bytes + launch.starts[i];
  }
  Arguments(const Arguments&) = delete;

  alignas(kTensorMapBytes) char bytes[kMostArgumentBytes];
  void* table[kMostArguments];
};

}  // namespace cktune::launch
