"""Small files as other tools write them, each with its right reading."""

from pathlib import Path

import pytest

from cktune import ConvProblem, InputError, Problem
from cktune.workloads.reader import read_workloads
from tests.support import cli

CASES = Path(__file__).parent / "cases"
ROW_SCALED = {"scale": "row", "out_dtype": "bf16"}


def problems(case, **options):
    return [item.problem for item in read_workloads([str(CASES / case)], **options)]


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("case", "wanted"),
    [
        (
            "aiter-a8w8-scales/a8w8_bpreshuffle_untuned_gemm.csv",
            [Problem(24, 1408, 2816, dtype, **ROW_SCALED) for dtype in ("fp8", "int8")],
        ),
        (
            "aiter-server-log/server.log",
            [Problem(24, 1408, 2816, "bf16"), Problem(40, 1408, 2816, "fp8", **ROW_SCALED)],
        ),
        ("bracketed-line-traceback/run.log", [Problem(40, 96, 320, "bf16", "rrr")]),
        ("bracketed-line-traceback/shapes.json", [Problem(12, 88, 352, "fp16")]),
        ("ckprofiler-output/out.log", [Problem(24, 704, 352, "bf16")]),
        ("comment-taken-for-header/run.log", [Problem(40, 96, 320, "bf16", "rrr")]),
        ("cutlass-profiler-csv/out.gemm.csv", [Problem(96, 704, 352, "fp16")]),
        ("fp8-output/run.log", [Problem(96, 704, 352, "fp8", "rrr", out_dtype="fp8")]),
        (
            "hipblaslt-trace/trace.log",
            [Problem(24, 704, 352, "bf16", lda=360, epilogue="acc + bias")],
        ),
        ("inductor-autotune/compile.log", [Problem(24, 704, 352, "bf16")]),
    ],
)
def test_a_case_reads_as_its_problems(case, wanted):
    assert problems(case) == wanted


def test_tritons_sizes_are_row_major():
    wanted = [Problem(24, 704, 352, "fp16"), Problem(40, 88, 176, "fp16")]
    assert problems("triton-shapes-yaml/sizes.yaml", dtype="fp16") == wanted


@pytest.mark.parametrize(
    ("case", "arch", "problem_count"),
    [
        ("fp8-output/run.log", "gfx942", 1),
        ("fp8-output/run.log", "sm90", 1),
        ("aiter-a8w8-scales/a8w8_bpreshuffle_untuned_gemm.csv", "gfx950", 2),
    ],
)
def test_a_quantised_case_has_a_kernel(capsys, case, arch, problem_count):
    done = cli(capsys, "select", CASES / case, "--arch", arch, "--json")
    assert (done.code, len(done.json["selections"])) == (0, problem_count)


def test_ckprofilers_convolutions_read_but_for_an_fp32_weight_gradient():
    def layer(direction, dtype="fp16", **window):
        window = window or {"pad": 1}
        return ConvProblem(6, 24, 40, (18, 18), 3, direction=direction, dtype=dtype, **window)

    with pytest.warns(UserWarning, match="line 4: .*fp32 weight gradient"):
        assert problems("ckprofiler-bwd-weight/commands.txt") == [
            layer("bwd_weight", "bf16"),
            layer("bwd_weight"),
            layer("bwd_weight", stride=2, pad=0, pad_right=1),
            layer("bwd_data"),
        ]


@pytest.mark.parametrize("case", ["ckprofiler-output/out.log", "cutlass-profiler-csv/out.gemm.csv"])
def test_a_profilers_time_is_kept_as_a_prior(capsys, tmp_path, case):
    done = cli(capsys, "import", CASES / case, "--json", "-o", tmp_path / "w.csv")
    assert [problem["prior"]["us"] for problem in done.json["problems"]] == [12.3]


@pytest.mark.parametrize(
    ("case", "message"),
    [
        ("cudnn-api-log/cudnn.log", "cuDNN's API log.*profiler trace.*capture"),
        ("rocblas-trace/trace.log", "rocBLAS's trace.*ROCBLAS_LAYER=2"),
        ("fp4-table-read-as-plain/a4w4_tuned.csv", "says f4gemm.*block-scaled"),
    ],
)
def test_a_case_that_is_not_read_is_refused_by_name(case, message):
    with pytest.raises(InputError, match=message):
        problems(case)


def test_a_file_that_is_not_recognised_gets_settings_that_work(tmp_path):
    (tmp_path / "run.log").write_text("step 1: the loss is 0.5\n")
    with pytest.raises(InputError, match=r"CUBLASLT_LOG_LEVEL=2.*HIPBLASLT_LOG_MASK=32.*config"):
        read_workloads([str(tmp_path / "run.log")])
