"""Each tool's lines read as they should, however the file was saved."""

import gzip
import itertools
import os
import re
from pathlib import Path

import numpy as np
import pytest
import yaml

from cktune.workloads.formats.rocm import read_hipblaslt_command
from tests.support import cli
from tests.workloads.samples import SAMPLES, expected, imported, without

LOGS = ["ckprofiler", "cublaslt", "hipblaslt_log", "miopen", "rocblas_log"]
LOGS += ["hipblaslt_yaml", "rocblas_yaml", "tunableop_results", "tunableop_untuned"]
TABLES = [name for name, path in SAMPLES.items() if path.suffix == ".csv"]
COMMANDS = ["hipblaslt_log", "miopen", "rocblas_log"]


def readings(problems):
    return without(problems, "file", "lines")


@pytest.mark.parametrize("name", SAMPLES)
def test_a_sample_reads_exactly_as_expected(capsys, name):
    done, (problems, skipped) = cli(capsys, "import", SAMPLES[name], "--json"), expected(name)
    assert (done.code, without(done.json["problems"], "file")) == (0, problems)
    assert without(done.json["skipped"], "file", "reason") == without(skipped, "reason")


def each_line(change):
    return lambda text: "".join(change(line) + "\n" for line in text.splitlines())


SAVED = [
    (SAMPLES, "a byte-order mark", lambda text: text.encode("utf-8-sig")),
    (SAMPLES, "UTF-16", lambda text: text.encode("utf-16")),
    (SAMPLES, "gzip", lambda text: gzip.compress(text.encode("utf-16"))),
    (SAMPLES, "CRLF", lambda text: text.replace("\n", "\r\n")),
    (SAMPLES, "a title and blank lines", lambda text: "My model\n" + text.replace("\n", "\n \n")),
    (SAMPLES, "stray bytes", lambda text: b"\xff\x00\x80\n" + text.encode()),
    (SAMPLES, "colours", each_line(lambda line: f"\x1b[1;32m{line}\x1b[0m")),
    (LOGS, "a prefix", each_line(lambda line: f"2031-02-03 04:05:06,789 [rank3] - INFO: {line}")),
    (
        TABLES,
        "semicolons",
        lambda text: re.sub(r"(?<=\d)\.(?=\d\d?\b)", ",", text.replace(",", ";")),
    ),
    (TABLES, "tabs", lambda text: text.replace(",", "\t")),
    (TABLES, "spaces", lambda text: text.replace(",", " , ")),
    (TABLES, "quotes", each_line(lambda line: '"' + line.replace(",", '","') + '"')),
    (COMMANDS, "backslashes", lambda text: text.replace(" --", " \\\n    --")),
    (COMMANDS, "equals signs", lambda text: re.sub(r"(--\w+) (\w)", r"\1=\2", text)),
    (COMMANDS, "a pipe", each_line(lambda line: f"$ {line} 2>&1 | tee -a out.txt")),
    (COMMANDS, "points", lambda text: re.sub(r"(-[mnk] \d+)", r"\1.0", text)),
    (
        ["hipblaslt_log", "rocblas_log", "cublaslt", "ckprofiler", "rocblas_yaml"],
        "capitals",
        str.upper,
    ),
    (["aiter_untuned", "hipblaslt_yaml", "tunableop_untuned"], "lower case", str.lower),
]


@pytest.mark.parametrize(
    ("name", "save"),
    [pytest.param(n, save, id=f"{n}, {how}") for names, how, save in SAVED for n in names],
)
def test_a_file_reads_the_same_however_it_was_saved(capsys, tmp_path, name, save):
    done = imported(capsys, tmp_path, save(SAMPLES[name].read_text()))
    assert readings(done.json["problems"]) == readings(expected(name)[0])


