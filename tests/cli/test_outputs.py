"""No output replaces an input of the command, or a stored file of another kind."""

import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cktune import InputError, Ranking, Registry
from cktune.export.bundle.folder import Folder
from tests.own_kernels import write_set
from tests.support import RELEASED, ROOT, cli, cpu_kernel

RANKING = RELEASED / "cpu.json"
ON_CPU = "--dtype=fp32 --device=cpu"

# Each command, with {} for its output, the ending that it needs, and the kind that it may replace.
WRITERS = {
    "export-json --arch=gfx90a -o {}": (".json", "registry.json"),
    "export r.json -o {}": (".csv", None),
    "export r.json --format=header -o {}": (".hpp", None),
    "export r.json --format=bundle -o {}": ("", None),
    "import w.csv -o {}": (".csv", None),
    "import times.csv --arch=gfx942 -o {}": (".json", "r.json"),
    "report r.json -o {}": (".md", None),
    "trend r.json -o {}": (".html", None),
    "compare r.json r.json --markdown {}": (".md", None),
    "compare r.json r.json --junit {}": ("", None),
    "gate check static.json --markdown {}": (".md", None),
    "gate check static.json --junit {}": (".xml", None),
    f"gate record w.csv {ON_CPU} -o {{}}": (".json", "static.json"),
    f"bench w.csv {ON_CPU} -o {{}}": (".json", "r.json"),
    f"bench w.csv {ON_CPU} --records {{}}": ("", None),
    f"tune w.csv {ON_CPU} --budget=1s -o {{}}": (".json", "r.json"),
    "merge r.json -o {}": (".json", "r.json"),
    "fit r.json -o {}": (".json", "r.json"),
}
STORED = (
    "r.json",
    "r.records/a.jsonl",
    "r.records/b.jsonl.gz",
    "static.json",
    "registry.json",
    "mine.toml",
    "bundle/bundle.json",
    "bundle/src/model.h",
)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(RANKING, "r.json")
    first_line = next(RANKING.with_suffix(".records").iterdir()).read_bytes().splitlines(True)[0]
    Path("r.records").mkdir()
    Path("r.records/a.jsonl").write_bytes(first_line)
    Path("r.records/b.jsonl.gz").write_bytes(gzip.compress(first_line))
    baseline = json.loads((ROOT / ".ci/static/gfx942.json").read_text())
    kernel = cpu_kernel()
    baseline |= {"arch": kernel.arch, "kernels": {kernel.id: None}}
    baseline["chosen_by"]["kernels"] = [kernel.id]
    Path("static.json").write_text(json.dumps(baseline))
    Registry().export_json_to_file("registry.json")
    write_set(tmp_path)
    Folder(Path("bundle")).write({"src/model.h": b"// model"}, {})
    Path("w.csv").write_text("m,n,k,dtype\n8,8,8,fp32\n")
    Path("times.csv").write_text("m,n,k,dtype,kernel,time_us\n1,2,3,half,a,1\n")


def snapshot():
    return {path: path.is_file() and path.read_bytes() for path in Path().rglob("*")}


def assert_refused(capsys, command):
    before = snapshot()
    done = cli(capsys, *command.split())
    assert (done.code, done.out, done.err.count("Error: ")) == (2, "", 1), (command, done.err)
    assert not {"Using", "Compiling", "Running", "Fitting"} & set(done.err.split())
    assert snapshot() == before
    return done.err


@pytest.mark.parametrize("command", WRITERS)
def test_no_output_replaces_a_stored_file_of_another_kind(capsys, command):
    ending, own_kind = WRITERS[command]
    for number, stored in enumerate(name for name in STORED if name != own_kind):
        Path(link := f"link{number}{ending}").symlink_to(stored)
        assert_refused(capsys, command.format(link))
        assert_refused(capsys, command.format(stored))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_stored_file_is_known_by_its_content(capsys, encoding):
    reordered = json.dumps(json.loads(RANKING.read_text()), sort_keys=True, indent=1)
    Path("kept.md").write_text(reordered[:-1], encoding=encoding)
    assert "is a ranking" in assert_refused(capsys, "report r.json -o kept.md")


@pytest.mark.parametrize("link", [os.symlink, os.link])
@pytest.mark.parametrize(
    ("command", "source", "output"),
    [
        ("import w.csv -o {}", "w.csv", "out.csv"),
        ("report r.json --workload w.csv -o {}", "w.csv", "out.md"),
        ("export-json --arch=cpu --set mine.toml -o {}", "mine.cpp", "out.json"),
        ("gate check static.json --set mine.toml --markdown {}", "mine.cpp", "out.md"),
        ("gate check static.json --workload w.csv --junit {}", "w.csv", "out.xml"),
    ],
)
def test_no_output_replaces_an_input(capsys, link, command, source, output):
    link(source, output)
    assert "is an input" in assert_refused(capsys, command.format(output))


def test_standard_input_is_an_input_too():
    before = snapshot()
    command = [sys.executable, "-m", "cktune", "import", "-", "-o", "w.csv"]
    with Path("w.csv").open() as workload:
        done = subprocess.run(command, stdin=workload, env=os.environ | {"PYTHONPATH": str(ROOT)})
    assert (done.returncode, snapshot()) == (2, before)


def test_two_outputs_cannot_share_a_path(capsys):
    assert_refused(capsys, "compare r.json r.json --markdown out.txt --junit ./out.txt")
    assert_refused(capsys, f"bench w.csv {ON_CPU} -o new.json --records new.json")


def test_a_path_through_a_missing_folder_does_not_hide_a_ranking(capsys):
    shutil.copy(RELEASED / "h100.json", "h100.json")
    assert_refused(capsys, "merge r.json -o absent/../h100.json")


@pytest.mark.parametrize("command", WRITERS)
def test_a_loop_of_links_and_a_folder_get_one_message(capsys, command):
    ending, _ = WRITERS[command]
    Path(loop := f"loop{ending}").symlink_to(loop)
    for output in (loop, f"{loop}/inner{ending}", f"{'x' * 300}{ending}"):
        assert "Cannot write" in assert_refused(capsys, command.format(output))
    if "bundle" not in command and "--records" not in command:
        assert_refused(capsys, command.format("/"))


@pytest.mark.parametrize(
    "command", [c for c in WRITERS if not c.startswith(("tune", "fit")) and "bundle" not in c]
)
def test_missing_folders_are_made_and_an_earlier_output_is_replaced(capsys, command):
    output = Path(f"new/deeper/out{WRITERS[command][0]}")
    words = command.format(output).split()
    if "--device=cpu" in words:
        words += ["--kernel", cpu_kernel().id]
    for _ in range(2):
        done = cli(capsys, *words)
        assert (done.code, output.exists()) == (0, True), done.err


def test_a_ranking_may_be_merged_into_itself(capsys):
    before = Ranking.load("r.json").entries
    assert cli(capsys, "merge", "r.json", "-o", "r.json").code == 0
    assert Ranking.load("r.json").entries == before


def test_a_registry_does_not_replace_a_ranking_from_python():
    with pytest.raises(InputError, match="is a ranking"):
        Registry().export_json_to_file("r.json")
    assert Path("r.json").read_bytes() == RANKING.read_bytes()
