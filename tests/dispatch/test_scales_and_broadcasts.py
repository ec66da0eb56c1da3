"""Scaled, broadcast and tf32 problems, from Python and from the command line."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest

from cktune import Dispatcher, InputError, Kernel, KernelKeyBuilder, Problem
from cktune.workloads.reader import read_workloads
from tests.support import assert_computes, cli, cpu_kernel, operands, scales_for

EMULATED = "emu:gfx942"
SCALED = Problem(40, 24, 70, "fp8", out_dtype="bf16", batch=2, broadcast="b", scale="row")


@pytest.fixture(scope="module")
def kernel():
    builder = KernelKeyBuilder().dtype("fp8", c="bf16").tile(32, 32, 64).persistent().stream_k()
    return Kernel(builder.build("gfx942"))


@pytest.mark.parametrize("sizes", [(30, 30, 700), (32, 64, 64), (90, 70, 200), (96, 32, 130)])
def test_stream_k_joins_tiles_that_one_two_or_three_blocks_worked_on(kernel, sizes):
    problem = Problem(*sizes, "fp8", out_dtype="bf16", scale="tensor", beta=1)
    assert_computes(partial(kernel.run, device=EMULATED), problem, arch="gfx942")


def test_the_reference_applies_each_scale_to_its_own_row_and_column(kernel):
    (a, b, c), (rows, columns) = operands(SCALED, arch="gfx942"), scales_for(SCALED)
    assert_computes(partial(kernel.run, device=EMULATED), SCALED, arch="gfx942")
    kernel.run(a, b, c, SCALED, scales=(rows, columns), device=EMULATED)
    validate = partial(kernel.validate, a, b, c, SCALED, scales=(rows, columns), device=EMULATED)
    assert validate()
    rows[1, 17] *= 2
    assert validate().worst.index[:2] == (1, 17)
    rows[1, 17] /= 2
    columns[0, 0, 5] *= 2
    assert validate().worst.index[2] == 5


@pytest.mark.parametrize(
    ("scales", "message"),
    [(None, "needs scales"), (np.ones(2), "needs scales"), (scales_for(SCALED)[::-1], "A's scale")],
)
def test_missing_or_misshapen_scales_are_refused(kernel, scales, message):
    with pytest.raises(InputError, match=message):
        kernel.run(*operands(SCALED, arch="gfx942"), SCALED, scales=scales, device=EMULATED)


def test_only_8_bit_floats_have_scales():
    plain = Problem(4, 4, 4, "fp32")
    assert "only fp8" in Problem(4, 4, 4, scale="row").why_invalid()
    with pytest.raises(InputError, match="has no scales"):
        cpu_kernel().run(*operands(plain), plain, scales=(1, 1))


@pytest.mark.parametrize("expanded", [False, True])
def test_a_single_matrix_beside_a_batch_is_broadcast(expanded):
    x, w = np.arange(60, dtype="f").reshape(3, 4, 5), np.arange(10, dtype="f").reshape(2, 5).T
    b, c = np.broadcast_to(w, (3, 5, 2)) if expanded else w, np.empty((3, 4, 2), "f")
    problem = Problem.from_ab(x, b)
    assert (problem.batch, problem.broadcast) == (3, "b")
    cpu_kernel().run(x, b, c, problem)
    np.testing.assert_array_equal(c, x @ w)


def test_from_ab_reads_amds_fp8_and_refuses_unequal_batches():
    x = np.zeros((8, 16), ml_dtypes.float8_e4m3fnuz)
    assert Problem.from_ab(x, x.T, scale="row").dtype == "fp8"
    with pytest.raises(InputError, match="batch of 5 and B one of 3"):
        Problem.from_ab(np.broadcast_to(x, (5, 8, 16)), np.zeros((3, 16, 4), x.dtype))


def test_validate_notices_dropped_terms_and_a_wrong_factor_in_tf32():
    problem, dispatcher = Problem(8, 8, 16384, "tf32"), Dispatcher(device="cpu")
    a, b, _ = operands(problem, integers=False)
    assert dispatcher.validate(a, b, a @ b, problem)
    assert not dispatcher.validate(a, b, a[:, :-64] @ b[:-64], problem)
    assert not dispatcher.validate(a, b, 1.05 * (a @ b), problem)


def test_problems_of_one_size_keep_apart_in_names_and_in_csv(capsys, tmp_path):
    shapes = "8x8x8,dtype=fp32,batch=3", "8x8x8,dtype=fp32,batch=3,broadcast=b"
    assert len({item.name for item in read_workloads(shapes)}) == 2
    options = "--kernel", cpu_kernel().id, "--device=cpu", "--no-vendor"
    cli(capsys, "bench", *shapes, *options, "-o", tmp_path / "r.json")
    cli(capsys, "export", tmp_path / "r.json", "-o", tmp_path / "r.csv")
    assert len(cli(capsys, "import", tmp_path / "r.csv", "--json").json["problems"]) == 2


def test_tf32_takes_wgmma_on_hopper_and_an_fp32_kernel_elsewhere(capsys):
    def pick(arch):
        done = cli(capsys, "select", "4096x4096x4096,dtype=tf32", "--arch", arch, "--json")
        return done.json["selections"][0]["kernel"]

    assert pick("sm90").startswith("tf32_rcr_tma")
    assert pick("gfx90a").startswith("fp32_rcr")
    assert_computes(Dispatcher(device="cpu").run, Problem(9, 10, 11, "tf32"))


@pytest.mark.parametrize("problem", [SCALED, Problem(8, 8, 8, "tf32", batch=2, broadcast="a")])
def test_the_fields_survive_json_and_the_command_line(problem):
    assert Problem.from_json(problem.to_json()) == problem
    assert [item.problem for item in read_workloads([problem.as_argument()])] == [problem]
