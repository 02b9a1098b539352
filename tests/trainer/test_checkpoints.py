"""Pruning, damage, fencing and full disks."""

import os
import shutil
import subprocess

import pytest

import harness
from resuming import Killed, Tripwire, assert_identical, stop_after
from rlhf_api.outcomes import Interrupted, InvalidData, InvalidSpec, Outcome
from rlhf_trainer.checkpoints import files
from rlhf_trainer.storage.fence import Fence
from rlhf_trainer.telemetry.recorder import Telemetry
from rlhf_trainer.worker import report_failure

SPEC = {"phases": ["sft"], "sft": {"maxSteps": 8}, "checkpoint": {"everySteps": 2}}


@pytest.fixture(scope="module")
def undisturbed(shared_base):
    return harness.train(shared_base, **SPEC)


@pytest.fixture
def stopped(base):
    """A run with checkpoints of steps 4 and 5."""
    run = harness.prepare(base, **SPEC)
    stop_after(run, "sft", 5)
    return run


@pytest.mark.parametrize(
    ("checkpoint", "kept"),
    [
        ({}, [7]),
        ({"everySteps": 2}, [7, 6]),
        ({"everySteps": 3, "keep": 5}, [7, 6, 3]),
        ({"everyMinutes": 1e-9, "keep": 3}, [7, 6, 5]),
    ],
)
def test_when_checkpoints_are_saved_and_pruned(base, checkpoint, kept):
    run = harness.prepare(base, **SPEC | {"checkpoint": checkpoint})
    assert stop_after(run, "sft", 7).outcome == Outcome.INTERRUPTED
    assert run.folder("sft").checkpoint_steps() == kept
    assert run.result("sft") is None


def test_lowering_keep_makes_room_before_the_next_save(base, stopped):
    frugal = harness.prepare(base, **SPEC | {"checkpoint": {"keep": 1}})
    assert harness.run_phase(frugal.request("sft"), Tripwire(3)).steps == 5
    assert frugal.folder("sft").checkpoint_steps() == [5]


def test_a_long_evaluation_is_not_waited_for(base):
    run = harness.prepare(base, phases=["reward"], data={"evalFraction": 0.5}, compute={"microBatchTokens": 1})
    heartbeat = Tripwire(10)
    assert harness.run_phase(run.request("reward"), heartbeat).outcome == Outcome.INTERRUPTED
    assert heartbeat.left == 0


