import ml_dtypes
import numpy as np
import pytest

from cktune import Dispatcher, InputError, Problem, validate_result
from cktune.model.arch import architecture
from cktune.model.bounds import Limits, limits
from cktune.model.types import GEMM_LAYOUTS, DataType
from cktune.runtime.buffers import numpy_type
from cktune.runtime.discovery import open_device
from cktune.verify import reference
from cktune.verify.checks import Checks
from cktune.verify.guarded import OperandCopies
from tests.support import cpu_kernel, operands, product

validate = Dispatcher(device="cpu").validate


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
@pytest.mark.parametrize("layout", GEMM_LAYOUTS)
def test_the_reference_is_numpy_float64(dtype, layout):
    problem = Problem(
        37, 19, 301, dtype, layout, batch=2, alpha=0.7, beta=-1.3, lda=310, ldb=305, ldc=20
    )
    a, b, c = operands(problem, integers=False)
    checks = Checks(open_device("cpu"), problem, 0)
    made = reference.Reference(
        checks, [*(x.ctypes.data for x in (a, b, c)), 0], reference.Bound(1.0, 0.0, 0.0)
    )
    values, sizes = made._expected.copy_to_host(np.empty((2, 37, 19, 2), np.float32)).transpose(
        3, 0, 1, 2
    )
    np.testing.assert_allclose(values, product(problem, a, b, c), rtol=2e-7, atol=2e-7)
    absolute = Problem(37, 19, 301, alpha=0.7, beta=1.3)
    np.testing.assert_allclose(sizes, product(absolute, abs(a), abs(b), abs(c)), rtol=1e-5)


@pytest.mark.parametrize("dtype", ["fp32", "fp16", "bf16"])
def test_the_patterns_are_what_the_method_needs(dtype):
    problem = Problem(200, 200, 200, dtype)

    def pattern(integers):
        copies = OperandCopies(Checks(open_device("cpu"), problem, 0), integers, copies=3)
        values = np.empty(200 * 200, reference.numpy_type(problem.dtype))
        open_device("cpu").download(values.ctypes.data, copies.addresses(2)[0], values.nbytes, 0)
        return values.astype(np.float64)

    assert set(pattern(True)) == {-2, -1, 1, 2}
    assert abs(pattern(False)).min() >= 2**-14
    assert abs(pattern(True).mean()) < 0.03
    assert (pattern(False).mean(), pattern(False).std()) == pytest.approx((0, 3**-0.5), abs=0.01)


@pytest.mark.parametrize("slab_bytes", [8 * 30 * 7, 8 * 30 * 45, reference.SLAB_BYTES])
def test_the_worst_element_is_found_in_any_slab(monkeypatch, slab_bytes):
    monkeypatch.setattr(reference, "SLAB_BYTES", slab_bytes)
    problem = Problem(20, 30, 40, "fp32", batch=3)
    a, b, c = operands(problem, integers=False)
    c[...] = a @ b
    assert validate(a, b, c, problem)
    c[0, 1, 2] += 0.01
    c[2, 19, 29] += 1
    verdict = validate(a, b, c, problem)
    assert (bool(verdict), verdict.wrong, verdict.worst.index) == (False, 2, (2, 19, 29))


def test_a_tolerance_replaces_the_derived_bound():
    problem = Problem(8, 8, 8, "fp32")
    a, b, c = operands(problem, integers=False)
    c[...] = a @ b + 1e-3
    assert [bool(validate(a, b, c, problem, tolerance)) for tolerance in (None, 1e-4, 1e-2)] == [
        False,
        False,
        True,
    ]
    c[3, 4] = np.nan
    assert not validate(a, b, c, problem, 1e9)


def test_beta_needs_the_old_output():
    problem, kernel = Problem(9, 8, 7, "fp32", beta=1), cpu_kernel()
    a, b, c = operands(problem)
    before = c.copy()
    kernel.run(a, b, c, problem)
    assert kernel.validate(a, b, c, problem, old_c=before)
    assert not kernel.validate(a, b, c, problem, old_c=c.copy())
    with pytest.raises(InputError, match="old_c"):
        kernel.validate(a, b, c, problem)


def test_validate_result_holds_each_element_to_its_own_size():
    assert validate_result([1000.5, 1.0], [1000, 1])
    assert validate_result([1000, 1.1], [1000, 1]).worst.index == (1,)
    assert not any(validate_result([bad], [bad]) for bad in (np.nan, np.inf))
    with pytest.raises(InputError, match="shape"):
        validate_result([1, 1], [1])


@pytest.mark.parametrize("arch", ["gfx942", "gfx950"])
@pytest.mark.parametrize("dtype", ["fp8", "bf8"])
def test_the_reference_reads_every_8_bit_float_as_ml_dtypes_does(arch, dtype):
    problem = Problem(1, 256, 1, dtype, out_dtype="fp32")
    a, b, c = operands(problem, arch=arch)
    a[...], b.view(np.uint8)[...] = 1, np.arange(256)
    c[...] = b
    dispatcher, special = Dispatcher(device=f"emu:{arch}"), ~np.isfinite(c)
    assert dispatcher.validate(a, b, c, problem, tolerance=0)
    c[special] = 0
    assert dispatcher.validate(a, b, c, problem, tolerance=0).wrong == special.sum() > 0


def test_integer_results_are_held_exactly_beyond_fp32():
    problem = Problem(2, 2, 4096, "int8")
    a, b, c = operands(problem)
    a[...], b[...], c[...] = 127, 127, 127 * 127 * 4096
    assert validate(a, b, c, problem)
    c[1, 0] += 1
    assert validate(a, b, c, problem).worst.index == (1, 0)


def test_a_dropped_tail_of_a_deep_k_does_not_validate():
    problem = Problem(16, 16, 16384, "fp32")
    a, b, c = operands(problem, integers=False)
    c[...] = a[:, :-16] @ b[:-16]
    assert not validate(a, b, c, problem)
    cpu_kernel().run(abs(a), abs(b), c, problem)
    assert validate(abs(a), abs(b), c, problem)


def test_rdnas_integer_pass_allows_a_residue_but_not_a_lost_term():
    problem = Problem(4, 4, 4096, "fp32")
    a, b, c = operands(problem)
    bound = reference.Bound.for_small_integers(problem, architecture("gfx1100"))
    made = reference.Reference(
        Checks(open_device("cpu"), problem, 0), [*(x.ctypes.data for x in (a, b, c)), 0], bound
    )
    for error, right in ((0.01, True), (1, False)):
        c[...] = a @ b + error
        assert bool(made.compare(c.ctypes.data)) == right


@pytest.mark.parametrize("dtype", ["fp16", "bf16", "fp32"])
def test_the_limits_of_an_output_type_are_numpys(dtype):
    theirs = ml_dtypes.finfo(numpy_type(DataType(dtype)))
    assert limits(DataType(dtype)) == tuple(float(getattr(theirs, n)) for n in Limits._fields)
