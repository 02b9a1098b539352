"""The commands that talk to a cluster: `kubectl rlhf status`, `logs` and `cp`."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

from kubectl import PATIENCE_SECONDS

pytestmark = pytest.mark.cluster


@dataclass(frozen=True)
class Command:
    process: subprocess.Popen
    log: Path

    def output(self, exits=0):
        """Waits for the command to end, checks its exit code, and returns all that it printed."""
        code, text = self.process.wait(PATIENCE_SECONDS), self.log.read_text()
        assert (code, "Traceback" in text) == (exits, False), text
        return text


@pytest.fixture
def start_rlhf(kubectl, tmp_path, tmp_path_factory):
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"}
    logs, processes = tmp_path_factory.mktemp("output"), []

    def start(*arguments):
        command, log = ["kubectl", "rlhf", *arguments, "--namespace", kubectl.namespace], logs / str(len(processes))
        with log.open("w") as file:
            processes.append(subprocess.Popen(command, env=environment, cwd=tmp_path, stdout=file, stderr=file))
        return Command(processes[-1], log)

    yield start
    for process in processes:
        process.kill()
        process.wait()


@pytest.fixture
def rlhf(start_rlhf):
    return lambda *arguments, exits=0: start_rlhf(*arguments).output(exits)


def test_status_and_logs_follow_a_job_to_its_end(rlhf, start_rlhf, submit, order):
    order("followed", "sft", "hold", "hold")
    job = submit(
        "followed",
        stand_in=True,
        phases=["sft", "reward"],
        compute={"nodes": 2},
        env=[{"name": "A", "value": "\x1b[2J"}],
    )
    job.until_running("sft")
    status, logs = start_rlhf("status", job.name, "--watch"), start_rlhf("logs", job.name, "-f")
    # Both pods have printed their environment, and `logs -f` has started to follow sft.
    job.until(lambda: logs.log.read_text().count("JOB_COMPLETION_INDEX=") >= 2)
    assert "followed: Running. Running sft" in rlhf("status", job.name)
    one = rlhf("logs", job.name, "--node=1")
    assert ("JOB_COMPLETION_INDEX=1" in one, "JOB_COMPLETION_INDEX=0" in one) == (True, False)
    assert "A=\\x1b[2J" in one

    order("followed", "sft", "succeed", "succeed")

    assert f"rlhf cp -n {job.kubectl.namespace} followed:runs/followed/sft-" in status.output()
    assert [line for line in logs.output().splitlines() if line.startswith("Job ")] == [
        "Job followed-sft-1:",
        "Job followed-reward-1:",
    ]
    assert '"phase":"prepare"' in rlhf("logs", job.name, "--phase=prepare")
    assert "no such pod" in rlhf("logs", job.name, "--attempt=9", exits=2)
    assert "not found" in rlhf("status", "absent", exits=2)
    job.edit(sft={"learningRte": 1})
    assert "Did you mean learningRate" in rlhf("status", job.name, "-w", exits=2)


def test_files_go_to_the_volume_and_back(rlhf, submit, kubectl, workspace, tmp_path):
    job = submit("copied", stand_in=True, suspend=True)
    job.until_reason("Suspended")
    awkward, content = "-a $(b) 'c'", os.urandom(3_000_000)
    (tmp_path / "in" / "deep").mkdir(parents=True)
    (tmp_path / "in" / "deep" / awkward).write_bytes(content)

    rlhf("cp", "in", f"copied:new/{awkward}")
    stored = workspace / "new" / awkward
    assert (stored / "deep" / awkward).read_bytes() == content
    assert list(stored.parent.iterdir()) == [stored]

    (stored / "link").symlink_to("deep")
    rlhf("cp", f"copied:new/{awkward}/link", "out")
    assert (tmp_path / "out" / awkward).read_bytes() == content

    rlhf("cp", "in", "copied:new/")
    assert "--replace" in rlhf("cp", "in", "copied:new/", exits=2)
    (tmp_path / "in" / "deep").rename(tmp_path / "in" / "other")
    rlhf("cp", "in", "copied:new/", "--replace")
    assert [path.name for path in (workspace / "new" / "in").iterdir()] == ["other"]

    (stored / "deep" / "escape").symlink_to("/etc")
    assert "was not copied" in rlhf("cp", f"copied:new/{awkward}/deep", "refused", exits=2)
    assert "does not exist" in rlhf("cp", "copied:absent", ".", exits=2)
    assert "outside the volume" in rlhf("cp", "copied:../etc", ".", exits=2)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["in", "out"]
    job.until(lambda: not any("copied-cp-" in pod["metadata"]["name"] for pod in kubectl.list("pods")))
