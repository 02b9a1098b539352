"""`rlhf logs`: what one attempt's pods have printed, or each attempt's in turn."""

import time

from rlhf_cli.errors import CommandError
from rlhf_cli.kubectl import POLL_SECONDS, Kubectl
from rlhf_cli.terminal import inform, printable
from rlhf_operator import names


def show_logs(
    kubectl: Kubectl, name: str, *, phase: str | None, attempt: int | None, node: int | None, follow: bool
) -> None:
    job = kubectl.job(name)
    wanted = {
        names.OWNER_LABEL: job.metadata["uid"],
        names.PHASE_LABEL: phase,
        names.ATTEMPT_LABEL: attempt,
        names.NODE_RANK_ANNOTATION: node,  # also a label
    }
    selector = ",".join(f"{label}={value}" for label, value in wanted.items() if value is not None)
    gangs = _started_gangs(kubectl, selector, whole=follow)
    # By pod, because a Job that its queue admits again has the same name.
    shown = {pod for pods in list(gangs.values())[:-1] for pod in pods}
    while True:
        for gang, pods in gangs.items():
            if pods - shown:
                shown |= pods
                _print_gang(kubectl, selector, gang, len(pods), follow)
        if not follow or job.ended:
            break
        time.sleep(POLL_SECONDS)
        # The job first: once it has ended, the list of pods is final.
        job, gangs = kubectl.job(name), _started_gangs(kubectl, selector, whole=True)
    if not shown:
        raise CommandError(f"{name} has no such pod that has started, or it has been removed. {job.status.message}")


def _started_gangs(kubectl: Kubectl, selector: str, whole: bool) -> dict[str, set[str]]:
    """Each Job's name and its pods' UIDs, oldest first. With `whole`, only if no pod is still to start."""
    gangs: dict[str, dict[str, bool]] = {}
    pods = kubectl.get("pods", f"--selector={selector}")["items"]
    for pod in sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"]):
        gang = gangs.setdefault(pod["metadata"]["labels"][names.KUBERNETES_JOB_LABEL], {})
        gang[pod["metadata"]["uid"]] = pod["status"]["phase"] != "Pending"
    return {name: set(started) for name, started in gangs.items() if (all if whole else any)(started.values())}


def _print_gang(kubectl: Kubectl, selector: str, gang: str, size: int, follow: bool) -> None:
    inform(f"Job {gang}:")
    options = [f"--container={names.CONTAINER}", "--tail=-1", "--ignore-errors", f"--max-log-requests={size + 1}"]
    options += [f"--prefix={size > 1}".lower(), f"--follow={follow}".lower()]
    with kubectl.streaming("logs", f"--selector={selector},{names.KUBERNETES_JOB_LABEL}={gang}", *options) as process:
        for line in process.stdout or ():
            print(printable(line.decode(errors="replace").removesuffix("\n").expandtabs()), flush=True)
