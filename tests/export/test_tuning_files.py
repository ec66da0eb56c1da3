"""`export` for TunableOp, hipBLASLt and AITER, read back by those programs' own rules."""

import pytest

from cktune import ElementwiseProblem, Problem
from cktune.dispatch.ranking import merge_into
from cktune.model.arch import DeviceModel
from cktune.model.records import METHOD, Environment, Measurement, Record, Stage, Status, now
from cktune.providers.registry import origin_of, provider_named
from cktune.runtime.discovery import open_device
from cktune.tuning.records import RecordWriter, records_beside
from tests.export.consumers import aiter_configs, hipblaslt_overrides, tunableop_results
from tests.support import cli, python

MI300X, H100 = DeviceModel("MI300X", "gfx942", 304), DeviceModel("H100", "sm90", 132)
BUILD = {"version": "100201", "revision": "5b515cf1bc"}
VALIDATORS = {
    "PT_VERSION": "2.9.1",
    "HIP_VERSION": "702",
    "HIPBLASLT_VERSION": "100201-5b515cf1bc",
    "GCN_ARCH_NAME": "gfx942:sramecc+:xnack-",
    "ROCBLAS_VERSION": "5.2.0.5b515cf1bc",
}
OURS = "bf16_rcr_compv3_cshuffle_intrawave_True_True_True_False_128x128x64_2x2x1_32x32x16"
LINEAR = Problem(16, 4096, 1024, "bf16")


class Tuned:
    """A ranking and its records, as `tune` leaves them."""

    def __init__(self, capsys, folder):
        self._capsys, self.ranking, self.output = capsys, folder / "r.json", folder / "out.csv"
        self._records = RecordWriter(records_beside(self.ranking))

    def add(self, problem, times, build=BUILD, validators=VALIDATORS, device=MI300X):
        own, libraries = [], []
        for kernel, time_us in times.items():  # A kernel with no time is wrong.
            origin = origin_of(kernel)
            provider = origin.provider if origin.is_library else None
            status, stage = (Status.OK, Stage.FINAL) if time_us else (Status.WRONG, None)
            timed = Measurement(kernel, status, stage=stage, time_us=time_us, provider=provider)
            (libraries if provider else own).append(timed)
        versions = {"hipblaslt": build, "torch": {"torch": "2.9.1+rocm", **validators}}
        head = problem.title, 1, problem, Environment(device, "", "", None, ""), now()
        record = Record(*head, tuple(own), tuple(libraries), True, METHOD, versions=versions)
        self._records.append(record)
        merge_into(self.ranking, record)

    def export(self, form, *options):
        return cli(
            self._capsys, "export", self.ranking, "--format", form, "-o", self.output, *options
        )

    def text(self, form):
        done = self.export(form)
        assert done.code == 0, done.err
        return self.output.read_text()

    def reasons(self, form):
        return [row["reason"] for row in self.export(form, "--json").json["left_out"]]


@pytest.fixture
def tuned(capsys, tmp_path):
    return Tuned(capsys, tmp_path)


@pytest.mark.parametrize(
    ("problem", "call", "override"),
    [
        (
            LINEAR,
            "GemmTunableOp_BFloat16_TN,tn_4096_16_1024_ld_1024_1024_4096",
            "T N 1 4096 16 1024 bf16_r bf16_r bf16_r f32_r",
        ),
        (
            Problem(20, 30, 40, "fp16", "crr", lda=24, ldb=32, ldc=36, beta=1),
            "GemmTunableOp_Half_NT,nt_30_20_40_ld_32_24_36",
            "N T 1 30 20 40 f16_r f16_r f16_r f32_r",
        ),
        (
            Problem(20, 30, 40, "fp32", "rrr", batch=7),
            "GemmStridedBatchedTunableOp_float_NN,nn_30_20_40_B_7_ld_30_40_30",
            "N N 7 30 20 40 f32_r f32_r f32_r f32_r",
        ),
        (
            Problem(20, 30, 40, "tf32", "ccr", epilogue="relu(acc + bias)"),
            "GemmAndBiasTunableOp_tf32_TT,tt_30_20_40_ld_40_20_30",
            "T T 1 30 20 40 f32_r f32_r f32_r xf32_r",
        ),
        (
            Problem(16, 32, 64, "fp8", out_dtype="bf16", scale="row", epilogue="acc + bias"),
            "ScaledGemmTunableOp_Float8_e4m3fnuz_Float8_e4m3fnuz_BFloat16_TN,"
            "tn_32_16_64_ld_64_64_32_rw_1_bias_BFloat16",
            "T N 1 32 16 64 f8_fnuz_r f8_fnuz_r bf16_r f32_r",
        ),
        (
            Problem(16, 32, 64, "bf8", b_dtype="fp8", out_dtype="fp16", scale="tensor"),
            None,
            "T N 1 32 16 64 f8_fnuz_r bf8_fnuz_r f16_r f32_r",
        ),
        (Problem(16, 32, 64, "int8"), None, "T N 1 32 16 64 i8_r i8_r i32_r i32_r"),
    ],
    ids=str,
)
def test_a_problem_has_the_column_major_key_that_its_consumer_looks_up(
    tuned, problem, call, override
):
    tuned.add(problem, {"hipblaslt:77": 21.5})
    key = tuple(int(word) if word.isdecimal() else word for word in override.split())
    assert hipblaslt_overrides(tuned.text("hipblaslt"), BUILD["revision"]) == {key: 77}
    if call is None:
        assert "no kernel that TunableOp can run" in tuned.export("tunableop").err
    else:
        results = tunableop_results(tuned.text("tunableop"), VALIDATORS)
        assert results == {tuple(call.split(",")): ("Gemm_Hipblaslt_77", 0.0215)}


