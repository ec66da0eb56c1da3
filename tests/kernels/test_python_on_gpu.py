"""Python kernels on a GPU: the Triton example, and functions that a graph cannot hold."""

import pytest

from cktune import Dispatcher, Problem, Registry
from tests.own_kernels import write_python_set
from tests.support import ROOT, cli

pytestmark = pytest.mark.gpu("any")
torch = pytest.importorskip("torch", reason="needs the torch extra")

EXAMPLE = ROOT / "examples/triton_gemm.toml"


def test_the_triton_example_tunes_verifies_and_dispatches(capsys, tmp_path):
    pytest.importorskip("triton", reason="needs Triton")
    ranking, shape = tmp_path / "ranking.json", "1000x784x528"
    tuned = cli(capsys, "tune", shape, "--set", EXAMPLE, "--no-vendor", "-o", ranking)
    assert tuned.code == 0, tuned
    registry = Registry()
    registry.register_set(EXAMPLE)
    dispatcher, problem = Dispatcher.from_ranking(ranking, registry), Problem(1000, 784, 528)
    winner = dispatcher.select_kernel(problem).id
    assert winner.startswith("user_triton_")
    assert dispatcher.explain(problem).source == "exact"

    verified = cli(capsys, "verify", "131x67x45", "--set", EXAMPLE, "--kernel", winner)
    assert verified.code == 0, verified

    a, weight = (torch.randint(-1, 2, (rows, 528), device="cuda").half() for rows in (1000, 784))
    c, graph = torch.empty(1000, 784, device="cuda", dtype=torch.half), torch.cuda.CUDAGraph()
    dispatcher.prepare(problem)
    with torch.cuda.graph(graph):
        dispatcher.launch(a, weight.T, c, problem)
    c.zero_()
    graph.replay()
    assert torch.equal(c.float(), a.float() @ weight.float().T)
    print(tuned.out)


def test_a_function_that_a_graph_cannot_hold_is_told_so(capsys, tmp_path):
    body = """
    if MODE == "waits":
        a.sum().item()
    with torch.cuda.stream(torch.cuda.default_stream() if MODE == "elsewhere" else None):
        torch.mm(a, b, out=c)
    """
    modes = {"MODE": ["sound", "waits", "elsewhere"]}
    path = write_python_set(tmp_path, body, constants=modes)
    outcome = cli(capsys, "verify", "64x64x64", "--dtype", "fp32", "--set", path, "--json")
    results = {r["kernel"].partition("=")[2]: r for r in outcome.json["results"]}
    assert results["sound"]["status"] == "ok", results
    assert "cannot be captured in a graph" in results["waits"]["reason"], results
    assert results["elsewhere"]["status"] == "wrong", results
