"""NumPy as the CPU's default call, where PyTorch is not installed."""

import pytest

from cktune import Dispatcher, Problem
from cktune.providers import registry
from cktune.providers.numpy_blas import NumPy
from cktune.runtime.discovery import open_device
from tests.providers.proof import fault_of
from tests.support import CPU, cli, cpu_kernel


@pytest.mark.parametrize(
    "problem",
    [Problem(9, 7, 300, "fp32", alpha=2, beta=-1), Problem(9, 7, 5, "fp32", epilogue="acc + bias")],
    ids=str,
)
def test_it_is_right_in_fp32(problem):
    device = open_device("cpu")
    assert fault_of(NumPy().default_call(problem, device), problem, device) is None


def test_another_type_is_timed_beside_fp32_and_never_dispatched(capsys, monkeypatch, tmp_path):
    (tmp_path / "torch.py").write_text("raise ImportError('it is broken')")
    monkeypatch.syspath_prepend(tmp_path)  # The worker takes this process's search path.
    monkeypatch.setattr(registry.provider_named("torch"), "has_default_call", False)
    kernel, ranking = cpu_kernel("fp16"), tmp_path / "r.json"
    options = "--kernel", kernel.id, "--device=cpu", "-o", ranking, "--json"
    done = cli(capsys, "bench", "8x8x8,dtype=fp16", *options)
    assert [row["provider"] for row in done.json["results"]] == ["cktune", "numpy"]
    assert (done.json["vendor"].endswith("fp32"), done.json["winners"][0]["kernel"]) == (
        1,
        kernel.id,
    )
    call, problem = registry.resolve("vendor", CPU), Problem(8, 8, 8, "fp16")
    assert "no library" in call.why_not_here(problem, open_device("cpu"), None)
    assert Dispatcher.from_ranking(ranking).select_kernel(problem).id == kernel.id
