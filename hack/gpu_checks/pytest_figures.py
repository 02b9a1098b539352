"""A pytest plugin that writes each test's outcome, time and recorded properties to a file as soon as the test ends."""

import json
from collections.abc import Generator
from pathlib import Path
from typing import Any

import pytest

_RESULTS = pytest.StashKey[dict[str, dict[str, Any]]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    parser.addoption("--figures", type=Path, help="the JSON file to write")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item: pytest.Item) -> Generator[None, pytest.TestReport, pytest.TestReport]:
    report = yield
    if report.skipped:  # or a part whose tests all skip would be reported as passed
        report.outcome, report.longrepr = "failed", f"Under hack/gpu no test may skip: {report.longrepr}"
    if report.when == "call" or report.failed:
        results = item.config.stash.setdefault(_RESULTS, {})
        results[item.name] = {"outcome": report.outcome, "seconds": round(report.duration, 1)}
        results[item.name] |= dict(item.user_properties)
        if report.failed:  # pytest prints failures only at its end, which the time limit may cut off
            results[item.name]["error"] = report.longreprtext.splitlines()[-60:]
        item.config.getoption("--figures").write_text(json.dumps(results))
    return report
