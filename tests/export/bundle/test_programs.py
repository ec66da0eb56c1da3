"""C++ programs built against bundles: on the CPU, and against the stand-in HIP runtime."""

import json
import random
import re
import shutil
import zlib

import pytest

from cktune import Dispatcher, Kernel, KernelKeyBuilder, Problem, Registry, host
from cktune.compile import cache
from cktune.dispatch.ranking import Ranking
from cktune.dispatch.ranking_entry import RankingEntry
from cktune.export.bundle.shapes import ServedShape
from cktune.model.arch import DeviceModel, architecture
from cktune.model.records import METHOD
from cktune.model.source import Source
from cktune.runtime.discovery import open_device
from tests.amd import ROCM, amd_compilers, unavailable
from tests.export.bundle.probe_requests import WORKSPACE, addresses_of, launch_requests, request
from tests.export.bundle.programs import (
    BATCHED,
    DEEP,
    PLAIN,
    SPLIT,
    SQUARE,
    TRANSPOSED,
    export,
    ranking_of,
    run,
    stand_in,
)
from tests.own_kernels import write_set
from tests.runtime.hip_stand_in import add_twin
from tests.support import CPU, RELEASED, cli


def test_the_example_verifies_its_products_on_the_cpu(example, cpu_bundle):
    done = run(example, cpu_bundle)
    assert done.returncode == 0, done.stdout + done.stderr
    assert done.stdout.splitlines() == [
        f"20x70x45 {SPLIT.id} ok",
        f"8x33x200 {SPLIT.id} ok",
        f"9x17x24 {TRANSPOSED.id} ok",
    ]
    done = run(example, cpu_bundle, 1, 97)
    assert (done.returncode, done.stdout.count(" ok\n")) == (0, 6), done.stdout


def test_it_picks_what_python_picks_for_any_m(ask, cpu_bundle, cpu_ranking, monkeypatch):
    sizes = [*range(1, 200), *(random.Random(i).randint(1, 1 << i) for i in range(8, 28))]
    problems = [ServedShape.of(p).at(m, 1, m % 2) for p in cpu_ranking.problems for m in sizes]
    monkeypatch.setattr("cktune.providers.default_call._libraries", lambda device: [])
    dispatcher = Dispatcher.from_ranking(cpu_bundle.with_suffix(".json"), device="cpu")
    expected = [dispatcher.select_kernel(problem).id for problem in problems]
    assert len(set(expected)) == 3
    assert ask(cpu_bundle, [request("select", p) for p in problems]) == expected


def test_with_no_heuristic_it_follows_the_analytic_model(ask, tmp_path):
    entry = RankingEntry("square", SQUARE, METHOD, {PLAIN.id: 1.0})
    bundle = export(Ranking(open_device("cpu").model, [entry]), tmp_path / "bundle")
    problems = [ServedShape.of(SQUARE).at(m) for m in range(1, 301)]
    dispatcher = Dispatcher.from_ranking(tmp_path / "bundle.json", device="cpu")
    with pytest.warns(UserWarning, match="Nothing is ranked"):
        expected = [dispatcher.explain(problem) for problem in problems]
    assert {selection.source for selection in expected} == {"exact", "nearby", "analytic"}
    picks = ask(bundle, [request("select", problem) for problem in problems])
    assert picks == [selection.kernel.id for selection in expected]


def test_scalars_misaligned_operands_and_threads_give_right_products(ask, cpu_bundle):
    requests = [
        request("check", ServedShape.of(problem).at(m, *scalars), offset)
        for problem in (SQUARE, DEEP, BATCHED)
        for m, scalars, offset in [(5, (2, -1), 0), (50, (0, 3), 1), (problem.m, (1, 0), 1)]
    ]
    assert ask(cpu_bundle, [*requests, request("race", DEEP)]) == [*["ok"] * 9, "0 wrong"]


def test_a_problem_that_was_forgotten_still_runs(ask, cpu_bundle):
    """A dispatcher remembers 65,536 problems, and each alpha makes a new one."""
    words = request("select", ServedShape.of(SQUARE).at(1, 12345.0))
    others = [words.replace("12345.0", str(alpha)) for alpha in range(2, 66_000)]
    check = request("check", SQUARE)
    first, *picks, last = ask(cpu_bundle, [check, *others, check])
    assert (first, last, len(set(picks))) == ("ok", "ok", 1)


