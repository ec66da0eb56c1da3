// The matrix instructions, with the hardware's own lane layouts. Each lane puts its part of A and
// B into the wave's matrices; when all have, each works out its part of D.
#pragma once
#include <cstring>

#include "emulator/threads.h"

namespace emulator {

// A sign bit, then kExponent and kFraction bits. Numbers above kLargest are infinity, then NaN.
template <class Storage, int kExponent, int kFraction, unsigned kLargest, bool kFnuz = false>
struct Float {
  using Bits = Storage;

  static double value(Bits bits) {
    const unsigned sign = 1u << (kExponent + kFraction), size = bits & (sign - 1);
    const unsigned exponent = size >> kFraction, fraction = size % (1u << kFraction);
    if (kFnuz ? bits == sign : size > kLargest && fraction) return __builtin_nan("");
    const int scale =
        int(exponent ? exponent : 1) - ((1 << (kExponent - 1)) - 1 + kFnuz) - kFraction;
    const double power = __builtin_bit_cast(double, uint64_t(1023 + scale) << 52);
    const double magnitude =
        size > kLargest ? __builtin_inf() : (fraction + (exponent ? 1u << kFraction : 0)) * power;
    return bits & sign ? -magnitude : magnitude;
  }
};

struct I8 {
  using Bits = int8_t;
  static double value(Bits bits) { return bits; }
};

using F32 = Float<uint32_t, 8, 23, 0x7f7fffff>;
using F16 = Float<uint16_t, 5, 10, 0x7bff>;
using BF16 = Float<uint16_t, 8, 7, 0x7f7f>;
#if defined(__gfx942__)
using FP8 = Float<uint8_t, 4, 3, 0x7f, true>;
using BF8 = Float<uint8_t, 5, 2, 0x7f, true>;
#else
using FP8 = Float<uint8_t, 4, 3, 0x7e>;
using BF8 = Float<uint8_t, 5, 2, 0x7b>;
#endif

// For element e of a lane: a() gives (row, k), b() gives (k, column) and d() gives (row, column).
struct Position {
  int row, column;
};

template <int kSide, int kK>
struct Mfma {
  static constexpr int kDepth = kK, kA = kK * kSide / 64, kB = kA, kD = kSide * kSide / 64,
                       kRepeatFrom = 64;
  static Position a(int lane, int e) { return {lane % kSide, kA * (lane / kSide) + e}; }
  static Position b(int lane, int e) { return {kB * (lane / kSide) + e, lane % kSide}; }
  static Position d(int lane, int e) {
    return {8 * (e / 4) + 4 * (lane / kSide) + e % 4, lane % kSide};
  }
};

struct Rdna3Wmma {
  static constexpr int kDepth = 16, kA = 16, kB = 16, kD = 8, kRepeatFrom = 16;
  static Position a(int lane, int e) { return {lane % 16, e}; }
  static Position b(int lane, int e) { return {e, lane % 16}; }
  static Position d(int lane, int e) { return {2 * e + lane / 16, lane % 16}; }
};

// The halves of the wave take turns at K, 8 bytes at a time.
template <int kElementBytes>
struct Rdna4Wmma {
  static constexpr int kDepth = 16, kA = 8, kB = 8, kD = 8, kRepeatFrom = 32,
                       kTurn = 8 / kElementBytes;
  static int k(int lane, int e) { return (2 * (e / kTurn) + lane / 16) * kTurn + e % kTurn; }
  static Position a(int lane, int e) { return {lane % 16, k(lane, e)}; }
  static Position b(int lane, int e) { return {k(lane, e), lane % 16}; }
  static Position d(int lane, int e) { return {8 * (lane / 16) + e, lane % 16}; }
};

template <int kElementBytes>
struct MmaSync {
  static constexpr int kWord = 4 / kElementBytes;
  static constexpr int kDepth = 8 * kWord, kA = 4 * kWord, kB = 2 * kWord, kD = 4, kRepeatFrom = 32;
  static int k(int lane, int e, int half) { return (4 * half + lane % 4) * kWord + e % kWord; }
  static Position a(int lane, int e) {
    return {lane / 4 + e / kWord % 2 * 8, k(lane, e, e / kWord / 2)};
  }
  static Position b(int lane, int e) { return {k(lane, e, e / kWord), lane / 4}; }
  static Position d(int lane, int e) { return {lane / 4 + e / 2 * 8, lane % 4 * 2 + e % 2}; }
};

// Two of them, since the first lane starts its next instruction before the last has finished this
// one.
inline struct Exchange {
  double a[32][128], b[32][128];  // By row and k, and by column and k.
  uint32_t lines[32][4];
} exchanges[2];

inline Exchange& exchange() { return exchanges[machine.turn % 2]; }

template <class Layout, class Format, class BFormat, class Sum>
__attribute__((noinline)) void multiply(Sum* d, const void* a, const void* b) {
  Exchange& wave = exchange();
  const auto put = [](auto format, double& place, const void* operand, int e) {
    typename Format::Bits bits;
    memcpy(&bits, static_cast<const char*>(operand) + e * sizeof bits, sizeof bits);
    const double value = format.value(bits);
    if (lane() >= Layout::kRepeatFrom && memcmp(&place, &value, sizeof value)) {
      fail("must hold the same operands as the lane %d before it", Layout::kRepeatFrom);
    }
    place = value;
  };
  for (int e = 0; e < Layout::kA; ++e) {
    const auto [row, k] = Layout::a(lane(), e);
    put(Format{}, wave.a[row][k], a, e);
  }
  for (int e = 0; e < Layout::kB; ++e) {
    const auto [k, column] = Layout::b(lane(), e);
    put(BFormat{}, wave.b[column][k], b, e);
  }
  pause(Pause::kWaveInstruction);
  for (int e = 0; e < Layout::kD; ++e) {
    const auto [row, column] = Layout::d(lane(), e);
    double sum = d[e];
    for (int k = 0; k < Layout::kDepth; ++k) sum += wave.a[row][k] * wave.b[column][k];
    d[e] = Sum(0.5) == 0 ? Sum(int64_t(sum)) : Sum(sum);
  }
}

// In the form of AMD's built-ins, which pass vectors by value.
template <class Layout, class Format, class BFormat = Format, class Operand, class Sums>
Sums built_in(Operand a, Operand b, Sums c, int = 0, int = 0, int = 0) {
  static_assert(sizeof a == Layout::kA * sizeof(typename Format::Bits) &&
                sizeof c == 4 * Layout::kD);
  decltype(+c[0]) d[Layout::kD];
  memcpy(d, &c, sizeof c);
  multiply<Layout, Format, BFormat>(d, &a, &b);
  memcpy(&c, d, sizeof c);
  return c;
}

// gfx950's f8f6f4 instructions, with no scales. Format 0 is fp8, and 1 is bf8.
template <class Layout, class Operand, class Sums>
Sums f8f6f4(Operand a, Operand b, Sums c, int a_format, int b_format, int, int a_scale, int,
            int b_scale) {
  if (a_format > 1 || b_format > 1 || a_scale || b_scale)
    fail("uses a form of MFMA that is not emulated");
  if (a_format)
    return b_format ? built_in<Layout, BF8, BF8>(a, b, c) : built_in<Layout, BF8, FP8>(a, b, c);
  return b_format ? built_in<Layout, FP8, BF8>(a, b, c) : built_in<Layout, FP8, FP8>(a, b, c);
}

template <class Layout, class Operand, class Sums>
Sums integer_wmma(bool a_signed, Operand a, bool b_signed, Operand b, Sums c, bool saturate) {
  if (!a_signed || !b_signed || saturate) fail("uses a form of WMMA that is not emulated");
  return built_in<Layout, I8>(a, b, c);
}

template <class Format, class BFormat, class Sum>
void mma_sync(Sum* d, const uint32_t* a, const uint32_t* b) {
  multiply<MmaSync<sizeof(typename Format::Bits)>, Format, BFormat>(d, a, b);
}

inline void ldmatrix_x4(uint32_t* words, const void* line) {
  Exchange& wave = exchange();
  memcpy(wave.lines[lane()], line, 16);
  pause(Pause::kWaveInstruction);
  for (int matrix = 0; matrix < 4; ++matrix)
    words[matrix] = wave.lines[8 * matrix + lane() / 4][lane() % 4];
}

inline void ldmatrix_x4_trans(uint32_t* words, const void* line) {
  Exchange& wave = exchange();
  memcpy(wave.lines[lane()], line, 16);
  pause(Pause::kWaveInstruction);
  for (int matrix = 0; matrix < 4; ++matrix) {
    const auto element = [&](int row) {
      return wave.lines[8 * matrix + row][lane() / 8] >> lane() / 4 % 2 * 16 & 0xffff;
    };
    words[matrix] = element(lane() % 4 * 2) | element(lane() % 4 * 2 + 1) << 16;
  }
}

}  // namespace emulator
