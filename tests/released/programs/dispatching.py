"""Uses each name of python.md, convolution.md, fusion.md, kernels.md and own-kernels.md.

Usage: python dispatching.py FILES, in an empty folder on a machine that shows no GPU.
"""

import sys
from pathlib import Path

import numpy as np

import cktune
from cktune import (
    Algorithm,
    CktuneError,
    CompileError,
    ConvProblem,
    ConvProblemBuilder,
    DeviceError,
    Dispatcher,
    ElementwiseProblem,
    GpuBuffer,
    GpuTimer,
    InputError,
    Kernel,
    KernelKey,
    KernelKeyBuilder,
    KernelSet,
    NoKernelError,
    NotComparableError,
    Priority,
    Problem,
    Ranking,
    Registry,
    SelectionStrategy,
    Signature,
    bf16_rcr,
    calculate_tflops,
    fp16_rcr,
    validate_result,
)

FILES = Path(sys.argv[1])
GENERATOR = np.random.default_rng(0)
KERNEL = Kernel(KernelKeyBuilder().dtype("fp32").layout("rcr").tile(48, 64, 32).build("cpu"))


def integers(*shape):
    """Small ones, whose products and sums are exact."""
    return GENERATOR.integers(-3, 4, shape).astype(np.float32)


def raises(kind, function, *arguments, **options):
    try:
        function(*arguments, **options)
    except kind:
        return True
    return False


def problems():
    problem = Problem(16, 4096, 4096)
    assert (problem.m, problem.n, problem.k) == (16, 4096, 4096)
    assert (problem.dtype, problem.b_dtype, problem.out_dtype) == ("fp16", "fp16", "fp16")
    assert (problem.layout, problem.lda, problem.ldb, problem.ldc) == ("rcr", 4096, 4096, 4096)
    assert (problem.batch, problem.broadcast, problem.scale) == (1, "none", "none")
    assert (problem.alpha, problem.beta, bool(problem.epilogue)) == (1, 0, False)
    assert Problem(16, 4096, 4096, "bf16", "rrr", batch=8, beta=1).is_valid()
    assert Problem(8, 8, 8, lda=16, ldb=16, ldc=16, batch=2, broadcast="b", alpha=2).is_valid()
    assert Problem(8, 16, 16, "fp8", b_dtype="bf8", out_dtype="bf16", scale="row").is_valid()
    assert Problem.from_ab((16, 64), (128, 64), transpose_b=True) == Problem(16, 128, 64)
    assert Problem(-1, 8, 8).why_invalid()
    assert calculate_tflops(1000, 1000, 1000, time_ms=1, batch=2) == 4


def dispatcher():
    x, w, y = integers(24, 16), integers(32, 16), integers(24, 32)
    problem = Problem.from_ab(x, w.T)
    tuned = Dispatcher.from_ranking(FILES / "cpu.json", device="cpu:sse2")
    tuned.prepare([problem], stream=None)
    assert tuned.run(x, w.T, y, problem) >= 0
    assert np.array_equal(y, x @ w.T)
    assert tuned.validate(x, w.T, y, problem, tolerance=None, old_c=None)
    verdict = tuned.validate(x, w.T, y + 1, problem)
    assert not verdict
    assert "C[" in str(verdict)

    y[:] = 0
    tuned.launch(x, w, y, problem, stream=None, scales=None)  # B as its row-major storage.
    assert np.array_equal(y, x @ w.T)

    choice = tuned.explain(problem)
    assert choice.kernel.id == tuned.select_kernel(problem).id
    assert choice.source in ("exact", "transferred")
    assert (choice.shipped, list(choice.skipped), choice.reason) == (False, [], None)
    assert tuned.select_kernel(Problem(-1, 8, 8)) is None
    assert Ranking.load(FILES / "cpu.json")(problem)[0] == choice.kernel.id

    registry = Registry("mine")
    registry.register_kernel(KERNEL)
    own = Dispatcher(registry, device="cpu")
    own.set_heuristic(lambda _: [KERNEL.id])
    for strategy in (SelectionStrategy.HEURISTIC, SelectionStrategy.FIRST_FIT):
        own.set_strategy(strategy)
        assert own.select_kernel(problem).id == KERNEL.id
    y[:] = 0
    own.run_explicit(KERNEL.id, x, w.T, y, problem, d_tensors=None)
    assert np.array_equal(y, x @ w.T)

    unserved = Problem(24, 32, 16, "fp32", "rrr")
    assert raises(NoKernelError, own.run, x, w.T.copy(), y, unserved)
    assert raises(InputError, own.run, x[:3], w.T, y, problem)
    assert raises(NotComparableError, Dispatcher.from_ranking, FILES / "h100.json", device="cpu")
    assert raises(DeviceError, GpuBuffer, 16, device="cuda:1")
    for error in (InputError, NoKernelError, CompileError, DeviceError, NotComparableError):
        assert issubclass(error, CktuneError)


