"""C++ programs built against an H100's bundle: on a stand-in driver, and on a GPU."""

import dataclasses
import importlib.metadata
import json
import re

import pytest

from cktune import Kernel, MoeProblem
from cktune.dispatch.ranking import Ranking, shipped_ranking
from cktune.dispatch.selection import Selector
from cktune.export.bundle.shapes import ServedShape
from cktune.kernels.key import KernelKey
from tests.amd import unavailable
from tests.export.bundle import named_launches
from tests.export.bundle.probe_requests import WORKSPACE, addresses_of, launch_requests, request
from tests.export.bundle.programs import FLAGS, HERE, build, export, ranking_of, run, stand_in
from tests.support import RELEASED, ROOT, python

TUNED = RELEASED / "h100.json"


def tuned_on_an_h100(*names):
    """Those entries, and the shipped heuristic with only their winners to choose from."""
    pytest.importorskip("cuda.bindings", reason="needs the nvidia extra")
    tuned = Ranking.load(TUNED)
    entries = [entry for entry in tuned.entries.values() if entry.name in names]
    assert len(entries) == len(names)
    kernels = [Kernel(KernelKey.parse(tuned.incumbent(e.problem), "sm90")) for e in entries]
    model = ranking_of(tuned.device, {}, kernels).model
    shipped = shipped_ranking("sm90").model
    model = dataclasses.replace(model, correction=shipped.correction, terms=shipped.terms)
    return Ranking(tuned.device, entries, model)


@pytest.fixture(scope="module")
def cuda_bundle(folder):
    """A deep split of a column-major A, fp8 in clusters and on a persistent grid, and Stream-K."""
    names = "wgrad_small", "dsv3_router_m16_fp8", "dsv3_qkv_a_m256_fp8", "llama8b_qkv_m4096"
    return export(tuned_on_an_h100(*names), folder / "cuda")


@pytest.fixture(scope="module")
def driver(folder):
    path = stand_in(folder, "stand_in_cuda", "libcuda.so.1")
    return {"LD_LIBRARY_PATH": str(path), "STAND_IN_DRIVER_VERSION": "13000"}


def test_every_cuda_launch_is_the_one_that_python_makes(ask, cuda_bundle, driver, tmp_path):
    ranking = Ranking.load(cuda_bundle.with_suffix(".json"))
    sizes = 1, 2, 7, 8, 9, 63, 64, 65, 129, 255, 256, 257, 1000, 4099, 100_003
    cases = [(problem, 0) for problem in ranking.problems] + [
        (ServedShape.of(problem).at(m, *scalars), offset)
        for problem in ranking.problems
        for m in sizes
        for scalars, offset in [((1, 0), 0), ((0.3, -7), 0), ((1, 0), 1)]
    ]
    (tmp_path / "cases").write_text(json.dumps([(p.to_json(), offset) for p, offset in cases]))
    arguments = cuda_bundle.with_suffix(".json"), tmp_path / "cases"
    expected = python("-m", "tests.export.bundle.probe_requests", *arguments, **driver)
    assert expected.code == 0, expected.err
    for sign in ('"realign"', '"add_slices"', '"attribute4"', '"attribute6"', '"grid": 132,'):
        assert sign in expected.out
    requests = [line for case in cases for line in launch_requests(*case)]
    lines = expected.out.splitlines()
    assert ask(cuda_bundle, requests, **driver, ONE_BY_ONE="1") == lines

    answers = ask(cuda_bundle, requests, **driver)
    for place, answer in enumerate(answers):
        if answer.startswith('{"graph"'):  # Its first kernel cannot overlap the one before it.
            lines[place : place + 1] = answer, lines[place].replace(', "attribute6": 1', "")
    assert answers == lines
    used = [number for number, _ in graphs_of(answers)]
    assert len(set(used)) < len(sizes) < len(used)  # Values of M share a graph.


def test_an_expert_layers_launches_are_those_that_python_makes(ask_by_name, driver, tmp_path):
    """With the untuned pick for gpt-oss's 4-bit experts, its tensor maps and its repacking."""
    pytest.importorskip("cuda.bindings", reason="needs the nvidia extra")
    problem = MoeProblem(16, 32, 4, 2880, 2880, b_dtype="mxfp4", gate="clamped", bias=True)
    kernel = Selector(None, "sm90").select(problem, None, libraries=False).kernel
    ranking = ranking_of(Ranking.load(TUNED).device, {problem: [kernel.id]}, [kernel])
    bundle = export(ranking, tmp_path / "bundle", every_m=1)
    module = named_launches.__name__
    expected = python("-m", module, bundle.with_suffix(".json"), **driver)
    assert expected.code == 0, expected.err
    assert '"count_slots"' in expected.out
    (listed,) = ask_by_name(bundle, ["operands 0 1"], **driver)
    requests = named_launches.requests(problem, re.findall(r"\w+_repacked", listed))
    assert ask_by_name(bundle, requests, **driver) == expected.out.splitlines()

    assert re.findall(r"w[12]\w*", listed) == ["w1_repacked", "w2_repacked"]
    only_copies = re.sub(r" w[12] \d+", "", requests[-1])
    misaligned = re.sub(r" x \d+", " x 4098", only_copies)
    *_, kept, refused = ask_by_name(bundle, [only_copies, misaligned], **driver)
    assert kept == kernel.id
    assert "w1 is missing. The usual kernels do without it" in refused


def graphs_of(lines):
    return [tuple(json.loads(line).values()) for line in lines if line.startswith('{"graph"')]


@pytest.fixture(scope="module")
def deep_split(cuda_bundle):
    problems = Ranking.load(cuda_bundle.with_suffix(".json")).problems
    return next(problem for problem in problems if problem.k == 65536)


