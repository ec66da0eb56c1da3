"""`import`, and logs in the place of a workload."""

import csv
import gzip
import json
import re
import subprocess
import sys
import warnings

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cktune import InputError, Problem
from cktune.report import imports
from cktune.report.escaping import spreadsheet_text
from cktune.workloads import scan, source
from cktune.workloads.problems import workload_of
from cktune.workloads.reader import distinct_calls, read_workloads
from cktune.workloads.saving import as_csv
from tests.support import ROOT, cli
from tests.workloads.samples import SAMPLES, expected, imported, without

LOG = SAMPLES["hipblaslt_log"]


def quietly(*arguments, **options):
    with warnings.catch_warnings(action="ignore"):
        return read_workloads(map(str, arguments), **options)


def test_each_source_line_stands_beside_its_reading(capsys):
    done = cli(capsys, "import", LOG)
    rows, sources = done.out.splitlines()[1:], LOG.read_text().splitlines()
    assert rows[0].split() == ["1,6", "2", "24x3584x1792", "bf16", "rcr", *sources[0].split()]
    assert ("unsupported: grouped" in rows[-1], rows[-1].endswith(sources[-1])) == (True, True)
    assert "5 problems in 6 calls, and skipped 2 lines" in done.err


def test_a_narrow_terminal_keeps_each_whole_reading_and_the_sizes_in_its_source():
    with source.opened(LOG) as opened:
        rows = list(imports.rows(scan.Scan.of(opened, scan.Defaults()), 80))
    assert max(len(row.text + row.source) for row in rows) <= 80
    assert "rrr lda=768 bias activation=fast_gelu" in " ".join(
        "".join(row.text for row in rows).split()
    )
    assert "-m 1408 -n 200 -k 704" in " ".join(row.source for row in rows)


def test_gzip_on_standard_input_is_a_workload():
    command = [sys.executable, "-m", "cktune", "select", "-", "--arch=sm90", "--json"]
    data = gzip.compress(SAMPLES["rocblas_yaml"].read_bytes())
    done = subprocess.run(command, input=data, capture_output=True, cwd=ROOT)
    counts = [row["problem"]["count"] for row in json.loads(done.stdout)["selections"]]
    assert counts == [310, 44, 5, 1]


@pytest.mark.parametrize("name", SAMPLES)
def test_the_csv_and_the_json_read_back_as_the_same_workload(capsys, tmp_path, name):
    table, document = tmp_path / "w.csv", tmp_path / "w.json"
    done = cli(capsys, "import", SAMPLES[name], "--dtype=bf16", "-o", table, "--json")
    document.write_text(done.out)
    for again in (table, document):
        back = cli(capsys, "import", again, "--json")
        assert "Warning" not in back.err
        if name != "aiter_tuned":  # Its results for two devices become one problem.
            for old, new in zip(done.json["problems"], back.json["problems"], strict=True):
                stated = {key: value for key, value in old.items() if value is not None}
                assert without([stated], "file", "lines", "prior")[0].items() <= new.items()
    if name != "miopen":
        assert quietly(table) == quietly(SAMPLES[name], dtype="bf16")


def test_whatever_a_command_skips_is_told_once():
    with pytest.warns(UserWarning, match=".") as caught:
        workload = read_workloads(str(SAMPLES[name]) for name in ("miopen", "hipblaslt_yaml"))
    told = [str(warning.message).rpartition("sample.")[2] for warning in caught]
    assert [" ".join(message.split()[:7]) for message in told] == [
        "log: Skipping line 4: the input is",
        "log: Skipping line 7: transposed convolutions are",
        "log: Skipping line 8: 30 channels do",
        "yaml: Skipping line 5: the gradient of",
        "yaml: Skipping line 6: the entry is",
    ]
    gemms = [item for item in workload if isinstance(item.problem, Problem)]
    assert len(workload) - len(gemms) == 7
    assert [(item.problem.m, item.count) for item in gemms] == [
        (7, 960),
        (1200, 12),
        (264, 3),
        (96, 1),
    ]


def test_only_problems_with_the_same_epilogue_add_their_counts():
    items = quietly("2x3x4,bias=true,count=2", "2x3x4,activation=relu", "2x3x4,bias=yes,count=3")
    assert [(item.problem, item.count) for item in items] == [
        (Problem(2, 3, 4, epilogue="acc + bias"), 5),
        (Problem(2, 3, 4, epilogue="relu(acc)"), 1),
    ]


