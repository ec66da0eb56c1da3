// What a bundle's contents.txt holds, and its reader. An Index in a plan names a formula, unless
// its comment says otherwise.
#pragma once
#include <array>
#include <charconv>
#include <cstring>
#include <fstream>
#include <sstream>
#include <string>
#include <string_view>
#include <type_traits>
#include <vector>

#include "cktune/dispatcher.h"
#include "formulas.h"
#include "model.h"

namespace cktune::bundle {

using detail::Numbers;
using Indices = std::vector<Index>;

struct Code {
  std::string id, file;
  Integer checksum;
};

struct Member {
  enum class Kind { kSigned, kUnsigned, kReal, kPointer, kTensorMap, kPlace } kind;
  Index bytes;
  Index value;  // A formula, a pointer's slot, a tensor map, or a place.
};

// A pointer past the start of a slot.
struct Place {
  int slot;
  Index offset;
};

// Dimensions are listed innermost first, and the innermost has no stride.
struct TensorMap {
  int slot;
  Index element_bytes, swizzle_bytes, offset, tf32;
  Indices sizes, stride_bytes, box;
};

struct Launch {
  std::string entry;
  std::array<Index, 3> blocks, threads;
  Index shared_bytes, cluster, blocks_per_unit, dependent;
  Indices arguments;  // Rows of Contents::arguments.
};

struct Guard {
  Index formula;
  bool holds;
};

// What a kernel does for the problems that pass some guards.
struct Case {
  Index guards;  // A row of Contents::guards.
  std::string refusal;
  Indices launches;  // Rows of Contents::launches.
  Index workspace_bytes, alignment;
};

struct Candidate {
  Index kernel;
  std::array<Indices, 2> cases;  // For each Alignment.
};

struct Measured {
  Integer m;
  double alpha, beta;
  bool tuned;  // By the user's ranking, and not by one that cktune ships.
  Indices candidates;
};

// Candidates that are tried before the next tier's. With no machine, they are tried as listed.
struct Tier {
  struct Entry {
    Index candidate;
    Numbers traits;
    std::vector<int> words;
  };
  struct TunedSize {
    Integer m;
    Integer winner;  // A candidate, or -1 if the bundle lacks it.
  };
  Numbers machine;
  Index correction;
  std::vector<Entry> entries;
  // The winner at the next larger tuned size has the head start taken off its score.
  std::vector<TunedSize> tuned_sizes;
  Integer head_start = 0;
};

// The problems that differ only in M, alpha and beta.
struct Shape {
  Integer n, k, batch, lda, ldb, ldc;  // An lda of zero is M.
  std::string dtype, b_dtype, out_dtype, layout, scale, broadcast, usual_out_dtype;
  std::vector<Integer> element_bytes;
  Numbers sizes;  // As the model takes them, M first.
  std::vector<Candidate> candidates;
  std::vector<Measured> measured;
  std::vector<Tier> tiers;
};

struct NamedOperand {
  std::string name;
  int slot;
  bool is_vectorised, is_needed;
  Integer element_bytes;
  Index line, pitch, span;  // Its Extent.
  // For a repacked copy: the launches that write it in the workspace's slot, the kernel whose code
  // has them, and the alignment that they need.
  Indices repack_launches;
  Index repack_kernel;
  Integer repack_alignment;
};

// As a Shape, for the problems whose operands go by name. Their M is the rows or the tokens.
struct Layer {
  struct Range {
    Integer last;  // It begins after the one before it.
    Indices candidates;
  };
  std::string operation;
  std::vector<std::string> fields;
  std::vector<NamedOperand> operands;
  Index result;  // Its place among the operands.
  std::vector<Candidate> candidates;
  std::vector<Measured> measured;
  std::vector<Range> ranges;
};

struct Contents {
  std::string arch, backend;
  std::vector<std::string> cpu_features;
  std::vector<Code> kernels, thread_pools;
  std::vector<Formula> formulas;
  std::vector<detail::Correction> corrections;
  std::vector<TensorMap> tensor_maps;
  std::vector<std::vector<Member>> arguments;
  std::vector<Launch> launches;
  std::vector<std::vector<Guard>> guards;
  std::vector<Case> cases;
  std::vector<Shape> shapes;
  std::vector<Place> places;
  std::vector<Layer> layers;
};

inline Error damaged(const std::string& path) {
  return Error(path + " is damaged. Export the bundle again, into a new folder.");
}

inline std::string read_file(const std::string& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file) throw Error("Cannot read " + path + ". Name the folder that `cktune export` wrote.");
  std::ostringstream data;
  data << file.rdbuf();
  return data.str();
}

// zlib's CRC-32.
inline Integer checksum_of(std::string_view data) {
  std::uint32_t table[256], sum = ~0u;
  for (std::uint32_t byte = 0; byte < 256; ++byte) {
    std::uint32_t& entry = table[byte] = byte;
    for (int bit = 0; bit < 8; ++bit) entry = entry >> 1 ^ (entry & 1 ? 0xEDB88320 : 0);
  }
  for (const unsigned char byte : data) sum = sum >> 8 ^ table[(sum ^ byte) & 255];
  return ~sum;
}

