"""The report as one HTML page, which holds all that it needs."""

import json
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from plotly.offline import get_plotlyjs

from cktune.report import charts, summary
from cktune.report.escaping import printable
from cktune.report.savings import Savings


def as_html(savings: Savings, title: str) -> str:
    drawn = {"saved": charts.saved, "speedups": charts.speedups} if savings.compared else {}
    if any(line.time_us for line in savings.lines):
        drawn |= {"roofline": charts.roofline, "winners": charts.winners}
    jinja = Environment(
        autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    jinja.filters["printable"] = printable
    template = jinja.from_string(Path(__file__).with_suffix(".html").read_text(encoding="utf-8"))
    page: str = template.render(
        title=title,
        savings=savings,
        summary=summary,
        most_shown=charts.MOST_SHOWN,
        figures={name: json.loads(draw(savings).to_json()) for name, draw in drawn.items()},
        plotly=get_plotlyjs() if drawn else "",
    )
    return page
