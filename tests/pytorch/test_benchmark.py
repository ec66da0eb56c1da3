import pytest
import typer

from cktune import Problem
from tests.pytorch.samples import PLAIN, ranking_of

benchmark = pytest.importorskip("benchmarks.llama_decode")

TINY = {"layers": 2, "context": 8, "hidden": 32, "intermediate": 48, "heads": 4, "kv_heads": 2}


def test_the_decode_benchmark_takes_the_kernels_and_notices_a_wrong_one(
    tmp_path, capsys, monkeypatch
):
    from cktune.runtime.executable import Executable

    problems = [Problem(16, n, k, "fp32") for n, k in ((64, 32), (32, 32), (96, 32), (32, 48))]
    (path := tmp_path / "ranking.json").write_text(
        ranking_of(dict.fromkeys(problems, PLAIN)).text()
    )
    options = {"device": "cpu", "dtype": "float32", "rounds": 6, "steps": 1, "always": True, **TINY}
    benchmark.main(path, **options)
    printed = capsys.readouterr().out
    assert printed.count("(ranked)") == len(problems)
    assert "within tolerance" in printed

    def with_b_for_a(executable, addresses, stream, launch=Executable.launch):
        launch(executable, (addresses[1], *addresses[1:]), stream)

    monkeypatch.setattr(Executable, "launch", with_b_for_a)
    with pytest.raises(typer.Exit):
        benchmark.main(path, **options)
    assert "OUT OF tolerance" in capsys.readouterr().out
