"""The tile family with no GPU: real compilers for its code, the emulator for its results."""

import random
import re
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial

import pytest

from cktune import (
    Algorithm,
    Dispatcher,
    InputError,
    Kernel,
    KernelKeyBuilder,
    KernelSet,
    Problem,
    Registry,
    Signature,
)
from cktune.kernels.families import served_archs, space_for
from cktune.kernels.reflection import instance_of, read_instance
from cktune.kernels.sampling import choices_of
from cktune.kernels.tile.geometry import Geometry
from cktune.measure.compiler_pool import compile_all
from cktune.model.arch import architecture
from cktune.model.types import GEMM_LAYOUTS
from cktune.verify.checks import checks_source
from tests.amd import amd_compilers, disassemble
from tests.kernels.tile_sample import AMD_ARCHS, all_warps, tile_sample
from tests.support import assert_computes

GPU_ARCHS = [name for name in served_archs() if architecture(name).instructions]
EMULATED = [*AMD_ARCHS, "sm89"]


@pytest.mark.parametrize("arch", EMULATED)
def test_the_sample_covers_every_choice_and_instruction(arch):
    space = space_for(arch, "mem")
    seen = {choice for key in tile_sample(arch) for choice in choices_of(space, key)}
    fixed = {
        (name, value) for name, knob in space.knobs.items() if not callable(knob) for value in knob
    }
    assert seen >= fixed | {("stream_k", True), ("out_dtype", "fp32")} | {
        ("warp", pair) for pair in all_warps(arch)
    }


def mnemonic(key):
    """The pattern of the one matrix instruction that the key should compile to."""
    if (shape := Geometry(key).instruction) is None:
        return None
    family = architecture(key.arch).instruction_family.lower()
    suffix = {
        "fp16": "f16",
        "bf16": "bf16(_1k)?",
        "fp32": "f32",
        "int8": "iu?8",
        "fp8": f"{key.signature.b_dtype}_fp8",  # The operands go in swapped.
        "bf8": f"{key.signature.b_dtype}_bf8",
    }
    if key.signature.dtype.is_float8 and shape.m * shape.k == 2048:
        return f"v_mfma_f32_{shape}_f8f6f4"
    return f"v_{family}_[fi]32_{shape}_?{suffix[key.signature.dtype]}"


@pytest.mark.parametrize("arch", AMD_ARCHS)
def test_the_sample_compiles_to_its_matrix_instruction_without_spills(arch):
    """By hiprtc where it knows the architecture, and in part by the other compiler too."""
    first, *others = amd_compilers(arch)
    jobs = [(first, key) for key in tile_sample(arch)] + [
        (c, key) for c in others for key in tile_sample(arch)[:3]
    ]
    with ThreadPoolExecutor(2) as pool:
        codes = list(pool.map(lambda job: job[0].compile(Kernel(job[1]).source().text), jobs))
    for (_, key), code in zip(jobs, codes, strict=True):
        assembly = disassemble(code.binary, arch)
        found = set(re.findall(r"v_(?:mfma|wmma)\w+", assembly))
        assert {name[2:6].upper() for name in found} == {code.resources.matrix_instruction} - {None}
        if expected := mnemonic(key):
            assert [bool(re.fullmatch(expected, name)) for name in found] == [True], (key.id, found)
        else:
            assert (found, "fmac_f32" in assembly) == (set(), True), key.id
        assert (code.resources.spills, code.resources.shared_bytes) == (
            0,
            Geometry(key).shared_bytes,
        ), key.id
        assert read_instance(code) == instance_of(key)
        assert ("s_setprio" in assembly) == (key.algorithm.scheduler == "interwave"), key.id
    assert first.compile(checks_source(Problem(1, 1, 1, "int8"), arch).text).resources.spills == 0


@cache
def compiled_for_the_emulator(arch):
    kernels = [Kernel(key) for key in tile_sample(arch)]
    compile_all([kernel.source().retargeted(f"emu:{arch}") for kernel in kernels], lambda *_: None)
    return kernels


