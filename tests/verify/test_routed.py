"""The references of grouped GEMMs and expert layers pass NumPy's result, and catch faults."""

import ctypes
from functools import cache

import numpy as np
import pytest

from cktune import Dispatcher, GroupedProblem, InputError, MoeProblem
from cktune.model.accuracy import Accuracy
from cktune.ops.moe import reference as layer_reference
from cktune.runtime.buffers import numpy_type
from cktune.runtime.discovery import open_device
from cktune.verify import reference
from cktune.verify.checks import Checks
from cktune.verify.verifier import KernelUnderTest, Verifier
from tests import experts

LAYER = MoeProblem(48, 8, 4, 256, 192, bias=True)
GPT_OSS = LAYER.changed(b_dtype="mxfp4", gate="clamped", interleaved=True)
GROUPED = GroupedProblem(90, 40, 70, 8)


@cache
def verifier_for(problem):
    return Verifier(Checks(open_device("cpu"), problem, 0))


def arrays_at(problem, addresses):
    def array(spec):
        memory = (ctypes.c_char * spec.tensor.span_bytes).from_address(addresses[spec.slot])
        values = np.frombuffer(memory, numpy_type(spec.tensor.dtype))
        return values.reshape(spec.tensor.logical_shape)

    return {spec.name: array(spec) for spec in problem.operands}


def fault_of(problem, compute, accuracy=Accuracy.FULL):
    """Of a kernel that NumPy plays."""

    def launch(addresses, _):
        given = arrays_at(problem, addresses)
        given[problem.result.name][...] = compute(problem, given)

    verifier = verifier_for(problem)
    return verifier.fault(KernelUnderTest(verifier.checks, launch, 0, accuracy))


def changing(name, change):
    return lambda problem, given: experts.result(problem, given | {name: change(given[name])})


def computing(**fields):
    return lambda problem, given: experts.result(problem.changed(**fields), given)


def zero_at(index):
    def change(values):
        values = values.copy()
        values[index] = 0
        return values

    return change


@pytest.mark.parametrize(
    "problem",
    [
        LAYER,
        LAYER.changed(layout="rrr", gate="geglu", hidden=37, intermediate=5, expert_parallel=2),
        LAYER.changed(gate="geglu_tanh", tokens=1, bias=False),
        GPT_OSS,
        GROUPED,
        GROUPED.changed(layout="rrr", m=3, skew=2),
        GROUPED.changed(layout="crr"),
    ],
    ids=str,
)
def test_numpys_result_passes(problem):
    assert fault_of(problem, experts.result) is None


def test_a_result_is_the_same_in_slabs_and_runs(monkeypatch):
    monkeypatch.setattr(layer_reference, "SCRATCH_BYTES", 150_000)
    monkeypatch.setattr(reference, "SLAB_BYTES", 8 * 40 * 17)
    for problem in (LAYER, GROUPED, GROUPED.changed(layout="crr")):
        assert fault_of(problem.with_load(51), experts.result) is None


LAYER_FAULTS = {
    "2% too large": lambda problem, given: 1.02 * experts.result(problem, given),
    "a wrong expert": changing("topk_ids", lambda ids: np.where(ids == 2, 3, ids)),
    "another rank's expert": changing("topk_ids", lambda ids: ids.clip(0)),
    "the weights in another order": changing("topk_weights", lambda weights: weights[:, ::-1]),
    "one weight lost": changing("topk_weights", zero_at((5, 1))),
    "the last of K lost": changing("x", zero_at(np.s_[:, -1])),
    "no first bias": changing("bias1", np.zeros_like),
    "no second bias": changing("bias2", np.zeros_like),
    "another gate": computing(gate="geglu"),
}


@pytest.mark.parametrize("problem", [LAYER, GPT_OSS], ids=["bf16", "gpt-oss"])
@pytest.mark.parametrize("fault", LAYER_FAULTS)
def test_a_faulty_layer_is_caught(problem, fault):
    assert "elements wrong; the worst is y[" in fault_of(problem, LAYER_FAULTS[fault])


def test_fp8_weights_may_be_rounded_and_a_small_error_is_still_caught():
    problem = LAYER.changed(b_dtype="fp8")
    assert fault_of(problem, experts.result) is None
    assert fault_of(problem, LAYER_FAULTS["2% too large"])
    given = experts.operands(problem)
    rounded = {name: given[name].astype(given["x"].dtype) for name in ("scale1", "scale2")}
    given["y"][...] = experts.result(problem, given | rounded)
    assert Dispatcher(device="cpu").validate_call(problem, **given)


def test_a_kernel_that_says_so_may_round_every_step():
    def stepwise(problem, given):
        def rounded(values):
            return values.astype(given["x"].dtype).astype(float)

        return experts.layer_result(problem, given, rounded)

    assert fault_of(LAYER, stepwise, Accuracy.STEPWISE_FORMULA) is None
    assert fault_of(LAYER, LAYER_FAULTS["a wrong expert"], Accuracy.STEPWISE_FORMULA)


@pytest.mark.parametrize("layout", ["rcr", "crr"])
def test_a_row_in_the_wrong_group_is_caught(layout):
    one_later = changing("offsets", lambda offsets: offsets + (np.arange(8) == 3))
    assert "extreme routing" in fault_of(GROUPED.changed(layout=layout), one_later)


def test_the_extreme_routing_has_every_kind_of_expert():
    ids = arrays_at(LAYER, verifier_for(LAYER).integers.operands.addresses(0))["topk_ids"]
    skipped, *counts = np.bincount(ids.ravel() + 1, minlength=1 + LAYER.experts)
    assert skipped > 0
    assert {0, 1} < set(counts)
    assert max(counts) >= ids.size / 2


@pytest.mark.parametrize(
    ("problem", "name", "index", "value", "named"),
    [
        (LAYER, "topk_ids", (7, 2), 8, r"topk_ids\[7, 2\] is 8, but an id is from 0 to 7, or -1"),
        (LAYER, "topk_ids", (0, 1), -2, r"topk_ids\[0, 1\] is -2"),
        (GROUPED, "offsets", 5, 1, r"offsets\[5\] is 1, but offsets must not fall"),
        (GROUPED, "offsets", 7, 91, r"offsets\[7\] is 91, but there are only 90 rows"),
    ],
)
def test_validate_names_a_bad_id_or_offset(problem, name, index, value, named):
    dispatcher, given = Dispatcher(device="cpu"), experts.operands(problem, seed=1)
    given[problem.result.name][...] = experts.result(problem, given)
    assert dispatcher.validate_call(problem, **given)
    given[name][index] = value
    with pytest.raises(InputError, match=named):
        dispatcher.validate_call(problem, **given)


def test_validate_allows_roundings_that_all_lean_one_way():
    problem = LAYER.changed(intermediate=2048, bias=False, tokens=2)
    given = experts.operands(problem)
    for name, value in {"x": 0.1, "w1": 0.043, "w2": 0.7, "topk_weights": 0.3}.items():
        given[name][...] = value
    experts.run(experts.cpu_kernel_for(problem.variant), problem, given)
    assert Dispatcher(device="cpu").validate_call(problem, **given)
    given["y"] *= 1.05
    assert not Dispatcher(device="cpu").validate_call(problem, **given)
