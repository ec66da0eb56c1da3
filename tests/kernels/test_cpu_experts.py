"""Grouped GEMMs and expert layers on the CPU, against NumPy."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cktune import GroupedProblem, MoeProblem
from tests import experts

kernel_for = cache(experts.cpu_kernel_for)
INT32 = np.iinfo(np.int32)


def depth_for(b_dtype, size):
    return 32 * (1 + size % 5) if b_dtype in ("int4", "mxfp4") else size


def format_fields(b_dtype, seed):
    int4 = {"group_size": 32, "zero_point": seed % 3 == 0}
    return {"b_dtype": b_dtype, **(int4 if b_dtype == "int4" else {})}


@pytest.mark.parametrize(
    ("dtype", "layout", "b_dtype", "gate"),
    [
        ("bf16", "rcr", "bf16", "swiglu"),
        ("fp16", "rrr", "fp16", "geglu"),
        ("bf16", "rcr", "fp8", "swiglu"),
        ("fp16", "rcr", "int4", "geglu_tanh"),
        ("bf16", "rcr", "mxfp4", "clamped"),
    ],
)
@settings(max_examples=15)
@given(
    tokens=st.integers(1, 70),
    count=st.integers(1, 9),
    top_k=st.integers(1, 4),
    sizes=st.tuples(st.integers(1, 200), st.integers(1, 200)),
    switches=st.fixed_dictionaries({"interleaved": st.booleans(), "bias": st.booleans()}),
    ranks=st.sampled_from([1, 1, 3]),
    seed=st.integers(0, 99),
)
def test_a_layer_agrees_with_numpy(
    dtype, layout, b_dtype, gate, tokens, count, top_k, sizes, switches, ranks, seed
):
    sizes = tokens, count, min(top_k, count), *(depth_for(b_dtype, size) for size in sizes)
    fields = switches | format_fields(b_dtype, seed)
    problem = MoeProblem(*sizes, dtype, layout, gate=gate, expert_parallel=ranks, **fields)
    operands = experts.operands(problem, seed, offset=seed % 3)
    experts.run(kernel_for(problem.variant), problem, operands)
    experts.assert_close(problem, operands)


@pytest.mark.parametrize(
    ("dtype", "layout", "b_dtype"),
    [("fp16", "rrr", "fp16"), ("bf16", "crr", "bf16"), ("bf16", "rcr", "int4")],
)
@settings(max_examples=15)
@given(
    sizes=st.tuples(*[st.integers(1, 200)] * 3), groups=st.integers(1, 9), seed=st.integers(0, 99)
)
def test_a_grouped_gemm_agrees_with_numpy(dtype, layout, b_dtype, sizes, groups, seed):
    m, n, k = sizes
    fields = format_fields(b_dtype, seed)
    problem = GroupedProblem(m, n, depth_for(b_dtype, k), groups, dtype, layout, **fields)
    operands = experts.operands(problem, seed, offset=seed % 3)
    experts.run(kernel_for(problem.variant), problem, operands)
    experts.assert_close(problem, operands)


@pytest.mark.parametrize(("dtype", "layout"), [("fp16", "rrr"), ("bf16", "crr")])
@pytest.mark.parametrize(
    "offsets", [[30, 10, 20, 40], [-9, 5, INT32.max, 7], [INT32.min, 9, 9, 99]]
)
def test_bad_offsets_are_clamped(dtype, layout, offsets):
    problem = GroupedProblem(50, 24, 50, 4, dtype, layout)
    operands = experts.operands(problem) | {"offsets": np.int32(offsets)}
    experts.run(kernel_for(problem.variant), problem, operands)
    experts.assert_close(problem, operands)


def test_any_id_out_of_range_is_skipped_whatever_its_weight():
    problem = MoeProblem(4, 3, 2, 40, 24)
    operands = experts.operands(problem)
    operands["topk_ids"][:] = [[3, -1], [INT32.max, 0], [2, INT32.min], [1, 1]]
    operands["topk_weights"][0] = np.nan
    experts.run(kernel_for(problem.variant), problem, operands)
    experts.assert_close(problem, operands)
    assert not operands["y"][0].any()


def test_a_tokens_result_does_not_depend_on_the_other_tokens():
    problem = MoeProblem(60, 4, 3, 64, 48)
    operands = experts.operands(problem)
    experts.run(kernel_for(problem.variant), problem, operands)
    alone = {name: operands[name][-1:].copy() for name in ("x", "y", "topk_ids", "topk_weights")}
    alone["y"][:] = 0
    experts.run(kernel_for(problem.variant), problem.with_load(1), operands | alone)
    np.testing.assert_array_equal(alone["y"], operands["y"][-1:])
