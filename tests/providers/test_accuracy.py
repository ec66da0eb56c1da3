"""A declared accuracy allows what it says, and no more."""

import ctypes
from types import SimpleNamespace

import numpy as np
import pytest

from cktune import ConvProblem, Problem
from cktune.model.accuracy import Accuracy
from cktune.providers.library_call import library_accuracy
from cktune.runtime.buffers import numpy_type
from cktune.runtime.discovery import open_device
from cktune.runtime.executable import Executable
from tests.providers.proof import fault_of


def as_a_vendors(problem, product):
    """The verdict on `product(a, b)`, which takes and gives fp32. B has a row for each column."""
    (m, n, k, _), dtype = problem.product, numpy_type(problem.dtype)

    def array_at(address, shape):
        memory = (ctypes.c_char * (shape[0] * shape[1] * dtype.itemsize)).from_address(address)
        return np.frombuffer(memory, dtype).reshape(shape)

    def launch(addresses, stream):
        a, b, c = map(array_at, addresses, [(m, k), (n, k), (m, n)])
        c[...] = product(a.astype(np.float32), b.astype(np.float32))

    call = SimpleNamespace(executable=lambda *_: Executable([launch]), accuracy=library_accuracy)
    return fault_of(call, problem, open_device("cpu"))


@pytest.mark.parametrize(
    "problem",
    [
        *(Problem(32, 32, k, "bf16") for k in (8, 512, 4096, 65536)),
        ConvProblem(1, 4608, 32, (8, 8), 1, dtype="bf16"),
    ],
    ids=str,
)
def test_a_bf16_product_that_is_a_fifth_too_large_is_wrong(problem):
    assert as_a_vendors(problem, lambda a, b: a @ b.T) is None
    assert "elements wrong" in as_a_vendors(problem, lambda a, b: 1.2 * (a @ b.T))


@pytest.mark.parametrize(("dtype", "k"), [("bf16", 128), ("fp16", 4096), ("fp32", 65536)])
def test_one_lost_term_shows_wherever_cs_type_holds_the_partial_sums(dtype, k):
    fault = as_a_vendors(Problem(32, 32, k, dtype), lambda a, b: a[:, 1:] @ b[:, 1:].T)
    assert "small integers" in fault


def test_a_library_may_round_the_product_before_it_adds_the_old_c():
    def declared(beta):
        return library_accuracy(
            Problem(8, 8, 1024, "bf16", beta=beta), may_round_partial_sums=False
        )

    assert (declared(0), declared(1)) == (Accuracy.FULL, Accuracy.ROUNDED_PARTIAL_SUMS)


@pytest.mark.parametrize("dtype", ["bf16", "fp16"])
@pytest.mark.parametrize(("k", "splits"), [(128, 2), (256, 8), (1024, 32), (8192, 128)])
def test_split_k_that_adds_in_cs_type_passes(dtype, k, splits):
    problem = Problem(256, 256, k, dtype)

    def rounded(values):
        return values.astype(numpy_type(problem.dtype)).astype(np.float32)

    def in_place(a, b):
        total = np.zeros((256, 256), np.float32)
        for left, right in zip(np.hsplit(a, splits), np.hsplit(b, splits), strict=True):
            total = rounded(total + rounded(left @ right.T))
        return total

    assert as_a_vendors(problem, in_place) is None
