// The fp64 reference of an expert layer, for one run of tokens. cktune/ops/moe/reference.py
// explains its error bounds. Slots and tokens are numbered from the start of the run.
#pragma once
#include "verify/inexact.h"
#include "verify/routed.h"

namespace verify {

// A value, and the sum of the squares of the largest errors that each rounding can leave in it.
struct Uncertain {
  float value, squares;
};

// The squares of relative errors, of each term of a product and of its sum.
struct ProductErrors {
  float of_terms, of_sum;
};

// The slots, sorted by expert. Calling it gives the place of an expert's first.
struct SortedSlots {
  int* ends;  // Where each expert's part of `slots` ends.
  int* slots;

  CKTUNE_INLINE i64 operator()(i64 expert) const { return expert == 0 ? 0 : ends[expert - 1]; }
};

CKTUNE_INLINE double square(double x) { return x * x; }
CKTUNE_INLINE double root(double x) { return exact::exp(exact::log(x) / 2); }

// `gate` is Gate.code, of cktune/ops/moe/problem.py.
CKTUNE_INLINE double gated(i64 gate, double g, double u) {
  constexpr double kRootTwoOverPi = exact::kRoot2 / exact::kRootPi;
  if (gate == 0) return g * exact::sigmoid(g) * u;
  if (gate == 1) return g * (1 + exact::erf(g / exact::kRoot2)) / 2 * u;
  if (gate == 2) return g * exact::sigmoid(2 * kRootTwoOverPi * (g + 0.044715 * g * g * g)) * u;
  g = g > 7 ? 7 : g;
  u = u > 7 ? 7 : u < -7 ? -7 : u;
  return g * exact::sigmoid(1.702 * g) * (u + 1);
}

CKTUNE_INLINE Uncertain with_bias(double sum, float term_squares, const C* bias, i64 index,
                                  float of_sum) {
  const double value = sum + (bias ? decode(bias[index]) : 0);
  return {float(value), float(term_squares + of_sum * larger(square(sum), square(value)))};
}

// Each thread lists the slots of one expert.
CKTUNE_KERNEL list_slots(const int* ids, SortedSlots sorted, i64 slots, i64 experts) {
  const Share share(experts);
  for (i64 expert = share.begin; expert < share.end; expert += share.step) {
    int place = 0;
    for (int slot = 0; slot < slots; ++slot) place += ids[slot] >= 0 && ids[slot] < expert;
    for (int slot = 0; slot < slots; ++slot) {
      if (ids[slot] == expert) sorted.slots[place++] = slot;
    }
    sorted.ends[expert] = place;
  }
}
CKTUNE_EXPORT(list_slots)

// The gate and up projections of each slot, as pairs in `projected`.
CKTUNE_KERNEL project_up(const C* x, Weights w1, const C* bias1, SortedSlots sorted,
                         Uncertain* projected, i64 slots, i64 experts, i64 top_k, i64 hidden,
                         i64 intermediate, i64 interleaved, ProductErrors errors) {
  const i64 n = 2 * intermediate;
  const auto weight_row = [&](i64 column) {
    return interleaved ? column : column % 2 * intermediate + column / 2;
  };
  for_each_patch(experts, slots, n, kWidth, sorted, [&](const Patch& patch) {
    const C* rows[kHeight];
    for (int i = 0; i < kHeight; ++i) rows[i] = x + sorted.slots[patch.row(i)] / top_k * hidden;
    PatchSums found;
    found.add<true>(
        0, hidden,
        [&](int i, i64 step) {
          const float value = decode(rows[i][step]);
          return Factor{value, errors.of_terms * value * value};
        },
        [&](int j, i64 step) { return w1.at(patch.group, weight_row(patch.column(j)), step); });
    CKTUNE_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        if (i >= patch.height || j >= patch.width) continue;
        projected[patch.row(i) * n + patch.column(j)] =
            with_bias(found.sums[i][j], found.sizes[i][j], bias1,
                      patch.group * n + weight_row(patch.column(j)), errors.of_sum);
      }
    }
  });
}
CKTUNE_EXPORT(project_up)

