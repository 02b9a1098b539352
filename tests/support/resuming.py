"""A job with every option on, and ways to disturb it."""

import shutil

import torch

import harness
import tiny
from rlhf_trainer.runtime.heartbeat import Heartbeat

PHASES = ("sft", "reward", "ppo")
NOISY_REWARD = """import random
def score(completion_ids, **_):
    return [sum(ids) % 7 + NOISE * random.random() for ids in completion_ids]
"""


def every_option(base, steps, noise=1):
    """50 rows in batches of 16 cross an epoch's end mid-batch. With noise, a reward draws from Python's own stream."""
    tiny.write_pairs(base / "fifty.jsonl", 52)
    tiny.write_rows(base / "text.jsonl", ({"text": " ".join(tiny.WORDS[start:][:5])} for start in range(7)))
    (base / f"noisy{noise}.py").write_text(f"NOISE = {noise}\n{NOISY_REWARD}")
    common = {"maxSteps": steps, "batchSize": 16, "warmupSteps": 2, "weightDecay": 0.1, "learningRate": 3e-4}
    common |= {"learningRateSchedule": "cosine", "evalEverySteps": 2}
    ppo = {
        "batchSize": 4,
        "samplesPerPrompt": 2,
        "miniBatchSize": 2,
        "updateEpochs": 2,
        "temperatureDecay": {"factor": 0.95},
        "finalClipRange": 0.3,
        "kl": {"target": 0.05, "horizon": 8},
        "entropyCoefficient": 0.01,
        "critic": {"warmupSteps": 1, "learningRate": 3e-4},
        "score": {"clip": 3, "clipSigma": 2, "normalize": True, "missingEosPenalty": 0.5},
        "pretrainCoefficient": 0.1,
        "emaDecay": 0.8,
        "guards": {"maxKl": 100},
        "rewards": [{"name": "learnt", "phase": "reward"}, {"name": "noisy", "function": f"noisy{noise}.py:score"}],
    }
    sources = [{"path": "fifty.jsonl"}, {"path": "text.jsonl", "use": ["pretrain"]}]
    data = {"sources": sources, "shareRows": True, "evalFraction": 0.04, "maxResponseTokens": 7}
    reward = {**common, "loss": "span", "pooling": "mean"}
    return {"data": data, "sft": {**common, "trainOnPrompt": True}, "reward": reward, "ppo": common | ppo}


class Killed(BaseException):
    """Ends a phase with no chance to save."""


class Tripwire(Heartbeat):
    """At a given sign of life (a micro-batch, a sampled token, the end of a step), asks to stop, or dies."""

    def __init__(self, pulses, kill=False):
        super().__init__()
        self.left, self._kill = pulses, kill

    def beat(self):
        self.left -= 1
        if self.left == 0 and self._kill:
            raise Killed
        self.stop_requested |= self.left == 0
        return not self.stop_requested


class StopAfter(Heartbeat):
    """Asks to stop once metrics.jsonl has a given step."""

    def __init__(self, request, step):
        super().__init__()
        self._metrics, self._step = request.folder.metrics, step

    def beat(self):
        self.stop_requested |= self._metrics.exists() and self._metrics.read_text().count("\n") >= self._step
        return not self.stop_requested


def stop_after(run, phase, step):
    return harness.run_phase(run.request(phase), StopAfter(run.request(phase), step))


def assert_identical(found, expected, phase):
    assert found.learnt(phase) == expected.learnt(phase)
    assert found.samples(phase) == expected.samples(phase)
    for name in ("model", "model-ema") if expected.folder(phase).ema_model.exists() else ("model",):
        torch.testing.assert_close(found.weights(phase, name), expected.weights(phase, name), atol=0, rtol=0)
    assert not found.folder(phase).checkpoints.exists()


def copy_phases(source, target, phases):
    for phase in phases:
        shutil.copytree(source.folder(phase).path, target.folder(phase).path)