def test_aiter_finds_row_major_sizes_under_the_device_and_the_types(tuned):
    tuned.add(LINEAR, {"hipblaslt:77": 20.0, "vendor": 30.0})
    tuned.add(Problem(8, 64, 32, epilogue="acc + bias"), {"vendor": 5.0, "hipblaslt:3": 6.0})
    tuned.add(Problem(8, 64, 32, "fp8", scale="tensor"), {"hipblaslt:9": 4.0})
    tuned.add(Problem(8, 64, 32, "fp8", scale="row"), {"hipblaslt:9": 4.0})
    tuned.add(Problem(8, 64, 32, lda=40), {"hipblaslt:9": 4.0})
    configs = aiter_configs(tuned.text("aiter"))
    bf16, fp16, fp8 = "torch.bfloat16", "torch.float16", "torch.float8_e4m3fnuz"
    assert {key[2:]: (row["libtype"], row["solidx"]) for key, row in configs.items()} == {
        (16, 4096, 1024, False, bf16, bf16, False, False): ("hipblaslt", 77),
        (8, 64, 32, True, fp16, fp16, False, False): ("torch", 0),
        (8, 64, 32, False, fp8, fp16, True, False): ("hipblaslt", 9),
    }
    row = configs["gfx942", 304, 16, 4096, 1024, False, bf16, bf16, False, False]
    assert (row["us"], row["tflops"], str(row["kernelName"])) == (20.0, 6.71, "nan")
    assert len(tuned.reasons("aiter")) == 2
    assert "only with hipBLASLt 100201-5b515cf1bc" in tuned.export("aiter").out


def test_it_says_what_was_left_out_what_that_costs_and_how_to_use_the_file(tuned):
    tuned.add(LINEAR, {OURS: 10.0, "hipblaslt:77": 20.0, "vendor": 30.0})
    tuned.add(Problem(32, 64, 128), {"hipblaslt:5": 7.0, "vendor": 9.0})
    tuned.add(ElementwiseProblem("x0 + x1", (8, 8)), {"sum": 1.0, "vendor": 4.0})
    document = tuned.export("tunableop", "--json").json
    left_out = {(x["kernel"], x["exported_kernel"], x["slowdown"]) for x in document["left_out"]}
    assert left_out == {(OURS, "hipblaslt:77", 2.0), ("sum", None, 4.0)}
    assert (document["problems"], document["slowdown_geomean"]) == (2, pytest.approx(2.0))
    shown = " ".join(tuned.export("hipblaslt").out.split())
    for words in ("2 of 3 problems", "2.00x", "2.000 times as long", "TUNING_OVERRIDE_FILE="):
        assert words in shown


def test_an_index_of_another_build_is_never_written(tuned):
    old = {"version": "1000", "revision": "b4e5042b"}
    for m in (1, 2):
        tuned.add(Problem(m, 64, 32), {"hipblaslt:5": 7.0, "vendor": 14.0}, old)
    tuned.add(LINEAR, {"hipblaslt:77": 20.0})
    assert [*hipblaslt_overrides(tuned.text("hipblaslt"), BUILD["revision"]).values()] == [77]
    solutions = [
        name for name, _ in tunableop_results(tuned.text("tunableop"), VALIDATORS).values()
    ]
    assert solutions == ["Default", "Default", "Gemm_Hipblaslt_77"]
    assert [row["solidx"] for row in aiter_configs(tuned.text("aiter")).values()] == [0, 0, 77]
    assert "belongs to hipBLASLt 1000-b4e5042b" in tuned.reasons("aiter")[0]


def test_pytorch_with_a_hipblaslt_of_its_own_gets_no_index(tuned):
    validators = VALIDATORS | {"HIPBLASLT_VERSION": "100202-dabb6df2b9"}
    tuned.add(LINEAR, {"hipblaslt:77": 20.0, "vendor": 30.0}, validators=validators)
    assert [*tunableop_results(tuned.text("tunableop"), validators).values()] == [("Default", 0.03)]


