// Lines of 16-bit elements that start inside a word, which no asynchronous copy can move into
// place. The aligned vectors that cover a line are copied instead, with the line's padding as room
// for the one more that takes. Once they have landed, the line is shifted down in shared memory.
#pragma once
#include "multistage/copies.h"

namespace multistage {

// The aligned vectors that lie wholly inside a tensor. A memory checker counts a copy as a read of
// its whole vector, even where it is told to read only the first bytes.
struct WholeVectors {
  const u8 *begin, *end;

  CKTUNE_INLINE WholeVectors(const void* tensor, i64 bytes)
      : begin(rounded_down(reinterpret_cast<u64>(tensor) + 15)),
        end(rounded_down(reinterpret_cast<u64>(tensor) + bytes)) {}

  CKTUNE_INLINE static const u8* rounded_down(u64 address) {
    return reinterpret_cast<const u8*>(address / 16 * 16);
  }
};

template <int kLines, int kLineBytes>
struct SkewedLines {
  static constexpr int kVectors = kLineBytes / 16, kPitch = kLineBytes + 16;

  u32 tile;
  const u8* start;
  i64 pitch;
  u32 lines, line_bytes;  // The part that is inside the matrix.
  WholeVectors whole;

  // Past a line's end it writes zeros, and so it does in the lines from `lines` to `filled_lines`.
  CKTUNE_INLINE void copy(u32 filled_lines) const {
    // Lines that lie eight apart have the same skew, so a thread takes only such lines.
    constexpr int kAlong = smaller(kVectors, kThreads / 8), kDown = kThreads / kAlong;
    CKTUNE_NO_UNROLL
    for (u32 vector = thread_index() % kAlong; vector < kVectors; vector += kAlong)
      copy_down<kDown>(thread_index() / kAlong, 16 * vector, filled_lines);
    copy_down<kThreads>(thread_index(), kLineBytes, filled_lines);
  }

  // For a step whose copies have landed. The whole block must call it.
  CKTUNE_INLINE void realign() const {
    if (start < whole.begin || start + (lines - 1) * pitch + line_bytes > whole.end) {
      copy_outer_elements();
      block_sync();
    }
    shift();
  }

 private:
  // A line stays within one wave, whose neighbouring lanes take neighbouring lines. So the lanes
  // meet in no bank, and the wave's own barrier keeps their writes behind their reads.
  CKTUNE_INLINE void shift() const {
    constexpr int kLanesAlong = smaller(kVectors, 4), kWaveLines = kWaveSize / kLanesAlong;
    constexpr int kRun = smaller(kVectors / kLanesAlong, 4);
    const u32 lane = thread_index() % kWaveSize, wave = thread_index() / kWaveSize;
    CKTUNE_NO_UNROLL
    for (u32 first = wave * kWaveLines; first < lines; first += kThreads / kLanesAlong) {
      const u32 line = first + lane % kWaveLines;
      CKTUNE_NO_UNROLL
      for (u32 vector = lane / kWaveLines * kRun; vector < kVectors; vector += kLanesAlong * kRun) {
        shift_run<kRun>(tile + line * kPitch + 16 * vector, skew_of(line), line < lines);
      }
    }
  }

  CKTUNE_INLINE u32 skew_of(u32 line) const {
    return (u32(reinterpret_cast<u64>(start)) + line * u32(pitch)) % 16;
  }

  // One vector of every kDown-th line. It goes through L1, since lines and steps share sectors.
  template <int kDown>
  CKTUNE_INLINE void copy_down(u32 first_line, u32 byte, u32 filled_lines) const {
    const u32 skew = skew_of(first_line), to = tile + first_line * kPitch + byte;
    const u32 inside = smaller(larger(int(skew + line_bytes) - int(byte), 0), 16);
    const u8* from = start + first_line * pitch - skew + byte;
    CKTUNE_UNROLL
    for (int down = 0; down < kLines; down += kDown, from += kDown * pitch) {
      const u32 line = first_line + down;
      if (line >= filled_lines) continue;
      const bool reads = line < lines && from < whole.end && (down > 0 || from >= whole.begin);
#if defined(CKTUNE_EMULATOR)
      if (reads && inside) emulator::check_global(from, 16, 16);
#endif
      copy_async<16>(to + down * kPitch, from, reads ? inside : 0);
    }
  }

  // Those that no whole vector of the tensor holds.
  CKTUNE_INLINE void copy_outer_elements() const {
    CKTUNE_NO_UNROLL
    for (u32 line = thread_index(); line < lines; line += kThreads) {
      const u8* from = start + line * pitch;
      const auto bytes_before = [&](const u8* place) {
        return u32(smaller<i64>(larger<i64>(place - from, 0), line_bytes));
      };
      const auto copy_bytes = [&](u32 begin, u32 end) {
        CKTUNE_NO_UNROLL
        for (u32 byte = begin; byte < end; byte += 2)
          store_shared(tile + line * kPitch + skew_of(line) + byte, load_global<u16>(from + byte));
      };
      copy_bytes(0, bytes_before(whole.begin));
      copy_bytes(bytes_before(whole.end), line_bytes);
    }
  }

  template <int kRun>
  CKTUNE_INLINE static void shift_run(u32 place, u32 skew, bool active) {
    constexpr int kWords = 4 * kRun;
    Pack<Words<16>, kRun + 1> vectors{};
    CKTUNE_UNROLL
    for (int i = 0; i <= kRun; ++i) {
      if (active) vectors.at[i] = load_shared<Words<16>>(place + 16 * i);
    }
    wave_sync();
    // Registers cannot be indexed at run time, so each bit of the skew has a round of selects.
    u32 words[kWords + 4];
    CKTUNE_UNROLL
    for (int i = 0; i < kWords + 4; ++i) words[i] = vectors.at[i / 4].at[i % 4];
    CKTUNE_UNROLL
    for (int i = 0; i < kWords + 2; ++i) words[i] = skew & 8 ? words[i + 2] : words[i];
    CKTUNE_UNROLL
    for (int i = 0; i < kWords + 1; ++i) words[i] = skew & 4 ? words[i + 1] : words[i];
    CKTUNE_UNROLL
    for (int i = 0; i < kWords; ++i)
      vectors.at[i / 4].at[i % 4] = (u64{words[i + 1]} << 32 | words[i]) >> (8 * skew & 16);
    CKTUNE_UNROLL
    for (int i = 0; i < kRun; ++i) {
      if (active) store_shared(place + 16 * i, vectors.at[i]);
    }
  }
};

}  // namespace multistage
