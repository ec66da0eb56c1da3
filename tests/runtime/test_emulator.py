import json
import re
import subprocess
from dataclasses import replace
from functools import partial

import ml_dtypes
import numpy as np
import pytest

from cktune import ConvProblem, DeviceError, Kernel, KernelKeyBuilder, Problem
from cktune.model.plan import Slot, TensorMap
from cktune.model.source import Source, prelude
from cktune.runtime.arguments import ArgumentBlock
from cktune.runtime.emulated_maps import encode
from tests.support import ROOT, assert_computes, cli
from tests.tensors import assert_right

LAYOUTS = ROOT.parent / "shared" / "data" / "amd_matrix_layouts.json"


class Edited(Kernel):
    """A real kernel, persistent so that one tile's last phase meets the next one's first."""

    def __init__(self, pipeline, edit, arch="gfx942", epilogue="cshuffle"):
        builder = KernelKeyBuilder().tile(64, 64, 32).epilogue(epilogue).persistent()
        if pipeline == "ping-pong":
            builder = (
                builder.pipeline("compv4").scheduler("interwave").tile(256, 256, 32).wave(2, 4, 1)
            )
        elif pipeline == "multistage":
            builder = KernelKeyBuilder().tile(64, 64, 32).pipeline(pipeline)
        elif pipeline == "ring":
            builder = builder.pipeline("compv4").stages(3)
        else:
            builder = builder.pipeline(pipeline)
        super().__init__(builder.build(arch))
        self._edit = edit

    def source(self, problem=None):
        text = super().source(problem).text
        assert self._edit(text) != text
        return Source(self._edit(text), self.arch)

    def emulate(self, problem):
        assert_computes(lambda *arguments: self.run(*arguments, device=f"emu:{self.arch}"), problem)


def without_barrier(function, occurrence, call="block_sync()"):
    def edit(text):
        start = text.index(f"void {function}(")
        at = [
            found.start()
            for found in re.finditer(re.escape(f"{call};"), text)
            if found.start() > start
        ][occurrence]
        return text[:at] + text[at + len(call) :]

    return edit


@pytest.mark.parametrize(
    ("arch", "pipeline", "function", "occurrence"),
    [
        (arch, pipeline, function, occurrence)
        for arch, pipeline, function, count in [
            ("gfx942", "mem", "run_mem", 2),
            ("gfx1201", "compv3", "run_compv3", 3),
            ("gfx1201", "compv4", "run_compv4", 2),
            ("gfx942", "compv3", "start", 2),
            ("gfx942", "compv3", "run_interleaved_compv3", 2),
            ("gfx942", "compv4", "run_interleaved_compv4", 1),
            ("gfx942", "ping-pong", "run_ping_pong", 4),
            ("gfx950", "compv4", "start_direct", 2),
            ("gfx950", "compv4", "run_direct_compv4", 1),
            ("sm80", "ring", "start_tile", 1),
            ("sm80", "ring", "await_next_step", 1),
            ("sm80", "ring", "store_whole_tile", 2),
            ("gfx942", "mem", "run_checked", 2),
            ("gfx942", "mem", "store_shuffled", 2),
        ]
        for occurrence in range(count)
    ],
)
def test_a_kernel_fails_without_any_one_of_its_barriers(arch, pipeline, function, occurrence):
    kernel = Edited(pipeline, without_barrier(function, occurrence), arch)
    with pytest.raises(DeviceError, match=r"a barrier is missing|before it is written|wave ended"):
        kernel.emulate(Problem(192, 128, 168))


@pytest.mark.parametrize(
    ("pipeline", "function", "occurrence"),
    [
        ("compv4", "start_direct", 0),
        ("compv4", "run_direct_compv4", 0),
        ("compv4", "run_direct_compv4", 1),
        ("ping-pong", "run_ping_pong", 0),
    ],
)
def test_a_kernel_fails_without_any_one_wait_for_its_direct_loads(pipeline, function, occurrence):
    edit = without_barrier(function, occurrence, "finish_direct_loads()")
    with pytest.raises(
        (DeviceError, AssertionError), match=r"barrier is missing|in flight|(?i:nan)"
    ):
        Edited(pipeline, edit, "gfx950").emulate(Problem(192, 128, 160))


@pytest.mark.parametrize(
    ("function", "call"), [("shift_run", "wave_sync()"), ("realign_stage", "block_sync()")]
)
def test_shifting_odd_lines_fails_without_either_barrier(function, call):
    kernel = Edited("multistage", without_barrier(function, 0, call), "sm80")
    with pytest.raises(DeviceError, match="a barrier is missing"):
        kernel.emulate(Problem(64, 64, 67))


