"""Times what a single CPU rank does with distilgpt2's gradients in bf16: storing them, and the optimiser's step.

    THP_MEM_ALLOC_ENABLE=1 torchrun --standalone --local-addr 127.0.0.1 benchmarks/speed/optimizer_step.py

It runs the default, ZeRO-0, in turns with ZeRO-2. The loss is the sum of the weights, so no matrix product is timed,
and the processor needs no bf16 instructions.
"""

import statistics
import time
from pathlib import Path

import torch
from huggingface_hub import snapshot_download

from rlhf_api.compute import Compute
from rlhf_api.training import Sft
from rlhf_trainer.batch import Exchange
from rlhf_trainer.engine.learner import Learner, LossOutput
from rlhf_trainer.engine.setup import Placement, join_ranks
from rlhf_trainer.models.loading import load_policy
from rlhf_trainer.runtime.heartbeat import Heartbeat

TURNS = 10


def time_step(learner, micro_batches):
    def loss(_):
        return LossOutput(torch.stack([weight.sum() for weight in learner.weights.trained.values()]))

    started = time.perf_counter()
    learner.accumulate([Exchange([1], [2])] * micro_batches, loss, units=1)
    assert learner.step()
    return time.perf_counter() - started


def main():
    source = snapshot_download("distilbert/distilgpt2", allow_patterns=["config.json", "model.safetensors"])
    ranks, learners = join_ranks(torch.device("cpu"), Heartbeat(), 600), {}
    for stage in (0, 2):
        placement = Placement(ranks, Compute(zeroStage=stage, microBatchTokens=1), torch.bfloat16)
        learners[stage] = Learner(load_policy(Path(source), torch.bfloat16), placement, Sft())
        learners[stage].set_learning_rate(1e-5)
        time_step(learners[stage], 1)
    for micro_batches in (1, 4):
        turns = [[time_step(learner, micro_batches) for learner in learners.values()] for _ in range(TURNS)]
        for stage, seconds in zip(learners, zip(*turns, strict=True), strict=True):
            spread = f"{statistics.median(seconds):.2f} s ({min(seconds):.2f} to {max(seconds):.2f})"
            print(f"ZeRO-{stage}, micro-batches: {micro_batches}, threads: {torch.get_num_threads()}: {spread}")


if __name__ == "__main__":
    main()
