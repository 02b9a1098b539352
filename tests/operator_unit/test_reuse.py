from dataclasses import replace
from pathlib import Path

import pytest

from objects import DIGESTS
from rlhf_api.manifest import load_job
from rlhf_api.pipeline import phase_keys, prepare_key
from rlhf_operator.observe.observed import read_resource
from rlhf_operator.plan.reuse import goes_first
from world import World, finished, in_sft

SWEEP = Path(__file__).resolve().parents[2] / "examples" / "sweep"


def following(source, name="base"):
    """A job that has just finished prepare."""
    world = World(reuseFrom=name, compute={"nodes": 2, "gpusPerNode": 8, "nodePool": "gpu"}).look()
    if source:
        world.facts["sources"] = (replace(read_resource(source.stored, source.settings), name=name),)
    return world.end("prepare")


def decision(world):
    if not world.plan.create:
        assert world.status.message.startswith("Waiting for ")
        assert world.plan.look_again_at
        return "wait"
    return "take" if world.new_request()["reuseOnly"] else "train"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        pytest.param(lambda: None, "train", id="missing"),
        pytest.param(World, "wait", id="not yet seen by the operator"),
        pytest.param(lambda: World().look(), "wait", id="without its keys"),
        pytest.param(in_sft, "wait", id="training the same key"),
        pytest.param(lambda: in_sft().end("sft", "Crashed"), "wait", id="about to restart"),
        pytest.param(lambda: in_sft().edit(suspend=True), "wait", id="suspended"),
        pytest.param(lambda: in_sft(sft={"epochs": 2}), "train", id="training another key"),
        pytest.param(lambda: World(phases=["reward"]).look(), "train", id="without the phase"),
        pytest.param(lambda: in_sft(storage={"claimName": "other"}), "train", id="on another volume"),
        pytest.param(lambda: World(modle="m").look(), "train", id="invalid"),
        pytest.param(lambda: World().look().end("prepare", "InvalidData"), "train", id="failed in prepare"),
        pytest.param(lambda: in_sft().end("sft", "Diverged"), "train", id="failed in the phase"),
        pytest.param(lambda: in_sft().end("sft"), "take", id="finished"),
        pytest.param(lambda: in_sft().end("sft").end("reward", "Diverged"), "take", id="failed later"),
        pytest.param(lambda: finished().edit(sft={"epochs": 2}), "take", id="finished, then edited"),
    ],
)
def test_what_a_job_does_about_sft_when_its_source_is(source, expected):
    assert decision(following(source())) == expected


@pytest.mark.parametrize(
    ("source", "name", "expected"),
    [
        pytest.param(lambda: World(reuseFrom="demo").look(), "base", "wait", id="the other is first by name"),
        pytest.param(lambda: World(reuseFrom="demo").look(), "echo", "train", id="this one is"),
        pytest.param(lambda: in_sft(reuseFrom="demo"), "echo", "wait", id="but the other has begun"),
    ],
)
def test_two_jobs_that_name_each_other(source, name, expected):
    assert decision(following(source(), name)) == expected


@pytest.mark.parametrize(
    ("name", "named", "first"),
    [
        ("a", ["b", "c", "a"], True),
        ("b", ["c", "a", "b"], False),
        ("a", ["b", "c", "b"], False),
        ("a", ["b", None], False),
    ],
)
def test_only_one_job_of_a_circle_goes_first(name, named, first):
    assert goes_first(name, named) == first


def test_a_result_is_taken_by_one_pod_without_gpus_and_trained_if_it_is_gone():
    world = following(finished())
    pod = world.new_pod()["spec"]
    assert (world.new_request()["nodes"], pod["containers"][0]["resources"]["limits"]) == (1, {})
    assert "nodeSelector" not in pod

    assert (decision(world.end("sft", "InvalidSpec")), world.new_request()["nodes"]) == ("train", 2)
    assert decision(world.end("sft", "Interrupted")) == "train"
    assert world.end("sft", "InvalidSpec").status.phase == "Failed"


def test_reverting_an_edit_needs_no_gpu_unless_the_volume_has_changed():
    world = finished().edit(ppo={"learningRate": 0.1})
    assert decision(world) == "train"
    assert decision(world.end("ppo").edit(ppo={})) == "take"
    assert decision(world.end("ppo").edit(storage={"claimName": "other"}).end("prepare")) == "train"


def test_the_example_sweep_trains_sft_and_the_reward_model_once():
    first, *others = jobs = [load_job(file) for file in sorted(SWEEP.glob("*.yaml"))]
    assert [job.spec.reuse_from for job in others] == [first.name] * 5
    keys = [{"prepare": prepare_key(job.spec), **phase_keys(job.spec, DIGESTS)} for job in jobs]
    distinct = {phase: len({each[phase] for each in keys}) for phase in keys[0]}
    assert distinct == {"prepare": 1, "sft": 1, "reward": 1, "ppo": 6}
