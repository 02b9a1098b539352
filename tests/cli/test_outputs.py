"""What `rlhf run` does about deleted outputs and failed rewards. A stand-in for the trainer writes the run folder."""

import json
import shutil
from contextlib import nullcontext

import pytest

from objects import job
from rlhf_api.outcomes import InvalidData, Outcome
from rlhf_api.outputs import EXPORT_MARKER, export_marker, export_target, exported_message
from rlhf_api.spec import TRAINING_PHASES
from rlhf_cli import local
from rlhf_cli.errors import CommandError
from rlhf_cli.launcher import Ending

DIGESTS = {"model": "m", **{f"data.{phase}": phase for phase in TRAINING_PHASES}}


class Project:
    def __init__(self, folder, capsys):
        self.folder, self.run_folder, self.capsys = folder, folder / "runs/demo", capsys
        self.launched, self.failing = [], {}

    def launch(self, request, *_):
        self.launched.append(request.phase)
        request.folder.path.mkdir(exist_ok=True)
        request.run.point_at(request.phase, request.key)
        if request.phase in self.failing:
            request.folder.checkpoint(4).mkdir(parents=True)
            return Ending(request.report(self.failing[request.phase], "It failed."), None)
        report = request.report(Outcome.SUCCEEDED)
        if request.phase == "prepare":
            report = report.model_copy(update={"digests": DIGESTS, "metrics": {"rows_read": 9, "rows_dropped": 0}})
        elif request.phase == "export":
            if "://" not in (target := export_target(request)):
                shutil.copytree(request.folder_of(request.spec.final_phase).model, target, dirs_exist_ok=True)
                (self.folder / target / EXPORT_MARKER).write_text(export_marker(request))
            report = request.report(Outcome.SUCCEEDED, exported_message(target))
        else:
            request.folder.model.mkdir()
            for name in ("config.json", "model.safetensors", "tokenizer.json"):
                (request.folder.model / name).touch()
        request.folder.write_result(report)
        return Ending(report, None)

    def run(self, **fields):
        """Returns the summary, and leaves the phases that this run launched in `launched`."""
        self.launched.clear()
        self.capsys.readouterr()
        local.run_job(job(**fields), self.folder, self.folder / "runs", None)
        return " ".join(self.capsys.readouterr().out.split())


@pytest.fixture
def project(tmp_path, capsys, monkeypatch):
    project = Project(tmp_path, capsys)
    monkeypatch.setattr(local, "launch", project.launch)
    monkeypatch.setattr(local, "importing_once", lambda _, variables: nullcontext(variables))
    return project


@pytest.mark.parametrize(
    "damage",
    [
        pytest.param(shutil.rmtree, id="the folder"),
        pytest.param(lambda folder: (folder / "model.safetensors").unlink(), id="the weights"),
        pytest.param(lambda folder: (folder / "tokenizer.json").unlink(), id="the tokenizer"),
        pytest.param(lambda folder: (folder / EXPORT_MARKER).write_text(json.dumps({"key": "x"})), id="another model"),
    ],
)
def test_an_export_that_is_gone_runs_again(project, damage):
    for expected in (["prepare", "sft", "export"], []):
        assert f"is exported to {project.folder}/out" in project.run(phases=["sft"], export={"path": "out"})
        assert project.launched == expected
    damage(project.folder / "out")
    project.run(phases=["sft"], export={"path": "out"})
    assert project.launched == ["export"]


def test_an_export_without_its_marker_is_left_alone(project):
    project.run(phases=["sft"], export={"path": "out"})
    (project.folder / "out" / EXPORT_MARKER).unlink()
    assert "The model was exported to" in project.run(phases=["sft"], export={"path": "out"})
    assert project.launched == []


def test_an_earlier_export_does_not_hide_that_the_new_one_failed(project):
    project.run(phases=["sft"], export={"path": "out"})
    shutil.rmtree(project.folder / "out")
    project.failing["export"] = Outcome.CRASHED
    with pytest.raises(CommandError, match="Crashed: It failed"):
        project.run(phases=["sft"], export={"path": "out"})
    assert "exported to" not in project.capsys.readouterr().out + (project.run_folder / "report.html").read_text()


def test_a_remote_export_that_was_not_checked_is_told_in_the_past(project):
    fields = {"phases": ["sft"], "export": {"path": "s3://bucket/model"}}
    assert "The model is exported to s3://bucket/model" in project.run(**fields)
    assert "The model was exported to s3://bucket/model. This run did not check" in project.run(**fields)
    assert project.launched == []
    assert "The model was exported to s3://bucket/model" in (project.run_folder / "report.html").read_text()


@pytest.mark.parametrize(("phases", "final"), [(["sft", "dpo", "reward"], "dpo"), (["reward"], "reward")])
def test_a_deleted_final_model_is_an_error_whose_advice_works(project, phases, final):
    project.run(phases=phases)
    folder = (project.run_folder / final).resolve()
    (folder / "model/model.safetensors").unlink()
    with pytest.raises(InvalidData, match=f"{folder}/model has been deleted.* delete {folder} to train"):
        project.run(phases=phases)
    shutil.rmtree(folder)
    project.run(phases=phases)
    assert project.launched == [final]


@pytest.mark.parametrize("earlier", ["sft", "reward"])
def test_a_deleted_earlier_model_is_an_error_only_once_a_phase_needs_it(project, earlier):
    project.run()
    shutil.rmtree(project.run_folder / earlier / "model")
    summary = project.run()
    assert f"Model {project.run_folder}/ppo/model" in summary
    assert f"Deleted {project.run_folder}/{earlier}/model" in summary
    with pytest.raises(InvalidData, match=rf"{earlier}-\w+/model has been deleted, and ppo needs it"):
        project.run(ppo={"maxSteps": 7})
    assert project.launched == []


def test_a_failed_reward_names_the_log_and_the_checkpoint(project):
    project.failing["ppo"] = Outcome.INVALID_DATA
    with pytest.raises(CommandError) as caught:
        project.run()
    _, log, advice = str(caught.value).splitlines()
    assert log == f"The log of ppo is {(project.run_folder / 'ppo').resolve()}/trainer.log"
    assert "run the same command to go on from the checkpoint at step 4" in advice
    assert caught.value.exit_code == 2
