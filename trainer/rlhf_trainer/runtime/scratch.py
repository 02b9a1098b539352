"""The folder on each node through which the launcher and its ranks talk."""

import os
from dataclasses import dataclass
from pathlib import Path

from rlhf_api.outcomes import Report
from rlhf_api.runs import write_atomically


@dataclass(frozen=True)
class Scratch:
    path: Path

    @property
    def stop(self) -> Path:
        """From the launcher: save and stop."""
        return self.path / "stop"

    @property
    def training(self) -> Path:
        """From the ranks: from now on there may be something to save."""
        return self.path / "training"

    @property
    def own_pulse(self) -> Path:
        """Touched by a rank whenever it gets on with its work."""
        return self.path / f"{os.getpid()}.pulse"

    def pulses(self) -> dict[int, float]:
        """By process id, when each rank last showed progress."""
        return {int(file.stem): file.stat().st_mtime for file in self.path.glob("*.pulse")}

    def rank_of(self, process: int) -> str:
        return (self.path / f"{process}.pulse").read_text()

    def silent_ranks(self) -> list[str]:
        """Those that started, and have left no report."""
        return sorted(
            self.rank_of(process) for process in self.pulses() if not (self.path / f"{process}.json").exists()
        )

    def leave_report(self, report: Report) -> None:
        write_atomically(self.path / f"{os.getpid()}.json", report.model_dump_json())

    def reports(self) -> list[Report]:
        """Oldest first."""
        files = sorted(self.path.glob("*.json"), key=lambda file: file.stat().st_mtime_ns)
        return [Report.model_validate_json(file.read_bytes()) for file in files]
