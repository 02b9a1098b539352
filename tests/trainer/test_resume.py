"""A resumed run equals an undisturbed one: exactly on the same shape, and to rounding on another."""

import contextlib
import itertools
import re
import signal

import psutil
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import harness
import naive
import resuming
from resuming import PHASES, Killed, Tripwire, assert_identical, every_option, stop_after
from rlhf_api.outcomes import Outcome

ADAPTERS = {"lora": {"rank": 2}}
SHARED_WITH_ADAPTERS = {"sft": ADAPTERS, "reward": ADAPTERS, "ppo": {**ADAPTERS, "critic": {"shared": True}}}


def steps_taken(log, phase):
    return [int(step) for step in re.findall(rf"INFO: {phase} step ([1-9]\d*)/", log, re.MULTILINE)]


@pytest.mark.parametrize("kill", [False, True], ids=["asked to stop", "killed"])
def test_stopped_again_and_again_at_any_point(base, capsys, kill):
    spec = every_option(base, steps=5) | {"checkpoint": {"everySteps": 2} if kill else {}}
    expected, run = harness.train(base, "undisturbed", **spec), harness.prepare(base, **spec)
    capsys.readouterr()
    for phase in PHASES:
        # Each attempt gets a little further, so stops fall in rollouts, updates and evaluations alike.
        stride = {"sft": 3, "reward": 1, "ppo": 9}[phase] * (2 if kill else 1)
        for attempts in itertools.count(1):
            with contextlib.suppress(Killed):
                harness.run_phase(run.request(phase), Tripwire(attempts * stride + 2, kill))
            if run.result(phase):
                break
        assert attempts > 3
        assert_identical(run, expected, phase)
        assert kill or steps_taken(capsys.readouterr().out, phase) == [1, 2, 3, 4, 5]
        board = EventAccumulator(str(run.folder(phase).tensorboard)).Reload()
        assert [event.step for event in board.Scalars(f"{phase}/learning_rate")] == [1, 2, 3, 4, 5]


@pytest.mark.parametrize(
    "changes",
    [
        pytest.param({"compute": {"precision": "bf16", "zeroStage": 0}}, id="bf16 ZeRO-0"),
        pytest.param({"compute": {"precision": "bf16", "zeroStage": 1, "offload": ["optimizer"]}}, id="offloaded"),
        pytest.param({"compute": {"precision": "bf16", "zeroStage": 3}, **SHARED_WITH_ADAPTERS}, id="ZeRO-3 LoRA"),
        pytest.param({"compute": {"precision": "fp16", "gpusPerNode": 1}}, id="fp16"),
    ],
)
@pytest.mark.usefixtures("fp16_anywhere")
def test_exact_in_16_bits(base, changes):
    spec = harness.merged(every_option(base, steps=4), changes)
    expected, run = harness.train(base, "undisturbed", **spec), harness.prepare(base, **spec)
    for phase in PHASES:
        assert stop_after(run, phase, 2).steps == 2
        harness.run_phase(run.request(phase))
        assert_identical(run, expected, phase)
    if changes["compute"]["precision"] == "fp16":
        assert any(step["skipped_fraction"] for step in run.metrics("ppo")[:2]), "the loss scale should have moved"


def test_a_bf16_checkpoint_from_zero_2_resumes_without_zero(base):
    spec = {"phases": ["sft"], "sft": {"maxSteps": 4, "learningRate": 3e-3}}
    sharded = {"precision": "bf16", "zeroStage": 2}
    expected = harness.train(base, "undisturbed", **spec, compute=sharded)
    stop_after(harness.prepare(base, **spec, compute=sharded), "sft", 2)
    run = harness.prepare(base, **spec, compute={"precision": "bf16"})
    assert run.folder("sft").checkpoint_steps() == [2]
    torch.testing.assert_close(run.train().weights("sft"), expected.weights("sft"), atol=3e-4, rtol=1e-2)


@pytest.mark.parametrize("advantage", ["grpo", "rloo"])
def test_dpo_and_the_methods_without_a_critic_resume_exactly(base, advantage):
    spec = every_option(base, steps=4)
    ppo = {"advantage": advantage, "critic": None, "lossAverage": "constant", "rewards": spec["ppo"]["rewards"][1:]}
    spec = harness.merged(spec, {"phases": ["dpo", "ppo"], "dpo": spec["sft"], "ppo": ppo})
    del spec["dpo"]["trainOnPrompt"]
    expected, run = harness.train(base, "undisturbed", **spec), harness.prepare(base, **spec)
    for phase in ("dpo", "ppo"):
        # DPO's stops fall in its evaluations, in the passes of its reference, and between steps.
        for attempts in itertools.count(1):
            if (
                harness.run_phase(run.request(phase), Tripwire(attempts * (3 if phase == "dpo" else 11))).outcome
                == Outcome.SUCCEEDED
            ):
                break
        assert attempts > 3
        assert_identical(run, expected, phase)


