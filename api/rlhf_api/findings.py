"""What prepare learnt about the data and the models: findings.json, which `rlhf inspect` and the report show."""

from typing import Literal

from rlhf_api.base import Record


class SourceFindings(Record):
    path: str
    layout: str
    sha256: dict[str, str]
    """Of each file, by its name."""
    rows: int
    prompts: int
    """Distinct ones. A conversation counts by its opening turn."""
    feeds: list[str]
    traits: dict[str, int] = {}
    """How many rows are multi-turn, repeated, and so on."""
    longer_wins: float | None = None
    """The share of pairs whose chosen answer has more characters. A tie counts as half."""


class Lengths(Record):
    """In tokens, before any cut."""

    median: int
    percentile_95: int
    longest: int
    mean_kept: float
    """After the cut."""
    cut_fraction: float


class Stretch(Record):
    """Part of an example, as the model sees it."""

    role: Literal["prompt", "response", "chosen", "rejected"]
    text: str
    tokens: int


class UseFindings(Record):
    rows: int
    held_out_rows: int
    prompt_lengths: Lengths | None = None
    response_lengths: Lengths | None = None
    held_out_longer_wins: float | None = None
    example: list[Stretch] = []

    @property
    def length_baseline(self) -> tuple[str, float] | None:
        """Whether to always choose the longer or the shorter answer, and the held-out accuracy that this gets."""
        if (longer := self.held_out_longer_wins) is None:
            return None
        return ("longer", longer) if longer >= 0.5 else ("shorter", 1 - longer)


class ModelShape(Record):
    """What the estimate of memory needs to know of a model."""

    parameters: int
    layers: int = 0
    width: int = 0
    vocabulary: int = 0
    activations: int = 0
    """The numbers that one layer keeps of one token for the backward pass."""
    cached: int = 0
    """The numbers that one layer keeps of one token in the KV cache."""
    adaptable: dict[str, int] = {}
    """By the name of a kind of linear layer: the parameters that LoRA adds to all of them, for each unit of rank."""


class Findings(Record):
    format: Literal[1] = 1
    sources: list[SourceFindings]
    uses: dict[str, UseFindings]
    dropped: dict[str, int]
    """Rows, by reason."""
    models: dict[str, ModelShape]
    """By role: policy, reward, critic; and each classifier by the field that names it."""
    warnings: list[str] = []
    native_bf16: bool = False
    """Whether prepare's processor multiplies bf16, which is then what `precision: auto` means on it."""
