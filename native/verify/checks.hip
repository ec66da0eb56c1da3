// Test patterns, the fp64 reference, and the comparison with it. They run on the device under
// test, so that large problems stay quick. cktune/verify/ defines the types A, B and C.
#include "verify/formula.h"
#if defined(CKTUNE_CONVOLUTION)
#include "verify/convolution.h"
#endif

namespace verify {

CKTUNE_INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// Either -2, -1, 1 and 2, so that every product shows in an exact sum, or uniform in (-1, 1),
// which integer types stretch to (-128, 128). The padding between lines is left as it is.
template <class Element>
CKTUNE_INLINE void fill(Element* data, i64 lines, i64 length, i64 ld, i64 seed, i64 integers) {
  for_each_element(lines, length, [&](i64 index, i64 line, i64 position) {
    const u64 random = scramble(index + (seed << 48));
    const float size = integers ? 1 + (random >> 1 & 1)
                                : int(random >> 40) * (kIsInteger<Element> ? 0x1p-17f : 0x1p-24f);
    // No fp16 subnormals, which gfx90a's matrix instructions flush to zero.
    encode(data[line * ld + position], larger(size, 0x1p-14f) * (1 - 2 * int(random & 1)));
  });
}

#define CKTUNE_FILL(name, Element)                                                           \
  CKTUNE_KERNEL name(Element* data, i64 lines, i64 length, i64 ld, i64 seed, i64 integers) { \
    fill(data, lines, length, ld, seed, integers);                                           \
  }                                                                                          \
  CKTUNE_EXPORT(name)
CKTUNE_FILL(fill_a, A)
CKTUNE_FILL(fill_b, B)
CKTUNE_FILL(fill_c, C)
CKTUNE_FILL(fill_scale, fp32)

constexpr int kHeight = 4, kWidth = 8;

// Fills `expected` for a slab: `rows` rows from `first_row` on, of `batches` matrices from
// `first_batch` on. A thread takes a kHeight x kWidth patch.
CKTUNE_KERNEL reference(const A* a, const B* b, const C* old_c, const float* a_scales,
                        const float* b_scales, Expected* expected, i64 first_batch, i64 batches,
                        i64 first_row, i64 rows, i64 n, i64 k, i64 a_batch, i64 a_row, i64 a_k,
                        i64 b_batch, i64 b_k, i64 b_column, i64 c_batch, i64 ldc, i64 a_scale_batch,
                        i64 b_scale_batch, i64 scale_step, float alpha, float beta, Bound bound) {
  // Neighbouring threads take a block of patches 8 high, which share their loads.
  const i64 down = ceil_div<i64>(rows, 8 * kHeight), across = ceil_div<i64>(n, kWidth);
  const Share share(batches * down * across * 8);
  for (i64 patch = share.begin; patch < share.end; patch += share.step) {
    const i64 batch = patch / 8 / across / down;
    const i64 row = (patch / 8 / across % down * 8 + patch % 8) * kHeight;
    const i64 column = patch / 8 % across * kWidth;
    if (row >= rows) continue;
    const A* a_patch = a + (first_batch + batch) * a_batch + (first_row + row) * a_row;
    const B* b_patch = b + (first_batch + batch) * b_batch + column * b_column;
    const int last_row = smaller<i64>(kHeight, rows - row) - 1;
    const int last_column = smaller<i64>(kWidth, n - column) - 1;

    double sums[kHeight][kWidth] = {};
    float sizes[kHeight][kWidth] = {};
    CKTUNE_NO_UNROLL
    for (i64 step = 0; step < k; ++step) {
      float right[kWidth];
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        right[j] = decode(b_patch[step * b_k + smaller(j, last_column) * b_column]);
      }
      CKTUNE_UNROLL
      for (int i = 0; i < kHeight; ++i) {
        const float left = decode(a_patch[smaller(i, last_row) * a_row + step * a_k]);
        for (int j = 0; j < kWidth; ++j) sums[i][j] += double{left} * right[j];
        for (int j = 0; j < kWidth; ++j) sizes[i][j] += magnitude(left) * magnitude(right[j]);
      }
    }

    CKTUNE_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        if (i > last_row || j > last_column) continue;
        const i64 at = (first_batch + batch) * c_batch + (first_row + row + i) * ldc + column + j;
        const double old = beta == 0 ? 0 : double{beta} * decode(old_c[at]);
        double factor = alpha;
        if (a_scales) {
          factor *=
              a_scales[(first_batch + batch) * a_scale_batch + (first_row + row + i) * scale_step];
          factor *= b_scales[(first_batch + batch) * b_scale_batch + (column + j) * scale_step];
        }
        expected[(batch * rows + row + i) * n + column + j] = bound.around(
            factor * sums[i][j] + old, magnitude(factor) * sizes[i][j] + magnitude(old));
      }
    }
  }
}
CKTUNE_EXPORT(reference)

// Counts the wrong elements of a slab in tally[0]. The largest of tally[1] is the worst one: the
// top 24 bits of its error over its bound, then its index counted down from 2^40. A sum beyond
// C's `largest` number may overflow. NaN is right only where the reference is NaN too.
CKTUNE_KERNEL compare(const C* c, const Expected* expected, u64* tally, i64 lines, i64 n, i64 ldc,
                      float largest, float slack) {
  const auto clamp = [=](double x) { return x > largest ? largest : x < -largest ? -largest : x; };
  u64 wrong = 0, worst = 0;
  for_each_element(lines, n, [&](i64 index, i64 line, i64 column) {
    const auto found = decode(c[line * ldc + column]);
    const auto [value, bound] = expected[index];
    const float error = magnitude(clamp(found) - clamp(value));
    if (error <= slack * bound) return;
    if (value != value && found != found) return;
    if (kFeedsFormula && bound > 0x1.fffffep127f) return;
    const u64 severity = bit_cast<u32>(magnitude(bound > 0 ? error / bound : error)) >> 8;
    const u64 rank = severity << 40 | ((1ull << 40) - 1 - index);
    ++wrong;
    worst = rank > worst ? rank : worst;
  });
  atomic_add(tally, wrong);
  atomic_max(tally + 1, worst);
}
CKTUNE_EXPORT(compare)

// Counts the bytes that are no longer 0xff, in `lines` runs of `length` bytes.
CKTUNE_KERNEL count_touched(const u8* data, u64* tally, i64 lines, i64 length, i64 pitch) {
  u64 touched = 0;
  for_each_element(lines, length, [&](i64, i64 line, i64 position) {
    touched += data[line * pitch + position] != 0xff;
  });
  atomic_add(tally, touched);
}
CKTUNE_EXPORT(count_touched)

// A sum in which a word's position counts, to notice a write into an input.
CKTUNE_KERNEL checksum(const u64* data, u64* tally, i64 words) {
  const Share share(words);
  u64 sum = 0;
  for (i64 i = share.begin; i < share.end; i += share.step) {
    sum += (data[i] ^ data[i] >> 32) * (2 * i + 1);
  }
  atomic_add(tally, sum);
}
CKTUNE_EXPORT(checksum)

}  // namespace verify