def test_dpo_resumes_on_another_shape_with_its_reference(base):
    spec = {"phases": ["dpo"], "dpo": {"maxSteps": 4, "batchSize": 7, "learningRate": 3e-4}}
    expected, run = harness.train(base, "undisturbed", **spec), harness.prepare(base, **spec, compute={"zeroStage": 3})
    harness.train_on_ranks([run], ranks=2, stop_after=2)
    assert run.folder("dpo").checkpoint_steps() == [2]
    for ours, theirs in zip(run.train().learnt("dpo"), expected.learnt("dpo"), strict=True):
        assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-4)


def test_the_best_model_survives_a_resume(base):
    (base / "fading.py").write_text("def score(completion_ids, **_): return [-ids.count(4) for ids in completion_ids]")
    ppo = {"maxSteps": 40, "learningRate": 4e-3, "guards": {"maxKl": 2}, "kl": {"coefficient": 0.001}}
    spec = {"phases": ["ppo"], "ppo": {**ppo, "rewards": [{"name": "f", "function": "fading.py:score"}]}}
    expected, run = harness.train(base, "undisturbed", **spec), harness.prepare(base, **spec)
    assert expected.result("ppo").outcome == Outcome.DIVERGED
    stop_after(run, "ppo", expected.result("ppo").steps - 1)
    assert run.train().result("ppo").message == expected.result("ppo").message.replace("/undisturbed/", "/job/")
    assert "from after step" in run.result("ppo").message
    torch.testing.assert_close(run.weights("ppo"), expected.weights("ppo"), atol=0, rtol=0)


def test_two_ranks_through_real_signals(base):
    steps = {"sft": 90, "reward": 90, "ppo": 20}
    spec = harness.merged(every_option(base, 1), {p: {"maxSteps": n, "evalEverySteps": 9} for p, n in steps.items()})
    spec |= {"checkpoint": {"everySteps": 4}}
    expected, run = harness.prepare(base, "undisturbed", **spec), harness.prepare(base, **spec)
    harness.train_on_ranks([expected], ranks=2)
    for phase in PHASES:
        if phase == "ppo":
            harness.train_on_ranks([run], ranks=2, phases=[PHASES[:2]])
        first = run.launch(phase, processes=2).reach(2)
        # To the launcher as Kubernetes does, and to one rank alone.
        (first.ranks()[1] if phase == "reward" else first.process).send_signal(signal.SIGTERM)
        report = first.finish()
        assert (report.outcome, report.steps) == (Outcome.INTERRUPTED, run.folder(phase).checkpoint_steps()[0])

        second = run.launch(phase, processes=2).reach(report.steps + 2)
        ranks = second.ranks()
        if phase == "sft":
            second.process.kill()
            second.process.wait()
        else:
            ranks[phase == "reward"].kill()
            assert second.finish().outcome == Outcome.CRASHED
        assert not psutil.wait_procs(ranks, timeout=30)[1]
        taken = steps_taken(first.log + second.log, phase)
        assert taken == list(range(1, len(taken) + 1))
    harness.train_on_ranks([run], ranks=2)
    for phase in PHASES:
        assert_identical(run, expected, phase)


HIERARCHICAL = {"zero_optimization": {"zero_hpz_partition_size": 2, "stage3_param_persistence_threshold": 0}}
RESHAPES = {
    "one": (1, {}),
    "three": (3, {}),
    "sharded": (2, {"zeroStage": 3}),
    "hierarchical": (2, {"zeroStage": 3, "deepspeed": HIERARCHICAL}),
    "whole": (1, {"zeroStage": 0}),
}


def test_resuming_on_another_shape(base):
    spec = every_option(base, steps=4, noise=0)
    expected, stopped = harness.train(base, "undisturbed", **spec), harness.prepare(base, "stopped", **spec)
    # PPO starts from the undisturbed run's models, so that each phase is compared on its own.
    builds_on = harness.prepare(base, "stopped-ppo", **spec)
    resuming.copy_phases(expected, builds_on, PHASES[:2])
    harness.train_on_ranks([stopped, builds_on], ranks=2, stop_after=2, phases=[PHASES[:2], PHASES[2:]])

    runs = {}
    for name, (_, compute) in RESHAPES.items():
        runs[name] = [harness.prepare(base, f"{name}-{part}", **spec, compute=compute) for part in ("early", "ppo")]
        resuming.copy_phases(stopped, runs[name][0], PHASES[:2])
        resuming.copy_phases(builds_on, runs[name][1], PHASES)
        assert runs[name][1].folder("ppo").checkpoint_steps() == [2]
    for name, (ranks, _) in RESHAPES.items():
        if ranks > 1:
            harness.train_on_ranks(runs[name], ranks, phases=[PHASES[:2], PHASES[2:]])
        for phase, run in zip(PHASES, (runs[name][0], *runs[name]), strict=True):
            run.result(phase) or harness.run_phase(run.request(phase))
            # Its times show that the first steps were not taken again.
            assert run.metrics(phase)[:2] == (builds_on if phase == "ppo" else stopped).metrics(phase)
            for ours, theirs in zip(run.learnt(phase), expected.learnt(phase), strict=True):
                assert ours == pytest.approx(theirs, abs=1e-4, rel=1e-4), (name, phase)
        averages = (naive.load_language_model(item.folder("ppo").ema_model) for item in (run, expected))
        assert naive.output_gap(*averages) < 1e-4
