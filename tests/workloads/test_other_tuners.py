"""`import` of the times in TunableOp's and AITER's files, and in ckProfiler's output."""

import pytest

from cktune import Problem, Ranking
from cktune.model.arch import DeviceModel
from tests.export.consumers import aiter_configs, hipblaslt_overrides, tunableop_results
from tests.support import cli
from tests.workloads.samples import SAMPLES

TUNABLEOP = """\
Validator,PT_VERSION,2.9.1
Validator,HIPBLASLT_VERSION,100201-5b515cf1bc
Validator,GCN_ARCH_NAME,gfx950:sramecc+:xnack-
GemmTunableOp_BFloat16_TN,tn_6144_64_4096_ld_4096_4096_6144,Gemm_Hipblaslt_618,0.0198381
GemmStridedBatchedTunableOp_BFloat16_TN,tn_6144_64_4096_B_1_ld_4096_4096_6144,Default,0.03
GemmTunableOp_Half_NN,nn_10_20_30_ld_10_30_10,Gemm_Rocblas_-621294427,0.0105563
"""
AITER = """\
gfx,cu_num,M,N,K,bias,dtype,outdtype,scaleAB,bpreshuffle,libtype,solidx,splitK,us,kernelName
gfx950,256,4,64,32,False,torch.bfloat16,torch.float32,False,False,asm,3,13,5.5,_ZN5aiter9gemm_64x64E
gfx950,256,8,64,32,True,torch.bfloat16,torch.bfloat16,False,False,hipblaslt,417,0,6.5,Cijk_Alik
gfx950,256,9,64,32,False,torch.float16,torch.float16,False,False,torch,0,0,7.5,native
gfx950,256,4,64,32,False,torch.bfloat16,torch.float32,False,True,asm,4,1,1.5,shuffled
"""
PROBLEM = Problem(100, 200, 50, "fp16", "rcr", lda=56)
SUMMARY = (
    "Best Perf for datatype = f16 ALayout =  RowMajor BLayout =  ColumnMajorM = 100 N = 200 K = 50 "
    "StrideA = 56 StrideB = 50 StrideC = 200 KBatch = 2 : "
    "0.01 ms, 0.2 TFlops, 7 GB/s, Xdl<256, 8>\n"
)
TIMES = """found 3 instances
Perf:       0.02 ms, 0.1 TFlops, 3.5 GB/s, Xdl<256, 8>, KBatch 1
Xdl<64, 8> does not support this problem
Perf:       0.01 ms, 0.2 TFlops, 7 GB/s, Xdl<256, 8>, KBatch 2
"""
COMMAND = "+ ./bin/ckProfiler gemm_universal 1 1 1 2 0 1 100 200 50 56 -1 -1 -1\n"


@pytest.fixture
def imported(capsys, tmp_path):
    def run(text, *options):
        (tmp_path / "times.txt").write_text(text)
        output = "-o", tmp_path / "r.json", "--json"
        return cli(capsys, "import", tmp_path / "times.txt", *output, *options)

    return run


@pytest.fixture
def exported(capsys, tmp_path):
    def run(form):
        done = cli(capsys, "export", tmp_path / "r.json", "--format", form, "-o", tmp_path / "out")
        assert done.code == 0, done.err
        return (tmp_path / "out").read_text()

    return run


@pytest.mark.parametrize("text", [TUNABLEOP, SAMPLES["tunableop_results"].read_text()])
def test_a_tunableop_file_survives_import_and_export(imported, exported, text):
    assert imported(text).code == 0
    timed = [line for line in text.splitlines() if not line.endswith(",inf")]
    assert sorted(exported("tunableop").splitlines()) == sorted(timed)


def test_tunableops_indices_keep_their_build_and_so_can_go_to_hipblaslt(
    imported, exported, tmp_path
):
    imported(TUNABLEOP)
    ranking = Ranking.load(tmp_path / "r.json")
    entry = ranking.entries[Problem(64, 6144, 4096, "bf16")]
    assert (ranking.device.arch, entry.times_us) == (
        "gfx950",
        {"hipblaslt:618": 19.838, "vendor": 30},
    )
    key = "T", "N", 1, 6144, 64, 4096, "bf16_r", "bf16_r", "bf16_r", "f32_r"
    assert hipblaslt_overrides(exported("hipblaslt"), "5b515cf1bc") == {key: 618}


def test_the_times_of_two_builds_are_never_mixed(imported, exported):
    upgraded = TUNABLEOP.replace("5b515cf1bc", "dabb6df2b9").replace("618,0.01", "9,0.02")
    assert "different versions" in imported(TUNABLEOP + upgraded).err
    imported(TUNABLEOP)
    imported(upgraded)
    assert sorted(exported("tunableop").splitlines()) == sorted(upgraded.splitlines())


