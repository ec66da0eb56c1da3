// The passes between a convolution's tensors as the caller has them, and as a kernel wants them:
// channels last, and padded with zeros. cktune/kernels/relayout.py fills the structs.
//
// A block moves a tile of 128 pixels by up to 64 bytes of channels, through shared memory. On the
// caller's side neighbouring threads take neighbouring elements, which suits any size and
// alignment. On the padded side they take whole vectors.
#pragma once
#include "common/global.h"
#include "common/overlap.h"
#include "common/window.h"

#if defined(CKTUNE_CONVOLUTION)

namespace relayout {

constexpr u32 kThreads = 256, kPixelBits = 7, kPixels = 1 << kPixelBits, kRowBytes = 64;
constexpr u32 kVector = 16 / sizeof(Stored), kWidest = kRowBytes / sizeof(Stored);
constexpr i64 kAbsent = -1;

// An axis made of runs, each of which grows from `real` to `padded`.
struct Padding {
  u32 real;
  Divisor padded;

  // The caller's index for a padded one.
  CKTUNE_INLINE i64 real_index(u32 index) const {
    const u32 within = padded.take(index);
    return within < real ? i64{index * real + within} : kAbsent;
  }
};

// One tensor. The padded one is a matrix with a row for each pixel of each image. For filters, an
// image is a filter and a pixel is a tap.
struct Copy {
  u8* callers;
  Stored* padded;
  i64 image_step, pixel_step, channel_step;  // In the caller's tensor, in bytes.
  Padding images, channels;
  Divisor pixels;  // Of one image.
  Divisor tiles_across;
  u32 rows, columns;
  u32 width_bits;  // The logarithm of a tile's channels.

  CKTUNE_INLINE i64 row_offset(u32 row) const {
    u32 index = row;
    const u32 pixel = pixels.take(index);
    const i64 image = images.real_index(index);
    return row >= rows || image == kAbsent ? kAbsent : image * image_step + pixel * pixel_step;
  }

  CKTUNE_INLINE i64 column_offset(u32 column) const {
    const i64 channel = channels.real_index(column);
    return column >= columns || channel == kAbsent ? kAbsent : channel * channel_step;
  }
};

// Neighbouring blocks take the same pixels.
struct Tile {
  u32 row, column, width;

  CKTUNE_INLINE Tile(const Copy& copy, u32 block) : width(1 << copy.width_bits) {
    column = copy.tiles_across.take(block) * width;
    row = block * kPixels;
  }
};

#if defined(CKTUNE_HOST)

template <bool kInward>
CKTUNE_INLINE void move_tile(const Copy& copy, u32 block) {
  const Tile tile(copy, block);
  const u32 width = smaller(tile.width, copy.columns - tile.column);
  i64 column_offsets[kWidest];
  for (u32 i = 0; i < width; ++i) column_offsets[i] = copy.column_offset(tile.column + i);
  for (u32 row = tile.row; row < smaller(tile.row + kPixels, copy.rows); ++row) {
    const i64 row_offset = copy.row_offset(row);
    Stored* padded = copy.padded + u64{row} * copy.columns + tile.column;
    for (u32 i = 0; i < width; ++i) {
      const bool real = row_offset != kAbsent && column_offsets[i] != kAbsent;
      u8* callers = copy.callers + row_offset + column_offsets[i];
      if constexpr (kInward) {
        padded[i] = real ? load_global<Stored>(callers) : Stored{};
      } else if (real) {
        store_global(callers, padded[i]);
      }
    }
  }
}

#else

// The tile's rows are an odd number of words apart, so a column lies in different banks. After them
// comes a table of offsets in the caller's tensor.
constexpr u32 kPitch = kRowBytes + 4, kTableAt = kPixels * kPitch;
constexpr u32 kSharedBytes = kTableAt + kPixels * sizeof(i64);

// It is dynamic, so that it does not count among the resources of the source's main kernel.
#if defined(CKTUNE_AMD)
extern __attribute__((shared, aligned(16))) u8 relayout_memory[];
#elif !defined(CKTUNE_EMULATOR)
extern __shared__ __align__(16) u8 relayout_memory[];
#endif

template <class T>
CKTUNE_INLINE T& shared(u32 offset, bool writing) {
#if defined(CKTUNE_EMULATOR)
  return *static_cast<T*>(
      emulator::check_shared(offset, sizeof(T), alignof(T), kSharedBytes, writing));
#else
  return *reinterpret_cast<T*>(relayout_memory + offset);
#endif
}

// A thread's elements on the caller's side. It keeps one position along the axis that is contiguous
// there, and steps along the other, whose offsets it finds in the table.
class Elements {
 public:
  static constexpr u32 kMost = kPixels * kWidest / kThreads;

  CKTUNE_INLINE Elements(const Copy& copy, const Tile& tile) {
    const bool channels_last = copy.channel_step == sizeof(Stored);
    const u32 along_bits = channels_last ? copy.width_bits : kPixelBits;
    const u32 position = thread_index() & ((1 << along_bits) - 1);
    const auto offset_of = [&](bool is_row, u32 index) {
      return is_row ? copy.row_offset(tile.row + index) : copy.column_offset(tile.column + index);
    };
    const u32 first = thread_index() >> along_bits, step = kThreads >> along_bits;
    const u32 pitch = channels_last ? kPitch : sizeof(Stored);
    const i64 own_offset = offset_of(!channels_last, position);
    count_ = kPixels * tile.width / kThreads;
    exists_ = own_offset != kAbsent;
    start_ = copy.callers + own_offset;
    place_ = position * (channels_last ? sizeof(Stored) : kPitch) + first * pitch;
    place_step_ = step * pitch;
    entry_ = kTableAt + first * sizeof(i64);
    entry_step_ = step * sizeof(i64);
    if (thread_index() < count_ * step) {
      shared<i64>(kTableAt + thread_index() * sizeof(i64), true) =
          offset_of(channels_last, thread_index());
    }
  }