@pytest.mark.parametrize("flow", [False, None])
def test_a_profile_reads_the_same_after_a_yaml_library_has_rewritten_it(capsys, tmp_path, flow):
    entries = yaml.safe_load(SAMPLES["rocblas_yaml"].read_text())
    text = yaml.safe_dump(entries, default_flow_style=flow)
    done = imported(capsys, tmp_path, text).json
    assert readings(done["problems"]) == readings(expected("rocblas_yaml")[0])
    numbers = [line for row in done["problems"] for line in row["lines"]]
    assert numbers + [row["line"] for row in done["skipped"]] == [*range(1, text.count("\n") + 1)]


def test_one_file_may_mix_every_log(capsys, tmp_path):
    text = "".join(SAMPLES[name].read_text().rstrip() + "\n" for name in LOGS[1:])
    wanted = [problem for name in LOGS[1:] for problem in expected(name)[0]]
    assert readings(imported(capsys, tmp_path, text).json["problems"]) == readings(wanted)


@pytest.mark.parametrize(("trans_a", "trans_b"), [*itertools.product("NT", repeat=2)])
def test_the_reading_computes_what_blas_would_from_the_same_memory(trans_a, trans_b):
    def view(memory, rows, columns, ld, row_major):
        strides = (8 * ld, 8) if row_major else (8, 8 * ld)
        return np.lib.stride_tricks.as_strided(memory, (rows, columns), strides)

    theirs_a, theirs_b = np.random.default_rng(0).normal(size=(2, 200))
    theirs_d, ours_c = np.zeros((2, 200))
    left, right = view(theirs_a, 3, 7, 9, trans_a == "T"), view(theirs_b, 7, 5, 11, trans_b == "T")
    view(theirs_d, 3, 5, 4, row_major=False)[...] = left @ right
    ((gemm, *_),) = read_hipblaslt_command(
        f"hipblaslt-bench -m 3 -n 5 -k 7 --lda 9 --ldb 11 --ldd 4 --transA {trans_a} "
        f"--transB {trans_b}"
    )
    a = view(theirs_b, gemm.m, gemm.k, gemm.lda, gemm.layout[0] == "r")
    b = view(theirs_a, gemm.k, gemm.n, gemm.ldb, gemm.layout[1] == "r")
    view(ours_c, gemm.m, gemm.n, gemm.ldc, row_major=True)[...] = a @ b
    np.testing.assert_allclose(ours_c, theirs_d)


def test_hipblaslts_tuning_results_are_column_major_too(capsys, tmp_path):
    header = "transA,transB,grouped_gemm,batch_count,m,n,k,alpha,lda,stride_a,beta,ldb,stride_b,"
    header += "ldc,stride_c,ldd,stride_d,a_type,b_type,c_type,d_type,compute_type,scaleA,scaleB,"
    header += "activation_type,bias_vector,hipblaslt-Gflops,us,solution_index,gcnArchName,CUs"
    row = "T,N,0,1,640,24,96,1,96,61440,0,104,2496,640,15360,640,15360,bf16_r,bf16_r,bf16_r,bf16_r,"
    row += "f32_r,0,0,relu,1,3.2e+02,9.25,4711,gfx942:sramecc+:xnack-,304"
    other = "with 206.1 GB memory, max. SCLK 2100 MHz, max. MCLK 1300 MHz"
    text = f"Git Version: abc\n    {header}\n    {row}\n{other}\n[0]:{header}\n{row}\n"
    done = imported(capsys, tmp_path, text).json
    wanted = {"m": 24, "n": 640, "k": 96, "lda": 104, "layout": "rcr", "activation": "relu"}
    wanted |= {"prior": {"arch": "gfx942", "cus": 304, "kernel": "4711", "us": 9.25}}
    (problem,) = done["problems"]
    assert (wanted.items() <= problem.items(), problem["bias"], problem["lines"]) == (
        True,
        True,
        [3, 6],
    )
    assert [row["kind"] for row in done["skipped"]] == ["noise", "header", "noise", "header"]