def test_results_for_several_devices_are_not_counted_as_calls(tmp_path):
    text = SAMPLES["aiter_tuned"].read_text().replace("torch.int8", "torch.float8_e4m3fnuz")
    (table := tmp_path / "w.csv").write_text(text)
    assert [item.count for item in quietly(table)] == [1, 1, 1]


def test_a_convolution_with_no_direction_has_all_three(capsys):
    stems = cli(capsys, "import", "conv", "--json").json["problems"][:3]
    assert [(stem["name"], stem["layout"], stem["output"]) for stem in stems] == [
        (f"resnet_stem:{way}", "NHWC", [112, 112]) for way in ("fwd", "bwd_data", "bwd_weight")
    ]


def test_a_table_with_no_type_is_shown_but_not_saved(capsys, tmp_path):
    shown = cli(capsys, "import", SAMPLES["aiter_untuned_bare"])
    saved = cli(capsys, "import", SAMPLES["aiter_untuned_bare"], "-o", tmp_path / "w.csv")
    assert [(done.code, "--dtype" in done.err) for done in (shown, saved)] == [(0, True), (2, True)]
    assert not any(tmp_path.iterdir())


def test_m_is_crossed_with_each_n_and_k(capsys, tmp_path):
    (table := tmp_path / "w.csv").write_text(
        "name,m,n,k,layout,count\nup,1,8,4,,3\nup,512,8,4,,2\ndown,512,4,8,crr,1\n"
    )
    assert [(i.name, i.problem, i.count) for i in quietly(table, dtype="fp16", m="2, 16")] == [
        ("up_m2", Problem(2, 8, 4), 5),
        ("up_m16", Problem(16, 8, 4), 5),
        ("down_m2", Problem(2, 4, 8, layout="crr"), 1),
        ("down_m16", Problem(16, 4, 8, layout="crr"), 1),
    ]
    table.write_text("M,N,K\n1,8,4\n2,8,4\n3,8,4\n")
    assert [item.count for item in quietly(table, dtype="fp16", m="5,6")] == [1, 1]
    table.write_text("N,K\n8,4\n")
    done = cli(capsys, "select", table, "--m=1,2", "--dtype=bf16", "--arch=sm90", "--json")
    assert [row["name"] for row in done.json["selections"]] == ["1x8x4", "2x8x4"]


def test_a_name_stays_text_in_the_csv_and_on_the_terminal(capsys, tmp_path):
    name = "=cmd|'/c [red]\x07'!A1"
    (log := tmp_path / "w.json").write_text(json.dumps([{"name": name, "m": 1, "n": 2, "k": 3}]))
    cli(capsys, "import", log, "--dtype=fp16", "-o", tmp_path / "w.csv")
    (row,) = csv.DictReader((tmp_path / "w.csv").read_text().splitlines())
    assert row["name"] == "'=cmd|'/c [red]\\x07'!A1"
    assert quietly(tmp_path / "w.csv")[0].name == row["name"][1:]
    log.write_text(f"m,n,k,dtype,\x1b]0;title\x07\n1,2,3,fp16,{name}")
    done = cli(capsys, "import", log)
    assert ("[red]" in done.out, {*"\x1b\x07"} & {*done.out, *done.err}) == (True, set())


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("w.csv -o w.csv", "written over"),
        ("vague.csv -o w.csv", "ambiguous"),
        ("w.csv -o w.txt", "must end in .csv"),
        ("w.csv -o r.json", "kernel column"),
        ("w.csv -o w.csv/w.csv", "Cannot write"),
        ("w.csv --m 1,,2", "--m is ''"),
        ("w.csv --m 0", "at least 1"),
        ("w.csv --m 1 --arch gfx942", "for workloads"),
        ("w.csv times.csv", "apart"),
        ("torn.gz", "Cannot read torn.gz"),
        ("deep.json", "nested too deeply"),
        (".", "a folder with no config.json"),
        ("absent.log", "No such file"),
    ],
)
def test_bad_input_exits_2_and_touches_nothing(capsys, monkeypatch, tmp_path, arguments, message):
    monkeypatch.chdir(tmp_path)
    files = {
        "w.csv": b"m,n,k,dtype\n1,2,3,half\n",
        "times.csv": b"m,n,k,dtype,kernel,time_us\n1,2,3,half,a,1\n",
        "vague.csv": b"m,n,k,dtype\n1,2,3,half\n1,4.096,3,half\n",
        "torn.gz": gzip.compress(LOG.read_bytes())[:-20],
        "deep.json": b'{"problems": ' + b"[" * 100_000,
    }
    for name, data in files.items():
        (tmp_path / name).write_bytes(data)
    done = cli(capsys, "import", *arguments.split())
    assert (done.code, message in done.err) == (2, True), done.err
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    "text",
    ["a\n" + "x" * 1_000_001, "a\n" + ("x" * 999 + "\\\n") * 1001],
    ids=["whole", "continued"],
)
def test_a_line_past_the_limit_is_refused(capsys, tmp_path, text):
    done = imported(capsys, tmp_path, text)
    assert (done.code, f"over {source.LONGEST_LINE:,} characters" in done.err) == (2, True)


