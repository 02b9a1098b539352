"""Estimates the peak memory of one rank's device."""

from dataclasses import dataclass, replace

from rlhf_api.findings import Findings, ModelShape
from rlhf_api.memory.activations import mean_row_bytes, pass_bytes, sampling_bytes, scoring_bytes, verdict_bytes
from rlhf_api.memory.setup import (
    Setup,
    copied_bytes,
    frozen_models,
    judge_bytes,
    largest_contender,
    learners,
    teachers,
    trained_parameters,
)
from rlhf_api.memory.sizes import BUCKET_ELEMENTS, CPU_SLACK, OPTIMIZER_BYTES, RUNTIME_BYTES, USABLE_SHARE
from rlhf_api.spec import GangPhase, Spec, TrainingPhase


@dataclass(frozen=True)
class Estimate:
    """The memory of one rank's device, in bytes."""

    on_gpu: bool
    weights: float
    optimizer: float
    working: float
    """The peak of temporary memory: the largest of generation, a forward and backward pass, and an optimiser step."""
    gradients: float = 0
    """The gradients that this rank keeps. They are counted within `working`."""
    sampling: float = 0
    """The temporary memory of generation, with the gathered policy. `working` covers it, unless samples are skipped."""
    least: float = 0
    """What the phase needs whatever the estimate's errors. A device with less cannot run it."""

    @property
    def tensors(self) -> float:
        return self.weights + self.optimizer + self.working

    @property
    def total(self) -> float:
        return RUNTIME_BYTES[self.on_gpu] + self.tensors * (1 if self.on_gpu else 1 + CPU_SLACK)

    def fits(self, device_bytes: float) -> bool:
        return self.total <= device_bytes * USABLE_SHARE


def estimate(spec: Spec, phase: GangPhase, findings: Findings, setup: Setup) -> Estimate:
    counts = [shape.parameters * setup.share(3) for shape in frozen_models(spec, phase, findings, setup)]
    # Offloaded frozen models are moved to the device one at a time.
    frozen = (max(counts, default=0) if "frozen" in setup.offload else sum(counts)) * setup.weight_bytes
    if phase != "evaluate":
        return _training(spec, phase, findings, setup, frozen)
    largest = largest_contender(findings)
    if spec.has_workers(phase):  # the ranks then only score, as they would with any frozen model
        held = largest.parameters * setup.weight_bytes * setup.share(3)
        in_use = _parameters_in_use(largest) * setup.weight_bytes if setup.gathers else 0
        least = held if setup.on_gpu and "frozen" not in setup.offload else 0
        return Estimate(setup.on_gpu, max(held, frozen), 0, in_use + verdict_bytes(spec, largest, setup), least=least)
    whole, sampling = largest.parameters * setup.weight_bytes, sampling_bytes(spec, phase, largest, setup)
    return Estimate(setup.on_gpu, max(whole, frozen), 0, sampling, 0, sampling, whole if setup.on_gpu else 0)


def can_gather(spec: Spec, phase: GangPhase, findings: Findings, setup: Setup, device_bytes: float) -> bool:
    """Returns whether a device has room to sample from the whole policy, beside what the phase keeps there."""
    needed = estimate(spec, phase, findings, setup)
    return not setup.gathers or replace(needed, working=needed.sampling).fits(device_bytes)


def _training(spec: Spec, phase: TrainingPhase, findings: Findings, setup: Setup, frozen: float) -> Estimate:
    size, models = setup.weight_bytes, learners(spec, phase, findings)
    counts = [trained_parameters(shape, setup.lora) for shape in models]
    trained = sum(counts)
    own = 0 if "parameters" in setup.offload else sum(shape.parameters for shape in models) * size * setup.share(3)
    judges = judge_bytes(spec, phase, findings, setup)
    in_host = 0 if setup.on_gpu else copied_bytes(spec, phase, findings, setup) / setup.ranks + sum(judges)

    # The optimiser holds float32 weights and Adam's two moments, plus one model's float32 gradient during its step.
    stepped = 0.0 if "optimizer" in setup.offload else setup.share(1)
    optimizer = trained * stepped * (8 if (size, setup.stage) == (4, 0) else OPTIMIZER_BYTES)
    gradients, bucket = trained * size * setup.share(2), min(trained, BUCKET_ELEMENTS[setup.on_gpu]) * size
    gradients *= 4 / size if "data_types" in spec.compute_for(phase).deepspeed else 1  # added up in float32
    # ZeRO-2 holds a second shard of gradients: each further micro-batch's, and then a flat copy at the step.
    reducing = gradients + bucket + (trained * size * stepped if setup.stage == 2 else 0)
    is_plain_on_cpu = (setup.on_gpu, setup.ranks, setup.stage) == (False, 1, 0)  # it converts a slice at a time, if any
    stepping = reducing + (0 if is_plain_on_cpu else max(counts) * 4 * stepped)
    in_use = max(map(_parameters_in_use, models)) * size if setup.gathers else 0
    passing = reducing + in_use + pass_bytes(spec, phase, findings, setup)
    for teacher in teachers(spec, phase, findings):  # its layers may be far larger than the policy's
        held = (gradients if setup.stage == 3 else 0) + (_parameters_in_use(teacher) * size if setup.gathers else 0)
        passing = max(passing, held + scoring_bytes(spec, phase, findings, setup, teacher))

    samples = phase != "reward" and not spec.has_workers(phase)
    gathered = models[0].parameters * size if setup.gathers and samples else 0
    # ZeRO-3 never frees its gradients.
    beside = gathered + (gradients if setup.stage == 3 else 0)
    sampling = beside + sampling_bytes(spec, phase, models[0], setup) if samples else 0.0
    working = max(stepping, passing, 0 if setup.skips_samples else sampling, *(judges if setup.on_gpu else ()))

    # Activations count by half, and not at all where other kernels or a few adapted layers may keep far less.
    is_known = all(shape.path == "packed" for shape in models) and not (setup.lora and setup.lora.target_modules)
    row = mean_row_bytes(spec, phase, findings, setup) / 2 if is_known else 0
    least = optimizer + max(row, gradients if stepped else 0, gathered if phase == "ppo" else 0)
    if setup.on_gpu:  # on a CPU, weights may be mapped from their files, and then need no memory of their own
        least += own + (0 if "frozen" in setup.offload else frozen)
    return Estimate(setup.on_gpu, own + frozen + in_host, optimizer, working, gradients, sampling, least)


def _parameters_in_use(shape: ModelShape) -> float:
    """Under ZeRO-3, a pass holds about two layers and the head whole, and the head's gradient."""
    return min(2 * (shape.parameters / max(shape.layers, 1) + shape.vocabulary * shape.width), shape.parameters)
