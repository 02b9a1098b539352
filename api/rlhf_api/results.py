"""The sections of the spec that judge a job's results, and send them elsewhere."""

import re

from pydantic import Field, field_validator

from rlhf_api.base import Settings
from rlhf_api.rewards import RewardTerm
from rlhf_api.training import PhaseSettings

KEY_MARK = "{key}"


class Evaluate(PhaseSettings):
    prompts: int = Field(128, ge=1)
    """How many held-out prompts both models answer, if there are that many."""
    temperature: float | None = Field(None, gt=0)
    """What both models sample at. Unset: ppo.temperature if PPO ran, else 1."""
    rewards: list[RewardTerm] | None = Field(None, min_length=1, max_length=16)
    """The judges, written as ppo.rewards. Unset: those."""
    min_win_rate: float | None = Field(None, ge=0, le=1)
    """A gate: below this win rate, the job fails and nothing is exported."""


class Export(PhaseSettings):
    path: str | None = Field(None, min_length=1, max_length=1024)
    """A folder, s3://bucket/folder, gs://bucket/folder or hf://owner/name. {key} stands for the model's key."""

    @field_validator("path")
    @classmethod
    def _is_a_place(cls, path: str) -> str:
        plain = path.replace(KEY_MARK, "key")
        if "{" in plain or "}" in plain:
            raise ValueError(f"the only placeholder is {KEY_MARK}")
        if not plain.isprintable():
            raise ValueError("holds a control character")
        if plain.startswith("~"):
            raise ValueError("~ is not expanded; write the folder out")
        if re.match(r"\w+:/", plain) and not re.fullmatch(
            r"(s3|gs)://[-.\w]+/[^/*?\[][^*?\[]*|hf://[-.\w]+/[-.\w]+", plain
        ):
            raise ValueError("must be a folder, s3://bucket/folder, gs://bucket/folder or hf://owner/name")
        return path


class Wandb(Settings):
    project: str = Field(pattern=r"^[^/\\#?%:]+$", max_length=128)
    """The project, in which each training phase is a run."""
    entity: str | None = Field(None, min_length=1)
    """The team or user that owns it. Unset: the default of WANDB_API_KEY."""


class Tracking(Settings):
    wandb: Wandb | None = None
    """Log to Weights & Biases. It needs the wandb extra."""
