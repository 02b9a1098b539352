"""The data section of the spec."""

from typing import Literal

from pydantic import Field

from rlhf_api.base import Settings

Use = Literal["sft", "dpo", "reward", "ppo", "pretrain", "eval"]


class Columns(Settings):
    prompt: str | None = None
    """The column that holds the prompt."""
    response: str | None = None
    """The column that holds the answer to imitate."""
    chosen: str | None = None
    """The column that holds the preferred answer."""
    rejected: str | None = None
    """The column that holds the other answer."""
    text: str | None = None
    """The column that holds plain text for the pretraining mix."""
    messages: str | None = None
    """The column that holds a whole conversation, as a list of messages."""


class Source(Settings):
    path: str = Field(min_length=1, max_length=4096)
    """A file, folder or glob: on disk, or at s3://, gs:// or hf://. Relative to the manifest, or to /workspace."""
    columns: Columns = Columns()
    """Column names, where the layout is not recognised."""
    use: list[Use] | None = Field(None, min_length=1, max_length=6)
    """What the rows are for. Unset: every listed phase that the layout can feed."""


class PhaseShares(Settings):
    sft: float = Field(2, gt=0)
    """The share of prompts for SFT."""
    dpo: float = Field(4, gt=0)
    """The share of prompts for DPO."""
    reward: float = Field(4, gt=0)
    """The share of prompts for the reward model."""
    ppo: float = Field(4, gt=0)
    """The share of prompts for PPO."""


class Data(Settings):
    sources: list[Source] = Field(min_length=1, max_length=64)
    """The files to learn from."""
    phase_shares: PhaseShares = PhaseShares()
    """How a source is cut, by prompt, among the phases that use it."""
    share_rows: bool = False
    """Give every row to each phase that uses its source, instead of cutting it."""
    eval_fraction: float = Field(0.05, ge=0, lt=1)
    """The share of prompts held out, unless a source has use: [eval]."""
    max_dropped_fraction: float = Field(0.1, ge=0, le=1)
    """prepare fails if more of the rows than this are faulty. Rows lost to the token limits do not count."""
    max_prompt_tokens: int = Field(256, ge=1)
    """The longest prompt, chat template included."""
    max_response_tokens: int = Field(256, ge=1)
    """The longest answer, end token included. Longer ones are cut, and PPO stops sampling here."""
    long_prompts: Literal["truncate", "drop"] = "truncate"
    """Whether a prompt that is too long loses its oldest turns and then its start, or its row is dropped."""
    chat_template: str | None = Field(None, min_length=1)
    """A Jinja chat template. Unset: the tokenizer's; without one, plain prompt + response + EOS."""
    system_prompt: str | None = Field(None, min_length=1)
    """A system message put before every prompt that has none of its own."""

    @property
    def holds_out(self) -> bool:
        return bool(self.eval_fraction) or any(source.use == ["eval"] for source in self.sources)