def random_problem(generator, key, aligned):
    """Aligned for the pipelined loop or not, and ragged wherever the key pads."""
    algorithm, pick = key.algorithm, generator.randint
    grain = 16 // key.signature.dtype.size if aligned or not algorithm.pad_k else 1

    def size(side, padded, tiles):
        return side * pick(1, tiles) - padded * grain * pick(0, side // grain - 1)

    steps = (Geometry(key).ring_steps + 2) * min(key.signature.split_k, 3)
    m, n, k = map(
        size, algorithm.tile, (algorithm.pad_m, algorithm.pad_n, algorithm.pad_k), (2, 2, steps)
    )
    tight = Problem(m, n, k, **(types := Kernel(key).variant.fields))
    lds = {name: getattr(tight, name) + grain * pick(0, 1) for name in ("lda", "ldb")}
    alpha, beta = generator.choice([(1, 0), (-2, 0), (2, 1)])
    return Problem(
        m,
        n,
        k,
        **types,
        batch=pick(1, 2),
        broadcast=generator.choice(["none", "a", "b"]),
        scale=generator.choice(["row", "row", "tensor"]) if tight.dtype.is_float8 else "none",
        alpha=alpha,
        beta=beta,
        ldc=n + pick(0, 1),
        **lds,
    )


@pytest.mark.parametrize(
    ("arch", "index"), [(arch, i) for arch in EMULATED for i in range(len(tile_sample(arch)))]
)
def test_seeded_ragged_problems_are_exact_on_the_emulator(arch, index):
    kernel = compiled_for_the_emulator(arch)[index]
    generator = random.Random(kernel.id)
    for aligned in (True, True, False, True, False):
        problem = random_problem(generator, kernel.key, aligned)
        assert_computes(partial(kernel.run, device=f"emu:{arch}"), problem, arch=arch)


@pytest.mark.parametrize("persistent", [False, True])
def test_the_order_over_dies_and_strips_reaches_every_tile(persistent):
    key = KernelKeyBuilder().tile(16, 16, 32).persistent(persistent).build("gfx942")
    for sizes in ((16 * 11 - 1, 16 * 3, 32), (16, 16 * 5, 32), (16 * 8, 16 * 2, 32)):
        assert_computes(partial(Kernel(key).run, device="emu:gfx942"), Problem(*sizes, batch=3))


def test_a_padded_kernel_takes_operands_at_any_address():
    problem, kernel = (
        Problem(64, 64, 64),
        Kernel(KernelKeyBuilder().tile(64, 64, 32).build("gfx942")),
    )
    assert_computes(partial(kernel.run, device="emu:gfx942"), problem, offset=1)


@pytest.mark.parametrize("arch", GPU_ARCHS)
def test_on_every_gpu_the_dispatcher_always_has_a_kernel(arch):
    registry = Registry()
    registry.register_set("default", arch)
    for dtype in space_for(arch, "mem").knobs["dtype"]:
        for layout in GEMM_LAYOUTS:
            selection = Dispatcher(registry)._select(
                Problem(5, 3, 7, dtype, layout, lda=11, ldb=13), (1, 1, 1)
            )
            assert selection.kernel, selection.reason


def test_the_gfx942_default_has_cks_two_usual_kernels():
    ids = {key.id for key in KernelSet.load("default").expand("gfx942")}
    for tile in ("64x64x32", "128x128x64"):
        assert (
            f"fp16_rcr_compv3_cshuffle_intrawave_True_True_True_False_{tile}_2x2x1_32x32x16" in ids
        )


def test_no_two_keys_are_the_same_program():
    algorithm = (
        Algorithm()
        .tile(64, 64, 32)
        .pipeline("*")
        .scheduler("*")
        .epilogue("*")
        .pad("*", "*", "*")
        .persistent("*")
    )
    keys = KernelSet("s").add(Signature(), algorithm.warp("*")).expand("gfx942")
    assert len({Kernel(key).source() for key in keys}) == len(keys)
    assert sum(key.algorithm.pipeline != "multistage" for key in keys) == 4 * 2 * 8 * 2 * 4


@pytest.mark.parametrize(
    ("builder", "arch", "rule"),
    [
        (
            KernelKeyBuilder().pipeline("compv3").scheduler("interwave"),
            "gfx942",
            "only for pipeline mem.* has (scheduler|pipeline)",
        ),
        (
            KernelKeyBuilder().tile(256, 256, 64).pipeline("compv4"),
            "gfx942",
            "131,072 bytes of shared memory",
        ),
        (KernelKeyBuilder().warp(32, 32, 16), "gfx1100", "must be 16x16x16.* has warp 16x16x16"),
        (
            KernelKeyBuilder().tile(64, 64, 32).wave(4, 1, 1).warp(32, 32, 16),
            "gfx942",
            "wave times warp",
        ),
        (KernelKeyBuilder().dtype("fp8"), "gfx90a", "not fp8"),
        (KernelKeyBuilder().stages(3), "gfx942", "only stages 0"),
    ],
)
def test_an_illegal_kernel_is_refused_with_its_rule(builder, arch, rule):
    with pytest.raises(InputError, match=rule):
        builder.build(arch)


@pytest.mark.parametrize(
    ("problem", "reason"),
    [
        (Problem(65, 64, 64), "M must be a multiple of 64"),
        (Problem(64, 64, 48), "K must be a multiple of 32"),
        (Problem(64, 64, 64, lda=65), "whole 16-byte vectors"),
    ],
)
def test_a_kernel_without_padding_declines_with_the_reason(problem, reason):
    assert reason in Kernel(
        KernelKeyBuilder().tile(64, 64, 32).pad(False, False, False).build("gfx942")
    ).why_not(problem)
