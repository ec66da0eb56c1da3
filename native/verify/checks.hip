// Test patterns, and the comparison with a reference. They run on the device under test, so that
// large problems stay quick. cktune/verify/checks.py defines the result's type C, and appends a
// CKTUNE_FILL for each operand's type and the operation's own reference.
#include "verify/formula.h"

namespace verify {

CKTUNE_INLINE u64 scramble(u64 x) {
  x = (x ^ x >> 31) * 0x9e3779b97f4a7c15;
  x = (x ^ x >> 29) * 0xd6e8feb86659fd93;
  return x ^ x >> 32;
}

// Either -2, -1, 1 and 2, so that every product shows in an exact sum, or uniform up to
// `largest`, which integer types stretch 128 times. The padding between lines is left as it is.
template <class Element>
CKTUNE_INLINE void fill(Element* data, i64 lines, i64 length, i64 ld, i64 seed, i64 integers,
                        float largest) {
  for_each_element(lines, length, [&](i64 index, i64 line, i64 position) {
    const u64 random = scramble(index + (seed << 48));
    const float size =
        integers ? 1 + (random >> 1 & 1)
                 : int(random >> 40) * (kIsInteger<Element> ? 0x1p-17f : 0x1p-24f) * largest;
    // No fp16 subnormals, which gfx90a's matrix instructions flush to zero.
    encode(data[line * ld + position], larger(size, 0x1p-14f) * (1 - 2 * int(random & 1)));
  });
}

#define CKTUNE_FILL(Element)                                                           \
  CKTUNE_KERNEL fill_##Element(Element* data, i64 lines, i64 length, i64 ld, i64 seed, \
                               i64 integers, float largest) {                          \
    verify::fill(data, lines, length, ld, seed, integers, largest);                    \
  }                                                                                    \
  CKTUNE_EXPORT(fill_##Element)

// Uniform from `least` to `most`.
CKTUNE_KERNEL fill_bytes(u8* data, i64 lines, i64 length, i64 ld, i64 seed, i64 least, i64 most) {
  for_each_element(lines, length, [&](i64 index, i64 line, i64 position) {
    const u64 random = scramble(index + (seed << 48)) >> 32;
    data[line * ld + position] = least + (random * (most - least + 1) >> 32);
  });
}
CKTUNE_EXPORT(fill_bytes)

// Counts the wrong elements of a slab in tally[0]. The largest of tally[1] is the worst one: the
// top 24 bits of its error over its bound, then its index counted down from 2^40. A sum beyond
// C's `largest` number may overflow. NaN is right only where the reference is NaN too.
CKTUNE_KERNEL compare(const C* c, const Expected* expected, u64* tally, i64 lines, i64 n, i64 ldc,
                      float largest) {
  const auto clamp = [=](double x) { return x > largest ? largest : x < -largest ? -largest : x; };
  u64 wrong = 0, worst = 0;
  for_each_element(lines, n, [&](i64 index, i64 line, i64 column) {
    const auto found = decode(c[line * ldc + column]);
    const auto [value, bound] = expected[index];
    const float error = magnitude(clamp(found) - clamp(value));
    if (error <= bound || bound < 0) return;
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
