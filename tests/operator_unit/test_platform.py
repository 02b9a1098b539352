"""How `plan` handles pods that cannot start, Kueue queues, claims and the chart's jobDefaults."""

import pytest

from objects import at, ended, job, pod, report
from rlhf_cli.kubectl import StoredJob
from rlhf_cli.volume_pod import build_pod
from rlhf_operator.manifests.objects import render_objects
from rlhf_operator.observe import warning_events
from rlhf_operator.observe.observed import Claim
from rlhf_operator.observe.pod_state import Symptom
from rlhf_operator.settings import OperatorSettings
from world import World, finished, in_sft

QUEUED = {"compute": {"queue": "research", "nodes": 2}, "startTimeoutSeconds": 60, "maxRestarts": 0}


def unschedulable(message):
    condition = {"type": "PodScheduled", "status": "False", "reason": "Unschedulable", "message": message}
    return [pod(phase="Pending", containerStatuses=[], conditions=[condition])]


def waiting(reason, job_name="demo-prepare-1", message=""):
    statuses = [{"name": "trainer", "state": {"waiting": {"reason": reason, "message": message}}}]
    return [pod(job_name=job_name, phase="Pending", containerStatuses=statuses)]


def set_suspended(world, suspended):
    stored = world.jobs["demo-sft-1"]
    stored["spec"]["suspend"] = suspended
    condition = {"type": "Suspended", "status": str(suspended), "lastTransitionTime": at(world.seconds).isoformat()}
    stored["status"]["conditions"] = [condition]
    return world


def test_a_hold_up_is_one_event_and_other_peoples_nodes_cause_no_write():
    world = World().look().end("prepare")
    world.pods["demo-sft-1"] = unschedulable("0/3 nodes are available: 3 Insufficient nvidia.com/gpu. preemption: no")
    first = world.look().status
    assert (world.reasons(), world.holding()) == (["Unschedulable"], {"Reconciling"})
    assert first.message.endswith("3 Insufficient nvidia.com/gpu.")

    world.pods["demo-sft-1"] = unschedulable("0/12 nodes are available: 12 Insufficient nvidia.com/gpu.")
    assert world.wait(600).status == first
    world.pods["demo-sft-1"] = unschedulable("0/3 nodes are available: 3 Insufficient memory.")
    assert ("memory" in world.look().status.message, world.reasons()) == (True, [])


def test_a_warning_counts_only_until_its_step_is_done():
    world = World().look()
    world.facts["warnings"] = {"uid-of-demo-prepare-1": (Symptom("FailedCreate", "exceeded quota: small"),)}
    assert world.look().status.reason == "QuotaExceeded"
    world.pods["demo-prepare-1"] = waiting("ContainerCreating")
    assert world.look().status.reason == "Starting"


def test_a_flood_of_events_is_not_kept():
    noted = warning_events.WarningEvents()
    subjects = [
        {"metadata": {"namespace": "a", "uid": str(number)}} for number in range(warning_events.MAX_OBJECTS + 9)
    ]
    for subject in subjects:
        about = {"kind": "Job", "name": "demo-sft-1", **subject["metadata"]}
        metadata = {"namespace": "a", "uid": "event", "creationTimestamp": "2026"}
        noted.note({"metadata": metadata, "involvedObject": about, "reason": "FailedCreate", "message": "x" * 9999})
    kept = noted.about(subjects)
    assert len(kept) == warning_events.MAX_OBJECTS
    assert {len(symptom.message) for (symptom,) in kept.values()} == {warning_events.MAX_MESSAGE_LENGTH}


def test_time_in_a_queue_does_not_count_against_the_start():
    world = World(**QUEUED).look().end("prepare").wait(9000)
    assert (world.status.reason, world.entry("sft").state) == ("Queued", "Queued")
    assert set_suspended(world, False).look().wait(59).entry("sft").state == "Starting"
    assert world.wait(1).status.reason == "StartTimeout"


