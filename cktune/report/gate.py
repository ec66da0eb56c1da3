"""A gate's outcome as a table, a JSON document, Markdown or JUnit XML."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any
from xml.etree import ElementTree

from rich.console import Group
from rich.text import Text

from cktune.gate.verdicts import Finding, Outcome, Verdict
from cktune.report.escaping import markdown, markdown_code, markdown_table, printable
from cktune.report.tables import microseconds, short_name, varying_types
from cktune.report.terminal import Cell, Paragraphs, Table
from cktune.wording import counted

_TIMED_COLUMNS = "Problem", "Verdict", ">Ratio", ">Interval", ">Was µs", ">Now µs", "Detail"
_STATIC_COLUMNS = "Kernel", "Verdict", "Detail"


def document(outcome: Outcome) -> dict[str, Any]:
    return {
        "verdict": outcome.verdict,
        "passed": outcome.passed,
        "threshold": outcome.threshold,
        "advisory": outcome.advisory,
        "drift": outcome.drift,
        "device": outcome.device and vars(outcome.device),
        "method": outcome.method,
        "timestamp": outcome.timestamp,
        "commit": outcome.commit,
        "notes": outcome.notes,
        "results": [
            vars(finding) | {"problem": finding.problem and finding.problem.to_json()}
            for finding in outcome.findings
        ],
    }


def terminal(outcome: Outcome) -> Group:
    """The static gate lists only what changed, since it may judge hundreds of kernels."""
    findings = outcome.findings
    rows: list[list[Cell]] = []
    types = varying_types([f.name for f in findings], [f.problem for f in findings])
    for finding, kind in zip(findings, types, strict=True):
        if outcome.threshold is not None or finding.verdict is not Verdict.SAME:
            name, verdict, *figures, detail = _cells(outcome, finding, str)
            coloured = Text(verdict, _colour(outcome, finding))
            rows.append([name, coloured, *figures, kind, detail])
    remarks = Paragraphs([*_remarks(outcome), _headline(outcome, str)])
    if not rows:
        return Group(remarks)
    *titles, last_title = _columns(outcome)
    return Group(Table(*titles, "Type", last_title, rows=rows), Text(), remarks)


def as_markdown(outcome: Outcome) -> str:
    """What changed stands first, and the rest is folded away."""
    ordered = sorted(outcome.findings, key=lambda finding: -finding.verdict.gravity)
    changed = [finding for finding in ordered if finding.verdict is not Verdict.SAME]
    same = [finding for finding in ordered if finding.verdict is Verdict.SAME]
    parts = [f"### {_headline(outcome, markdown)}"]
    if changed:
        parts.append(_markdown_table(outcome, changed))
    if same and outcome.threshold is not None:
        summary = f"<details><summary>{len(same)} the same</summary>"
        parts += [summary, _markdown_table(outcome, same), "</details>"]
    parts += map(markdown, _remarks(outcome))
    return "\n\n".join(parts) + "\n"


def as_junit(outcome: Outcome) -> str:
    """A test case for each finding. One that is unsure or accepted counts as skipped."""
    root = ElementTree.Element("testsuites")
    suite = ElementTree.SubElement(root, "testsuite", name=printable(outcome.title))
    for finding in outcome.findings:
        case = ElementTree.SubElement(
            suite, "testcase", classname="cktune.gate", name=printable(finding.name)
        )
        ratio = f"{finding.ratio:.3f} times the baseline's time" if finding.ratio else ""
        facts = _verdict(finding), ratio, _interval(finding), _detail(outcome, finding)
        message = printable("; ".join(filter(None, facts)))
        if outcome.fails(finding):
            ElementTree.SubElement(case, "failure", type=finding.verdict, message=message)
        elif finding.accepted or finding.verdict is Verdict.UNSURE:
            ElementTree.SubElement(case, "skipped", message=message)
        ElementTree.SubElement(case, "system-out").text = message
    for total, tag in (("tests", "testcase"), ("failures", "failure"), ("skipped", "skipped")):
        suite.set(total, str(sum(1 for _ in suite.iter(tag))))
    suite.set("errors", "0")
    ElementTree.SubElement(suite, "system-out").text = "\n".join(map(printable, _remarks(outcome)))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="UTF-8"?>\n{ElementTree.tostring(root, "unicode")}\n'


def _headline(outcome: Outcome, quote: Callable[[str], str]) -> str:
    counts = Counter(
        _verdict(f) for f in sorted(outcome.findings, key=lambda f: -f.verdict.gravity)
    )
    tally = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
    tally = tally or "nothing to judge"
    return f"{quote(outcome.title)}: {'passed' if outcome.passed else 'FAILED'} ({tally})"


def _remarks(outcome: Outcome) -> list[str]:
    remarks = []
    if outcome.threshold is not None:
        control = ", less the vendor library's change" if outcome.advisory else ""
        remarks.append(
            f"Ratio is the time now over the time before{control}. A problem is slower when "
            f"its whole interval is above {1 + outcome.threshold:.4g}."
        )
        if not outcome.advisory:
            remarks[-1] += (
                f" So is one whose interval is above 1 and whose ratio is above "
                f"{1 + 2 * outcome.threshold:.4g}."
            )
    if throttled := sum(finding.throttled for finding in outcome.findings):
        remarks.append(
            f"The device was throttling on {counted(throttled, 'problem')}, for both sides."
        )
    return [*remarks, *outcome.notes]


def _columns(outcome: Outcome) -> Sequence[str]:
    return _STATIC_COLUMNS if outcome.threshold is None else _TIMED_COLUMNS


def _cells(outcome: Outcome, finding: Finding, quote: Callable[[str], str]) -> list[str]:
    times = finding.baseline_time_us, finding.time_us
    figures = [
        f"{finding.ratio:.3f}" if finding.ratio else "",
        _interval(finding),
        *(microseconds(time) if time else "" for time in times),
    ]
    detail = _detail(outcome, finding)
    shown = [] if outcome.threshold is None else figures
    return [quote(finding.name), _verdict(finding), *shown, detail and quote(detail)]


def _verdict(finding: Finding) -> str:
    return f"{finding.verdict} but accepted" if finding.accepted else str(finding.verdict)


def _interval(finding: Finding) -> str:
    return "{:.3f} to {:.3f}".format(*finding.interval) if finding.interval else ""


def _detail(outcome: Outcome, finding: Finding) -> str:
    facts = [finding.reason] if finding.reason else []
    if finding.kernel and finding.kernel not in (finding.baseline_kernel, finding.name):
        kernel = short_name(finding.kernel, outcome.arch)
        facts.insert(0, f"now {kernel}" if finding.baseline_kernel else kernel)
    return "; ".join(facts)


def _colour(outcome: Outcome, finding: Finding) -> str:
    if outcome.fails(finding):
        return "bold red"
    return "yellow" if finding.verdict.gravity >= Verdict.UNSURE.gravity else "green"


def _markdown_table(outcome: Outcome, findings: Sequence[Finding]) -> str:
    rows = (_cells(outcome, finding, markdown_code) for finding in findings)
    return markdown_table(_columns(outcome), rows)
