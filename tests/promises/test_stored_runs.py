"""Runs that a release stopped in mid-phase resume in every later release. Never rewrite these archives."""

import json
import tarfile
from pathlib import Path

import pytest

import harness
import naive
from rlhf_api.outcomes import Outcome
from rlhf_api.runs import PhaseRequest


@pytest.mark.parametrize(
    ("archive", "finished", "stopped", "model"),
    [
        ("format-1.tar.xz", ["prepare", "sft", "reward"], "ppo", "model-ema"),
        ("9b29ffd-dpo.tar.xz", ["prepare"], "dpo", "model"),
        ("9b29ffd-grpo.tar.xz", ["prepare"], "ppo", "model"),
    ],
)
def test_a_run_stopped_after_step_2_on_two_ranks_resumes(tmp_path, archive, finished, stopped, model):
    with tarfile.open(Path(__file__).with_name(archive)) as tar:
        tar.extractall(tmp_path, filter="data")
    stored = json.loads((tmp_path / "expected.json").read_text())
    run = harness.Run(PhaseRequest.model_validate({**stored["request"], "baseFolder": tmp_path, "runsRoot": tmp_path}))
    assert [run.result(phase).outcome for phase in finished] == [Outcome.SUCCEEDED] * len(finished)
    assert run.folder(stopped).checkpoint_steps() == [2]
    before = run.metrics(stopped)
    assert run.train().metrics(stopped)[:2] == before  # their times too, so they were not taken again
    for found, expected in zip(run.learnt(stopped), stored[stopped], strict=True):
        assert {name: found[name] for name in expected} == pytest.approx(expected, abs=1e-4, rel=1e-4)
    assert naive.load_language_model(run.folder(stopped).path / model).config.model_type == "llama"
