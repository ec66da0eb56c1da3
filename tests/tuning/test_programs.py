from dataclasses import replace
from unittest.mock import Mock

from cktune import Problem
from cktune.runtime.discovery import open_device
from cktune.tuning import programs
from tests.support import cpu_kernel


def test_each_gemm_gets_the_source_that_its_kernel_makes_for_it(monkeypatch):
    kernel = cpu_kernel()
    plain, requested = kernel.source(), []
    monkeypatch.setattr(kernel, "source", lambda problem: replace(plain, text=f"// K {problem.k}"))

    def compile_all(sources, progress):
        requested.extend(source.text for source in sources)
        return dict.fromkeys(sources)

    monkeypatch.setattr(programs, "compile_all", compile_all)
    problems = [Problem(m, 8, k, "fp32") for m, k in ((8, 16), (9, 16), (8, 32))]
    programs.Programs(open_device("cpu"), Mock()).compile((kernel, each) for each in problems)
    assert [text for text in requested if text.startswith("// K ")] == ["// K 16", "// K 32"]