def cublaslt(settings="", a="", batch=""):
    return (
        f"[cublasLt][1][Trace][cublasLtMatmul] Adesc=[type=R_32F rows=8 cols=4 ld=8 {a}] "
        f"Bdesc=[type=R_32F rows=4 cols=6 ld=4 {batch and batch + ' stridedBatchOffset=24'}] "
        f"Ddesc=[type=R_32F rows=8 cols=6 ld=8 {batch}] computeDesc=[{settings}] beta=0"
    )


HIPBLASLT = "hipblaslt-bench -m 8 -n 6 -k 4"
CK_CONVOLUTION = "1 2 0 1 2 2 4 8 16 3 3 9 9 1 1 1 1 1 1 1 1"


@pytest.mark.parametrize(
    ("line", "wanted"),
    [
        (f"     42 {HIPBLASLT}", {"count": 42}),
        (f"42: {HIPBLASLT}", {"count": 1}),
        (
            f"{HIPBLASLT} --scaleA s --scaleB s -r f8_fnuz_r",
            {"scale": "tensor", "dtype": "fp8_fnuz"},
        ),
        (
            f"{HIPBLASLT} --swizzleA --use_e --new_flag 3",
            {"b_preshuffled": True, "ignored": "use_e"},
        ),
        (
            "hipblaslt-bench \u2013m 8 \u2014sizen 6 -k4 \u2014transA “T”",
            {"m": 6, "n": 8, "k": 4, "layout": "rcr"},
        ),
        ("rocblas-bench -f gemm -m 8 -n 6 -k 4 --batch_count 9", {"batch": 1}),
        (cublaslt("computeType=COMPUTE_32F_FAST_TF32"), {"compute": "tf32"}),
        (
            cublaslt("epilogue=EPILOGUE_GELU_AUX_BIAS"),
            {"activation": "fast_gelu", "ignored": "AUX"},
        ),
        (cublaslt("aScaleMode=OUTER_VEC_32F bScaleMode=OUTER_VEC_32F"), {"scale": "rowwise"}),
        (cublaslt(a="batchCount=5", batch="batchCount=5"), {"batch": 5, "batch_stride_b": 0}),
        ("MIOpenDriver conv -_ 3 -# 2 -$ 1 -F 1 # a note", {"stride": [2, 1, 1], "pad": [1, 0, 0]}),
        ("MIOpenDriver conv -z same -l 2 -F 1", {"pad": [0, 0]}),
        ("MIOpenDriver conv -z same -u 2 -y 7 -F 1", {"pad": [2, 1]}),
        (f"ckProfiler grouped_conv_bwd_weight 2 2 {CK_CONVOLUTION} 1", {"layout": "NHWC", "c": 16}),
        (f"ckProfiler grouped_conv_bwd_data 2 0 {CK_CONVOLUTION} 1", {"layout": "GNHWC", "k": 8}),
        (
            "M,N,K,dtype,libtype,solidx,splitK,us\n1,2,3,half,asm,0,8,2",
            {"prior": {"split_k": 8, "us": 2}},
        ),
        ("m,n,k,dtype,Trans A,transpose_b\n8,6,4,half,T,N", {"m": 6, "n": 8, "layout": "rcr"}),
    ],
)
def test_what_the_samples_lack_reads_too(capsys, tmp_path, line, wanted):
    (problem,) = imported(capsys, tmp_path, line).json["problems"]
    assert {name: problem.get(name) for name in wanted} == wanted


