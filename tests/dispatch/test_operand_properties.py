"""Over random shapes, strides and layouts, a result is NumPy's or the call is refused.

Sizes come from a few small numbers, so square matrices and cubic tensors are common. An array of
the logical shape means what NumPy sees in it, unless the caller has said that it is transposed.
"""

import random
from collections import Counter

import numpy as np
import pytest

from cktune import ConvProblem, Dispatcher, InputError, Problem, Registry
from tests.support import cpu_kernel
from tests.tensors import convolve

pytestmark = pytest.mark.filterwarnings("error")

LAYOUTS = "rcr", "rrr", "crr", "ccr"
SIZES = 1, 2, 3, 3, 3, 4
CASES = 600


@pytest.fixture
def dispatcher():
    for layout in LAYOUTS:
        Registry.default().register_kernel(cpu_kernel(layout=layout))
    return Dispatcher(device="cpu")


@pytest.fixture(params=["numpy", "torch"])
def convert(request):
    """From a NumPy array to what is passed, which shares its memory."""
    if request.param == "numpy":
        return lambda array: array
    torch = pytest.importorskip("torch", reason="passes PyTorch's tensors")
    return lambda array: array if min(array.strides) < 0 else torch.from_numpy(array)


def random_array(pick, shape, order):
    """Small whole numbers, with the axes in memory in `order`, outermost first.

    One array in seven is disturbed: an axis is padded, stepped, reversed or repeated.
    """
    disturbance = pick.choice(["padded", "stepped", "reversed", "repeated", *[None] * 24])
    disturbed = pick.randrange(len(shape))
    strides, span = [0] * len(shape), 1
    for axis in reversed(order):
        way = disturbance if axis == disturbed else None
        if way != "repeated":
            strides[axis] = span * (2 if way == "stepped" else 1)
            span = strides[axis] * (shape[axis] + (1 if way == "padded" else 0))
    memory = np.random.default_rng(pick.getrandbits(32)).integers(-3, 4, span).astype(np.float32)
    array = np.lib.stride_tricks.as_strided(memory, shape, [4 * stride for stride in strides])
    return np.flip(array, disturbed) if disturbance == "reversed" else array


def random_matrix(pick, shape, row_major):
    """Mostly in the layout asked for, and otherwise in the other or with its batch inside."""
    *batch, rows, columns = range(len(shape))
    usual = [*batch, rows, columns] if row_major else [*batch, columns, rows]
    return random_array(pick, shape, occasionally_shuffled(pick, usual))


def occasionally_shuffled(pick, order):
    return pick.sample(order, len(order)) if pick.random() < 0.07 else order


def is_computed(dispatcher, convert, arrays, problem, result, expected):
    """Runs one case. `result` is the logical view of C. A refusal must leave it as it was."""
    a, b, c = map(convert, arrays)
    before = result.copy()
    case = f"{problem}: {[(array.shape, array.strides) for array in arrays]}"
    try:
        dispatcher.run(a, b, c, problem)
    except InputError:
        np.testing.assert_array_equal(result, before, case)
        with pytest.raises(InputError):
            dispatcher.validate(a, b, c, problem)
        return False
    np.testing.assert_array_equal(result, expected, case)
    return True


def assert_mostly_computed(outcomes, kinds):
    """So that the property cannot hold merely because everything is refused."""
    assert outcomes["all", True] > 0.5 * CASES, outcomes
    for kind in kinds:
        assert min(outcomes[kind, True], outcomes[kind, False]) >= 10, (kind, outcomes)