// Integers, each followed by one space or line break. A list or a string starts with its
// length, and a real number is given by its bits.
class Reader {
 public:
  explicit Reader(const std::string& path) : path_(path), text_(read_file(path)), rest_(text_) {}

  Contents contents() {
    constexpr std::string_view kFormat = "cktune-bundle ";
    if (rest_.substr(0, kFormat.size()) != kFormat) throw damaged(path_);
    rest_.remove_prefix(kFormat.size());
    version_ = integer();
    if (version_ < 1 || version_ > kBundleVersion) {
      throw Error(path_ + " is of version " + std::to_string(version_) +
                  ", and this program reads up to version " + std::to_string(kBundleVersion) +
                  ". Build the program with that bundle's own sources.");
    }
    if (const Integer checksum = integer(); checksum != checksum_of(rest_)) throw damaged(path_);
    Contents all;
    each(all.arch, all.backend, all.cpu_features, all.kernels, all.thread_pools, all.formulas,
         all.corrections, all.tensor_maps, all.arguments, all.launches, all.guards, all.cases,
         all.shapes);
    if (version_ >= 3) each(all.places, all.layers);
    if (!rest_.empty()) throw damaged(path_);
    return all;
  }

 private:
  std::string_view take(std::size_t length) {
    if (length >= rest_.size()) throw damaged(path_);
    const std::string_view taken = rest_.substr(0, length);
    rest_.remove_prefix(length + 1);
    return taken;
  }

  Integer integer() {
    Integer value;
    const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), value);
    if (error != std::errc()) throw damaged(path_);
    take(end - rest_.data());
    return value;
  }

  template <class... Values>
  void each(Values&... values) {
    (read(values), ...);
  }

  template <class Value, class = std::enable_if_t<std::is_scalar_v<Value>>>
  void read(Value& value) {
    value = static_cast<Value>(integer());
  }

  void read(double& value) {
    const Integer bits = integer();
    std::memcpy(&value, &bits, sizeof value);
  }

  template <class Value>
  void read(std::vector<Value>& values) {
    const std::size_t count = integer();
    if (count > rest_.size()) throw damaged(path_);
    values.resize(count);
    for (Value& value : values) read(value);
  }

  template <class Value, std::size_t kCount>
  void read(std::array<Value, kCount>& values) {
    for (Value& value : values) read(value);
  }

  void read(std::string& text) { text = take(integer()); }
  void read(Code& x) { each(x.id, x.file, x.checksum); }
  void read(Formula& x) { each(x.kind, x.is_real, x.left, x.right, x.constant); }
  void read(detail::Layer& x) { each(x.weights, x.biases); }
  void read(detail::Correction& x) { each(x.largest, x.lowest, x.highest, x.networks); }
  void read(Member& x) { each(x.kind, x.bytes, x.value); }
  void read(Guard& x) { each(x.formula, x.holds); }
  void read(Case& x) { each(x.guards, x.refusal, x.launches, x.workspace_bytes, x.alignment); }
  void read(Candidate& x) { each(x.kernel, x.cases); }
  void read(Measured& x) { each(x.m, x.alpha, x.beta, x.tuned, x.candidates); }
  void read(Tier::Entry& x) { each(x.candidate, x.traits, x.words); }
  void read(Tier::TunedSize& x) { each(x.m, x.winner); }

  void read(Place& x) { each(x.slot, x.offset); }
  void read(Layer::Range& x) { each(x.last, x.candidates); }

  void read(NamedOperand& x) {
    each(x.name, x.slot, x.is_vectorised, x.is_needed, x.element_bytes, x.line, x.pitch, x.span,
         x.repack_launches, x.repack_kernel, x.repack_alignment);
  }

  void read(Layer& x) {
    each(x.operation, x.fields, x.operands, x.result, x.candidates, x.measured, x.ranges);
  }

  void read(Tier& x) {
    each(x.machine, x.correction, x.entries);
    if (version_ >= 2) each(x.tuned_sizes, x.head_start);
  }

  void read(TensorMap& x) {
    each(x.slot, x.element_bytes, x.swizzle_bytes, x.offset, x.tf32, x.sizes, x.stride_bytes,
         x.box);
  }

  void read(Launch& x) {
    each(x.entry, x.blocks, x.threads, x.shared_bytes, x.cluster, x.blocks_per_unit, x.dependent,
         x.arguments);
  }

  void read(Shape& x) {
    each(x.n, x.k, x.batch, x.lda, x.ldb, x.ldc, x.dtype, x.b_dtype, x.out_dtype, x.layout, x.scale,
         x.broadcast, x.usual_out_dtype, x.element_bytes, x.sizes, x.candidates, x.measured,
         x.tiers);
  }

  const std::string path_, text_;
  std::string_view rest_;
  Integer version_ = 0;
};

}  // namespace cktune::bundle
