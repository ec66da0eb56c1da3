// The fp64 references of a grouped GEMM and of its weight gradient. The offsets must be valid.
#pragma once
#include "verify/routed.h"

namespace verify {

CKTUNE_INLINE Factor with_magnitude(C element) {
  return {decode(element), magnitude(decode(element))};
}

CKTUNE_INLINE void store_patch(Expected* expected, i64 n, const Patch& patch,
                               const PatchSums& found, Bound bound) {
  CKTUNE_UNROLL
  for (int i = 0; i < kHeight; ++i) {
    CKTUNE_UNROLL
    for (int j = 0; j < kWidth; ++j) {
      if (i >= patch.height || j >= patch.width) continue;
      expected[patch.row(i) * n + patch.column(j)] =
          bound.around(found.sums[i][j], found.sizes[i][j]);
    }
  }
}

// Fills `expected` for a slab of `rows` rows from `first_row` on.
CKTUNE_KERNEL grouped_reference(const C* a, Weights b, const int* offsets, Expected* expected,
                                i64 first_row, i64 rows, i64 n, i64 k, i64 groups, Bound bound) {
  const auto start_of = [&](i64 group) {
    return group == 0 ? 0 : smaller<i64>(larger<i64>(offsets[group - 1] - first_row, 0), rows);
  };
  for_each_patch(groups, rows, n, kWidth, start_of, [&](const Patch& patch) {
    PatchSums found;
    found.add<false>(
        0, k,
        [&](int i, i64 step) { return with_magnitude(a[(first_row + patch.row(i)) * k + step]); },
        [&](int j, i64 step) { return b.at(patch.group, patch.column(j), step); });
    store_patch(expected, n, patch, found, bound);
  });
  const i64 grouped_rows = start_of(groups);
  for_each_element(rows - grouped_rows, n, [&](i64 index, i64, i64) {
    expected[grouped_rows * n + index] = Expected::anything();
  });
}
CKTUNE_EXPORT(grouped_reference)

// Fills `expected` for a slab: `rows` rows from `first_row` on, of `groups` matrices.
CKTUNE_KERNEL gradient_reference(const C* a, const C* b, const int* offsets, Expected* expected,
                                 i64 first_group, i64 groups, i64 first_row, i64 rows, i64 m, i64 n,
                                 Bound bound) {
  const auto start_of = [&](i64 group) { return group * rows; };
  for_each_patch(groups, groups * rows, n, kWidth, start_of, [&](const Patch& patch) {
    const i64 group = first_group + patch.group;
    const C* columns = a + first_row - start_of(patch.group);
    PatchSums found;
    found.add<false>(
        group == 0 ? 0 : offsets[group - 1], offsets[group],
        [&](int i, i64 step) { return with_magnitude(columns[step * m + patch.row(i)]); },
        [&](int j, i64 step) { return decode(b[step * n + patch.column(j)]); });
    store_patch(expected, n, patch, found, bound);
  });
}
CKTUNE_EXPORT(gradient_reference)

}  // namespace verify
