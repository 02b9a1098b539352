"""The sections of the spec that say what each phase learns."""

from typing import Literal, Self

from pydantic import Field, model_validator

from rlhf_api.base import Settings
from rlhf_api.compute import Compute
from rlhf_api.rewards import RewardTerm as RewardTerm

Schedule = Literal["constant", "linear", "cosine"]
LossAverage = Literal["token", "sequence", "constant"]
Pooling = Literal["last", "mean", "max"]


class Lora(Settings):
    rank: int = Field(16, ge=1)
    """The rank of each adapter."""
    alpha: float = Field(32, gt=0)
    """An adapter's output is multiplied by alpha / rank."""
    target_modules: list[str] | None = Field(None, min_length=1, max_length=64)
    """Names of the linear layers to adapt, such as q_proj. Unset: all of them but the output head."""


class PhaseSettings(Settings):
    compute: Compute = Compute()
    """Each field set here replaces that of spec.compute, for this phase."""


class Training(PhaseSettings):
    epochs: int = Field(1, ge=1)
    """Passes over the phase's rows."""
    max_steps: int | None = Field(None, ge=1)
    """The number of steps. Where set, it overrides epochs."""
    batch_size: int = Field(32, ge=1)
    """Samples in a step, over all ranks."""
    learning_rate: float = Field(2e-5, gt=0)
    """AdamW's peak learning rate."""
    learning_rate_schedule: Schedule = "linear"
    """How the learning rate moves after warm-up: not at all, or towards 0."""
    warmup_steps: int = Field(0, ge=0)
    """Steps over which the learning rate rises to its peak."""
    weight_decay: float = Field(0, ge=0)
    """AdamW's weight decay, on matrices only."""
    max_grad_norm: float = Field(1, ge=0)
    """The gradient's norm is clipped to this. 0 turns clipping off."""
    eval_every_steps: int | None = Field(None, ge=1)
    """How often to measure on held-out rows, besides before the first step and after the last."""
    lora: Lora | None = None
    """Train low-rank adapters instead of all weights. They are merged into the saved model."""


class Sft(Training):
    train_on_prompt: bool = False
    """Also learn to predict the prompt's tokens."""


class Dpo(Training):
    learning_rate: float = Field(1e-6, gt=0)
    """AdamW's peak learning rate."""
    beta: float = Field(0.1, gt=0)
    """How closely the policy is held to the model that it starts from."""


class Reward(Training):
    base_model: str | None = Field(None, min_length=1)
    """The language model that the reward model starts from. Unset: spec.model."""
    pooling: Pooling = "last"
    """How the response's per-token scores become one. It is recorded in the saved model's config."""
    loss: Literal["endToken", "span"] = "endToken"
    """Compare the pooled scores of a pair, or the scores at every position after the pair diverges."""
    min_accuracy: float | None = Field(None, ge=0, le=1)
    """A gate: below this held-out accuracy, the job stops after this phase."""

    @model_validator(mode="after")
    def _span_trains_no_maximum(self) -> Self:
        if self.loss == "span" and self.pooling == "max":
            raise ValueError("loss: span never trains the score that pooling: max reads; use last or mean pooling")
        return self


class TemperatureDecay(Settings):
    factor: float = Field(gt=0, le=1)
    """What the temperature is multiplied by."""
    every_steps: int = Field(1, ge=1)
    """How often it is."""


class Kl(Settings):
    coefficient: float = Field(0.1, ge=0)
    """The penalty for each nat of divergence from the starting policy. 0 loads no reference model."""
    target: float | None = Field(None, gt=0)
    """Turns on the adaptive controller, which steers the KL of a response to this many nats."""
    horizon: int = Field(10000, ge=1)
    """The number of responses over which the adaptive controller moves the coefficient by up to 20%."""
    apply_to: Literal["reward", "loss"] | None = None
    """Whether the penalty is taken from the reward or added to the loss. Unset: loss for grpo, else reward."""


