"""Measures the operator's latency, CPU, memory and API writes with many RLHFJobs, against a real API server.

    python benchmarks/scale.py 100 1000

It needs a disposable cluster, named by KUBECONFIG, on which no other operator runs. The operator runs on this machine.
The Jobs and pods are real, but the pods are never scheduled: this script writes their status, in place of a kubelet.
"""

import argparse
import asyncio
import json
import os
import re
import statistics
import sys
import time
import uuid
from pathlib import Path

import aiohttp
import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests" / "support"))

from kubectl import Kubectl  # noqa: E402
from local_operator import api_proxy, local_operator  # noqa: E402
from objects import DIGESTS  # noqa: E402

SPEC = {
    "model": "model",
    "data": {"sources": [{"path": "pairs.jsonl"}]},
    "storage": {"claimName": "runs"},
    "compute": {"podTemplate": {"spec": {"schedulerName": "nobody"}}},
    "startTimeoutSeconds": 86400,
}
PREFIXES = {"rlhfjobs": "apis/rlhf.dev/v1alpha1", "jobs": "apis/batch/v1"}
WRITES = re.compile(
    r'^apiserver_request_total\{.*resource="(?:rlhfjobs|jobs|services|events|persistentvolumeclaims)"'
    r'.*verb="(?:POST|PUT|PATCH|DELETE)".*\} (\S+)$',
    re.MULTILINE,
)
HANDOVERS = 10


class Api:
    def __init__(self, session, namespace):
        self.session, self.namespace, self._slots = session, namespace, asyncio.Semaphore(8)

    def path(self, kind):
        return f"/{PREFIXES.get(kind, 'api/v1')}/namespaces/{self.namespace}/{kind}"

    async def call(self, method, kind, name="", **options):
        async with self._slots, self.session.request(method, self.path(kind) + name, **options) as answer:
            return await answer.json()

    async def items(self, kind, **query):
        return (await self.call("GET", kind, params=query))["items"]

    async def watch(self, kind, note):
        async with self.session.get(self.path(kind), params={"watch": "true", "resourceVersion": "0"}) as answer:
            async for line in answer.content:
                note(**json.loads(line))

    async def set_pod(self, pod, phase, state):
        status = {"phase": phase, "containerStatuses": [{"name": "trainer", "state": state}]}
        options = {"json": {"status": status}, "headers": {"Content-Type": "application/merge-patch+json"}}
        await self.call("PATCH", "pods", f"/{pod['metadata']['name']}/status", **options)

    async def writes(self):
        """Returns the API server's count of writes, by any client, to the kinds that the operator writes but Leases."""
        async with self.session.get("/metrics") as answer:
            return int(sum(map(float, WRITES.findall(await answer.text()))))


async def until(look, pause=0.2, seconds=300):
    async with asyncio.timeout(seconds):
        while not look():
            await asyncio.sleep(pause)


async def quiet(operator):
    """Waits until the operator is the leader, and its work queue has been empty in three polls in a row."""
    calm = 0
    while calm < 3:
        text = await asyncio.to_thread(operator.metrics)
        calm = calm + 1 if "rlhf_operator_leader 1.0" in text and "rlhf_operator_queue_depth 0.0" in text else 0
        await asyncio.sleep(2)


def cpu_seconds(operator):
    return sum(psutil.Process(operator.process.pid).cpu_times()[:2])


def peak_mib(operator):
    return int(re.search(r"VmHWM:\s+(\d+)", Path(f"/proc/{operator.process.pid}/status").read_text())[1]) // 1024


async def hand_over(api, pod, appeared):
    """Marks an RLHFJob's prepare pod as succeeded, and returns the seconds until the next phase's Job appears."""
    request = json.loads(pod["metadata"]["annotations"]["rlhf.dev/request"])
    message = json.dumps({"phase": "prepare", "key": request["key"], "outcome": "Succeeded", "digests": DIGESTS})
    ended, following = time.monotonic(), f"{request['name']}-sft-1"
    finished = time.strftime("%Y-%m-%dT%H:%M:%SZ", time.gmtime())
    await api.set_pod(pod, "Succeeded", {"terminated": {"exitCode": 0, "message": message, "finishedAt": finished}})
    await until(lambda: following in appeared)
    return appeared[following] - ended


