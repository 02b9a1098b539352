"""Real rollout workers under the launcher, against the same job sampled on the learner's own rank."""

import os
import re
import signal
import time
from contextlib import nullcontext, suppress

import psutil
import pytest
import torch

import harness
from rlhf_api.fork_server import FORK_SERVER_VARIABLE, fork_server
from rlhf_api.outcomes import Outcome
from rlhf_trainer.workers.local_workers import keeping_workers

slow = pytest.mark.slow
STEPS = 6
# In a worker, the reward first runs the file at-step-N, if there is one. In that file, `once()` removes it.
REWARD = """import os, pathlib, random, signal, time
HERE = pathlib.Path({here!r})
def score(completion_ids, step, **_):
    if "RANK" not in os.environ and (file := HERE / f"at-step-{{step[0]}}").exists():
        try:
            exec(file.read_text(), globals() | {{"once": file.unlink}})
        except FileNotFoundError:
            pass
    return [{expression} for ids in completion_ids]
"""
GRADED, RARE, NOISY = "sum(ids) % 7 - 2.5", "float(sum(ids) % 5 == 0)", "sum(ids) % 7 + random.random()"
KILL_THE_WORKER = """
if not (HERE / 'killed').exists():
    (HERE / 'killed').touch(); os.kill(os.getppid(), signal.SIGKILL); time.sleep(600)
while not (HERE / 'given-up').exists(): time.sleep(0.05)
"""
HOLD = "(HERE / 'held').write_text(str(os.getppid()))\nwhile (HERE / 'hold').exists(): time.sleep(0.05)"
VARIANTS = {
    "lora": {"lora": {"rank": 2}},
    "dynamic": {"dynamicSampling": {"maxRounds": 3}, "reward": RARE},
    "random": {"reward": NOISY},
    "critic": {"advantage": "gae", "samplesPerPrompt": 1, "temperatureDecay": {"factor": 0.9}, "lag": 2},
    "on-policy": {"lag": 0},
}
# What only one of two such runs measures, or measures on other tokens.
UNCOMPARED = ("workers", "worker_idle_fraction", "sampler_gap")


@pytest.fixture(scope="module", autouse=True)
def _forking():
    """Under xdist there is a server already."""
    is_running = FORK_SERVER_VARIABLE in os.environ
    with (
        nullcontext({}) if is_running else fork_server(os.environ | harness.LAUNCH_VARIABLES) as variables,
        pytest.MonkeyPatch.context() as patch,
    ):
        for name, value in variables.items():
            patch.setenv(name, value)
        yield


def job(base, name, workers, lag=1, reward=GRADED, spec=None, **changes):
    (base / "reward.py").write_text(REWARD.format(here=str(base), expression=reward))
    ppo = {"advantage": "rloo", "samplesPerPrompt": 2, "batchSize": 12, "maxSteps": STEPS, "evalEverySteps": 5}
    ppo |= {"learningRate": 3e-4, "logRollouts": 12, "rewards": [{"name": "graded", "function": "reward.py:score"}]}
    ppo |= {"rollout": {"lag": lag, "workers": workers}}
    return harness.prepare(base, name, ppo=ppo | changes, **{"phases": ["ppo"], **(spec or {})})


def finished(launch, outcome=Outcome.SUCCEEDED):
    report = launch.finish()
    assert report.outcome == outcome, launch.log
    assert_no_worker_is_left(launch)
    return report


def workers_of(launch):
    return [int(process) for process in re.findall(r"Starting to sample for \w+ as process (\d+)", launch.log)]


def assert_no_worker_is_left(launch):
    """Each worker leads a session, which also holds whatever its rewards have started."""

    def is_left(process):
        with suppress(psutil.NoSuchProcess, ProcessLookupError):
            return os.getsid(process.pid) in sessions and process.status() != psutil.STATUS_ZOMBIE

    sessions = workers_of(launch)
    wait_until(lambda: not any(map(is_left, psutil.process_iter())), launch)


def wait_until(condition, launch):
    deadline = time.monotonic() + 240
    while not condition():
        assert time.monotonic() < deadline, launch.log
        time.sleep(0.05)


def held_at(step, run, kills_a_worker=False, **changes):
    """Returns a launch whose learner has made the steps before `step`, and waits for a reward that is held up."""
    base = run.prepared.base_folder
    (base / f"at-step-{step}").write_text(HOLD)
    (base / "hold").touch()
    if kills_a_worker:
        (base / "at-step-1").write_text(KILL_THE_WORKER)
    launch = run.launch("ppo", **changes)
    if kills_a_worker:
        # Until it is given up, the dead worker is dealt pieces, whose rewards could then queue behind the held one.
        wait_until(lambda: "has stopped answering" in launch.log, launch)
        (base / "given-up").touch()
    launch.reach(step - 1)
    wait_until(lambda: (base / "held").exists() or launch.process.poll() is not None, launch)
    assert launch.process.poll() is None, launch.log
    return launch


