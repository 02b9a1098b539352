"""The names and labels by which a job's objects are made, and found again."""

import re
from typing import NamedTuple

from rlhf_api.spec import ALL_PHASES, GROUP, PhaseName

CONTAINER = "trainer"

MANAGED_BY_LABEL = "app.kubernetes.io/managed-by"
MANAGER = "rlhf-operator"
JOB_LABEL = f"{GROUP}/job"
# A pod outlives its Job, and a name can be used again, so pods carry the RLHFJob's UID themselves.
OWNER_LABEL = f"{GROUP}/owner-uid"
PHASE_LABEL = f"{GROUP}/phase"
ATTEMPT_LABEL = f"{GROUP}/attempt"

REQUEST_ANNOTATION = f"{GROUP}/request"

KUEUE_PREFIX = "kueue.x-k8s.io/"
QUEUE_LABEL = f"{KUEUE_PREFIX}queue-name"

# Set on pods by the Job controller.
KUBERNETES_JOB_LABEL = "batch.kubernetes.io/job-name"
NODE_RANK_ANNOTATION = "batch.kubernetes.io/job-completion-index"

# A pod adds its index and five random characters to its Job's name.
_CHILD_NAME = re.compile(rf"(.+)-(?:{'|'.join(ALL_PHASES)})-\d+(?:-\d+-\w{{5}})?")


class JobRef(NamedTuple):
    namespace: str
    name: str


def service_name(job: str) -> str:
    return f"{job}-ranks"


def attempt_name(job: str, phase: PhaseName, attempt: int) -> str:
    return f"{job}-{phase}-{attempt}"


def job_of_child(name: str) -> str | None:
    """The RLHFJob to which a Job or pod of this name would belong."""
    return match[1] if (match := _CHILD_NAME.fullmatch(name[:253])) else None