async def measure(api, count, rest):
    submitted, appeared, pods, figures = {}, {}, {}, {"jobs": count}
    watches = [
        asyncio.create_task(
            api.watch("jobs", lambda object, **_: appeared.setdefault(object["metadata"]["name"], time.monotonic()))
        ),
        asyncio.create_task(api.watch("pods", lambda object, **_: pods.setdefault(object["metadata"]["name"], object))),
    ]

    for watch in watches:
        watch.add_done_callback(lambda task: task.cancelled() or sys.exit(f"A watch ended: {task.exception()!r}"))

    async def submit(name):
        manifest = {"apiVersion": "rlhf.dev/v1alpha1", "kind": "RLHFJob", "metadata": {"name": name}, "spec": SPEC}
        await api.call("POST", "rlhfjobs", json=manifest)
        submitted[f"{name}-prepare-1"] = time.monotonic()

    settings = {"lease": f"{api.namespace}/operator", "watch_namespaces": json.dumps([api.namespace])}
    with local_operator(os.environ["KUBECONFIG"], **settings) as operator:
        await quiet(operator)
        idle = cpu_seconds(operator)
        await asyncio.gather(*(submit(f"job-{number}") for number in range(count)))
        await until(lambda: len(appeared) >= count)
        waits = [appeared[name] - since for name, since in submitted.items()]
        figures |= {"first_job_median_seconds": statistics.median(waits), "first_job_max_seconds": max(waits)}
        figures["cpu_ms_a_job_to_first_job"] = 1000 * (cpu_seconds(operator) - idle) / count

        await until(lambda: len(pods) >= count)
        await asyncio.gather(*(api.set_pod(pod, "Running", {"running": {}}) for pod in list(pods.values())))
        while any(job["status"].get("phase") != "prepare" for job in await api.items("rlhfjobs")):
            await asyncio.sleep(3)
        # Wait out the Job controller's backlog of writes, which would otherwise be counted as the operator's.
        writes = None
        while writes != (writes := await api.writes()):
            await asyncio.sleep(5)
        figures["cpu_ms_a_job_to_running"] = 1000 * (cpu_seconds(operator) - idle) / count

        before = cpu_seconds(operator)
        await asyncio.sleep(rest)
        figures |= {
            "writes_at_rest": await api.writes() - writes,
            "cores_at_rest": (cpu_seconds(operator) - before) / rest,
        }
        figures["peak_mib"] = peak_mib(operator)
        operator.process.kill()

    with local_operator(os.environ["KUBECONFIG"], **settings) as operator:
        await quiet(operator)
        figures |= {"writes_after_restart": await api.writes() - writes, "jobs_after_restart": len(appeared)}
        seconds = [await hand_over(api, pod, appeared) for pod in list(pods.values())[:HANDOVERS]]
        figures |= {"next_phase_median_seconds": statistics.median(seconds), "next_phase_max_seconds": max(seconds)}
        figures["peak_mib"] = max(figures["peak_mib"], peak_mib(operator))
    for watch in watches:
        watch.cancel()
    return {name: round(value, 2) for name, value in figures.items()}


async def run(port, namespace, count, rest):
    forever = aiohttp.ClientTimeout()
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}", raise_for_status=True, timeout=forever) as session:
        api = Api(session, namespace)
        claim = {
            "accessModes": ["ReadWriteMany"],
            "resources": {"requests": {"storage": "1Gi"}},
            "storageClassName": namespace,
        }
        await api.call("POST", "persistentvolumeclaims", json={"metadata": {"name": "runs"}, "spec": claim})
        return await measure(api, count, rest)


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("counts", type=int, nargs="+", help="how many RLHFJobs to create in each run")
    parser.add_argument("--rest", type=int, default=130, help="seconds in which to count writes (default: %(default)s)")
    arguments = parser.parse_args()
    Kubectl("default")("apply", "--server-side", "--force-conflicts", "-k", ROOT / "crds")
    for count in arguments.counts:
        kubectl = Kubectl(f"rlhf-scale-{uuid.uuid4().hex[:6]}")
        kubectl("create", "namespace", kubectl.namespace)
        # An unbound claim would cause an Event every 15 s, and so add writes. Nothing ever mounts this volume.
        volume = {"accessModes": ["ReadWriteMany"], "capacity": {"storage": "1Gi"}, "hostPath": {"path": "/unused"}}
        volume["storageClassName"] = kubectl.namespace
        kubectl.apply(
            {"apiVersion": "v1", "kind": "PersistentVolume", "metadata": {"name": kubectl.namespace}, "spec": volume}
        )
        try:
            with api_proxy() as port:
                print(json.dumps(asyncio.run(run(port, kubectl.namespace, count, arguments.rest))), flush=True)
        finally:
            kubectl("delete", f"namespace/{kubectl.namespace}", f"persistentvolume/{kubectl.namespace}")


if __name__ == "__main__":
    main()