def test_each_stream_has_a_graph_whose_nodes_are_rewritten_only_as_they_change(
    ask, cuda_bundle, driver, deep_split
):
    a, b, c, *_ = addresses_of(deep_split, 0)
    calls = [(a, c, 5), (a, c, 5), (a + 256, c, 5), (a + 256, c + 256, 5), (a, c, 6), (a, c, 5)]
    requests = [
        request("run", deep_split, 0, a, b, c, WORKSPACE, 1 << 40, 0, 0, stream)
        for a, c, stream in calls
    ]
    found = graphs_of(ask(cuda_bundle, requests, **driver))
    assert found == [(1, 2), (1, 0), (1, 1), (1, 2), (2, 2), (1, 2)]


@pytest.fixture
def graphs_on(ask, cuda_bundle, driver, deep_split):
    """The graph that took a call on each stream, or None where its launches went one by one."""

    def numbers(streams, **environment):
        requests = [launch_requests(deep_split, 0, stream)[0] for stream in streams]
        lines = ask(cuda_bundle, requests, **driver, **environment)
        found = [graphs_of([lines[i - 2]]) for i, line in enumerate(lines) if "add_slices" in line]
        return [graph[0][0] if graph else None for graph in found]

    return numbers


def test_a_capture_gets_plain_launches_and_a_reused_handle_a_new_graph(graphs_on):
    reused, capturing = 98, 99
    assert graphs_on([capturing, 5, capturing, reused, reused]) == [None, 1, None, 2, 3]


def test_a_captured_launch_starts_once_its_predecessor_has_begun(
    ask, cuda_bundle, driver, deep_split
):
    begun = '{"port": 2, "type": 1}'
    captured = ask(cuda_bundle, launch_requests(deep_split, 0, 99), **driver)
    assert captured.count(begun) == sum('"attribute6": 1' in line for line in captured) == 2
    assert begun not in ask(cuda_bundle, launch_requests(deep_split, 0, 5), **driver)


def test_with_no_memory_for_a_graph_calls_go_on_and_try_again_later(graphs_on):
    assert graphs_on([5] * 103, STAND_IN_FIRST_GRAPH_STATUS="2") == [None] * 101 + [1, 1]


def test_any_other_fault_in_a_graph_is_reported(ask, cuda_bundle, driver, deep_split):
    requests = launch_requests(deep_split, 0)
    answers = ask(cuda_bundle, requests, **driver, STAND_IN_FIRST_GRAPH_STATUS="1")
    assert "cuGraphInstantiateWithFlags failed with 1" in answers[0]


def test_the_least_used_graph_gives_way_but_not_on_every_call(graphs_on):
    streams = [*range(1000, 1512), 1000, *[5] * 102, 1000, 1001, 1002]
    assert graphs_on(streams) == [*range(1, 513), 1, *[None] * 100, 513, 513, 1, None, 3]


def test_what_a_cuda_bundle_refuses(ask, cuda_bundle, driver):
    assert "too old" in ask(cuda_bundle, **driver | {"STAND_IN_DRIVER_VERSION": "12040"})[0]
    assert "There is no cuda:1" in ask(cuda_bundle, (), 1, **driver)[0]
    problems = Ranking.load(cuda_bundle.with_suffix(".json")).problems
    scaled = next(problem for problem in problems if problem.scales)
    requests = [
        request("run", scaled, 0, *addresses_of(scaled, 0)[:4], 1 << 40, 0, 0, 0),
        request("run", scaled, 0, *addresses_of(scaled, 1)[:4], 0, 64, 64, 0),
        request("select", ServedShape.of(scaled).at(2**31 - 1)),
        request("check", ServedShape.of(scaled).at(1)),
    ]
    answers = ask(cuda_bundle, requests, **driver, STAND_IN_QUIET="1")
    # The last shows that the example's check can fail, since this driver computes nothing.
    parts = "needs A's and B's scales", "Alignment::kElement", "32-bit coordinates", "wrong"
    assert [part in answer for part, answer in zip(parts, answers, strict=True)] == [True] * 4


def test_the_drivers_interface_is_declared_as_in_cuda_h():
    try:
        files = importlib.metadata.files("nvidia-cuda-runtime")
    except importlib.metadata.PackageNotFoundError:
        unavailable("needs cuda.h, which the nvcc extra has")
    header = next(file for file in files if file.name == "cuda.h").locate()
    includes = f"-I{header.parent}", f"-I{ROOT}/native/launch"
    build("c++", *FLAGS, "-fsyntax-only", *includes, HERE / "as_in_cuda_h.cpp")


def run_against(bundle, source, folder):
    options = "-O2", *FLAGS, f"-I{ROOT}", f"-I{bundle}/include", "-o", folder / "program"
    build("c++", *options, source, bundle / "src/dispatcher.cpp", "-ldl", "-pthread")
    return run(folder / "program", bundle)


@pytest.mark.gpu("sm90")
def test_graphs_keep_each_calls_operands_and_spoil_no_capture(cuda_bundle, tmp_path):
    done = run_against(cuda_bundle, HERE / "in_streams.cpp", tmp_path)
    assert (done.returncode, done.stdout.count(": 0 wrong\n")) == (0, 3), done.stdout + done.stderr


@pytest.mark.gpu("sm90")
def test_the_benchmark_verifies_hopper_kernels_on_a_gpu(cuda_bundle, tmp_path):
    done = run_against(cuda_bundle, ROOT / "benchmarks/bundle_overhead.cpp", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    count = 3 * len(Ranking.load(cuda_bundle.with_suffix(".json")).entries)
    assert f"{count} of {count} products are right" in done.stdout
