"""rlhf_api cannot import the trainer, so the memory estimate states these buffer sizes itself. They must agree."""

import pytest

from rlhf_api import memory
from rlhf_trainer.engine import setup
from rlhf_trainer.models import heads
from rlhf_trainer.rollout import cache


@pytest.mark.parametrize(("on_gpu", "device"), [(False, "cpu"), (True, "cuda")])
def test_the_estimate_assumes_the_trainers_buffers(on_gpu, device):
    assert memory.BUCKET_ELEMENTS[on_gpu] == setup.BUCKET_ELEMENTS[device]
    assert memory.LOGIT_ELEMENTS[on_gpu] == heads.CHUNK_ELEMENTS[device]


def test_the_estimate_assumes_the_trainers_cache():
    assert (cache.MAX_SLOTS["cpu"], cache.DRAW_BYTES) == (memory.CPU_SLOTS, memory.DRAW_BYTES)
