import shlex

from tests.own_kernels import host_source, write_set
from tests.support import cli, cpu_kernel

BASE = "16x16x32,dtype=fp32", "--edges", "--device=cpu", "--json"


def test_each_failure_comes_with_a_command_that_repeats_it(tmp_path, capsys):
    faults = "if (size_t(a) % 16 || calls == 90) return"
    path = write_set(tmp_path, host_source(before=faults, depth="(k < 4 ? k : k / 4 * 4) % 8192"))
    done = cli(capsys, "verify", *BASE, "--set", path)
    failed = {row["name"]: row for row in done.json["results"] if row["reproduce"]}
    assert done.code == 1
    assert list(failed) == ["ragged k", "ragged all", "deep", "misaligned", "repeated"]
    assert "in launch 40" in failed["repeated"]["reason"]
    for name in ("ragged k", "misaligned", "repeated"):
        again = cli(capsys, *shlex.split(failed[name]["reproduce"])[1:], "--json")
        assert (again.code, again.json["results"][0]["reason"]) == (1, failed[name]["reason"])


def test_a_declared_limit_is_no_failure(tmp_path, capsys):
    text = host_source(before="if (size_t(a) % 16) return", depth="k / 4 * 4")
    path = write_set(tmp_path, text, alignment=16, constraints="k % 4 == 0")
    done = cli(capsys, "verify", *BASE, "--set", path)
    status = {row["name"]: row["status"] for row in done.json["results"]}
    assert (done.code, status["misaligned"], status["deep"]) == (0, "unsupported", "ok")


def test_a_kernel_that_declines_everything_has_not_passed(tmp_path, capsys):
    done = cli(capsys, "verify", *BASE, "--set", write_set(tmp_path, constraints="m > 99"))
    assert (done.code, "Every case was declined" in done.err) == (1, True)


def test_a_shipped_kernel_takes_every_edge(capsys):
    done = cli(capsys, "verify", *BASE, "--kernel", cpu_kernel().id)
    assert (done.code, {row["status"] for row in done.json["results"]}) == (0, {"ok"})
