// A kernel spells its own parameters at compile time, into a string in its code object:
//   cktune::tile<arch=gfx942,dtype=fp16,layout=rcr,...>
#pragma once
#include "common/platform.h"

namespace four_bit {
struct int4;
struct mxfp4;
}  // namespace four_bit

namespace reflect {

struct Shape {
  int m, n, k;
};

template <class T>
constexpr const char* type_name() {
  if (kSame<T, fp16>) return "fp16";
  if (kSame<T, bf16>) return "bf16";
  if (kSame<T, fp8>) return "fp8";
  if (kSame<T, bf8>) return "bf8";
  if (kSame<T, int8>) return "int8";
  if (kSame<T, tf32>) return "tf32";
  if (kSame<T, four_bit::int4>) return "int4";
  if (kSame<T, four_bit::mxfp4>) return "mxfp4";
  return kSame<T, int32> ? "int32" : "fp32";
}

struct Instance {
  char text[380] = {};
  int size = 0;

  // The architecture is the compiler's own word for its target.
  constexpr explicit Instance(const char* family) {
    put("cktune::"), put(family), put("<arch=");
#if defined(CKTUNE_AMD)
    put(CKTUNE_AMD);
#elif defined(CKTUNE_SM)
    put("sm"), put(CKTUNE_SM);
#elif defined(__AVX512F__)
    put("avx512");
#elif defined(__AVX2__)
    put("avx2");
#elif defined(__aarch64__)
    put("neon");
#else
    put("sse2");
#endif
    text[size] = '>';
  }

  template <class Value>
  constexpr Instance with(const char* name, Value value) const {
    Instance longer = *this;
    longer.put(","), longer.put(name), longer.put("="), longer.put(value);
    longer.text[longer.size] = '>';
    return longer;
  }

  constexpr Instance with_unless_zero(const char* name, int value) const {
    return value ? with(name, value) : *this;
  }

  // How a convolution's implicit operands lie tells its direction.
  constexpr Instance with_layout(bool a_row_major, bool b_row_major) const {
#if defined(CKTUNE_CONVOLUTION)
    return with("layout", kRank == 1   ? "nwgc"
                          : kRank == 2 ? "nhwgc"
                                       : "ndhwgc")
        .with("direction", !a_row_major  ? "bwd_weight"
                           : b_row_major ? "bwd_data"
                                         : "fwd");
#else
    const char letters[] = {a_row_major ? 'r' : 'c', b_row_major ? 'r' : 'c', 'r', 0};
    return with("layout", letters);
#endif
  }

  constexpr void put(const char* word) {
    while (*word) text[size++] = *word++;
  }

  constexpr void put(int number) {
    int place = 1;
    while (number / place >= 10) place *= 10;
    for (; place; place /= 10) text[size++] = '0' + number / place % 10;
  }

  constexpr void put(bool flag) { put(flag ? "True" : "False"); }
  constexpr void put(Shape shape) { put(shape.m), put("x"), put(shape.n), put("x"), put(shape.k); }
};

}  // namespace reflect