def fusion():
    x, w, y = integers(24, 16), integers(32, 16), integers(24, 32)
    bias, gate = integers(32), integers(24, 32)
    problem = Problem.from_ab(x, w.T, epilogue="relu(acc + bias) * d0")
    expected = np.maximum(x @ w.T + bias, 0) * gate
    default = Dispatcher()
    default.run_fused(x, w.T, y, {"bias": bias, "d0": gate}, problem)
    assert np.array_equal(y, expected)
    y[:] = 0
    default.launch_fused(x, w.T, y, [bias, gate], problem)
    assert default.validate(x, w.T, y, problem, d_tensors=[bias, gate])
    assert Problem(8, 8, 8, epilogue="Relu") == Problem(8, 8, 8, epilogue="relu(acc)")

    up = integers(24, 32)
    formula = ElementwiseProblem("relu(gate) * up + bias", (24, 32), "fp32")
    default.run_fused(bias, gate, y, [up], formula)
    assert np.array_equal(y, np.maximum(gate, 0) * up + bias)


def convolution():
    problem = ConvProblem(64, 8, 8, (28, 28), 3, g=32, pad=1, direction="bwd_data")
    builder = ConvProblemBuilder().batch(64).channels(256, 256).groups(32).input_size(28, 28)
    builder = builder.filter_size(3).stride(1).dilation(1).padding(1, right=1)
    builder = builder.dtype("fp16").layout("NHWC")
    assert builder.direction("bwd_data").build() == problem
    assert builder.direction("fwd").epilogue("relu(acc)").build().epilogue
    assert (problem.n, problem.c, problem.k, problem.g) == (64, 8, 8, 32)
    assert (problem.input, problem.filter, problem.output) == ((28, 28), (3, 3), (28, 28))
    assert problem.stride == problem.dilation == problem.pad == problem.pad_right == (1, 1)
    assert (problem.direction, problem.dtype) == ("bwd_data", "fp16")
    assert ConvProblem(1, 8, 8, (4, 4), 9, layout="channels_first").why_invalid()

    x, w, y = integers(2, 4, 5, 7), integers(6, 4, 2, 3), integers(2, 6, 4, 5)
    Dispatcher().run(x, w, y, ConvProblem.from_tensors(x, w, pad=0))
    windows = np.lib.stride_tricks.sliding_window_view(x, (2, 3), axis=(2, 3))
    assert np.array_equal(y, np.einsum("nchwrs,kcrs->nkhw", windows, w))


