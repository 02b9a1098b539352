"""`rlhf report`: regenerates the HTML report of a run folder."""

import webbrowser
from pathlib import Path

from rlhf_api.runs import RunFolder
from rlhf_cli.errors import CommandError
from rlhf_cli.terminal import say, warn
from rlhf_report.outline import Outline
from rlhf_report.page import write_report


def make_report(folder: Path, target: Path | None, show: bool) -> None:
    run = RunFolder(folder)
    target = target or run.report
    try:
        if not folder.is_dir() or not Outline.read(run).keys:
            inner = sorted(path.parent for path in folder.glob("*/prepare"))
            raise CommandError(
                f"{folder} is not a job's run folder, such as {inner[0] if inner else 'runs/<job name>'}"
            )
        if target.is_dir() or not target.parent.is_dir():
            raise CommandError(f"--output {target} must name a file in a folder that exists")
        write_report(run, target)
    except (ValueError, KeyError) as error:
        cause = " ".join(str(error).split())[:200]
        raise CommandError(f"A file in {folder} is damaged or from a newer version: {cause}") from None
    say(f"Wrote {target}")
    if show and not webbrowser.open(target.resolve().as_uri()):
        warn(f"No browser could be started. Open {target.resolve().as_uri()} in one.")
