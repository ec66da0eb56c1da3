// Finding a problem's shape, and the first of its kernels that has a plan for it.
#pragma once
#include <algorithm>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

#include "extents.h"
#include "launch_builder.h"

namespace cktune::bundle {

// cktune's names for the members of the public enums, in order.
using Names = std::initializer_list<const char*>;
inline const Names kDataTypes{"fp16", "bf16",  "fp32", "fp8",  "bf8",
                              "int8", "int32", "tf32", "int4", "mxfp4"};
inline const Names kLayouts{"rcr", "rrr", "crr", "ccr"};
inline const Names kScales{"none", "tensor", "row", "block"};
inline const Names kBroadcasts{"none", "a", "b"};

template <class Enum>
std::string name_of(Enum value, Names names) {
  return std::size_t(value) < names.size() ? names.begin()[std::size_t(value)] : "unknown";
}

template <class Enum>
Enum member_of(const std::string& name, Names names) {
  return Enum(std::find(names.begin(), names.end(), name) - names.begin());
}

inline Problem problem_of(const Shape& shape, const Measured& point) {
  const auto type = [](const std::string& name) { return member_of<DataType>(name, kDataTypes); };
  const auto unless = [](Integer tight, Integer ld) { return ld == tight ? 0 : ld; };
  Problem problem{point.m, shape.n, shape.k, type(shape.dtype)};
  problem.layout = member_of<Layout>(shape.layout, kLayouts);
  problem.batch = shape.batch;
  problem.alpha = point.alpha;
  problem.beta = point.beta;
  problem.b_dtype = type(shape.b_dtype);
  problem.out_dtype = type(shape.out_dtype);
  problem.lda = unless(shape.layout[0] == 'r' ? shape.k : 0, shape.lda);
  problem.ldb = unless(shape.layout[1] == 'r' ? shape.n : shape.k, shape.ldb);
  problem.ldc = unless(shape.n, shape.ldc);
  problem.scale = member_of<Scale>(shape.scale, kScales);
  problem.broadcast = member_of<Broadcast>(shape.broadcast, kBroadcasts);
  return problem;
}

// Fields that are at their defaults are omitted.
inline std::string describe(const Problem& problem) {
  std::ostringstream text;
  text << problem.m << 'x' << problem.n << 'x' << problem.k << ' '
       << name_of(problem.dtype, kDataTypes) << ' ' << name_of(problem.layout, kLayouts);
  const auto add = [&](const char* name, bool unusual, const auto& value) {
    if (unusual) text << ' ' << name << '=' << value;
  };
  const DataType b_dtype = problem.b_dtype.value_or(problem.dtype);
  const DataType out_dtype = problem.out_dtype.value_or(problem.dtype);
  add("batch", problem.batch != 1, problem.batch);
  add("alpha", problem.alpha != 1, problem.alpha);
  add("beta", problem.beta != 0, problem.beta);
  add("b_dtype", b_dtype != problem.dtype, name_of(b_dtype, kDataTypes));
  add("out_dtype", out_dtype != problem.dtype, name_of(out_dtype, kDataTypes));
  add("lda", problem.lda != 0, problem.lda);
  add("ldb", problem.ldb != 0, problem.ldb);
  add("ldc", problem.ldc != 0, problem.ldc);
  add("scale", problem.scale != Scale::kNone, name_of(problem.scale, kScales));
  add("broadcast", problem.broadcast != Broadcast::kNone, name_of(problem.broadcast, kBroadcasts));
  return text.str();
}

inline bool belongs(const Problem& problem, const Shape& shape) {
  const auto given = [](Integer ld, Integer tight) { return ld ? ld : tight; };
  const auto type = [](std::optional<DataType> dtype, const std::string& usual) {
    return dtype ? name_of(*dtype, kDataTypes) : usual;
  };
  const Integer m = problem.m, n = problem.n, k = problem.k;
  return n == shape.n && k == shape.k && problem.batch == shape.batch &&
         name_of(problem.dtype, kDataTypes) == shape.dtype &&
         type(problem.b_dtype, shape.dtype) == shape.b_dtype &&
         type(problem.out_dtype, shape.usual_out_dtype) == shape.out_dtype &&
         name_of(problem.layout, kLayouts) == shape.layout &&
         name_of(problem.scale, kScales) == shape.scale &&
         (problem.batch == 1 || name_of(problem.broadcast, kBroadcasts) == shape.broadcast) &&
         given(problem.lda, shape.layout[0] == 'r' ? k : m) == given(shape.lda, m) &&
         given(problem.ldb, shape.layout[1] == 'r' ? n : k) == shape.ldb &&
         given(problem.ldc, n) == shape.ldc;
}

// A kernel and its launches for one problem, or else the reason that there is none.
struct Choice {
  std::string reason;
  const Shape* shape = nullptr;
  Index kernel = 0;
  std::vector<ReadyLaunch> launches = {};
  std::size_t workspace_bytes = 0, alignment = 1;
  std::array<Extent, 3> extents = {};  // Of A, B and C.
  // In place of the shape and those extents, where the operands go by name.
  const Layer* layer = nullptr;
  std::vector<Extent> named_extents = {};
  std::uint64_t slots_used = 0;  // A bit for each that the launches point into.
};

inline Choice plan_of(const Contents& contents, const Evaluation& values,
                      const Candidate& candidate, Alignment alignment) try {
  const auto passes = [&](const Guard& guard) {
    return bool(values.integer(guard.formula)) == guard.holds;
  };
  for (const Index row : candidate.cases[alignment == Alignment::kElement]) {
    const Case& found = contents.cases.at(row);
    const std::vector<Guard>& guards = contents.guards.at(found.guards);
    if (!std::all_of(guards.begin(), guards.end(), passes)) continue;
    Choice choice{found.refusal};
    choice.kernel = candidate.kernel;
    choice.workspace_bytes = values.integer(found.workspace_bytes);
    choice.alignment = values.integer(found.alignment);
    const LaunchBuilder builder(contents, values);
    for (const Index launch : found.launches) {
      choice.launches.push_back(builder.build(contents.launches.at(launch)));
    }
    return choice;
  }
  return {"the bundle has no plan of it for this M, alpha and beta"};
} catch (const Overflow&) {
  return {"the problem is too large for its arguments"};
}

// That of the first candidate in the `order` that has one.
inline Choice first_plan(const Contents& contents, const Evaluation& values,
                         const std::vector<Candidate>& candidates, const Indices& order,
                         Alignment alignment) {
  std::string reason;
  for (const Index place : order) {
    const Candidate& candidate = candidates.at(place);
    Choice choice = plan_of(contents, values, candidate, alignment);
    if (choice.reason.empty()) return choice;
    if (reason.empty()) {
      reason = "the first choice is " + contents.kernels.at(candidate.kernel).id + ", but " +
               choice.reason;
    }
  }
  return {reason.empty() ? "the bundle has no kernel for its shape" : reason};
}

inline const char* why_not_numbers(Integer m, double alpha, double beta) {
  if (m < 1 || m > INT32_MAX) return "M must be between 1 and 2147483647";
  const bool are_finite = std::abs(alpha) <= 3.4e38 && std::abs(beta) <= 3.4e38;
  return are_finite ? nullptr : "alpha and beta must be finite in fp32";
}

class Selector {
 public:
  Selector(const Contents& contents, const Problem& problem, Alignment alignment)
      : contents_(contents),
        problem_(problem),
        alignment_(alignment),
        values_(contents.formulas, problem.m, problem.alpha, problem.beta) {}

