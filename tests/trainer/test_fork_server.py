"""A forked rank is like a new process in all but its start-up time."""

import json
import os
import subprocess
import sys
import time
from contextlib import nullcontext

import psutil
import pytest
import torch

import harness
from rlhf_api.fork_server import FORK_SERVER_VARIABLE, fork_server
from rlhf_api.outcomes import Outcome

PROBE = """
import json, os, sys, torch

def score(completion_ids, **_):
    seen = {"process": os.getpid(), "threads": torch.get_num_threads(), "mark": os.environ["MARK"],
            "folder": os.getcwd(), "marked_before": getattr(torch, "mark", None) not in (None, os.environ["MARK"]),
            "forked": "rlhf_trainer.fork_server" in sys.orig_argv}
    torch.mark = os.environ["MARK"]
    open(os.environ["MARK"] + ".json", "w").write(json.dumps(seen))
    return [sum(ids) % 7 for ids in completion_ids]
"""


@pytest.fixture(scope="module")
def server():
    shared = os.environ.get(FORK_SERVER_VARIABLE)
    own = nullcontext({FORK_SERVER_VARIABLE: shared}) if shared else fork_server(os.environ | harness.LAUNCH_VARIABLES)
    with own as variables:
        yield variables


def train(base, name, **variables):
    (base / "probe.py").write_text(PROBE)
    run = harness.prepare(base, name, phases=["ppo"], ppo={"rewards": [{"name": "p", "function": "probe.py:score"}]})
    launch = harness.Launch(run.request("ppo"), {"MARK": name, **variables})
    assert launch.finish().outcome == Outcome.SUCCEEDED, launch.log
    return run, json.loads((base / f"{name}.json").read_text())


def test_each_rank_has_its_own_process_and_settings_and_learns_the_same(base, server, monkeypatch):
    monkeypatch.chdir(base)
    # More threads than there are cores, which torch reduces in a new process.
    threads = {"OMP_NUM_THREADS": str(os.cpu_count() + 1)}
    _, first = train(base, "first", **server)
    forked, second = train(base, "second", **server, **threads)
    # The hub's client reads this variable as it is imported, so the server refuses.
    spawned, third = train(base, "third", **server, **threads, HF_HUB_ETAG_TIMEOUT="7")

    assert [seen["forked"] for seen in (first, second, third)] == [True, True, False]
    assert [(seen["mark"], seen["threads"]) for seen in (first, second)] == [("first", 1), ("second", third["threads"])]
    assert (second["folder"], second["marked_before"]) == (str(base), False)
    assert not any(psutil.pid_exists(seen["process"]) for seen in (first, second, third))
    torch.testing.assert_close(forked.weights("ppo"), spawned.weights("ppo"), atol=0, rtol=0)


def test_the_quick_import_finds_the_same_models_as_a_plain_import():
    names = "import json, transformers.models as models; print(json.dumps(sorted(models.__all__)))"
    code = f"from rlhf_trainer.runtime.imports import import_quickly; import_quickly([]); {names}"
    quick, plain = (json.loads(subprocess.check_output([sys.executable, "-c", text])) for text in (code, names))
    assert quick == plain
    assert "LlamaForCausalLM" in quick


def test_without_its_server_a_command_is_spawned(tmp_path):
    from rlhf_trainer.runtime.processes import WORKER_COMMAND, start_rank

    with (tmp_path / "log").open("w") as log:
        process = start_rank(WORKER_COMMAND, os.environ | {FORK_SERVER_VARIABLE: str(tmp_path / "gone")}, log.fileno())
        while process.poll() is None:
            time.sleep(0.05)
    assert "IndexError" in (tmp_path / "log").read_text()  # the worker ran, and missed its arguments
