"""What `rlhf run` takes from this machine: the state of local inputs, and environment variables."""

import hashlib
import os

import pytest

from rlhf_api.manifest import parse_spec
from rlhf_api.outcomes import InvalidSpec
from rlhf_cli.environment import cluster_only_notes, job_variables
from rlhf_cli.stamps import stamp_inputs


def spec(**fields):
    return parse_spec({"model": "model", "data": {"sources": [{"path": "pairs.jsonl"}]}} | fields)


@pytest.fixture
def stamps(tmp_path):
    (tmp_path / "model").mkdir()
    for name in ("model/model.safetensors", "pairs.jsonl", "rewards.py"):
        (tmp_path / name).write_text("old")
        os.utime(tmp_path / name, (1, 1))
    with_function = spec(ppo={"rewards": [{"name": "short", "function": "rewards.py:short"}]})
    return lambda: stamp_inputs(with_function, tmp_path)


@pytest.mark.parametrize(
    ("name", "content", "modified", "changed"),
    [
        pytest.param("pairs.jsonl", "new", 1, ["pairs.jsonl"], id="data of the same size and age"),
        pytest.param("pairs.jsonl", "old", 2, [], id="data that was only saved again"),
        pytest.param("rewards.py", "new", 1, ["rewards.py"], id="reward code"),
        pytest.param("model/model.safetensors", "new", 2, ["model"], id="newer weights"),
        pytest.param("model/chat_template.jinja", "new", 1, ["model"], id="another file in the model"),
        pytest.param("notes.txt", "new", 2, [], id="a file that is no input"),
    ],
)
def test_a_stamp_changes_with_its_input(stamps, tmp_path, name, content, modified, changed):
    before = stamps()
    (tmp_path / name).write_text(content)
    os.utime(tmp_path / name, (modified, modified))
    assert [reference for reference, stamp in stamps().items() if stamp != before[reference]] == changed


def test_stamps_keep_their_values_since_they_are_in_the_cache_key(stamps, tmp_path):
    def sha256(text):
        return hashlib.sha256(text.encode()).hexdigest()

    model = sha256("[('model.safetensors', 3, 1000000000)]")
    assert stamps() == {"model": model, "pairs.jsonl": sha256("old"), "rewards.py": sha256("old")}
    matched = stamp_inputs(spec(data={"sources": [{"path": "*.jsonl"}]}), tmp_path)["*.jsonl"]
    assert matched == sha256(f"[('pairs.jsonl', '{sha256('old')}')]")


def test_hub_ids_and_missing_files_are_left_to_prepare(tmp_path):
    assert stamp_inputs(spec(model="org/model@main"), tmp_path) == {}


def test_variables_expand_as_in_a_pod():
    values = {"A": "a", "B": "$(A)/$(C)/$$(A)/$A", "C": None}
    env = [{"name": name, "value": value} for name, value in values.items()]
    assert job_variables(spec(env=env)) == {"A": "a", "B": "a/$(C)/$(A)/$A", "C": ""}


def test_what_only_a_cluster_can_supply_is_left_to_the_shell():
    secret = spec(env=[{"name": "HF_TOKEN", "valueFrom": {"secretKeyRef": {}}}], envFrom=[{"secretRef": {"name": "s"}}])
    assert job_variables(secret) == {}
    value_from, env_from = cluster_only_notes(secret)
    assert "HF_TOKEN" in value_from
    assert "spec.envFrom" in env_from
    assert cluster_only_notes(spec(env=[{"name": "A", "value": "a"}])) == []


def test_a_name_that_no_process_can_have_is_refused():
    with pytest.raises(InvalidSpec, match=r"spec.env\[0\]"):
        job_variables(spec(env=[{"name": "A=b"}]))