  Choice choose() const {
    if (const char* reason = why_not_numbers(problem_.m, problem_.alpha, problem_.beta)) {
      return {reason};
    }
    const Shape* shape = find_shape();
    if (!shape) return {why_no_shape()};
    Choice choice = first_plan(contents_, values_, shape->candidates, order(*shape), alignment_);
    choice.shape = shape;
    choice.extents = extents_of(*shape, problem_.m);
    return choice;
  }

 private:
  // Where M equals a padded lda, two shapes hold the problem, and one may have measured it.
  const Shape* find_shape() const {
    const Shape* found = nullptr;
    for (const Shape& shape : contents_.shapes) {
      if (belongs(problem_, shape) && (!found || measured(shape))) found = &shape;
    }
    return found;
  }

  std::string why_no_shape() const {
    std::string near;
    for (const Shape& shape : contents_.shapes) {
      if (shape.n != problem_.n || shape.k != problem_.k) continue;
      const std::string text = describe(problem_of(shape, {1, 1, 0, false, {}}));
      near += (near.empty() ? "M" : " and M") + text.substr(1);
    }
    return near.empty() ? "nothing with this N and K was tuned"
                        : "this N and K were tuned only as " + near;
  }

  const Measured* measured(const Shape& shape) const {
    for (const Measured& point : shape.measured) {
      if (point.m == problem_.m && point.alpha == problem_.alpha && point.beta == problem_.beta) {
        return &point;
      }
    }
    return nullptr;
  }

  // The export wrote Python's order of preference as data, and this only evaluates it.
  Indices order(const Shape& shape) const {
    if (const Measured* point = measured(shape)) return point->candidates;
    Numbers sizes = shape.sizes;
    sizes.at(0) = double(problem_.m);
    Indices candidates;
    for (const Tier& tier : shape.tiers) {
      std::vector<std::pair<double, std::size_t>> scores;  // Ties keep their listed order.
      for (const Tier::Entry& entry : tier.entries) {
        scores.emplace_back(score(tier, entry, sizes), scores.size());
      }
      std::sort(scores.begin(), scores.end());
      for (const auto& [value, row] : scores) candidates.push_back(tier.entries[row].candidate);
    }
    return candidates;
  }

  double score(const Tier& tier, const Tier::Entry& entry, const Numbers& sizes) const {
    if (tier.machine.empty()) return 0;
    const detail::Correction& correction = contents_.corrections.at(tier.correction);
    const double predicted =
        detail::predict(sizes, entry.traits, entry.words, tier.machine, correction);
    for (const Tier::TunedSize& size : tier.tuned_sizes) {
      if (size.m < problem_.m) continue;
      return size.winner == Integer(entry.candidate) ? predicted - tier.head_start : predicted;
    }
    return predicted;
  }

  const Contents& contents_;
  const Problem& problem_;
  const Alignment alignment_;
  const Evaluation values_;
};

}  // namespace cktune::bundle
