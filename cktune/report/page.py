"""Reports and trends as HTML pages, each of which holds all that it needs."""

import json
from collections.abc import Mapping, Sequence
from itertools import compress
from pathlib import Path

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from plotly.graph_objects import Figure
from plotly.offline import get_plotlyjs

from cktune.gate.trend import Trend
from cktune.report import charts, summary, trend
from cktune.report.escaping import printable
from cktune.report.savings import Savings


def as_html(savings: Savings, title: str) -> str:
    drawn = {"saved": charts.saved, "speedups": charts.speedups} if savings.compared else {}
    if any(line.time_us for line in savings.lines):
        drawn |= {"roofline": charts.roofline, "winners": charts.winners}
    return _render(
        "report.html",
        {name: draw(savings) for name, draw in drawn.items()},
        title=title,
        savings=savings,
        summary=summary,
        most_shown=charts.MOST_SHOWN,
    )


def trends_as_html(trends: Sequence[Trend], skipped: Sequence[str]) -> str:
    figures: dict[str, Figure] = {}
    sections = []
    for heading, own in trend.sections(trends).items():
        drawn = []
        for each in own[: charts.MOST_SHOWN]:
            name = f"chart-{len(figures)}"
            figures[name] = charts.history(each)
            drawn.append((name, each.latest.name, str(each.latest.problem)))
        rows = trend.rows(own)
        used = [any(cells) for cells in zip(*rows, strict=True)]
        table = summary.Table(
            tuple(compress(trend.COLUMNS, used)), [list(compress(row, used)) for row in rows]
        )
        sections.append({"heading": heading, "table": table, "charts": drawn})
    return _render(
        "trend.html",
        figures,
        headline=trend.headline(trends),
        remarks=[*trend.remarks(trends), *(f"{reason} It is skipped." for reason in skipped)],
        sections=sections,
    )


def _render(template: str, figures: Mapping[str, Figure], **values: object) -> str:
    jinja = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    jinja.filters["printable"] = printable
    page: str = jinja.get_template(template).render(
        figures={name: json.loads(figure.to_json()) for name, figure in figures.items()},
        plotly=get_plotlyjs() if figures else "",
        **values,
    )
    return page
