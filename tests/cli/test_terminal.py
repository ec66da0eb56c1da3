"""What the command line shows in 80 columns."""

import re
from dataclasses import replace

import pytest
import typer
from rich.console import Console

from cktune import Problem, Ranking
from cktune.cli.app import app
from cktune.model.records import VENDOR
from cktune.report import tables
from cktune.report.terminal import Table
from cktune.tuning.records import read_records
from tests.support import RELEASED, ROOT, cli


@pytest.fixture(autouse=True)
def _narrow(monkeypatch):
    monkeypatch.setenv("COLUMNS", "80")


def commands(group, prefix=()):
    for name, command in group.commands.items():
        if hasattr(command, "commands"):
            yield from commands(command, (*prefix, name))
        else:
            yield (*prefix, name), command


def shown(renderable, width=80):
    console = Console(width=width, color_system=None)
    with console.capture() as captured:
        console.print(renderable, crop=False)
    return captured.get().splitlines()


def test_help_fits_and_describes_every_command_and_option(capsys):
    overview = cli(capsys, "--help").out
    for words, command in commands(typer.main.get_command(app)):
        assert re.search(rf"^  {' '.join(words)}  +[A-Z].*\.$", overview, re.MULTILINE), words
        text = cli(capsys, *words, "--help").out
        assert max(map(len, (overview + text).splitlines())) <= 80, words
        assert not re.search(r"<\w+(\[\w+\])?>|[{}]", text), words
        assert not re.search(r"^ {27}", text, re.MULTILINE), f"{words}: a description is squeezed"
        for parameter in command.params:
            assert parameter.help, (words, parameter.name)
            names = [*parameter.opts, *parameter.secondary_opts, str(parameter.metavar)]
            assert any(name in text for name in names), (words, parameter.name)


def test_help_shows_what_is_required_and_the_defaults(capsys):
    usage = cli(capsys, "gate", "record", "--help").out.splitlines()[0]
    assert usage == "Usage: cktune gate record [WORKLOAD...] -o BASELINE [OPTIONS]"
    text = cli(capsys, "tune", "--help").out
    assert "Default: 10m." in " ".join(text.split())
    problems = text.split("\nProblems:\n")[1].split("\n\n")[0]
    assert ("--dtype" in problems, "--device" in problems) == (True, False)


def test_no_message_has_a_plural_in_brackets():
    for path in (ROOT / "cktune").rglob("*.py"):
        assert not re.search(r"\} [a-z -]+\(e?s\)", path.read_text(), re.IGNORECASE), path


def test_ids_can_be_copied_from_a_table(capsys):
    arguments = "select", "awkward", "--arch=sm90"
    picks = cli(capsys, *arguments, "--json").json["selections"]
    assert max(len(pick["kernel"]) for pick in picks) > 80
    words = cli(capsys, *arguments).out.split()
    assert all(pick["kernel"] in words and pick["name"] in words for pick in picks)


@pytest.mark.parametrize("width", [40, 60, 80, 200])
def test_a_table_loses_and_breaks_no_word_at_any_width(width):
    rows = [
        ["short", "1.5", "fp16 batch=4", "a sentence that is long enough to be wrapped somewhere"],
        ["a_name_" * 5, "1,234.5", "", "x" * 36],
    ]
    lines = shown(Table("Problem", ">Time", "Type", "Detail", rows=rows), width)
    assert max(map(len, lines)) <= width
    body = lines[next(at for at, line in enumerate(lines) if line.startswith("─")) + 1 :]
    assert " ".join(body).split() == " ".join(cell for row in rows for cell in row).split()


def test_rows_say_only_what_tells_their_problems_apart():
    problems = [
        Problem(8, 8, 8, "bf16"),
        Problem(8, 8, 8, "fp16", batch=4),
        Problem(8, 8, 8, "bf16", epilogue="gelu(acc + bias)"),
    ]
    assert tables.varying_types(["a", "b fp16", "c"], problems) == [
        "bf16",
        "batch=4",
        "bf16 epilogue=gelu(acc + bias)",
    ]
    assert tables.varying_types(["a", "b"], [problems[1], problems[1]]) == ["", ""]


def test_a_problems_first_row_is_the_rankings_pick():
    record = next(read_records(RELEASED / "cpu.records"))
    assert "48x64x32" in shown(tables.bench_table([record], 1), 160)[2]

    quicker = tuple(
        replace(m, time_us=m.time_us / 10, samples_us=tuple(t / 10 for t in m.samples_us))
        for m in record.vendor
    )
    beaten, ranking = replace(record, vendor=quicker), Ranking(record.environment.device)
    ranking.absorb(beaten)
    first, second = shown(tables.bench_table([beaten], 1, ranking), 160)[2:4]
    assert (VENDOR in first, "0.65" in first, "48x64x32" in second) == (True, True, True)

    ranking.absorb(alone := replace(record, vendor=()))
    assert "vendor (ranked earlier)" in shown(tables.bench_table([alone], 1, ranking), 160)[2]