class Critic(Settings):
    model: str | None = Field(None, min_length=1)
    """Its starting model. Unset: the reward phase's model if it has the policy's tokenizer, else the policy."""
    shared: bool = False
    """Put a value head on the actor's trunk instead of training a second model."""
    learning_rate: float = Field(5e-6, gt=0)
    """The critic's peak learning rate; with shared, the value head's."""
    clip_range: float = Field(0.2, gt=0)
    """How far a value may move from its rollout's before its loss is clipped."""
    coefficient: float = Field(0.5, gt=0)
    """The weight of the value loss."""
    warmup_steps: int = Field(0, ge=0)
    """Steps at the start in which only the critic learns."""

    @model_validator(mode="after")
    def _one_trunk(self) -> Self:
        if self.shared and self.model is not None:
            raise ValueError("shared: true uses the actor's trunk, so model cannot be set too; remove one")
        return self


class Score(Settings):
    clip: float | None = Field(None, gt=0)
    """Clip each score to plus or minus this."""
    clip_sigma: float | None = Field(None, gt=0)
    """Clip each score to this many standard deviations from the running mean."""
    normalize: bool = False
    """Subtract the running mean of scores and divide by their running standard deviation."""
    missing_eos_penalty: float = Field(0, ge=0)
    """Subtracted from the score of a response that was cut off."""


class Guards(Settings):
    max_kl: float | None = Field(None, gt=0)
    """End as Diverged when the mean KL of a response exceeds this many nats."""
    min_entropy: float | None = Field(None, gt=0)
    """End as Diverged when the mean entropy of a token falls below this many nats."""


class Ppo(Training):
    advantage: Literal["gae", "grpo", "rloo"] = "gae"
    """gae learns a critic. grpo and rloo compare a prompt's responses, so samplesPerPrompt must be 2 or more."""
    batch_size: int = Field(64, ge=1)
    """Responses sampled in a step, over all ranks."""
    learning_rate: float = Field(3e-6, gt=0)
    """The actor's peak learning rate."""
    samples_per_prompt: int = Field(1, ge=1)
    """Responses sampled for each prompt."""
    mini_batch_size: int | None = Field(None, ge=1)
    """Responses in one update. Unset: batchSize."""
    update_epochs: int = Field(1, ge=1)
    """Passes over each rollout."""
    temperature: float = Field(1, gt=0)
    """Divides the logits, both for sampling and for every log-probability."""
    temperature_decay: TemperatureDecay | None = None
    """Lowers the temperature as training goes on."""
    clip_range: float = Field(0.2, gt=0)
    """How far the probability ratio may move from 1 before the policy loss is clipped."""
    final_clip_range: float | None = Field(None, gt=0)
    """clipRange moves to this, linearly, over the run."""
    upper_clip_range: float | None = Field(None, gt=0)
    """How far the ratio may rise above 1, where that should differ from clipRange, as in DAPO."""
    loss_average: LossAverage = "token"
    """Each token counts alike (DAPO), or each response does, or sums are divided by maxResponseTokens (Dr. GRPO)."""
    scale_groups: bool = True
    """For grpo: divide advantages by their group's standard deviation. Dr. GRPO does not."""
    gamma: float = Field(1, ge=0, le=1)
    """For gae: the discount for each token."""
    lambda_: float = Field(0.95, ge=0, le=1, alias="lambda")
    """GAE's lambda."""
    kl: Kl = Kl()
    """The per-token penalty that holds the policy near its start."""
    entropy_coefficient: float = Field(0, ge=0)
    """The weight of the entropy bonus."""
    whiten_advantages: bool = True
    """For gae: bring a step's advantages to mean 0 and variance 1."""
    critic: Critic = Critic()
    """For gae: the value model."""
    score: Score = Score()
    """How scores are shaped before they become rewards."""
    pretrain_coefficient: float = Field(0, ge=0)
    """The weight of the language-model loss on sources with use: [pretrain]."""
    ema_decay: float | None = Field(None, gt=0, lt=1)
    """Keep a moving average of the actor's weights with this decay, and write it to model-ema/."""
    rewards: list[RewardTerm] = Field(
        [RewardTerm.model_validate({"name": "model", "phase": "reward"})], min_length=1, max_length=16
    )
    """The score is the weighted sum of these."""
    guards: Guards = Guards()
    """Limits at which PPO stops, and keeps the best model from before the breach."""

    @property
    def has_critic(self) -> bool:
        return self.advantage == "gae"

    @property
    def has_separate_critic(self) -> bool:
        return self.has_critic and not self.critic.shared

    @property
    def kl_is_in_loss(self) -> bool:
        return self.kl.apply_to == "loss" or (self.kl.apply_to is None and self.advantage == "grpo")