def test_a_cuda_file_gives_its_device_and_cublaslts_id(imported, exported):
    name = (
        "Gemm_Cublaslt_id_66_tile_10_stages_35_splitk_1_red_0_swizzle_0_custom_3_inner_0_cluster_2"
    )
    validators = {"PT_VERSION": "2.14.1", "CUDA_DEVICE": "9.0:NVIDIA H200"}
    head = "".join(f"Validator,{key},{value}\n" for key, value in validators.items())
    done = imported(f"{head}GemmTunableOp_Half_TN,tn_8_4_2_ld_2_2_8,{name},0.01\n")
    kernel = "cublaslt:algo66_tile10_splitk1_reduction0_swizzle0_custom3_stages35_inner0_cluster2"
    assert done.json["problems"][0]["kernel"] == kernel
    assert [*tunableop_results(exported("tunableop"), validators).values()] == [(name, 0.01)]


@pytest.mark.parametrize(
    ("ending", "reason"),
    [("", "names no solution"), (",Default", "above zero"), (",Default,1,5", "decimal point")],
)
def test_a_tunableop_row_with_no_clear_time_is_reported(imported, ending, reason):
    done = imported(f"{TUNABLEOP}GemmTunableOp_Half_TN,tn_8_4_2_ld_2_2_8{ending}\n")
    ((line, why),) = [(row["line"], row["reason"]) for row in done.json["skipped"]]
    assert (line, reason in why) == (7, True)


def test_aiters_own_kernels_go_back_to_it_but_not_the_time_of_a_preshuffled_weight(
    imported, exported
):
    assert [row["line"] for row in imported(AITER).json["skipped"]] == [5]

    def choices(text):
        return {
            key: [row[name] for name in ("libtype", "solidx", "splitK", "us")]
            for key, row in aiter_configs(text).items()
            if not key[-1]
        }

    assert choices(text := exported("aiter")) == choices(AITER)
    assert "_ZN5aiter9gemm_64x64E" in text
    assert "Cijk_Alik" in text


def test_one_device_is_chosen_from_an_aiter_table(imported, tmp_path):
    text = SAMPLES["aiter_tuned"].read_text().replace("torch.int8", "torch.float8_e4m3fnuz")
    assert "Choose one with --arch" in imported(text).err
    assert "Choose one with --compute-units" in imported(text, "--arch=gfx942").err
    done = imported(text, "--arch=gfx942", "--compute-units=80")
    assert [row["line"] for row in done.json["skipped"]] == [2, 4, 5]
    ranking = Ranking.load(tmp_path / "r.json")
    assert ranking.device == DeviceModel("gfx942", "gfx942", 80)
    entry = ranking.entries[Problem(8, 1792, 7168, "fp8", out_dtype="bf16", scale="row")]
    assert entry.times_us == {"demo_tile16x32_v2_splitk4": 31.0}


@pytest.mark.parametrize(
    ("text", "kernels"),
    [(TIMES + SUMMARY, 2), (COMMAND + TIMES, 2), (COMMAND + TIMES + SUMMARY, 2), (SUMMARY, 1)],
)
def test_ckprofilers_times_get_their_problem_from_its_command_or_its_summary(
    imported, tmp_path, text, kernels
):
    assert imported(text, "--arch=gfx942").json["skipped"] == []
    ((problem, entry),) = Ranking.load(tmp_path / "r.json").entries.items()
    times = [("Xdl<256, 8>, KBatch 2", 10.0), ("Xdl<256, 8>, KBatch 1", 20.0)]
    assert (problem, list(entry.times_us.items())) == (PROBLEM, times[:kernels])


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        (TIMES, "nothing says which problem"),
        (SUMMARY.replace("7 GB/s", "5.5 GB/s"), "not those of three fp16 matrices"),
        (COMMAND.replace(" 200 ", " 400 ") + TIMES, "not those of 100x400x50"),
        (TIMES + "Error: Incorrect results!\n" + SUMMARY, "wrong results"),
        (COMMAND + "Perf: 0 ms, inf TFlops, inf GB/s, Xdl<256, 8>\n", "above zero"),
    ],
)
def test_a_ckprofiler_time_that_may_not_be_its_problems_is_left_out(imported, text, reason):
    done = imported(text, "--arch=gfx942")
    assert (done.code, done.json["problems"]) == (2, [])
    assert reason in done.json["skipped"][0]["reason"]


def test_a_line_that_tunableop_did_not_write_is_reported(imported):
    done = imported(TUNABLEOP.replace("GemmTunableOp_Half", "Tunable_Half") + "\n,,,\n")
    assert [(row["line"], row["kind"]) for row in done.json["skipped"]] == [(6, "noise")]


def test_a_report_credits_an_imported_kernel_to_its_library(imported, capsys, tmp_path):
    imported(TUNABLEOP)
    rows = cli(capsys, "report", tmp_path / "r.json", "--json").json["results"]
    assert {row["provider"] for row in rows} == {"hipblaslt", "rocblas"}
