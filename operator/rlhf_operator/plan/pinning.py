"""What a job keeps of the chart's values, so that an upgrade changes nothing under it."""

from typing import Any

from rlhf_api.status import PhaseState, Status
from rlhf_operator.plan import transitions
from rlhf_operator.plan.diagnosis import Cause
from rlhf_operator.settings import OperatorSettings


def follow_chart(status: Status, settings: OperatorSettings) -> Status:
    cannot_pull = status.reason == Cause.IMAGE_PULL
    taken: dict[str, Any] = {"image_pull_secrets": settings.trainer_pull_secrets}
    if status.pinned_defaults is None:
        taken["pinned_defaults"] = settings.job_defaults
    # An image that has never run is not worth keeping, and mending the chart must free the jobs that it stopped.
    if status.pinned_image is None or (cannot_pull and not status.digests):
        taken["pinned_image"] = settings.trainer_image
    followed = status.model_copy(update=taken)
    if not cannot_pull or followed == status:
        return followed
    phases = [
        transitions.replace_image(entry) if entry.state is PhaseState.STARTING else entry for entry in status.phases
    ]
    return followed.model_copy(update={"phases": phases})
