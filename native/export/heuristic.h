// A kernel heuristic, written by `cktune export`. It needs only C++17 and its standard library.
//
//   dispatcher.set_heuristic(cktune::Heuristic{"fp16", "rcr"});  // Composable Kernel's dispatcher
//   std::vector<std::string> ids = cktune::Heuristic{}.rank(m, n, k);
#pragma once
#include <algorithm>
#include <cstdint>
#include <string>
#include <utility>
#include <vector>

// @MODEL

namespace cktune {

// The device that was measured.
inline constexpr const char* kDevice =
    // @DEVICE
    ;

namespace detail {

struct Measured {
  std::int64_t m, n, k;
  std::vector<const char*> ids;
};

struct Kernel {
  const char* id;
  Numbers traits;
  std::vector<int> words;
};

struct Family {
  const char *dtype, *b_dtype, *out_dtype, *layout;
  double input_bytes, output_bytes;
  Numbers machine;
  std::vector<Measured> measured;
  std::vector<Kernel> kernels;
};

inline const std::vector<Family>& families() {
  static const std::vector<Family> all{
      // @FAMILIES
  };
  return all;
}

inline const Correction& correction() {
  static const Correction fitted{
      // @CORRECTION
  };
  return fitted;
}

}  // namespace detail

// Ranks the kernels of one type and layout. It may be called from any thread.
struct Heuristic {
  std::string dtype = detail::families()[0].dtype;
  std::string layout = detail::families()[0].layout;
  std::string out_dtype = {}, b_dtype = {};  // Empty is the usual one, or else any that there is.

  // Ids, best first: those measured on this problem, and then the model's. Some may not fit it.
  std::vector<std::string> rank(std::int64_t m, std::int64_t n, std::int64_t k) const {
    std::vector<std::string> ids;
    for (const detail::Family& family : detail::families()) {
      if (dtype != family.dtype || layout != family.layout || std::min({m, n, k}) < 1) continue;
      if (!out_dtype.empty() && out_dtype != family.out_dtype) continue;
      if (!b_dtype.empty() && b_dtype != family.b_dtype) continue;
      for (const detail::Measured& entry : family.measured)
        if (entry.m == m && entry.n == n && entry.k == k)
          ids.assign(entry.ids.begin(), entry.ids.end());
      detail::Numbers size{double(m), double(n), double(k), 1};
      size.insert(size.end(), {family.input_bytes, family.output_bytes});
      size.insert(size.end(), {double(layout[0] == 'r'), double(layout[1] == 'c')});
      size.insert(size.end(), {0, 0, 0});  // The leading dimensions are tight.
      size.push_back(family.b_dtype == std::string("int4") ||
                     family.b_dtype == std::string("mxfp4"));
      std::vector<std::pair<double, const char*>> predicted;
      for (const detail::Kernel& kernel : family.kernels) {
        if (std::count(ids.begin(), ids.end(), kernel.id)) continue;
        const double time = detail::predict(size, kernel.traits, kernel.words, family.machine,
                                            detail::correction());
        predicted.emplace_back(time, kernel.id);
      }
      std::stable_sort(predicted.begin(), predicted.end(),
                       [](const auto& a, const auto& b) { return a.first < b.first; });
      for (const auto& each : predicted) ids.push_back(each.second);
      break;
    }
    return ids;
  }

  template <class Problem>
  std::vector<std::string> operator()(const Problem& problem) const {
    return rank(problem.M, problem.N, problem.K);
  }
};

}  // namespace cktune
