"""Endings of pods, noted as their events arrive. An evicted pod can be gone before a worker looks."""

from collections.abc import Collection
from dataclasses import replace

from rlhf_operator.names import JobRef
from rlhf_operator.observe.pod_state import PodState, merge_pod_states


class TerminatedPods:
    def __init__(self) -> None:
        self._pods: dict[JobRef, dict[str, PodState]] = {}

    def note(self, job: JobRef, pod: PodState, *, in_order: bool) -> None:
        """`in_order` is false for pods that were listed, not watched: nothing tells what happened to them first."""
        if not (pod.exit or pod.disruption or pod.delete_by):
            return
        noted = self._pods.setdefault(job, {})
        if earlier := noted.get(pod.uid):
            pod = merge_pod_states(earlier, pod)
        elif in_order and pod.delete_by and not pod.disruption and not pod.exit:
            # `kubectl delete pod` leaves no mark. Only the order tells it from the Job stopping a failed pod's peers.
            gang = [other for other in noted.values() if other.job_name == pod.job_name]
            if all(other.exit and other.exit.code == 0 for other in gang):
                pod = replace(pod, disruption="was deleted")
        noted[pod.uid] = pod

    def of(self, job: JobRef) -> list[PodState]:
        return list(self._pods.get(job, {}).values())

    def keep_only(self, job: JobRef, job_names: Collection[str]) -> None:
        kept = {uid: pod for uid, pod in self._pods.pop(job, {}).items() if pod.job_name in job_names}
        if kept:
            self._pods[job] = kept


Sightings = TerminatedPods  # the released name
