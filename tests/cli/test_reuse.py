"""When `rlhf run` waits for the job that spec.reuseFrom names. The locks are real; no trainer is needed."""

from types import SimpleNamespace

import pytest

from objects import job
from rlhf_api.outcomes import Outcome
from rlhf_api.runs import PhaseRequest, RunFolder
from rlhf_cli import reuse
from rlhf_cli.lock import Intent, announce, lock_run_folder
from rlhf_cli.reuse import source_is_to_finish, wait_for_source


def request(root, name="mine"):
    spec = job(reuseFrom="base").spec
    return PhaseRequest(name=name, phase="sft", key="same", spec=spec, base_folder=root, runs_root=root)


@pytest.mark.parametrize(
    ("name", "intent", "waits"),
    [
        pytest.param("mine", None, True, id="it has no keys yet"),
        pytest.param("mine", Intent(keys={"sft": "same"}), True, id="the same key"),
        pytest.param("mine", Intent(keys={"sft": "other"}), False, id="another key"),
        pytest.param("mine", Intent(keys={"reward": "same"}), False, id="another phase"),
        pytest.param("mine", Intent(reuse_from="mine", keys={"sft": "same"}), True, id="last in a circle"),
        pytest.param("ace", Intent(reuse_from="ace", keys={"sft": "same"}), False, id="first in a circle"),
    ],
)
def test_only_a_running_source_is_waited_for(tmp_path, name, intent, waits):
    source = RunFolder(tmp_path / "base")
    with lock_run_folder(source) as lock:
        if intent:
            announce(lock, intent)
        assert source_is_to_finish(request(tmp_path, name), source) == waits
    assert not source_is_to_finish(request(tmp_path, name), source)


def test_a_missing_source_is_neither_waited_for_nor_made(tmp_path):
    assert not wait_for_source(request(tmp_path))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("outcome", "files", "taken"),
    [
        pytest.param(Outcome.SUCCEEDED, ["config.json", "model.safetensors"], True, id="succeeded"),
        pytest.param(Outcome.SUCCEEDED, ["config.json"], False, id="its weights were deleted"),
        pytest.param(Outcome.DIVERGED, ["config.json", "model.safetensors"], False, id="diverged"),
    ],
)
def test_the_wait_ends_with_the_phase_and_not_with_the_job(tmp_path, capsys, monkeypatch, outcome, files, taken):
    theirs, sleeps = request(tmp_path, "base"), []

    def finish_during_the_third_sleep(seconds):
        sleeps.append(seconds)
        assert len(sleeps) <= 3
        if len(sleeps) == 3:
            theirs.folder.model.mkdir(parents=True)
            for name in files:
                (theirs.folder.model / name).touch()
            theirs.folder.write_result(theirs.report(outcome))

    monkeypatch.setattr(reuse, "time", SimpleNamespace(sleep=finish_during_the_third_sleep))
    with lock_run_folder(theirs.run):
        assert wait_for_source(request(tmp_path)) == taken
    assert "sft      waiting for base" in capsys.readouterr().err