def test_an_old_hipblaslt_gets_its_own_name_for_fp8_and_no_index_0(tuned):
    old = {"version": "1000", "revision": "b4e5042b"}
    tuned.add(Problem(16, 32, 64, "fp8"), {"hipblaslt:5": 7.0}, old)
    tuned.add(LINEAR, {"hipblaslt:0": 7.0}, old)
    (key,) = hipblaslt_overrides(tuned.text("hipblaslt"), "b4e5042b")
    assert key[6:8] == ("f8_r", "f8_r")
    assert tuned.reasons("hipblaslt") == ["hipBLASLt ignores a row whose index is 0"]


@pytest.mark.parametrize("form", ["tunableop", "hipblaslt"])
def test_of_problems_that_share_a_key_the_one_that_fuses_most_is_written(tuned, form):
    tuned.add(Problem(8, 64, 32, epilogue="acc + bias"), {"hipblaslt:5": 9.0})
    tuned.add(Problem(8, 64, 32, epilogue="relu(acc + bias)"), {"hipblaslt:6": 7.0})
    (loss,) = tuned.export(form, "--json").json["left_out"]
    assert (loss["kernel"], loss["exported_kernel"]) == ("hipblaslt:5", "hipblaslt:6")
    assert "cannot tell it from" in loss["reason"]


@pytest.mark.parametrize("form", ["tunableop", "hipblaslt"])
def test_a_kernel_that_is_wrong_on_any_problem_of_a_key_is_not_written(tuned, form):
    tuned.add(Problem(8, 64, 32), {"hipblaslt:5": 7.0, "hipblaslt:6": 8.0})
    tuned.add(Problem(8, 64, 32, beta=1), {"hipblaslt:5": None, "hipblaslt:6": 6.0})
    (loss,) = tuned.export(form, "--json").json["left_out"]
    assert (loss["kernel"], loss["exported_kernel"]) == ("hipblaslt:5", "hipblaslt:6")
    assert "faulty on 8x64x32 fp16 rcr beta=1" in loss["reason"]


@pytest.mark.parametrize(
    ("release", "splits", "solution"),
    [
        ("2.13.0", 1, "Default"),
        ("2.14.1", 8, "Default"),
        (
            "2.14.1",
            1,
            "Gemm_Cublaslt_id_66_tile_23_stages_35_splitk_1_red_2"
            "_swizzle_4_custom_5_inner_6_cluster_3",
        ),
    ],
)
def test_a_cublaslt_algorithm_goes_to_a_pytorch_that_can_run_it(tuned, release, splits, solution):
    kernel = f"cublaslt:algo66_tile23_splitk{splits}_reduction2"
    kernel += "_swizzle4_custom5_stages35_inner6_cluster3"
    validators = {"PT_VERSION": release, "CUDA_DEVICE": "9.0:NVIDIA H100"}
    tuned.add(LINEAR, {kernel: 20.0, "vendor": 30.0}, {}, validators, H100)
    ((written, _),) = tunableop_results(tuned.text("tunableop"), validators).values()
    assert written == solution
    assert "AITER runs on AMD GPUs" in tuned.export("aiter").err


def test_the_validators_come_from_records_wherever_they_are(tuned, tmp_path):
    tuned.add(LINEAR, {"hipblaslt:77": 20.0})
    records_beside(tuned.ranking).rename(tmp_path / "elsewhere")
    done = tuned.export("tunableop")
    assert (done.code, "version lines" in done.err, tuned.output.exists()) == (2, True, False)
    assert tuned.export("tunableop", "--records", tmp_path / "elsewhere").code == 0
    assert tunableop_results(tuned.output.read_text(), VALIDATORS)
    assert hipblaslt_overrides(tuned.text("hipblaslt"), BUILD["revision"])
    assert "applies only to" in tuned.export("csv", "--records", tmp_path / "elsewhere").err


# A call that found no row would be tuned, and so add one.
_PYTORCH_READS = """
import sys
import torch
from torch.cuda import tunable
tunable.enable()
tunable.set_filename(sys.argv[1] + ".scratch")
assert tunable.read_file(sys.argv[1])
loaded = {row[:2] for row in tunable.get_results()}
ones = lambda *shape: torch.ones(shape, dtype=torch.bfloat16, device="cuda")
torch.nn.functional.linear(ones(16, 64), ones(32, 64))
torch.nn.functional.linear(ones(16, 64), ones(32, 64), ones(32))
torch.bmm(ones(3, 16, 64), ones(3, 64, 32))
used = {row[:2] for row in tunable.get_results()}
assert len(loaded) == 3 and used == loaded, (loaded, used)
"""


@pytest.mark.gpu("any")
def test_the_real_tunableop_loads_the_file_and_finds_its_calls_there(tuned):
    pytest.importorskip("torch", reason="needs PyTorch")
    device = open_device()
    validators = provider_named("torch").versions(device)
    for problem in (
        Problem(16, 32, 64, "bf16"),
        Problem(16, 32, 64, "bf16", epilogue="acc + bias"),
        Problem(16, 32, 64, "bf16", "rrr", batch=3),
    ):
        tuned.add(problem, {"vendor": 5.0}, {}, validators, device.model)
    tuned.text("tunableop")
    done = python("-c", _PYTORCH_READS, tuned.output)
    assert done.code == 0, done.err
