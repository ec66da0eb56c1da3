// What a bundle's `run` costs the host, for each tuned problem, on operands that change with every
// call. It checks the products too: of the tuned problems, and of their shapes with other M, with a
// beta, and on misaligned operands. docs/bundle.md says how to build it.
#include <cktune/dispatcher.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <deque>
#include <vector>

#include "examples/bundle/operands.h"

namespace {

using cktune::Alignment, cktune::Dispatcher, cktune::Problem;
using Clock = std::chrono::steady_clock;

constexpr int kCalls = 64;  // Few enough that the driver's queue never fills, which times the GPU.
constexpr int kRepeats = 15;

double microseconds_since(Clock::time_point start) {
  return std::chrono::duration<double, std::micro>(Clock::now() - start).count();
}

double quantile(std::vector<double> values, double share) {
  std::sort(values.begin(), values.end());
  return values[std::size_t(share * (values.size() - 1))];
}

// Calls take turns between some sets of operands, each with its own workspace.
class Trial {
 public:
  Trial(const Dispatcher& dispatcher, const Runtime& runtime, const Problem& problem, int sets,
        Alignment alignment = Alignment::kFull)
      : dispatcher_(dispatcher), runtime_(runtime), problem_(problem), alignment_(alignment) {
    for (int set = 0; set < sets; ++set) {
      operands_.emplace_back(runtime, problem, alignment == Alignment::kElement);
      workspaces_.emplace_back(runtime, dispatcher.workspace_size(problem, alignment));
    }
  }

  void run(const Dispatcher& dispatcher, std::size_t call) const {
    const Operands& operands = operands_[call % operands_.size()];
    const Buffer& workspace = workspaces_[call % workspaces_.size()];
    dispatcher.run(operands.a(), operands.b(), operands.c(), problem_,
                   {workspace.data(), workspace.size()}, runtime_.stream(), operands.scales());
  }

  bool is_right() const {
    for (std::size_t set = 0; set < operands_.size(); ++set) run(dispatcher_, set);
    const auto holds = [](const Operands& operands) { return operands.hold_the_product(); };
    if (std::all_of(operands_.begin(), operands_.end(), holds)) return true;
    std::printf("WRONG: %ldx%ldx%ld, beta %g, %s, %s\n", problem_.m, problem_.n, problem_.k,
                problem_.beta, alignment_ == Alignment::kFull ? "aligned" : "misaligned",
                dispatcher_.select_kernel(problem_, alignment_).kernel.c_str());
    return false;
  }

  double host_microseconds(const Dispatcher& dispatcher) const {
    std::vector<double> times;
    for (int repeat = 0; repeat < kRepeats; ++repeat) {
      const auto start = Clock::now();
      for (int call = 0; call < kCalls; ++call) run(dispatcher, call);
      times.push_back(microseconds_since(start) / kCalls);
      runtime_.wait();
    }
    return quantile(times, 0.5);
  }

  // Until the GPU is done, with another product after each call, as there would be in a model.
  double finishing_microseconds(const Dispatcher& dispatcher, const Trial& neighbour) const {
    const auto start = Clock::now();
    for (int call = 0; call < kCalls; ++call) run(dispatcher, call), neighbour.run(dispatcher, 0);
    runtime_.wait();
    return microseconds_since(start) / kCalls;
  }

 private:
  const Dispatcher& dispatcher_;
  const Runtime& runtime_;
  const Problem problem_;
  const Alignment alignment_;
  std::deque<Operands> operands_;
  std::deque<Buffer> workspaces_;
};

void compare(const Trial& trial, const Trial& neighbour, const Dispatcher& as_graph,
             const Dispatcher& one_by_one) {
  const double host = trial.host_microseconds(one_by_one);
  std::vector<double> times, excesses;
  for (int repeat = 0; repeat < kRepeats; ++repeat) {
    const auto time = [&](const Dispatcher& d) {
      return trial.finishing_microseconds(d, neighbour);
    };
    const double a = time(one_by_one), b = time(as_graph), c = time(as_graph), d = time(one_by_one);
    times.push_back((a + d) / 2);
    excesses.push_back((b + c - a - d) / 2);
  }
  std::printf("    One by one: %.2f us. With a neighbour the GPU takes %.1f us, as a graph %+.1f\n",
              host, quantile(times, 0.5), quantile(excesses, 0.5));
}

Problem smallest(const std::vector<Problem>& problems) {
  const auto work = [](const Problem& p) { return double(p.batch) * p.m * p.n * p.k; };
  return *std::min_element(problems.begin(), problems.end(),
                           [&](const Problem& a, const Problem& b) { return work(a) < work(b); });
}

}  // namespace

int main(int count, char** words) try {
  std::setvbuf(stdout, nullptr, _IOLBF, 0);
  if (count != 2) throw cktune::Error("Usage: bundle_overhead BUNDLE");
  const auto start = Clock::now();
  const Dispatcher dispatcher(words[1]);
  std::printf("Opened the device and the bundle in %.0f ms\n", microseconds_since(start) / 1e3);
  const Dispatcher one_by_one(words[1], 0, cktune::Launching::kOneByOne);
  const Runtime runtime(dispatcher.arch());
  const Trial neighbour(dispatcher, runtime, smallest(dispatcher.problems()), 1);

  int checked = 0, wrong = 0;
  std::vector<double> costs, first_costs;
  for (const Problem& tuned : dispatcher.problems()) {
    const Trial trial(dispatcher, runtime, tuned, 2);
    ++checked, wrong += !trial.is_right();
    costs.push_back(trial.host_microseconds(dispatcher));
    std::printf("%5.2f us  %ldx%ldx%ld %s\n", costs.back(), tuned.m, tuned.n, tuned.k,
                dispatcher.select_kernel(tuned).kernel.c_str());
    // Only a plan with a workspace can have several launches.
    if (dispatcher.workspace_size(tuned)) compare(trial, neighbour, dispatcher, one_by_one);

    Problem other = tuned;
    other.m = tuned.m * 5 / 8 + 2;
    const auto asked = Clock::now();
    if (!dispatcher.select_kernel(other)) continue;
    first_costs.push_back(microseconds_since(asked));
    ++checked, wrong += !Trial(dispatcher, runtime, other, 1).is_right();
    other.alpha = 2, other.beta = -1;
    if (!dispatcher.select_kernel(other, Alignment::kElement)) continue;
    ++checked, wrong += !Trial(dispatcher, runtime, other, 1, Alignment::kElement).is_right();
  }
  std::printf("%d of %d products are right\n", checked - wrong, checked);
  std::printf("A call, over %zu problems: median %.2f us, 90th percentile %.2f, worst %.2f\n",
              costs.size(), quantile(costs, 0.5), quantile(costs, 0.9), quantile(costs, 1));
  if (!first_costs.empty()) {
    std::printf("Choosing and readying a kernel for a new M: median %.0f us, worst %.0f\n",
                quantile(first_costs, 0.5), quantile(first_costs, 1));
  }
  return wrong ? 1 : 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "%s\n", error.what());
  return 2;
}