def flip_a_bit(file):
    content = bytearray(file.read_bytes())
    content[len(content) // 2] ^= 1
    file.write_bytes(content)


DAMAGE = {
    "a flipped bit": lambda folder: flip_a_bit(folder / "rank-0.safetensors"),
    "a torn shard": lambda folder: os.truncate(folder / "rank-0.safetensors", 1000),
    "a missing shard": lambda folder: (folder / "rank-0.safetensors").unlink(),
    "altered state": lambda folder: flip_a_bit(folder / "state.json"),
    "no marker": lambda folder: (folder / "checkpoint.json").unlink(),
    "an empty marker": lambda folder: os.truncate(folder / "checkpoint.json", 0),
}


@pytest.mark.parametrize("damage", DAMAGE)
def test_a_damaged_checkpoint_gives_way_to_the_one_before(stopped, undisturbed, capsys, damage):
    DAMAGE[damage](stopped.folder("sft").checkpoint(5))
    stopped.train()
    assert "WARNING: The checkpoint of step 5 is damaged" in (log := capsys.readouterr().out)
    assert "Resuming after step 4." in log
    assert_identical(stopped, undisturbed, "sft")


def test_with_no_sound_checkpoint_the_phase_stops_and_touches_nothing(stopped):
    for step in (4, 5):
        flip_a_bit(stopped.folder("sft").checkpoint(step) / "rank-0.safetensors")
    with pytest.raises(
        InvalidData, match=r"No checkpoint in .* can be loaded \(step-5: .*step-4: .*delete that folder"
    ):
        stopped.train()
    assert stopped.folder("sft").checkpoint_steps() == [5, 4]
    assert len(stopped.metrics("sft")) == 5


def test_a_checkpoint_of_a_later_format_is_not_taken_for_damage(stopped):
    (stopped.folder("sft").checkpoint(5) / "checkpoint.json").write_text('{"format": 2}')
    with pytest.raises(InvalidSpec, match="format 2, from a newer release"):
        stopped.train()
    assert stopped.folder("sft").checkpoint_steps() == [5, 4]


def test_dying_while_saving_leaves_no_checkpoint_that_looks_whole(stopped, undisturbed, monkeypatch):
    def die(_file):
        raise Killed

    with monkeypatch.context() as patch, pytest.raises(Killed):
        patch.setattr(files, "sync", die)
        stopped.train()
    assert stopped.folder("sft").checkpoint_steps() == [5, 4]
    assert_identical(stopped.train(), undisturbed, "sft")


def listing(folder):
    return {path: (path.stat().st_mtime_ns, path.read_bytes()) for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("step", [3, 4, 8], ids=["mid-run", "before a checkpoint", "before the model is saved"])
def test_a_launch_that_was_cut_off_cannot_touch_what_its_successor_did(base, undisturbed, monkeypatch, step):
    run, record, finished = harness.prepare(base, **SPEC), Telemetry.record, {}

    def record_then_be_overtaken(telemetry, recorded, *figures):
        record(telemetry, recorded, *figures)
        if recorded == step:
            monkeypatch.undo()
            finished.update(listing(run.train().folder("sft").path))

    monkeypatch.setattr(Telemetry, "record", record_then_be_overtaken)
    with pytest.raises(Interrupted, match="A newer launch has taken over"):
        run.train()
    after = listing(run.folder("sft").path)
    # Its TensorBoard writer may flush events of its own as it closes.
    assert {path: entry for path, entry in after.items() if path in finished or "tfevents" not in path.name} == finished
    assert_identical(run, undisturbed, "sft")


def test_a_fence_that_was_taken_over_neither_publishes_nor_removes(tmp_path):
    (tmp_path / "kept").mkdir()
    old = Fence(tmp_path).__enter__()
    staged = old.new_path()
    with Fence(tmp_path):
        staged.mkdir(parents=True)  # as save_pretrained would
        with pytest.raises(Interrupted):
            old.publish(staged, tmp_path / "model")
        with pytest.raises(Interrupted):
            old.remove(tmp_path / "kept")
    assert [path.name for path in tmp_path.glob("[!.]*")] == ["kept"]


@pytest.fixture
def small_disk(base):
    (base / "runs").mkdir()
    if subprocess.run(["mount", "-t", "tmpfs", "-o", "size=8m", "tmpfs", base / "runs"], check=False).returncode:
        pytest.skip("a small disk cannot be mounted without root")
    yield base / "runs"
    subprocess.run(["umount", "--lazy", base / "runs"], check=True)


def test_a_full_or_read_only_disk_is_named_and_costs_no_checkpoint(small_disk, stopped, undisturbed):
    (small_disk / "ballast").write_bytes(bytes(shutil.disk_usage(small_disk).free - 100_000))
    with pytest.raises(Exception, match="No space left") as failure:
        stopped.train()
    report = report_failure(stopped.request("sft"), failure.value, "0")
    assert report.outcome == Outcome.CRASHED
    assert report.message.startswith(f"Cannot write to {small_disk / 'job'}: No space left on device.")

    (small_disk / "ballast").unlink()
    subprocess.run(["mount", "-o", "remount,ro", small_disk], check=True)
    report = stopped.launch("sft").finish()
    assert (report.outcome, report.steps) == (Outcome.CRASHED, 5)
    assert "Read-only file system" in report.message

    subprocess.run(["mount", "-o", "remount,rw", small_disk], check=True)
    assert_identical(stopped.train(), undisturbed, "sft")