def kernels_and_registries():
    key = KernelKeyBuilder().dtype("bf16").tile(128, 256, 64).cluster(2, 1).build("sm90")
    assert KernelKey.parse(key.id, "sm90") == key
    wide = Kernel(key, "wide")
    assert (wide.key, wide.id, wide.name) == (key, key.id, "wide")
    assert wide.supports(Problem(256, 256, 256, "bf16"))
    assert wide.why_not(Problem(256, 256, 256, "fp16"))

    x, w, y = integers(24, 16), integers(32, 16), integers(24, 32)
    problem = Problem.from_ab(x, w.T)
    KERNEL.run(x, w.T, y, problem, d_tensors=None)
    assert KERNEL.validate(x, w.T, y, problem)

    registry = Registry("mine")
    assert registry.register_kernel(wide, Priority.NORMAL)
    assert not registry.register_kernel(wide)
    assert registry.register_kernel(wide, priority=Priority.HIGH)
    registry.register_kernel(Kernel(fp16_rcr(128, 128, 64, "sm90")))
    registry.register_kernel(Kernel(bf16_rcr(128, 128, 64, "gfx942")))
    assert registry.lookup(key).name == registry.lookup(key.id, arch="sm90").name == "wide"
    assert registry.filter(lambda kernel: kernel.name == "wide", arch="sm90") == [wide]
    assert Registry.from_json(registry.export_json()).count() == 3
    registry.export_json_to_file("registry.json")
    assert {k.id for k in Registry.from_json_file("registry.json")} == {k.id for k in registry}
    registry.filter_by_arch("sm90")
    assert registry.count() == 2
    assert registry.register_set("default", "sm90", Priority.LOW) > 0
    assert registry.filter(direction="bwd_data")
    registry.clear()
    assert registry.count() == 0
    assert Registry.named("shared") is Registry.named("shared")
    assert Registry.default() is Registry.default()


def kernel_sets():
    tile_family = Algorithm().tile(128, 128, 64).wave(2, 2, 1).warp(32, 32, 16).pipeline("compv3")
    tile_family = tile_family.scheduler("*").epilogue("cshuffle").pad(True, True, True)
    hopper = Algorithm().tile(128, 128, 64).cluster(1, 1).swap(False).stages(0).prefetch(0)
    hopper = hopper.persistent(True).stream_k(False).placed(False).dependent_launch("late")
    patch = Algorithm().pipeline("patch").tile(8, 16, 32).footprint(1, 2)
    mine = KernelSet("mine")
    mine.add(Signature().dtype("fp16").layout("rcr").split_k(1), tile_family, arch="gfx942")
    mine.add(Signature().dtype("bf16").layout("rcr"), hopper, arch="sm90")
    mine.add(Signature().dtype("fp16").direction("fwd"), patch, arch="sm80")
    for arch in ("gfx942", "sm90", "sm80"):
        assert mine.expand(arch, op=None)
    assert KernelSet.load(FILES / "sets/declared.toml").expand("sm90")

    source = KernelSet("source").add_source(
        FILES / "sets/multiply.cpp",
        entry="multiply<SKIP>",
        dtype="fp32",
        layout="rcr",
        constants={"SKIP": [0]},
        arguments=["m", "n", "k", "a", "b", "c"],
    )
    assert Registry.default().register_set(source) == 1
    x, w, y = integers(24, 16), integers(32, 16), integers(24, 32)
    problem, default = Problem.from_ab(x, w.T), Dispatcher()
    assert default.select_kernel(problem).id == "user_multiply_fp32_rcr_SKIP=0"
    default.run(x, w.T, y, problem)
    assert np.array_equal(y, x @ w.T)


def helpers():
    x, w, y = integers(24, 16), integers(32, 16), integers(24, 32)
    a, b, c = GpuBuffer.from_host(x), GpuBuffer(w.nbytes), GpuBuffer(y.nbytes, device="auto")
    b.copy_from_host(w)
    c.zero()
    timer = GpuTimer(device="auto")
    timer.start(stream=0)
    KERNEL.run(a, b, c.address, Problem.from_ab(x, w.T))
    timer.stop()
    assert timer.elapsed_ms() >= 0
    c.copy_to_host(y)
    c.close()
    assert validate_result(y, x @ w.T, rtol=1e-3, atol=1e-3)

    frame = cktune.load_records(FILES / "h100.json")
    best = frame.query("stage == 'final'").groupby("name").vendor_ratio.max()
    assert len(best) == 14
    assert {"m", "count", "samples_us", "device", "arch", "method", "timestamp"} <= set(frame)
    assert cktune.__version__


problems()
dispatcher()
fusion()
convolution()
kernels_and_registries()
kernel_sets()
helpers()
