"""Renders report.html: one self-contained page that needs no network and no JavaScript."""

import json
import re
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from functools import cache
from pathlib import Path

from jinja2 import Environment, PackageLoader, StrictUndefined

from rlhf_api.outcomes import Report
from rlhf_api.outputs import in_the_past
from rlhf_api.runs import PhaseRequest, RunFolder, write_atomically
from rlhf_api.verdict import wilson_interval
from rlhf_report import charts
from rlhf_report.contents import Contents
from rlhf_report.outline import Outline

MAX_CHARACTERS = 2000

# Control characters, bidirectional overrides, and halves of surrogate pairs.
_INVISIBLE = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def update_report(request: PhaseRequest, latest: Report, warn: Callable[[str], None]) -> None:
    """Rewrites run.json and report.html. A failure is only a warning, so it never changes a phase's outcome."""
    try:
        write_atomically(request.run.outline, Outline.of(request, latest).model_dump_json(indent=2) + "\n")
        write_report(request.run, request.run.report)
    except (OSError, ValueError, ArithmeticError, KeyError) as error:
        warn(f"WARNING: {request.run.report} was not written: {error!s:.200}")


def write_report(run: RunFolder, target: Path) -> None:
    page = (
        compiled_templates()
        .get_template("report.html")
        .render(run=Contents.read(run), charts=charts, wilson_interval=wilson_interval, now=datetime.now(UTC))
    )
    write_atomically(target, _INVISIBLE.sub(lambda match: ascii(match[0])[1:-1], page))


@cache
def compiled_templates() -> Environment:
    environment = Environment(
        loader=PackageLoader("rlhf_report"),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "percent": lambda share: f"{share:.1%}",
        "figure": lambda number: f"{number:z,.0f}" if abs(number) >= 1000 else f"{number:z.3g}",
        "count": lambda number: f"{number:,.0f}",
        "duration": lambda seconds: str(timedelta(seconds=round(seconds))),
        "start": lambda text: text if len(text) <= MAX_CHARACTERS else f"{text[:MAX_CHARACTERS]} …",
        "end": lambda text: text if len(text) <= MAX_CHARACTERS else f"… {text[-MAX_CHARACTERS:]}",
        "in_the_past": in_the_past,
        "json": lambda value: json.dumps(value, ensure_ascii=False),
    }
    for name in environment.list_templates():
        environment.get_template(name)
    return environment
