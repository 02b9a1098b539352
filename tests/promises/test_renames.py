"""Code that uses the released names reaches the same objects as code that uses today's."""

import subprocess
import sys

import torch


def test_an_old_path_gives_the_same_module_and_imports_no_torch():
    script = """
import sys
import rlhf_trainer.fence, rlhf_operator.pod
from rlhf_trainer import supervisor
from rlhf_trainer.storage import fence
from rlhf_operator.plan import plan, planner
assert rlhf_trainer.fence is fence and fence.__name__ == "rlhf_trainer.storage.fence"
assert supervisor is sys.modules["rlhf_trainer.runtime.supervisor"] and plan is planner.plan
assert "torch" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", script], check=True)


def test_a_subclass_and_keywords_written_against_the_release_still_work():
    from rlhf_trainer.ranks import Ranks
    from rlhf_trainer.vigil import Vigil

    class Counting(Vigil):
        pulses = 0

        def pulse(self):
            self.pulses += 1
            return super().pulse()

    ranks = Ranks(rank=0, size=1, device=torch.device("cpu"), vigil=Counting())
    assert ranks.heartbeat.beat()
    assert ranks.vigil.pulses == 1
