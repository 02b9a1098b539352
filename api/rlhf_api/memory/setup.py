"""What a phase's memory depends on: its settings, and the models that it loads."""

from dataclasses import dataclass, field

from rlhf_api.findings import Findings, ModelShape
from rlhf_api.keeping import is_judged
from rlhf_api.spec import GangPhase, Spec
from rlhf_api.training import Lora


@dataclass(frozen=True)
class Setup:
    """The settings that memory use depends on, and that a user might change to save memory."""

    on_gpu: bool
    ranks: int
    weight_bytes: int
    stage: int
    offload: frozenset[str]
    checkpointing: bool
    micro_batch_tokens: int
    lora: Lora | None = field(hash=False)  # its lists have no hash
    skips_samples: bool = False
    """Whether SFT or DPO leaves out its sample answers, for which ZeRO-3 would gather the whole policy."""

    @classmethod
    def of(cls, spec: Spec, phase: GangPhase, *, on_gpu: bool, ranks: int, weight_bytes: int) -> "Setup":
        compute, lora = spec.compute_for(phase), None if phase == "evaluate" else spec.training(phase).lora
        # One rank has nothing to shard, so ZeRO's copies would only slow a CPU down. fp16 cannot do without ZeRO.
        is_plain = ranks == 1 and not (on_gpu or compute.offload or compute.deepspeed or compute.precision == "fp16")
        stage = 0 if is_plain and compute.zero_stage is None else compute.stage
        sharding = stage, frozenset(compute.offload if on_gpu else ())
        return cls(
            on_gpu, ranks, weight_bytes, *sharding, compute.gradient_checkpointing, compute.micro_batch_tokens, lora
        )

    def share(self, from_stage: int) -> float:
        """Returns the fraction that one rank holds of state that ZeRO shards at `from_stage` and above."""
        return 1 / self.ranks if self.stage >= from_stage else 1

    @property
    def gathers(self) -> bool:
        """Whether a model's weights must be brought together before they can be used."""
        return self.stage == 3 and (self.ranks > 1 or "parameters" in self.offload)


def learners(spec: Spec, phase: GangPhase, findings: Findings) -> list[ModelShape]:
    """Returns the models that a training phase trains, the policy first."""
    roles = ["policy", "critic"] if phase == "ppo" and spec.ppo.has_separate_critic else ["policy"]
    return [findings.models[role] for role in (["reward"] if phase == "reward" else roles)]


def largest_contender(findings: Findings) -> ModelShape:
    """evaluate loads the models that it compares one at a time."""
    contenders = [findings.models[role] for role in ("policy", "baseline") if role in findings.models]
    return max(contenders, key=lambda shape: shape.parameters)


def trained_parameters(shape: ModelShape, lora: Lora | None) -> int:
    if lora is None:
        return shape.parameters
    targets = {target.rpartition(".")[2] for target in lora.target_modules or shape.adaptable}
    return lora.rank * sum(shape.adaptable.get(target, 0) for target in targets)


def frozen_models(spec: Spec, phase: GangPhase, findings: Findings, setup: Setup) -> list[ModelShape]:
    """Returns the reference, the teacher, the reward model and the classifiers, as far as the phase loads them."""
    if phase not in ("ppo", "evaluate"):
        return []
    section = "ppo" if phase == "ppo" else spec.judges_section
    models = [findings.models["reward"]] if any(term.phase for term in spec.rewards(section)) else []
    if phase == "ppo" and spec.ppo.kl.coefficient and not setup.lora:
        models.append(findings.models["policy"])
    return models + teachers(spec, phase, findings) + _classifiers(section, findings)


def teachers(spec: Spec, phase: GangPhase, findings: Findings) -> list[ModelShape]:
    return [findings.models["teacher"]] if phase == "ppo" and spec.ppo.teacher else []


def judge_bytes(spec: Spec, phase: GangPhase, findings: Findings, setup: Setup) -> list[float]:
    """Returns a rank's part of each model of PPO's held-out judge. It is on a GPU only while it scores."""
    models = _classifiers("evaluate", findings) if phase == "ppo" and is_judged(spec) else []
    return [shape.parameters * setup.weight_bytes * setup.share(3) for shape in models]


def copied_bytes(spec: Spec, phase: GangPhase, findings: Findings, setup: Setup) -> int:
    """Returns the size of the trained weights' copies in host memory: the best, the EMA, and a lag's versions."""
    if phase == "evaluate":
        return 0
    each = setup.weight_bytes if spec.training(phase).select == "best" else 0
    if phase == "ppo":
        each += (1 + spec.ppo.rollout.lag) * setup.weight_bytes + 4 * bool(spec.ppo.ema_decay)
    return each * trained_parameters(learners(spec, phase, findings)[0], setup.lora)


def _classifiers(section: str, findings: Findings) -> list[ModelShape]:
    return [shape for name, shape in findings.models.items() if name.startswith(f"{section}.rewards")]