@pytest.mark.parametrize("seen_in_between", [True, False])
def test_preemption_is_free_and_keeps_the_job(seen_in_between):
    world = set_suspended(World(**QUEUED).look().end("prepare"), False).run("sft").wait(500)
    stopped = report("Interrupted", world.entry("sft").key, steps=7)
    world.pods["demo-sft-1"] = [ended(0, 143, stopped, delete_by=500), ended(1, 1, delete_by=500)]
    if seen_in_between:
        assert set_suspended(world, True).look().reasons() == ["Preempted", "Queued"]
    world.seconds += 500
    set_suspended(world, False).look()
    entry = world.entry("sft")
    assert (entry.state, entry.attempts, entry.crashes, entry.checkpoint_step) == ("Starting", 1, 0, 7)
    assert world.run("sft").status.phase == "sft"


def readmitted_after(outcome):
    """Returns a job that was preempted and runs again. Node 0 of the preempted pods reported `outcome`."""
    world = set_suspended(World(**QUEUED).look().end("prepare"), False).run("sft").wait(500)
    last_word = report(outcome, world.entry("sft").key)
    preempted = [ended(0, int(outcome != "Succeeded"), last_word, delete_by=500), ended(1, 1, delete_by=500)]
    for item in preempted:
        item["metadata"]["uid"] += "-preempted"
    world.pods["preempted"] = preempted
    world.seconds = 1000
    return set_suspended(world, False).run("sft")


@pytest.mark.parametrize(("outcome", "state"), [("Succeeded", "Succeeded"), ("InvalidData", "Failed")])
def test_an_end_that_no_retry_would_change_stands_in_spite_of_a_preemption(outcome, state):
    assert readmitted_after(outcome).entry("sft").state == state


@pytest.mark.parametrize(("outcome", "state"), [("Succeeded", "Succeeded"), ("InvalidData", "Failed")])
def test_a_gang_that_was_once_preempted_gets_to_end_and_keeps_its_logs(outcome, state):
    world = readmitted_after("Interrupted")
    code, last_word = int(outcome != "Succeeded"), report(outcome, world.entry("sft").key)
    world.pods["demo-sft-1"][0] = ended(0, code, last_word, after=1000)
    assert (world.look().entry("sft").state, world.plan.delete_jobs) == ("Running", [])

    world.pods["demo-sft-1"][1] = ended(1, code, after=1000)
    conditions = world.jobs["demo-sft-1"]["status"]["conditions"]
    conditions.append({"type": "Failed" if code else "Complete", "status": "True"})
    assert (world.look().entry("sft").state, world.plan.delete_jobs) == (state, [])


def test_kueue_labels_go_on_the_job_and_a_phases_queue_wins():
    labels = {"kueue.x-k8s.io/queue-name": "cpu", "kueue.x-k8s.io/priority-class": "low", "argocd/instance": "x"}
    made = render_objects(
        job(ppo={"compute": {"queue": "gpu"}}).model_copy(update={"labels": labels}), OperatorSettings()
    )
    queues = [item["metadata"]["labels"]["kueue.x-k8s.io/queue-name"] for item in made[1:]]
    assert queues == ["cpu", "cpu", "cpu", "gpu", "gpu"]
    assert set(labels) & set(made[-1]["metadata"]["labels"]) == set(labels) - {"argocd/instance"}
    assert not set(labels) & set(made[-1]["spec"]["template"]["metadata"]["labels"])


def test_rdma_devices_and_autoscaler_annotations_reach_training_pods():
    movable = {"metadata": {"annotations": {"karpenter.sh/do-not-disrupt": "false"}}}
    compute = {"gpusPerNode": 8, "resources": {"limits": {"rdma/ib": 1}}, "podTemplate": movable}
    _, prepare, sft, *_ = [
        item["spec"].get("template") for item in render_objects(job(compute=compute), OperatorSettings())
    ]
    assert prepare["spec"]["containers"][0]["resources"]["limits"] == {}
    assert {name: int(n) for name, n in sft["spec"]["containers"][0]["resources"]["limits"].items()} == {
        "rdma/ib": 1,
        "nvidia.com/gpu": 8,
    }
    assert sft["metadata"]["annotations"]["cluster-autoscaler.kubernetes.io/safe-to-evict"] == "false"
    assert sft["metadata"]["annotations"]["karpenter.sh/do-not-disrupt"] == "false"