@pytest.mark.parametrize(
    ("text", "kind", "reason"),
    [
        (f"{HIPBLASLT} --scaleA 3 --scaleB 3", "unsupported", "block-scaled"),
        (f"{HIPBLASLT} -r f4_r", "unsupported", "block-scaled"),
        (cublaslt("aScaleMode=VEC32_UE8M0"), "unsupported", "block-scaled"),
        ("M,N,K,kernelName\n1,2,3,a8w8_mxscale_1x32", "unsupported", "block-scaled"),
        ("ckProfiler gemm_mx 1 1 0 2 0 1 8 8 8", "unsupported", "block-scaled"),
        (f"{HIPBLASLT} -m 8 -n 2 -k 4", "unsupported", "mixture-of-experts"),
        ("ckProfiler grouped_gemm 1 0 1 2 0 1 8,8 8,8", "unsupported", "mixture-of-experts"),
        (cublaslt(a="batchMode=GROUPED"), "unsupported", "mixture-of-experts"),
        (cublaslt("epilogue=EPILOGUE_BGRADB"), "unsupported", "BGRADB"),
        ("GemmTunableOp_double_NN,nn_2_3_4", "unsupported", "fp64"),
        ("hipblaslt-bench -m 8 -n 0 -k 4", "unsupported", "n is 0"),
        ("MIOpen: Command [LogCmdFusion] MIOpenDriver conv -F 4", "unsupported", "fusion"),
        ("MIOpenDriver bnorm -n 4 -c 8", "unsupported", "bnorm"),
        ("- {function: matmul, M: [1, 2]}", "unsupported", "nested"),
        ("- {function: matmul, M: *size}", "unsupported", "aliases"),
        ("- {<<: *common, M: 5}", "unsupported", "aliases"),
        ("- {function: matmul, M:8, N:6, K:4}", "error", "no value"),
        ("hipblaslt-bench --api_method c -m 3584 -n 2", "error", "cut short"),
        ("hipblaslt-bench --api_method c -m 8 -n 6 -k 4 --lda 8 --transA T", "error", "cut short"),
        ("MIOpen: Command [LogCmdConvolution] MIOpenDriver conv -n 4", "error", "cut short"),
        (cublaslt()[:150], "error", "cut short"),
        (f"{HIPBLASLT} {HIPBLASLT}", "error", "run together"),
        ("hipblaslt-bench -m 4,096 -n 8", "error", "ambiguous"),
        (f"{HIPBLASLT} -transA T", "error", "two hyphens"),
        (f"{HIPBLASLT} -=T", "error", "no flag"),
        (f"# {HIPBLASLT}", "noise", "comment"),
        ("Now running hipblaslt-bench and ckProfiler on it", "noise", "no call"),
    ],
)
def test_a_line_that_is_no_problem_is_skipped_with_its_reason(capsys, tmp_path, text, kind, reason):
    done = imported(capsys, tmp_path, text)
    last = done.json["skipped"][-1]
    assert (done.code, done.json["problems"], last["kind"]) == (2, [], kind)
    assert reason in last["reason"]


def test_aiters_block_scaled_tables_are_known_by_their_names(capsys, tmp_path):
    done = imported(capsys, tmp_path, "M,N,K\n1,2,3", name="a8w8_blockscale_untuned_gemm.csv")
    (problem,) = done.json["problems"]
    assert (problem["dtype"], problem["scale"], problem["out_dtype"]) == ("fp8", "block", "bf16")


def test_real_files_import_with_nothing_skipped_but_headers_and_blanks(capsys):
    if not (folder := os.environ.get("CKTUNE_REAL_WORKLOADS")):
        pytest.skip("needs other people's files, in the folder that CKTUNE_REAL_WORKLOADS names")
    paths = sorted(Path(folder).iterdir())
    assert paths
    for path in paths:
        done, lines = (
            cli(capsys, "import", path, "--dtype=bf16", "--json"),
            path.read_text().splitlines(),
        )
        skipped = {row["line"]: row["kind"] for row in done.json["skipped"]}
        read = {line for problem in done.json["problems"] for line in problem["lines"]}
        assert sorted([*read, *skipped]) == [*range(1, len(lines) + 1)], path
        assert not [n for n, kind in skipped.items() if kind != "header" and lines[n - 1].strip()]
        assert (done.code, "Warning" in done.err) == (0, False), path
