"""run.json: which of a run folder's phases belong together. With it, the folder is all that a report needs."""

from typing import Any, Literal

from rlhf_api.base import Record
from rlhf_api.gates import gates
from rlhf_api.lineage import published_settings
from rlhf_api.outcomes import Outcome, Report
from rlhf_api.pipeline import phase_keys, phase_order, prepare_key
from rlhf_api.runs import PhaseRequest, RunFolder
from rlhf_api.spec import ALL_PHASES, PhaseName


class Outline(Record):
    format: Literal[1] = 1
    keys: dict[PhaseName, str | None]
    """In running order. Until prepare has succeeded, the others have none."""
    gates: dict[PhaseName, float] = {}
    settings: dict[str, Any] = {}
    failure: Report | None = None
    """How the latest attempt ended, unless it succeeded."""

    @classmethod
    def of(cls, request: PhaseRequest, latest: Report) -> "Outline":
        spec, digests = request.spec, request.digests or latest.digests
        later = phase_keys(spec, digests) if digests else dict.fromkeys(phase_order(spec)[1:])
        return cls(
            keys={"prepare": prepare_key(spec, request.stamps), **later},
            gates=gates(spec),
            settings=published_settings(spec),
            failure=None if latest.outcome is Outcome.SUCCEEDED else latest,
        )

    @classmethod
    def read(cls, run: RunFolder) -> "Outline":
        if run.outline.exists():
            return cls.model_validate_json(run.outline.read_bytes())
        # A folder from before there was such a file has only its links to tell.
        links = (run.path / phase for phase in ALL_PHASES)
        return cls.model_validate(
            {"keys": {link.name: link.resolve().name.rpartition("-")[2] for link in links if link.is_dir()}}
        )