@pytest.mark.parametrize("batched", [False, True])
def test_a_gemm_equals_numpys_or_is_refused(dispatcher, convert, batched):
    pick, outcomes = random.Random(batched), Counter()
    for _ in range(CASES):
        m, n, k = pick.choices(SIZES, k=3)
        layout, batch = pick.choice(LAYOUTS), (pick.choice([2, 3]),) if batched else ()
        broadcast = pick.choice(["none", "none", "a", "b"]) if batched else "none"
        a = random_matrix(pick, (*(() if broadcast == "a" else batch), m, k), layout[0] == "r")
        b = random_matrix(pick, (*(() if broadcast == "b" else batch), k, n), layout[1] == "r")
        c = random_matrix(pick, (*batch, m, n), row_major=True)
        flip_a, flip_b = pick.random() < 0.15, pick.random() < 0.3
        given_a = a.swapaxes(-1, -2) if flip_a else a
        given_b = b.swapaxes(-1, -2) if flip_b else b
        if derived := pick.random() < 0.5:
            try:
                problem = Problem.from_ab(given_a, given_b, flip_a, flip_b).checked()
            except InputError:
                outcomes["all", False] += 1
                continue
        else:
            fields = {"batch": batch[0], "broadcast": broadcast} if batched else {}
            problem = Problem(m, n, k, "fp32", layout, **fields)
            # Nobody has said that these are transposed, and their shapes do not show it.
            a = given_a if m == k else a
            b = given_b if k == n else b
        computed = is_computed(dispatcher, convert, (given_a, given_b, c), problem, c, a @ b)
        assert computed or not (derived and c.flags.c_contiguous), "from_ab's problem must fit"
        outcomes["all", computed] += 1
        if k == n > 1 and not derived:
            outcomes["square", computed] += 1
        if flip_b and derived:
            outcomes["declared", computed] += 1
        if flip_b and k != n and not derived:
            outcomes["storage", computed] += 1
    assert_mostly_computed(outcomes, ["square", "storage"])
    assert outcomes["declared", True] >= 40, outcomes


@pytest.mark.parametrize(
    ("rank", "direction"), [(1, "fwd"), (2, "fwd"), (3, "fwd"), (2, "bwd_data"), (2, "bwd_weight")]
)
def test_a_convolution_equals_numpys_or_is_refused(dispatcher, convert, rank, direction):
    pick, outcomes = random.Random(f"{rank} {direction}"), Counter()
    problems = [random_convolution(pick, rank, direction) for _ in range(24)]
    first, last = list(range(rank + 2)), [0, *range(2, rank + 2), 1]
    for _ in range(CASES):
        problem = pick.choice(problems)
        usual, other = (last, first) if problem.channels_last else (first, last)
        given, meant, is_cubic, is_stored = [], [], False, False
        for shape in shapes_of(problem):
            order = other if pick.random() < 0.07 else usual
            logical = random_array(pick, shape, order)
            as_stored = problem.channels_last and pick.random() < 0.15
            given.append(np.moveaxis(logical, 1, -1) if as_stored else logical)
            meant.append(given[-1] if given[-1].shape == shape else logical)
            is_cubic |= len(set(shape[1:])) == 1 and shape[1] > 1
            is_stored |= given[-1].shape != shape
        expected = convolve(problem, *meant[:2])
        computed = is_computed(dispatcher, convert, given, problem, meant[2], expected)
        outcomes["all", computed] += 1
        if is_cubic and problem.channels_last:
            outcomes["cubic", computed] += 1
        if is_stored:
            outcomes["storage", computed] += 1
    assert_mostly_computed(outcomes, ["cubic", "storage"])


def random_convolution(pick, rank, direction):
    def each_axis(values):
        return [pick.choice(values)] * rank if pick.random() < 0.6 else pick.choices(values, k=rank)

    taps = each_axis([1, 3, 3])
    n, c, k = pick.choices(SIZES, k=3)
    return ConvProblem(
        n,
        c,
        k,
        each_axis(SIZES),
        taps,
        g=pick.choice([1, 1, 1, 3]),
        pad=[size // 2 for size in taps],
        direction=direction,
        dtype="fp32",
        layout=pick.choice(["channels_last", "channels_last", "channels_first"]),
    )


def shapes_of(problem):
    """Of A, B and C, with PyTorch's axes."""
    x = problem.n, problem.g * problem.c, *problem.input
    w = problem.g * problem.k, problem.c, *problem.filter
    y = problem.n, problem.g * problem.k, *problem.output
    return {"fwd": (x, w, y), "bwd_data": (y, w, x), "bwd_weight": (y, x, w)}[problem.direction]
