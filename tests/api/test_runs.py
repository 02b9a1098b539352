"""The run folder, and the request as it travels to a trainer."""

import errno
import json

import pytest

from rlhf_api.manifest import parse_spec
from rlhf_api.outcomes import Outcome, Report
from rlhf_api.pipeline import prepare_key
from rlhf_api.runs import PhaseRequest, RunFolder, write_atomically


def test_a_phase_is_finished_only_once_its_result_is_written(tmp_path):
    folder = RunFolder(tmp_path).phase("sft", "abc")
    assert folder.read_result() is None
    folder.model.mkdir(parents=True)
    assert folder.read_result() is None

    folder.write_result(report := Report(phase="sft", key="abc", outcome=Outcome.SUCCEEDED, metrics={"eval_loss": 2}))
    assert folder.read_result() == report
    written = json.loads((tmp_path / "sft-abc/result.json").read_text())
    assert written.items() >= {"format": 1, "phase": "sft", "key": "abc", "outcome": "Succeeded", "steps": 0}.items()
    assert written["metrics"] == {"eval_loss": 2}


def test_the_link_follows_the_current_key_and_survives_a_move(tmp_path):
    run = RunFolder(tmp_path / "job")
    for key in ("old", "new"):
        run.phase("ppo", key).model.mkdir(parents=True)
        run.point_at("ppo", key)
    moved = run.path.rename(tmp_path / "moved")
    assert (moved / "ppo/model").resolve(strict=True) == moved / "ppo-new/model"
    assert sorted(path.name for path in moved.iterdir()) == ["ppo", "ppo-new", "ppo-old"]


def test_a_reader_keeps_the_whole_old_file_during_a_write(tmp_path):
    write_atomically(path := tmp_path / "file", "old")
    with path.open() as reader:
        write_atomically(path, "new")
        assert (reader.read(), path.read_text()) == ("old", "new")


def test_a_failed_write_leaves_the_old_file(tmp_path):
    write_atomically(path := tmp_path / "file", "old")
    with pytest.raises(UnicodeEncodeError):
        write_atomically(path, "\ud800")
    assert path.read_text() == "old"


def test_a_request_means_the_same_after_its_trip(tmp_path):
    spec = parse_spec(
        {
            "model": "m",
            "data": {"sources": [{"path": "a"}]},
            "compute": {"nodes": 4, "gpusPerNode": 8},
            "ppo": {"lambda": 1, "compute": {"nodes": 1}},
        }
    )
    sent = PhaseRequest(name="job", phase="ppo", key="abc", spec=spec, base_folder=tmp_path, runs_root=tmp_path)
    received = PhaseRequest.model_validate_json(sent.model_dump_json())
    compute = received.spec.compute_for("ppo")
    assert (compute.nodes, compute.gpus_per_node, received.spec.ppo.lambda_) == (1, 8, 1)
    assert prepare_key(received.spec) == prepare_key(spec)
    assert received.folder.path == tmp_path / "job/ppo-abc"


def test_a_full_disk_leaves_no_temporary_file(tmp_path, monkeypatch):
    def fail(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("os.fsync", fail)
    with pytest.raises(OSError, match="No space left"):
        write_atomically(tmp_path / "run.json", "text")
    assert list(tmp_path.iterdir()) == []


def test_a_link_that_cannot_be_placed_leaves_no_temporary_link(tmp_path):
    (tmp_path / "ppo").mkdir()  # as after a copy that followed links
    with pytest.raises(IsADirectoryError):
        RunFolder(tmp_path).point_at("ppo", "abc")
    assert list(tmp_path.iterdir()) == [tmp_path / "ppo"]
