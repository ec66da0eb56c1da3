// An operand of any type and layout, which is read a vector at a time, with its scales applied.
#pragma once
#include "cpu/vectors.h"

namespace cpu {

// A matrix with a line for each of A's rows or B's columns.
template <class T>
struct Lines {
  const T* data;
  i64 batch_step, line_step, step;

  CKTUNE_INLINE const T* at(i64 batch, i64 line, i64 place) const {
    return data + batch * batch_step + line * line_step + place * step;
  }
};

template <class T, class Scale>
struct Operand {
  Lines<T> values;
  Lines<Scale> scales;  // Null if there are none.
  i64 lines_per_scale, group_size;
  const u8* zeros;  // They lie as the scales do. Null where every zero is 8.

  // The kLanes elements from `k` on, which is a multiple of kLanes, and so within one group.
  CKTUNE_INLINE Vector vector_at(i64 batch, i64 line, i64 k, i64 count) const {
    const Scale* scale = scales.at(batch, line / lines_per_scale, k / group_size);
    if constexpr (kSame<T, u8>) {
      return weights(values.at(batch, line, k / 2), scale);
    } else {
      T gathered[kLanes] = {};
      for (int i = 0; i < smaller<i64>(kLanes, count); ++i)
        gathered[i] = *values.at(batch, line, k + i);
      return scales.data ? load(gathered) * *scale : load(gathered);
    }
  }

  CKTUNE_INLINE Vector weights(const u8* packed, const Scale* scale) const {
    constexpr float kE2m1[] = {0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.f, -0.5, -1, -1.5, -2, -3, -4, -6};
    const int zero = zeros ? zeros[scale - scales.data] : 8;
    Vector exact;
    for (int i = 0; i < kLanes; ++i) {
      const int nibble = packed[i / 2] >> i % 2 * 4 & 15;
      exact[i] = kSame<Scale, u8> ? kE2m1[nibble] : nibble - zero;
    }
    if constexpr (kSame<Scale, u8>) {
      const u32 bits = *scale == 255 ? 0x7fc00000 : *scale == 0 ? 1 << 22 : *scale << 23;
      exact *= bit_cast<float>(bits);
    } else {
      exact *= load_first(scale, 1)[0];
    }
    Element rounded[kLanes];
    store(rounded, exact);
    return load(rounded);
  }
};

}  // namespace cpu