  // Calls visit(i) for each. A narrow tile has a half or a quarter of the most.
  template <class Visit>
  CKTUNE_INLINE void for_each(Visit visit) const {
    CKTUNE_UNROLL
    for (u32 i = 0; i < kMost; ++i) {
      if ((i == kMost / 4 || i == kMost / 2) && i == count_) break;
      visit(i);
    }
  }

  CKTUNE_INLINE Stored& in_tile(u32 i, bool writing) const {
    return shared<Stored>(place_ + i * place_step_, writing);
  }

  // Calls visit(address) if the caller's tensor has the element.
  template <class Visit>
  CKTUNE_INLINE void if_real(u32 i, Visit visit) const {
    const i64 offset = shared<i64>(entry_ + i * entry_step_, false);
    if (exists_ && offset >= 0) visit(start_ + offset);
  }

 private:
  u8* start_;
  bool exists_;
  u32 count_, place_, place_step_, entry_, entry_step_;
};

// Calls visit(address, place, count) for this thread's vectors on the padded side. `count` is how
// many of the elements exist, or 0 if all do and the vector is aligned.
template <class Visit>
CKTUNE_INLINE void for_each_vector(const Copy& copy, const Tile& tile, Visit visit) {
  CKTUNE_UNROLL
  for (u32 pass = 0; pass < kPixels * kWidest / kVector / kThreads; ++pass) {
    const u32 element = (thread_index() + pass * kThreads) * kVector;
    const u32 down = element >> copy.width_bits, across = element & (tile.width - 1);
    const u32 row = tile.row + down, column = tile.column + across;
    if (down >= kPixels || row >= copy.rows || column >= copy.columns) continue;
    const u32 count = copy.columns % kVector ? smaller(kVector, copy.columns - column) : 0;
    visit(copy.padded + u64{row} * copy.columns + column, down * kPitch + across * sizeof(Stored),
          count);
  }
}

CKTUNE_INLINE void move_inward(const Copy& copy, const Tile& tile, const Elements& elements) {
  Stored values[Elements::kMost] = {};
  elements.for_each([&](u32 i) {
    elements.if_real(i, [&](const u8* from) { values[i] = load_global<Stored>(from); });
  });
  elements.for_each([&](u32 i) { elements.in_tile(i, true) = values[i]; });
  block_sync();
  for_each_vector(copy, tile, [](Stored* to, u32 place, u32 count) {
    CKTUNE_NO_UNROLL
    for (u32 i = 0; i < count; ++i) {
      store_global(to + i, shared<Stored>(place + i * sizeof(Stored), false));
    }
    if (count) return;
    Words<16> words;
    CKTUNE_UNROLL
    for (u32 i = 0; i < 4; ++i) words.at[i] = shared<u32>(place + 4 * i, false);
    store_global(to, words);
  });
}

CKTUNE_INLINE void move_outward(const Copy& copy, const Tile& tile, const Elements& elements) {
  for_each_vector(copy, tile, [](const Stored* from, u32 place, u32 count) {
    CKTUNE_NO_UNROLL
    for (u32 i = 0; i < count; ++i) {
      shared<Stored>(place + i * sizeof(Stored), true) = load_global<Stored>(from + i);
    }
    if (count) return;
    const Words<16> words = load_global<Words<16> >(from);
    CKTUNE_UNROLL
    for (u32 i = 0; i < 4; ++i) shared<u32>(place + 4 * i, true) = words.at[i];
  });
  block_sync();
  elements.for_each([&](u32 i) {
    elements.if_real(i, [&](u8* to) { store_global(to, elements.in_tile(i, false)); });
  });
}

template <bool kInward>
CKTUNE_INLINE void move_tile(const Copy& copy, u32 block) {
  release_next_kernel();
  const Tile tile(copy, block);
  const Elements elements(copy, tile);
  if constexpr (kInward) block_sync();  // Going outward, the tile's own barrier covers the table.
  wait_for_previous_kernel();
  if constexpr (kInward) {
    move_inward(copy, tile, elements);
  } else {
    move_outward(copy, tile, elements);
  }
}

#endif

// Two tensors share a launch. The first takes `first_blocks` blocks.
CKTUNE_KERNEL_RESIDENT(kThreads, 6) relayout_inputs(Copy first, Copy second, u32 first_blocks) {
  const bool is_first = block_index() < first_blocks;
  if (is_first) second = first;  // A choice between two references would put both on the stack.
  move_tile<true>(second, block_index() - (is_first ? 0 : first_blocks));
}
CKTUNE_EXPORT(relayout_inputs)

CKTUNE_KERNEL_RESIDENT(kThreads, 6) relayout_output(Copy copy) {
  move_tile<false>(copy, block_index());
}
CKTUNE_EXPORT(relayout_output)

}  // namespace relayout

#endif