def test_a_child_forked_while_other_threads_are_in_calls_gives_right_products(ask, cpu_bundle):
    assert ask(cpu_bundle, [request("fork", DEEP)]) == ["ok"]


def test_a_c_that_overlaps_an_input_is_refused_and_one_beside_it_is_not(ask, tmp_path):
    sliced = Problem(4, 6, 10, "fp32", lda=16, ldc=16)
    ranking = ranking_of(open_device("cpu").model, {sliced: [SPLIT.id]}, [SPLIT])
    a, b, *_ = addresses_of(sliced, 0)
    accepted = (
        "needs a workspace"  # The next check, which keeps it from running on these addresses.
    )
    expected = {
        a + 4 * 9: "C overlaps A",
        a + 4 * 10: accepted,
        a + 4 * 11: "C overlaps A",
        a - 4 * 6: accepted,
        a - 4 * 5: "C overlaps A",
        b + 4 * 59: "C overlaps B",
        b + 4 * 60: accepted,
        b - 4 * 53: "C overlaps B",
        b - 4 * 54: accepted,
    }
    requests = [request("run", sliced, 0, a, b, c, 0, 0, 0, 0, 0) for c in expected]
    answers = ask(export(ranking, tmp_path / "bundle", every_m=4), requests)
    for answer, part in zip(answers, expected.values(), strict=True):
        assert part in answer


def test_a_call_that_cannot_run_says_why(ask, cpu_bundle):
    a, b, c, *_ = addresses_of(SQUARE, 0)

    def running(*numbers, scale=0):
        return request("run", SQUARE, 0, *numbers, scale, scale, 0, defaults=True)

    expected = {
        request("select", Problem(4, 5, 6)): "None: nothing with this N and K was tuned",
        request("select", DEEP, defaults=True): "tuned only as Mx33x200 fp32 rcr ldc=40",
        request("select", Problem(4, 70, 45, "fp16")): "tuned only as Mx70x45 fp32 rcr",
        request("select", ServedShape.of(SQUARE).at(1 << 31)): "M must be between 1 and",
        request("select", ServedShape.of(SQUARE).at(1, float("nan"))): "must be finite",
        request("workspace", Problem(4, 5, 6)): "NoKernelError: No kernel can run 4x5x6 fp16",
        running(a, 0, c, 0, 0): "B is null",
        running(a + 2, b, c, 0, 0): "A is null, or not aligned",
        running(a, b, a, 0, 0): "C is A or B",
        running(a, b, c, 0, 0, scale=64): "it has no scales",
        running(a, b, c, WORKSPACE, 11199): "needs a workspace of 11200 bytes, and has 11199",
        running(a, b, c, WORKSPACE + 16, 11200): "aligned to 256 bytes",
    }
    for answer, part in zip(ask(cpu_bundle, expected), expected.values(), strict=True):
        assert part in answer


@pytest.mark.parametrize(
    ("pattern", "change", "message"),
    [
        ("contents.txt", lambda data: data[:-9], "contents.txt is damaged"),
        ("contents.txt", lambda data: data.replace(b" 70 45 ", b" 71 45 "), "is damaged"),
        ("contents.txt", lambda data: data.replace(b"bundle 2", b"bundle 4"), "is of version 4"),
        ("kernels/*", lambda data: data[:999], ".so is damaged"),
    ],
)
def test_a_damaged_or_later_bundle_is_refused(ask, cpu_bundle, tmp_path, pattern, change, message):
    assert "Cannot read" in ask(tmp_path)[0]
    path = next(shutil.copytree(cpu_bundle, tmp_path / "copy").glob(pattern))
    path.write_bytes(change(path.read_bytes()))
    assert message in ask(tmp_path / "copy")[0]


