"""spec.reuseFrom under `rlhf run`: waits for the other job to finish a phase, so that the trainer can copy it."""

import time

from pydantic import ValidationError

from rlhf_api.outputs import can_be_reused
from rlhf_api.reuse import goes_first
from rlhf_api.runs import PhaseRequest, RunFolder
from rlhf_api.spec import runs_as_gang
from rlhf_cli.lock import read_intent
from rlhf_cli.terminal import inform

_POLL_SECONDS = 0.5


def wait_for_source(request: PhaseRequest) -> bool:
    """Waits while the job in spec.reuseFrom has yet to finish this phase, and returns whether it can be reused."""
    if request.spec.reuse_from is None or not runs_as_gang(request.phase):
        return False
    source = RunFolder(request.runs_root / request.spec.reuse_from)
    if source_is_to_finish(request, source):
        inform(f"{request.phase:8} waiting for {request.spec.reuse_from}")
        while source_is_to_finish(request, source):
            time.sleep(_POLL_SECONDS)
    folder = source.phase(request.phase, request.key)
    try:
        return can_be_reused(folder, folder.read_result())
    except ValidationError:
        return False


def source_is_to_finish(request: PhaseRequest, source: RunFolder) -> bool:
    """Returns whether a running job in `source` may still finish this phase under the same cache key."""
    if source.phase(request.phase, request.key).result.exists() or not (intent := read_intent(source)):
        return False
    if goes_first(request.name, _named_by_running_jobs(request)):
        return False
    return intent.keys is None or (request.phase, request.key) in intent.keys.items()


def _named_by_running_jobs(request: PhaseRequest) -> list[str]:
    named: list[str] = []
    name = request.spec.reuse_from
    while name and name not in named:
        named.append(name)
        intent = read_intent(RunFolder(request.runs_root / name))
        name = intent.reuse_from if intent else None
    return named
