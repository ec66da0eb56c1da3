// The tensor memory accelerator: boxes between a tensor and swizzled shared memory.
#pragma once
#include "emulator/mbarrier.h"

namespace emulator {

// cktune/runtime/emulated_maps.py fills it. Dimensions are innermost first.
struct alignas(128) TensorMap {
  unsigned char* address;
  int64_t sizes[5], strides[5];
  int16_t box[5], lower[3], upper[3];  // An im2col box is channels, then pixels.
  uint8_t steps[5], rank, swizzle_bytes, im2col, tf32;
};
static_assert(sizeof(TensorMap) == 128);

// Which box an instruction names.
struct Request {
  int rank, at[5];
  bool im2col;
  unsigned offsets[3];
};

// Within a span, a 16-byte unit's number is XORed with that of the address's 128-byte line.
inline unsigned swizzled(unsigned address, unsigned span) {
  return span ? address ^ (address >> 3 & (span - 16)) : address;
}

// A box lies in shared memory as lines, each a run along the tensor's innermost dimension.
class Box {
 public:
  Box(const TensorMap& map, const Request& request) : map_(map), request_(request) {
    if (request.rank != map.rank || request.im2col != map.im2col)
      fail("uses a tensor map of another rank or mode than the instruction's");
    if (request.at[0] * map.strides[0] % 16) fail("starts a TMA box off a 16-byte boundary");
    for (int axis = 0; map.im2col && axis < map.rank - 2; ++axis) {
      if (request.at[axis + 1] < map.lower[axis] || request.at[axis + 1] >= end_of(axis))
        fail("puts the filter's base outside the im2col bounding box");
      if (request.offsets[axis] >> 16 / (map.rank - 2))
        fail("has an im2col offset of %u, which is too large", request.offsets[axis]);
    }
    check_previous_kernel();
  }

  unsigned bytes() const { return lines() * line_bytes(); }

  // `place` is where the shared address `to` lies on the host.
  void load(unsigned char* place, unsigned to) const {
    for_each_unit(to, [&](unsigned address, const unsigned char* from, unsigned inside) {
      uint32_t words[4] = {};
      if (inside) memcpy(words, check_global(from, inside, 16), inside);
      for (int i = 0; map_.tf32 && i < 4; ++i)
        words[i] = (words[i] + 0xfff + (words[i] >> 13 & 1)) & ~0x1fffu;
      memcpy(place + int(address - to), words, 16);
    });
  }

  // An H100 writes the whole of a unit that starts inside the tensor.
  void store(unsigned from) const {
    for_each_unit(from, [&](unsigned address, unsigned char* to, unsigned inside) {
      if (inside) memcpy(check_global(to, 16, 16), shared_bytes(own_rank(), address, 16, 16), 16);
    });
  }

 private:
  unsigned line_bytes() const { return map_.box[0] * map_.strides[0]; }
  int64_t end_of(int axis) const { return map_.sizes[axis + 1] + map_.upper[axis]; }

  unsigned lines() const {
    unsigned count = 1;
    for (int i = 1; i < (map_.im2col ? 2 : map_.rank); ++i) count *= map_.box[i];
    return count;
  }

  // A tiled box counts through its sides. An im2col one walks the bounding box, image after image.
  void next_line(int64_t* at) const {
    for (int i = 1; i < map_.rank; ++i) {
      at[i] += map_.steps[i];
      if (i == map_.rank - 1) return;
      if (at[i] < (map_.im2col ? end_of(i - 1) : int64_t{request_.at[i]} + map_.box[i])) return;
      at[i] = map_.im2col ? map_.lower[i - 1] : request_.at[i];
    }
  }

  // Calls visit(shared address, global address, how many bytes are inside the tensor).
  template <class Visit>
  void for_each_unit(unsigned address, Visit visit) const {
    int64_t at[5];
    for (int i = 0; i < 5; ++i) at[i] = request_.at[i];
    const int64_t start = at[0] * map_.strides[0], length = map_.sizes[0] * map_.strides[0];
    for (unsigned left = lines(); left; --left, next_line(at)) {
      bool inside = true;
      int64_t line = 0;
      for (int i = 1; i < map_.rank; ++i) {
        const int64_t index =
            at[i] + (map_.im2col && i < map_.rank - 1 ? request_.offsets[i - 1] : 0);
        inside &= 0 <= index && index < map_.sizes[i];
        line += index * map_.strides[i];
      }
      for (int64_t byte = start; byte < start + line_bytes(); byte += 16, address += 16) {
        const int64_t rest = inside && 0 <= byte && byte < length ? length - byte : 0;
        visit(swizzled(address, map_.swizzle_bytes), map_.address + line + byte,
              rest < 16 ? rest : 16);
      }
    }
  }

  TensorMap map_;
  Request request_;
};

// Into each block of the mask, at the same addresses.
inline void load_box(unsigned to, const Box& box, unsigned landed, unsigned blocks) {
  for (unsigned rank = 0; blocks >> rank; ++rank) {
    if (blocks >> rank & 1) {
      start_transfer(rank, to, box.bytes(), 128, landed,
                     [=](unsigned char* place) { box.load(place, to); });
    }
  }
}

// It reads shared memory only when its thread waits for it.
inline void store_box(const Box& box, unsigned from) {
  shared_bytes(own_rank(), from, box.bytes(), 128);
  own_thread().stores.add([=] { box.store(from); });
}

}  // namespace emulator
