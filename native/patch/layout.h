// Where a patch, the filters and the results lie in shared memory, and which weight belongs where.
// cktune/kernels/patch/geometry.py explains the terms.
#pragma once
#include "common/conversions.h"
#include "tile/instruction.h"

namespace patch {

using tile::Instruction, tile::kVector;

constexpr int kThreads = kWaves * kWaveSize;
constexpr int kBundleIn = kMerged * kIn, kBundleOut = kMerged * kOut;
constexpr int kPixel = kBundles * kInPadded;
constexpr int kPatchRows = (kLinesHigh - 1) * kStepH + kWindowH;
constexpr int kWindowChunks = ceil_div(kWindowW * kInPadded, kVector);
constexpr int kTaps = kFilterH * kFilterW;
constexpr int kPhases = kFootprintH * kFootprintW;

// The eight lines of one read are a period apart. They fall into different banks if that is an odd
// number of chunks, so an even period gets one chunk of padding.
constexpr int kPeriod = kStepW * kPixel / kVector;
constexpr int kRowChunks = (kLinesWide - 1) * kPeriod + ceil_div(kWindowW * kPixel, kVector);
static_assert(kStepW * kPixel % kVector == 0 && (kInPadded % kVector == 0 || kBundles == 1));

CKTUNE_INLINE constexpr u32 skewed(u32 chunk) {
  return 16 * (chunk + (kPeriod % 2 ? 0 : chunk / kPeriod));
}

// An element's offset in a row of the patch is the sum of a part for its line, one for its bundle,
// and one for its chunk of the window. Lines and chunks that only pad an instruction repeat the
// last.
CKTUNE_INLINE u32 line_offset(u32 line) {
  return smaller<u32>(line, kLinesWide - 1) * skewed(kPeriod);
}

CKTUNE_INLINE u32 bundle_offset(u32 bundle) { return bundle * kInPadded * sizeof(Element); }

CKTUNE_INLINE u32 chunk_offset(u32 chunk) {
  constexpr u32 kEach = larger(kInPadded / kVector, 1), kApart = larger(kPixel / kVector, 1);
  chunk = smaller<u32>(chunk, kWindowChunks - 1);
  return skewed(chunk / kEach * kApart + chunk % kEach);
}

// Of a line's results: a bundle's are its footprint's pixels, each with the bundle's channels.
template <class T>
CKTUNE_INLINE u32 result_offset(u32 row, u32 line, u32 bundle, u32 column) {
  return kResultsAt + (row * kResultsWide + line) * kResultPitch +
         (bundle * kColumns + column) * sizeof(T);
}

// A tile as an instruction reads it, given the offset of each chunk.
template <class Offset>
struct Chunks {
  Offset offset;

  template <int kBytes>
  CKTUNE_INLINE Words<kBytes> read(u32 line, u32 byte) const {
    return tile::read_chunks<kBytes>(*this, line, byte);
  }
};

// The pixel of the window that a tap of the filter reads, for one pixel of the footprint. With a
// stride, a tap reaches only some pixels of dx, and the others get -1.
CKTUNE_INLINE int window_pixel(int tap, int phase, int stride, int dilation, int pad, int origin) {
  if constexpr (!kBackwardData) return phase * stride + tap * dilation;
  const int distance = phase + pad - tap * dilation - origin * stride;
  return distance % stride ? -1 : distance / stride;
}

// Where the gathered tensor holds a pixel's channel, within one image.
CKTUNE_INLINE u32 input_index(u32 y, u32 x, u32 channel) {
  if constexpr (kChannelsFirst) return (channel * kInHeight + y) * kInWidth + x;
  return (y * kInWidth + x) * (kGroups * kIn) + channel;
}

constexpr i64 kInputImage = i64{kInHeight} * kInWidth * kGroups * kIn;

// The same for the other tensor. `pixel` counts within the image.
CKTUNE_INLINE i64 output_index(u32 image, u32 pixel, u32 channel) {
  constexpr u32 kPixels = kOutHeight * kOutWidth, kChannels = kGroups * kOut;
  if constexpr (kChannelsFirst) return (i64{image} * kChannels + channel) * kPixels + pixel;
  return i64{image * kPixels + pixel} * kChannels + channel;
}

// An element of w or dw. `filter` counts through all groups, and `channel` within one.
struct Weight {
  static constexpr u32 kChannels = kBackwardData ? kOut : kIn;

  u32 filter, tap, channel;

  template <class Index>
  CKTUNE_INLINE static Weight at(Index index) {
    const u32 filter = index / (kTaps * kChannels), rest = index % (kTaps * kChannels);
    if constexpr (kChannelsFirst) return {filter, rest % kTaps, rest / kTaps};
    return {filter, rest / kChannels, rest % kChannels};
  }

  CKTUNE_INLINE i64 index() const {
    const u32 rest = kChannelsFirst ? channel * kTaps + tap : tap * kChannels + channel;
    return i64{filter} * (kTaps * kChannels) + rest;
  }
};

// One patch of one set of bundles.
struct Place {
  u32 set, image, down, across;

  CKTUNE_INLINE Place(u32 set, u32 patch)
      : set(set),
        image(patch / (kPatchesHigh * kPatchesWide)),
        down(patch / kPatchesWide % kPatchesHigh),
        across(patch % kPatchesWide) {}
};

// A block keeps to one set, whose filters it holds. Neighbouring blocks take the same pixels.
struct Assignment {
  u32 set = block_index() % kSets, worker = block_index() / kSets, workers = block_count() / kSets;
};

}  // namespace patch