@pytest.mark.parametrize(
    ("storage", "text"),
    [
        ({"size": "1024Mi", "storageClassName": "nfs"}, "Starting prepare"),
        ({"size": "1.5Gi"}, "spec.storage.size: the claim demo-runs exists already"),
        ({"size": "1Gi", "storageClassName": "ssd"}, "of the class nfs"),
        ({"size": "1Gi", "accessMode": "ReadWriteOnce"}, "and is ReadWriteMany"),
    ],
)
def test_what_an_existing_claim_cannot_give_is_not_ignored(storage, text):
    world = World(storage=storage)
    world.facts["claim"] = Claim(("ReadWriteMany",), "1Gi", "nfs")
    assert text in world.look().status.message


def test_defaults_fill_gaps_and_stay_as_they_were():
    world = World(compute={"nodes": 2})
    world.settings = OperatorSettings(job_defaults={"compute": {"nodePool": "gpu", "nodes": 4}})
    world.look()
    world.settings = OperatorSettings(job_defaults={"compute": {"nodePool": "other"}}, trainer_image="newer")
    world.end("prepare")
    assert (world.new_pod()["spec"]["nodeSelector"], world.new_request()["nodes"]) == ({"pool": "gpu"}, 2)
    assert world.new_pod()["spec"]["containers"][0]["image"] != "newer"
    assert world.stored["spec"]["compute"] == {"nodes": 2}


@pytest.mark.parametrize(
    ("defaults", "text"),
    [
        ({"ppo": {}}, r"jobDefaults\.ppo cannot be set"),
        ({"export": {"path": "models"}}, r"jobDefaults\.export\.path cannot be set"),
        ({"compute": {"nodePol": "a"}}, "Did you mean nodePool"),
        ({"env": [{"name": "HF_TOKEN", "value": "hf_0123456789"}]}, "take HF_TOKEN from a Secret"),
    ],
)
def test_bad_defaults_are_refused(defaults, text):
    with pytest.raises(ValueError, match=text):
        OperatorSettings(job_defaults=defaults)


def test_mending_the_charts_image_frees_a_job_that_never_ran():
    world = World().look()
    world.pods["demo-prepare-1"] = waiting("ErrImagePull")
    assert world.look().look().created[-1] == "demo-prepare-1"
    world.settings = OperatorSettings(trainer_image="mended")
    world.look().pods.clear()
    assert world.look().new_pod()["spec"]["containers"][0]["image"] == "mended"


def test_a_written_out_credential_stays_out_of_status_and_events():
    world = in_sft(env=[{"name": "HF_TOKEN", "value": "hf_0123456789"}], maxRestarts=0)
    world.end("sft", "Crashed", message="hf_0123456789 was refused by https://me:hunter2@example.com/x")
    told = world.status.model_dump_json() + repr(world.plan.events)
    assert "[redacted] was refused by https://[redacted]@example.com/x" in told
    assert "hf_0" not in told
    assert "hunter2" not in told


def test_a_credential_in_a_misshapen_pod_template_is_not_quoted():
    container = {"name": "trainer", "env": {"HF_TOKEN": "hf_0123456789"}}
    status = World(compute={"podTemplate": {"spec": {"containers": [container]}}}).look().status
    assert status.message == "spec.compute.podTemplate.spec.containers[0].env: must be a list of mappings"


def test_ordinary_defaults_are_accepted_and_give_way_to_the_job():
    world = World(compute={"offload": ["optimizer"]})
    world.stored["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": "mine"}
    switch = {"name": "HF_HUB_DISABLE_IMPLICIT_TOKEN", "value": "1"}
    world.settings = OperatorSettings(job_defaults={"compute": {"offload": [], "queue": "default"}, "env": [switch]})
    assert "sft waits in the queue mine" in world.look().end("prepare").status.message