def test_a_bundle_of_version_1_opens_and_chooses_as_it_did(ask, cpu_bundle, tmp_path):
    """The released files lack the machine code. Choosing runs none, so today's stands in for it."""
    ranking = Ranking.load(RELEASED / "cpu.json")
    if not host.runs(architecture(ranking.device.arch)):
        pytest.skip("needs an x86-64 processor")
    manifest = json.loads((cpu_bundle / "bundle.json").read_text())
    pool = cache.compiled(Source.assemble("host/pool.cpp", CPU)).binary
    kernel = (cpu_bundle / manifest["kernels"][PLAIN.id]).read_bytes()
    header, body = (RELEASED / "bundle/contents.txt").read_bytes().split(b"\n", 1)
    assert header.startswith(b"cktune-bundle 1 ")
    (tmp_path / "kernels").mkdir()
    files = re.findall(rb"(kernels/\w+\.so) (\d+)", body)
    for (name, checksum), code in zip(files, [kernel, kernel, kernel, pool], strict=True):
        (tmp_path / name.decode()).write_bytes(code)
        body = body.replace(b"%s %s" % (name, checksum), b"%s %d" % (name, zlib.crc32(code)))
    (tmp_path / "contents.txt").write_bytes(b"cktune-bundle 1 %d\n%s" % (zlib.crc32(body), body))
    untuned = [Problem(m, 64, 32, "fp32") for m in (1, 100, 3000)]
    picks = ask(tmp_path, [request("select", problem) for problem in untuned])
    tiles = [pick.split("_")[-3] for pick in picks]
    assert tiles == ["48x64x256", "48x64x256", "128x128x128"]  # What cktune 0.1.0 chose.


def test_a_users_kernel_runs_where_it_was_tuned(ask, tmp_path, capsys):
    registry = Registry()
    registry.register_set(kernel_set := write_set(tmp_path), CPU)
    (mine,) = registry
    ranking = ranking_of(open_device("cpu").model, {SQUARE: [mine.id]}, [PLAIN])
    (tmp_path / "r.json").write_text(ranking.text())
    command = "export", tmp_path / "r.json", "--format=bundle", "--every-m=9", "-o", tmp_path / "b"
    done = cli(capsys, *command)
    assert (done.code, "Name the sets of your own kernels" in done.err) == (0, True)
    done = cli(capsys, *command, "--set", kernel_set, "--json")
    assert (done.json["kernels"], f"runs {mine.id} only at the M" in done.err) == (2, True)
    other = ServedShape.of(SQUARE).at(21)
    requests = [request(verb, p) for p in (SQUARE, other) for verb in ("select", "check")]
    assert ask(tmp_path / "b", requests) == [mine.id, "ok", PLAIN.id, "ok"]


@pytest.fixture(scope="module")
def hip_bundle(folder):
    amd_compilers("gfx942")
    kernel = Kernel(KernelKeyBuilder().dtype("fp8").tile(32, 32, 64).split_k(2).build("gfx942"))
    winners = {Problem(70, 45, 83, "fp8", scale=each): [kernel.id] for each in ("row", "tensor")}
    ranking = ranking_of(DeviceModel("Stand-in MI300X", "gfx942", 4), winners, [kernel])
    return export(ranking, folder / "hip"), kernel


def test_the_example_verifies_its_products_on_the_stand_in_hip(folder, example, ask, hip_bundle):
    (bundle, kernel), runtime = hip_bundle, stand_in(folder, "stand_in_hip", "libamdhip64.so")
    add_twin(runtime, kernel.source(), cache.compiled(kernel.source().retargeted("emu:gfx942")))
    environment = {"LD_LIBRARY_PATH": str(runtime), "STAND_IN_TWINS": str(runtime)}
    done = run(example, bundle, 70, 3, **environment)
    assert done.stdout == f"70x45x83 {kernel.id} ok\n3x45x83 {kernel.id} ok\n" * 2, done.stderr
    scaled = Problem(33, 45, 83, "fp8", alpha=2, beta=-1, scale="row")
    assert ask(bundle, [request("check", scaled, 1)], **environment) == ["ok"]
    # The stand-in refuses a module of any device but the current one.
    assert ask(bundle, launch_requests(scaled, 0)[1:], 1, **environment) == ["11880"]
    assert "There is no hip:2" in ask(bundle, (), 2, **environment)[0]
    assert "the GPU is gfx90a" in ask(bundle, **environment, STAND_IN_ARCH="gfx90a")[0]


def test_the_real_hip_runtime_has_every_function(ask, hip_bundle):
    if not (ROCM / "lib/libamdhip64.so").exists():
        unavailable("needs the HIP runtime")
    (answer,) = ask(hip_bundle[0], (), 99, LD_LIBRARY_PATH=str(ROCM / "lib"))
    assert "There is no hip:99" in answer