def test_a_kernel_fails_if_it_waits_for_too_few_groups_of_copies():
    kernel = Edited(
        "ring", lambda text: text.replace("copies<kAhead - 1>", "copies<kAhead>"), "sm80"
    )
    with pytest.raises((DeviceError, AssertionError), match=r"barrier is missing|(?i:nan)"):
        kernel.emulate(Problem(64, 64, 160))


@pytest.mark.parametrize(
    ("old", "new", "problem", "fault"),
    [
        ("if (kPadded) at.line", "if (false) at.line", Problem(65, 64, 64), "out of range"),
        ("if (kPadRows && row >= c.rows) return;", "", Problem(65, 64, 64), "out of range"),
        ("if (i < inside)", "if (i <= inside)", Problem(64, 64, 7), "2 bytes out of range"),
        ("&& is_aligned(from, 16)", "", Problem(64, 64, 49), "misaligned"),
        (
            "const u32 patch = ",
            "const u32 patch = 64 + ",
            Problem(64, 64, 64),
            "shared byte .* out of range",
        ),
        (
            "Wave wave;",
            "Wave wave; if (thread_index() == 70) return;",
            Problem(64, 64, 64),
            "diverged",
        ),
        (
            "Wave wave;",
            "Wave wave; if (thread_index() >= 192) return;",
            Problem(64, 64, 64),
            "a wave ended",
        ),
    ],
)
def test_a_fault_is_reported(old, new, problem, fault):
    with pytest.raises(DeviceError, match=fault):
        Edited("mem", lambda text: text.replace(old, new)).emulate(problem)


def test_rdna3_needs_the_upper_lanes_to_repeat_the_lower():
    kernel = Edited(
        "mem",
        lambda text: text.replace(
            "(line + lane % kWarpSide,", "(line + (lane + lane / 16) % kWarpSide,"
        ),
        "gfx1100",
    )
    with pytest.raises(DeviceError, match="same operands"):
        kernel.emulate(Problem(64, 64, 64))


class EditedHopper(Kernel):
    def __init__(self, builder, old, new):
        super().__init__(builder.build("sm90"))
        self._old, self._new = old, new

    def source(self, problem=None):
        text = super().source(problem).text
        assert self._old in text
        return Source(text.replace(self._old, self._new), self.arch)

    def emulate(self, problem):
        assert_right(partial(self.run, device="emu:sm90"), problem, arch="sm90")


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("expect(extent.step_bytes)", "expect(extent.step_bytes + 16)", "wrong expect_tx"),
        ("expect(extent.step_bytes)", "expect(extent.step_bytes / 2)", "wrong expect_tx"),
        ("Stage) release_stage<Config>(ring.empty(), scheduler);", "Stage) {}", "deadlock"),
        ("if constexpr (Config::kStagedStore) staged.drain();", "", "exits before its TMA stores"),
        (
            "if constexpr (Config::kDependentLaunch) wait_for_previous_kernel();",
            "",
            "previous kernel",
        ),
        ("i < Config::kStages; ++i)", "i < 0;)", "after that has exited"),
        ("partials.publish();", "", "flag that no earlier block set"),
        ("at.inner + kLine <= c.tma_limit", "true", "out of range"),
        ("wgmma_wait<1>();", "wgmma_wait<2>();", None),
        ("wait<Config::kStoreBuffers - 1>", "wait<Config::kStoreBuffers>", None),
    ],
)
def test_a_hopper_kernel_fails_with_any_of_these_mistakes(old, new, fault):
    """A buffer used too early is no fault, but must spoil the result."""
    builder = KernelKeyBuilder().tile(64, 128, 64).stream_k().cluster(2, 1, 1).stages(3)
    with pytest.raises(DeviceError if fault else AssertionError, match=fault or "not equal"):
        EditedHopper(builder, old, new).emulate(Problem(256, 251, 448, ldc=256))


@pytest.mark.parametrize(
    ("old", "new", "fault"),
    [
        ("position.at[i] - shift;", "position.at[i] - 1;", "outside the im2col bounding box"),
        ("tap.at[i] + shift :", "tap.at[i] - 1 :", "im2col offset of 65535"),
    ],
)
def test_an_im2col_load_must_keep_the_instructions_limits(old, new, fault):
    kernel = EditedHopper(KernelKeyBuilder().direction("fwd").tile(64, 64, 64), old, new)
    with pytest.raises(DeviceError, match=fault):
        kernel.emulate(ConvProblem(1, 64, 64, (8, 8), 3, pad=1))