@pytest.mark.parametrize(("label", "queue"), [(None, "cpu"), ("mine", "mine")])
def test_the_export_pod_takes_its_defaults(label, queue):
    world = World(phases=["sft"], export={"path": "models"})
    world.stored["metadata"]["labels"] = {"kueue.x-k8s.io/queue-name": label} if label else {}
    world.settings = OperatorSettings(job_defaults={"export": {"compute": {"queue": "cpu"}}})
    assert f"export waits in the queue {queue}" in world.look().end("prepare").end("sft").status.message


def test_defaults_for_export_do_not_reach_a_job_without_one():
    world = World(phases=["sft"])
    world.settings = OperatorSettings(job_defaults={"export": {"compute": {"queue": "cpu"}}})
    assert "export" not in world.look().new_request()["spec"]
    assert world.end("prepare").end("sft").status.phase == "Succeeded"


def test_a_phases_mappings_merge_over_the_jobs_unless_empty():
    whole = {"resources": {"limits": {"rdma/ib": 1, "cpu": 1}}, "podTemplate": {"spec": {"priorityClassName": "low"}}}
    part = {"resources": {"limits": {"cpu": 2}}, "podTemplate": {"spec": {"schedulerName": "other"}}}
    spec = job(compute=whole, ppo={"compute": part}, sft={"compute": {"resources": {}, "podTemplate": {}}}).spec
    assert {name: int(n) for name, n in spec.compute_for("ppo").resources.limits.items()} == {"rdma/ib": 1, "cpu": 2}
    assert spec.compute_for("ppo").pod_template == {"spec": {"priorityClassName": "low", "schedulerName": "other"}}
    assert (spec.compute_for("sft").resources.limits, spec.compute_for("sft").pod_template) == ({}, {})


def test_the_copying_pod_is_the_user_that_the_defaults_make_the_trainer():
    world = World(compute={"nodes": 2})
    template = {"spec": {"securityContext": {"runAsUser": 5000}}}
    world.settings = OperatorSettings(job_defaults={"compute": {"podTemplate": template}})
    stored = StoredJob(world.stored["metadata"], world.stored["spec"], world.look().status)
    users = [made["spec"]["securityContext"]["runAsUser"] for made in (world.new_pod(), build_pod(stored, None))]
    assert users == [5000, 5000]


def test_a_new_claim_of_the_same_name_restarts_a_job_but_does_not_wake_a_finished_one():
    old, new = (Claim(("ReadWriteMany",), uid=uid) for uid in ("old", "new"))
    running, done = World(), World()
    for world in (running, done):
        world.facts["claim"] = old
        world.look().end("prepare").end("sft")
    before = done.end("reward").end("ppo").status
    running.facts["claim"] = done.facts["claim"] = new
    assert running.look().states() == ["Starting", "Pending", "Pending", "Pending"]
    assert done.look().status == before
    assert done.edit(ppo={"maxSteps": 9}).states() == running.states()


def test_a_policys_refusal_is_looked_at_again_and_spares_a_finished_job():
    new, done = World(), finished()
    new.facts["refusal"] = done.facts["refusal"] = "denied"
    assert (new.look().status.reason, new.plan.look_again_at) == ("InvalidSpec", at(60))
    assert done.edit(ttlSecondsAfterFinished=600).status.phase == "Succeeded"


def test_kills_for_memory_between_checkpoints_do_not_add_up():
    world = in_sft(maxRestarts=1)
    for step in (10, 20, 30):
        name, left = world.job_name("sft"), report("Crashed", world.entry("sft").key, steps=step)
        world.pods[name] = [ended(0, 137, left, why="OOMKilled", job_name=name, after=world.seconds)]
        entry = world.wait(100).entry("sft")
        assert (entry.outcome, entry.crashes, entry.checkpoint_step) == ("OutOfMemory", 1, step)
        world.wait(10).run("sft")