def assert_same(found, expected):
    episodes = [harness.read_lines(run.folder("ppo").rollouts) for run in (found, expected)]
    assert len(episodes[1]) == 12 * STEPS
    for name in ("step", "group", "messages", "rewards"):
        assert [episode[name] for episode in episodes[0]] == [episode[name] for episode in episodes[1]]
    assert found.samples("ppo") == expected.samples("ppo") != []
    for ours, theirs in zip(found.learnt("ppo"), expected.learnt("ppo"), strict=True):
        compared = {name: value for name, value in theirs.items() if name not in UNCOMPARED}
        assert {name: ours[name] for name in compared} == pytest.approx(compared, abs=1e-4, rel=1e-3)
        assert ours.get("sampler_gap", 0) < 1e-4
    torch.testing.assert_close(found.weights("ppo"), expected.weights("ppo"), atol=1e-4, rtol=0)
    assert not found.folder("ppo").published.exists()


@pytest.mark.parametrize(
    "settings", [pytest.param({}, id="full"), *(pytest.param(v, id=name, marks=slow) for name, v in VARIANTS.items())]
)
def test_a_run_is_the_same_with_a_killed_worker_a_stop_and_another_number_of_workers(base, settings):
    expected = job(base, "on-the-rank", 0, **settings).train()
    first = held_at(4, job(base, "job", 1, **settings), kills_a_worker=True)
    first.process.terminate()
    assert finished(first, Outcome.INTERRUPTED).steps == 3
    assert (len(workers_of(first)), first.log.count("Starting ppo as process")) == (2, 1)

    (base / "hold").unlink()
    run = job(base, "job", 3, **settings)
    finished(second := run.launch("ppo"))
    assert len(workers_of(second)) == 3
    assert_same(run, expected)


@slow
@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("settings", [{}, VARIANTS["lora"]], ids=["full", "lora"])
def test_an_undisturbed_run_and_its_evaluation_are_the_same(base, workers, settings):
    spec = {"phases": ["ppo", "evaluate"], "evaluate": {"samples": 2}}
    expected = job(base, "on-the-rank", 0, spec=spec, **settings).train()
    run = job(base, "job", workers, spec=spec, **settings)
    for phase in spec["phases"]:
        finished(launch := run.launch(phase))
        assert len(workers_of(launch)) == workers
    assert_same(run, expected)
    assert run.samples("evaluate") == expected.samples("evaluate") != []


@slow
@pytest.mark.parametrize("settings", [{}, VARIANTS["lora"] | VARIANTS["dynamic"]], ids=["full", "lora and dynamic"])
def test_two_ranks_under_zero_3_learn_the_same_and_can_go_on_without_workers(base, settings):
    expected = job(base, "on-the-rank", 0, **settings).train()
    spec = {"compute": {"zeroStage": 3, "processesPerNode": 2}}
    first = held_at(4, job(base, "job", 2, spec=spec, **settings))
    assert len(first.ranks()) == 2
    first.process.terminate()
    finished(first, Outcome.INTERRUPTED)
    run = job(base, "job", 0, spec=spec, **settings)
    finished(run.launch("ppo"))
    assert_same(run, expected)


@slow
def test_a_reward_that_raises_ends_the_phase_at_its_step_with_its_words_and_no_secret(base):
    (base / "at-step-3").write_text("print('using', os.environ['A_TOKEN']); raise ValueError('no such answer')")
    launch = harness.Launch(job(base, "job", 2).request("ppo"), {"A_TOKEN": "open-sesame"})
    report = finished(launch, Outcome.INVALID_DATA)
    assert "The reward graded raised ValueError: no such answer" in report.message
    assert "using [redacted]" in launch.log and "sesame" not in launch.log
    assert job(base, "job", 2).folder("ppo").checkpoint_steps()[0] == 2


@slow
@pytest.mark.parametrize(
    ("fault", "words"),
    [
        ("once(); os.kill(os.getpid(), signal.SIGSEGV)", "its rewards has ended by SIGSEGV"),
        ("once(); os.kill(os.getppid(), signal.SIGTERM); time.sleep(600)", "left: it was asked to stop"),
    ],
    ids=["a reward crashes", "SIGTERM"],
)
def test_a_worker_says_why_it_leaves_and_is_replaced(base, fault, words):
    expected, run = job(base, "on-the-rank", 0).train(), job(base, "job", 1)
    (base / "at-step-3").write_text(fault)
    finished(launch := run.launch("ppo"))
    assert words in launch.log and len(workers_of(launch)) == 2
    assert_same(run, expected)


@slow
def test_workers_and_their_children_end_when_the_launcher_is_killed(base):
    (base / "at-step-1").write_text("once(); os.system('sleep 600 &')")
    launch = held_at(3, job(base, "job", 2))
    assert len(workers_of(launch)) == 2
    launch.process.kill()
    launch.process.wait()
    assert_no_worker_is_left(launch)


@slow
def test_a_worker_outlives_its_learner_as_on_a_cluster(base):
    expected, run = job(base, "on-the-rank", 0).train(), job(base, "job", 1)
    (file := base / "request.json").write_text(run.request("ppo").model_dump_json())
    with keeping_workers(file, os.environ | harness.LAUNCH_VARIABLES, [[]]):
        first = held_at(4, run, namespace="ml")
        worker = psutil.Process(int((base / "held").read_text()))
        first.ranks()[0].send_signal(signal.SIGKILL)
        finished(first, Outcome.CRASHED)
        (base / "hold").unlink()
        finished(second := run.launch("ppo", namespace="ml"))
        assert worker.is_running() and not workers_of(first) + workers_of(second)
    assert_same(run, expected)