// Replaces the first of each pair with the gate's result. A value below `smallest_normal` may be
// flushed to zero, and any other has a relative error whose square is `of_result`.
CKTUNE_KERNEL apply_gate(Uncertain* projected, SortedSlots sorted, i64 experts, i64 intermediate,
                         i64 gate, float deviations, float of_result, float smallest_normal) {
  for_each_element(sorted(experts), intermediate, [&](i64 index, i64, i64) {
    const Uncertain g = projected[2 * index], u = projected[2 * index + 1];
    const double value = gated(gate, g.value, u.value);
    const auto moved = [&](double g_step, double u_step) {
      const double below = gated(gate, g.value - g_step, u.value - u_step);
      const double above = gated(gate, g.value + g_step, u.value + u_step);
      return larger(square(below - value), square(above - value)) / square(deviations);
    };
    double squares = moved(deviations * root(g.squares), 0);
    squares += moved(0, deviations * root(u.squares));
    squares += of_result * square(value);
    // A kernel's exponential and error function are good to about 2^-20 of 1.
    squares += square(0x1p-19 * g.value) * (square(u.value) + 1);
    if (exact::size(value) < smallest_normal) squares += square(value);
    projected[2 * index] = {float(value), float(squares)};
  });
}
CKTUNE_EXPORT(apply_gate)

// Each expert's output, in its slot's row of `outputs`.
CKTUNE_KERNEL project_down(const Uncertain* projected, Weights w2, const C* bias2,
                           SortedSlots sorted, Uncertain* outputs, i64 slots, i64 experts,
                           i64 hidden, i64 intermediate, float of_sum) {
  for_each_patch(experts, slots, hidden, kWidth, sorted, [&](const Patch& patch) {
    PatchSums found;
    found.add<true>(
        0, intermediate,
        [&](int i, i64 step) {
          const Uncertain element = projected[2 * (patch.row(i) * intermediate + step)];
          return Factor{element.value, element.squares};
        },
        [&](int j, i64 step) { return w2.at(patch.group, patch.column(j), step); });
    CKTUNE_UNROLL
    for (int i = 0; i < kHeight; ++i) {
      CKTUNE_UNROLL
      for (int j = 0; j < kWidth; ++j) {
        if (i >= patch.height || j >= patch.width) continue;
        outputs[sorted.slots[patch.row(i)] * hidden + patch.column(j)] =
            with_bias(found.sums[i][j], found.sizes[i][j], bias2,
                      patch.group * hidden + patch.column(j), of_sum);
      }
    }
  });
}
CKTUNE_EXPORT(project_down)

// `of_term` is the relative error of each weighted output, and `underflow` its absolute error.
CKTUNE_KERNEL add_outputs(const Uncertain* outputs, const int* ids, const float* weights,
                          Expected* expected, i64 tokens, i64 experts, i64 top_k, i64 hidden,
                          float deviations, float of_term, float underflow, Bound bound) {
  for_each_element(tokens, hidden, [&](i64 index, i64 token, i64 column) {
    const i64 first = token * top_k, end = first + top_k;
    double sum = 0, squares = 0, margin = 0;
    for (i64 slot = first; slot < end; ++slot) {
      if (ids[slot] < 0 || ids[slot] >= experts) continue;
      // An expert that is named twice makes the same errors twice, so they do not add at random.
      int times = 0;
      for (i64 other = first; other < end; ++other) times += ids[other] == ids[slot];
      const Uncertain output = outputs[slot * hidden + column];
      const double term = double{weights[slot]} * output.value;
      sum += term;
      squares += times * square(weights[slot]) * output.squares;
      margin += of_term * exact::size(term) + underflow;
    }
    expected[index] = bound.around(sum, margin + deviations * root(squares));
  });
}
CKTUNE_EXPORT(add_outputs)

}  // namespace verify