@pytest.mark.parametrize(("cell", "what"), [("{}", "problems"), ("x{}", "reasons")])
def test_distinct_lines_past_the_limit_are_refused(capsys, monkeypatch, tmp_path, cell, what):
    monkeypatch.setattr("cktune.workloads.readings.MOST_DISTINCT", 20)
    rows = [f"1,{cell.format(n)},1,fp16\n" for n in range(1, 22)]
    assert "limit" not in imported(capsys, tmp_path, "".join(["m,n,k,dtype\n", *rows[:19] * 9])).err
    done = imported(capsys, tmp_path, "".join(["m,n,k,dtype\n", *rows]))
    assert (done.code, f"over 20 distinct {what}" in done.err) == (2, True)


def test_yaml_is_never_expanded_or_descended_into(capsys, tmp_path):
    doubling = [f"- &a{n + 1} {{function: matmul, M: [*a{n}, *a{n}]}}" for n in range(64)]
    deep = "- {function: matmul, M: " + "[" * 200_000
    done = imported(capsys, tmp_path, "\n".join([*doubling, deep]))
    assert (done.code, len(done.json["skipped"]), "aliases" in done.err) == (2, 65, True)


def test_lines_are_whole_across_the_pieces_that_a_file_is_read_in(capsys, tmp_path):
    problems = imported(capsys, tmp_path, LOG.read_bytes().replace(b"\n", b"\r\n") * 100).json[
        "problems"
    ]
    assert [row["count"] for row in problems] == [
        100 * p["count"] for p in expected("hipblaslt_log")[0]
    ]
    assert problems[-1]["lines"] == [*range(7, 800, 8)]


TEXTS = [path.read_text() for path in SAMPLES.values()]
TEXTS.append((ROOT / "profiles/workloads/conv.csv").read_text())
TEXTS.append(json.dumps({"problems": expected("ckprofiler")[0]}))
ODD = [
    "",
    "0",
    "-1",
    "1e999",
    "nan",
    "9" * 30,
    "2147483648",
    "\\\n",
    "\n",
    "\x00",
    "²",
    "٣",
    "\\ud800",
]
ODD += [*"\"'{}[],;:-=#*&x_ \t", "null", "tf32", "N", "T"]


@st.composite
def damaged(draw):
    """A sample in which some words, or what stands between them, are replaced."""
    words = re.findall(r"[A-Za-z]+|\d+|.|\n", draw(st.sampled_from(TEXTS)))
    places = st.integers(0, len(words) - 1)
    for place, word in draw(st.lists(st.tuples(places, st.sampled_from(ODD + words)), max_size=30)):
        words[place] = word
    return "".join(words).encode()


@settings(max_examples=300)
@given(data=damaged() | st.binary(), m=st.sampled_from([None, "1,3"]))
def test_no_input_gives_a_traceback_and_every_line_is_accounted_for(tmp_path_factory, data, m):
    (path := tmp_path_factory.getbasetemp() / "damaged.log").write_bytes(data)
    try:
        with warnings.catch_warnings(action="ignore"), source.opened(path) as opened:
            found = scan.Scan.of(opened, scan.Defaults.of("fp16", None, m))
    except InputError:
        return
    document = json.loads("".join(imports.json_lines([found])))
    "".join(row.text + row.source for row in imports.rows(found)).encode()
    as_csv(distinct_calls([found]), spreadsheet_text).encode()
    read = {line for problem in document["problems"] for line in problem["lines"]}
    numbers = sorted([*read, *(row["line"] for row in document["skipped"])])
    assert numbers == [*range(1, len(numbers) + 1)]
    if data.isascii() and not data.lstrip().startswith((b"{", b"[{")):
        assert len(numbers) == len(data.splitlines())
    assert all(item.problem.is_valid() for item in workload_of(distinct_calls([found])))
