// Lines of 16-bit elements that start inside a word, which no asynchronous copy can move into
// place. The aligned vectors that cover a line are copied instead, with the line's padding as room
// for the one more that takes. Once they have landed, the line is shifted down in shared memory.
#pragma once
#include "multistage/copies.h"

namespace multistage {

template <int kLines, int kLineBytes>
struct SkewedLines {
  static constexpr int kVectors = kLineBytes / 16, kPitch = kLineBytes + 16;

  u32 tile;
  const u8* start;
  i64 pitch;
  u32 lines, line_bytes;  // The part that is inside the matrix.

  // Past a line's end it writes zeros, and so it does in the lines from `lines` to `filled_lines`.
  // Nothing ahead of `tensor` is read.
  CKTUNE_INLINE void copy(u32 filled_lines, const u8* tensor) const {
    // Lines that lie eight apart have the same skew, so a thread takes only such lines.
    constexpr int kAlong = smaller(kVectors, kThreads / 8), kDown = kThreads / kAlong;
    CKTUNE_NO_UNROLL
    for (u32 vector = thread_index() % kAlong; vector < kVectors; vector += kAlong)
      copy_down<kDown>(thread_index() / kAlong, 16 * vector, filled_lines, tensor);
    copy_down<kThreads>(thread_index(), kLineBytes, filled_lines, tensor);
    if (start - tensor < 16) copy_first_elements(filled_lines, tensor);
  }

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

 private:
  CKTUNE_INLINE u32 skew_of(u32 line) const {
    return (u32(reinterpret_cast<u64>(start)) + line * u32(pitch)) % 16;
  }

  // One vector of every kDown-th line. It goes through L1, since lines and steps share sectors.
  template <int kDown>
  CKTUNE_INLINE void copy_down(u32 first_line, u32 byte, u32 filled_lines, const u8* tensor) const {
    const u32 skew = skew_of(first_line), to = tile + first_line * kPitch + byte;
    const u32 inside = smaller(larger(int(skew + line_bytes) - int(byte), 0), 16);
    const u8* from = start + first_line * pitch - skew + byte;
    CKTUNE_UNROLL
    for (int down = 0; down < kLines; down += kDown, from += kDown * pitch) {
      const u32 line = first_line + down;
      if (line < filled_lines && (down > 0 || from >= tensor))
        copy_async<16>(to + down * kPitch, from, line < lines ? inside : 0);
    }
  }

  // The vectors that begin ahead of a tensor whose own address is misaligned. Only its first eight
  // lines can have one.
  CKTUNE_INLINE void copy_first_elements(u32 filled_lines, const u8* tensor) const {
    const u32 line = thread_index(), skew = skew_of(line);
    const u8* from = start + line * pitch - skew;
    if (line >= filled_lines || from >= tensor) return;
    CKTUNE_NO_UNROLL
    for (u32 byte = 0; byte < 16; byte += 2) {
      const bool inside = line < lines && byte >= skew && byte - skew < line_bytes;
      store_shared<u16>(tile + line * kPitch + byte, inside ? load_global<u16>(from + byte) : 0);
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
