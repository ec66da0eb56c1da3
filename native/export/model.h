// The heuristic's model of a kernel's time, for the exported header and for bundles.
#include <algorithm>
#include <cmath>
#include <utility>
#include <vector>

namespace cktune::detail {

using Numbers = std::vector<double>;

struct Layer {
  Numbers weights, biases;  // A row of weights for each input.

  void add(std::size_t input, double value, Numbers& sums) const {
    const double* row = &weights[input * biases.size()];
    for (std::size_t i = 0; i < sums.size(); ++i) sums[i] += value * row[i];
  }
};

struct Correction {
  double largest;
  Numbers lowest, highest;
  std::vector<std::vector<Layer>> networks;

  double operator()(const Numbers& terms, const std::vector<int>& words) const {
    double total = 0;
    for (const std::vector<Layer>& layers : networks) {
      Numbers values = layers[0].biases;
      for (std::size_t i = 0; i < terms.size(); ++i)
        layers[0].add(i, std::clamp(terms[i], lowest[i], highest[i]), values);
      // Any further terms are for convolutions, and are zero here.
      for (int word : words) layers[0].add(lowest.size() + word, 1, values);
      for (std::size_t depth = 1; depth < layers.size(); ++depth) {
        Numbers sums = layers[depth].biases;
        for (std::size_t i = 0; i < values.size(); ++i)
          if (values[i] > 0) layers[depth].add(i, values[i], sums);
        values = std::move(sums);
      }
      total += values[0] / networks.size();
    }
    return std::clamp(total, -largest, largest);
  }
};

// The logarithm of the microseconds, from waves, tile fill and rooflines; and the terms behind it.
using Estimate = std::pair<double, Numbers>;

inline Estimate waves_1(const Numbers& size, const Numbers& kernel, const Numbers& machine) {
  // @WAVES-1
}

inline Estimate waves_2(const Numbers& size, const Numbers& kernel, const Numbers& machine) {
  // @WAVES-2
}

// A kernel is stored with only the traits that its heuristic's terms read.
inline Estimate estimate(const Numbers& size, const Numbers& kernel, const Numbers& machine) {
  constexpr std::size_t kWaves1Traits = 12;
  return (kernel.size() == kWaves1Traits ? waves_1 : waves_2)(size, kernel, machine);
}

// What kernels are sorted by. It is rounded as in Python, so that equals keep their order.
inline double predict(const Numbers& size, const Numbers& traits, const std::vector<int>& words,
                      const Numbers& machine, const Correction& correction) {
  const auto [time, terms] = estimate(size, traits, machine);
  return std::nearbyint(1e9 * (time + correction(terms, words)));
}

}  // namespace cktune::detail
