// Turns the expected product into the expected value of an epilogue or an elementwise formula.
// CKTUNE_FORMULA is that, as calls of `is` on `acc` and the array `d`, of type D.
#pragma once
#include "verify/expected.h"
#include "verify/inexact.h"

#if defined(CKTUNE_FORMULA)

namespace verify {

// Element i of C reads element i / run % count of a tensor, in blocks of `block` elements of C.
struct Tensor {
  const D* data;
  i64 run, count, block;
};

struct Tensors {
  Tensor at[larger(kTensorCount, 1)];
};

// `first` is the index of the slab's first element. A full tensor has C's padding between lines.
// `scale`, unless it is null, multiplies the formula's value.
CKTUNE_KERNEL apply_formula(Expected* expected, Tensors tensors, i64 first, i64 elements, i64 n,
                            i64 ldc, const float* scale, float unit, float largest, Bound bound) {
  const exact::Arithmetic is{unit};
  const Share share(elements);
  for (i64 i = share.begin; i < share.end; i += share.step) {
    exact::Number d[larger(kTensorCount, 1)], acc{0};
    const i64 index = first + i;
    CKTUNE_UNROLL
    for (int t = 0; t < kTensorCount; ++t) {
      const Tensor& tensor = tensors.at[t];
      const i64 at = tensor.run
                         ? index / tensor.run % tensor.count + index / tensor.block * tensor.count
                         : index / n * ldc + index % n;
      d[t] = {decode(tensor.data[at])};
    }
    if constexpr (kHasProduct) {
      acc = {expected[i].value, expected[i].bound};
      if (unit > 0x1p-20f) acc = is.rounded(acc.value, acc.error);
    }
    exact::Number result = CKTUNE_FORMULA;
    if (scale) result = is.multiply(result, exact::Number{*scale});
    const auto clamp = [=](double x) {
      return x > largest ? largest : x < -largest ? -largest : x;
    };
    const double value = clamp(result.value);
    const double error = larger(clamp(result.value + result.error) - value,
                                value - clamp(result.value - result.error));
    const double margin =
        bound.sum_error * error + bound.relative * (exact::size(value) + error) + bound.absolute;
    expected[i] = {float(value), float(result.error == exact::infinity() ? result.error : margin)};
  }
}
CKTUNE_EXPORT(apply_formula)

}  // namespace verify

#endif
