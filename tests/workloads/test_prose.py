"""A program's own output is not taken for a table, and a table is not taken for prose."""

import pytest

from cktune import InputError, Problem
from cktune.workloads.reader import read_workloads
from tests.workloads.samples import imported

CALL = "hipblaslt-bench -m 96 -n 40 -k 320 -r bf16_r"
NUMBERS = "x: rank 3, sizes {4, 96, 320}, steps {30720, 320, 1}"


@pytest.mark.parametrize(
    "line",
    [
        "[top-k stage done]",
        "[rank0]: [k]",
        "[k] #",
        "# layout 7: X[g, k, m] times Y[g, n, k] gives Z[g, m, n]",
        "calling gemm(a, m, n, k, b)",
        "for each shape, m, n, k",
        "Problem sizes follow, m, n, k",
        "Shapes, m, n, k, are listed below",
        "m n k are the sizes",
    ],
)
def test_a_line_that_only_mentions_sizes_is_noise(capsys, tmp_path, line):
    done = imported(capsys, tmp_path, f"{CALL}\n{line}\n{NUMBERS}\n")
    assert [row["kind"] for row in done.json["skipped"]] == ["noise", "noise"]
    (item,) = read_workloads([str(tmp_path / "w.log")])
    assert (done.code, item.problem) == (0, Problem(40, 96, 320, "bf16", "rrr"))


def test_json_on_one_line_is_a_workload(capsys, tmp_path):
    text = '[{"m": 12, "n": 88, "k": 352, "dtype": "fp16"}]'
    (problem,) = imported(capsys, tmp_path, text, name="shapes.json").json["problems"]
    assert [problem[name] for name in ("m", "n", "k", "layout")] == [12, 88, 352, "rcr"]


def test_a_header_in_a_log_fails_the_file_only_if_it_has_rows(tmp_path):
    (log := tmp_path / "w.log").write_text(f"{CALL}\nm, n, k\n{NUMBERS}\n")
    with pytest.warns(UserWarning, match="Skipping line 3"):
        assert len(read_workloads([str(log)])) == 1
    log.write_text(f"{CALL}\nm, n, k\n1, 2, 3\n4, 5, six\n")
    with pytest.raises(InputError, match="line 4: k is 'six'"):
        read_workloads([str(log)], dtype="fp16")


@pytest.mark.parametrize(
    "header",
    ["m, n, k, time per call (us)", "# m,n,k,time (us)", "m,n,k,time for each call", "m n k us"],
)
def test_a_header_may_have_columns_of_several_words(tmp_path, header):
    row = "2,3,4,9" if "," in header else "2 3 4 9"
    (table := tmp_path / "w.csv").write_text(f"{header}\n{row}\n")
    with pytest.warns(UserWarning, match="unknown column"):
        (item,) = read_workloads([str(table)], dtype="fp16")
    assert item.problem == Problem(2, 3, 4)