def test_a_portable_kernel_must_wait_in_a_dependent_launch_too():
    builder, wait = KernelKeyBuilder().pipeline("patch").direction("fwd"), "  begin_kernel();"
    with pytest.raises(DeviceError, match="previous kernel"):
        EditedHopper(builder, wait, "").emulate(ConvProblem(1, 1, 1, (4, 16), 3, g=8))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ({"sizes": (64, 0, 8, 1)}, "sizes"),
        ({"stride_bytes": (136, 1088, 8704)}, "strides"),
        ({"box": (64, 1025)}, "box"),
        ({"box": (128, 64)}, "no wider than the swizzle"),
        ({"steps": (1, 9, 1, 1)}, "steps"),
        ({"corners": ((-129, 0), (0, 0))}, "-128 to 127"),
        ({"corners": ((0, 0), (0, -8))}, "empty"),
        ({"corners": (), "box": (64, 257, 1, 1)}, "box"),
    ],
)
def test_a_tensor_map_is_refused_as_by_the_driver(change, reason):
    legal = TensorMap(
        Slot.A, 2, (64, 8, 8, 1), (128, 1024, 8192), (64, 1024), 128, corners=((-128, 0), (0, -7))
    )
    block = ArgumentBlock((legal,))
    with pytest.raises(DeviceError, match="misaligned"):
        encode(block.address, legal).point_at(8)
    with pytest.raises(DeviceError, match=f"would refuse.*{reason}.* It is"):
        encode(block.address, replace(legal, **change))


def run_beside_the_emulator(folder, body, *flags):
    text = f"{prelude('emulator/matrix.h')}\nusing namespace emulator;\nint main() {{ {body} }}"
    command = [
        "c++",
        "-std=c++17",
        "-DCKTUNE_WAVE_SIZE=64",
        *flags,
        "-x",
        "c++",
        "-",
        "-o",
        folder / "probe",
    ]
    subprocess.run(command, input=text, text=True, check=True)
    return subprocess.run(
        [folder / "probe"], capture_output=True, text=True, check=True
    ).stdout.split()


@pytest.mark.skipif(
    not LAYOUTS.exists(), reason="needs the output of AMD's Matrix Instruction Calculator"
)
def test_lane_layouts_are_those_of_amds_calculator(tmp_path):
    body, expected = "", []
    for name, table in json.loads(LAYOUTS.read_text())["instructions"].items():
        layout = {
            "cdna3": f"Mfma<{table['m']}, {table['k']}>",
            "rdna3": "Rdna3Wmma",
            "rdna4": "Rdna4Wmma<2>",
        }[name[:5]]
        for operand in "ABD":
            body += f"""for (int lane = 0; lane < {table["wave"]}; ++lane)
              for (int e = 0; e < {layout}::k{operand}; ++e) {{
                const auto at = {layout}::{operand.lower()}(lane, e);
                printf("%d,%d ", at.row, at.column); }}"""
            expected += [f"{row},{column}" for lane in table[operand] for row, column in lane]
    assert len(expected) > 10_000
    assert run_beside_the_emulator(tmp_path, body) == expected


@pytest.mark.parametrize(
    ("flags", "names"),
    [
        ((), ("float8_e4m3fn", "float8_e5m2")),
        (("-D__gfx942__",), ("float8_e4m3fnuz", "float8_e5m2fnuz")),
    ],
)
def test_number_formats_are_those_of_ml_dtypes(tmp_path, flags, names):
    formats = {"FP8": names[0], "BF8": names[1], "BF16": "bfloat16", "F16": "float16"}
    body = "".join(
        f'for (int i = 0; i < 1 << 8 * sizeof({f}::Bits); ++i) printf("%.17g ", {f}::value(i));'
        for f in formats
    )
    dtypes = [np.dtype(getattr(ml_dtypes, name, name)) for name in formats.values()]
    with np.errstate(invalid="ignore"):
        expected = [
            np.arange(256**d.itemsize, dtype=f"u{d.itemsize}").view(d).astype(float) for d in dtypes
        ]
    np.testing.assert_array_equal(
        np.array(run_beside_the_emulator(tmp_path, body, *flags), float), np.concatenate(expected)
    )


@pytest.mark.parametrize("dtype", ["fp8", "int8"])
def test_verify_runs_on_the_emulator_and_bench_does_not(capsys, dtype):
    key = KernelKeyBuilder().dtype(dtype).tile(64, 64, 64).build("gfx942")
    arguments = (
        "70x50x200",
        "--dtype",
        dtype,
        "--device",
        "emu:gfx942",
        "--kernel",
        key.id,
        "--json",
    )
    done = cli(capsys, "verify", *arguments)
    assert (done.code, done.json["device"]["arch"], done.json["results"][0]["time_us"]) == (
        0,
        "gfx942",
        None,
    )
    refused = cli(capsys, "bench", *arguments)
    assert (refused.code, "cktune verify" in refused.err) == (2, True)
