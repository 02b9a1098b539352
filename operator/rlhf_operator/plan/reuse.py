"""Decides whether to train a phase, reuse a finished result, or wait for the job that spec.reuseFrom names."""

from collections.abc import Sequence
from enum import Enum, auto

from rlhf_api.reuse import goes_first
from rlhf_api.spec import runs_as_gang
from rlhf_api.status import PhaseState, PhaseStatus
from rlhf_operator.observe.observed import Resource


class Reuse(Enum):
    TRAIN = auto()
    TAKE = auto()
    WAIT = auto()


def plan_reuse(name: str, claim: str, entry: PhaseStatus, sources: Sequence[Resource]) -> Reuse:
    """Returns how the phase gets its result. `sources` is the chain of existing jobs reached through reuseFrom."""
    if not runs_as_gang(entry.name) or entry.reuse == "Missing":
        return Reuse.TRAIN
    if entry.key in entry.finished_keys:
        return Reuse.TAKE
    if not sources or sources[0].status.claim_name not in (claim, None):
        return Reuse.TRAIN
    source = sources[0]
    phases = {other.name: other for other in source.status.phases}
    if theirs := phases.get(entry.name):
        if entry.key in theirs.finished_keys or (theirs.key == entry.key and theirs.state is PhaseState.SUCCEEDED):
            return Reuse.TAKE
        if theirs.key == entry.key and theirs.state.has_attempt:
            return Reuse.WAIT
    if goes_first(name, [source.name, *(other.reuse_from for other in sources)]):
        return Reuse.TRAIN
    if source.status.observed_generation != source.generation:
        return Reuse.WAIT
    if source.status.phase == "Failed" or theirs is None or theirs.state is PhaseState.SKIPPED:
        return Reuse.TRAIN
    has_keys = "prepare" in phases and phases["prepare"].state is PhaseState.SUCCEEDED
    return Reuse.WAIT if not has_keys or theirs.key == entry.key else Reuse.TRAIN
