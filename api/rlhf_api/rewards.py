"""A term of a score, as ppo.rewards and evaluate.rewards list them."""

import re
from typing import Literal, Self

from pydantic import Field, field_validator, model_validator

from rlhf_api.base import Settings

RewardSection = Literal["ppo", "evaluate"]

# How a score is fetched, and not what it is. These are in no key.
DELIVERY_FIELDS = ("timeoutSeconds", "batchSize", "concurrency", "retries", "tokenEnv")
# A reward must be given up on, by name, before the watchdog ends the gang without one.
SHARE_OF_STALL_TIMEOUT = 0.9

_KINDS = ("phase", "model", "function", "url", "match")
_OPTION_KINDS = {
    **dict.fromkeys(("label", "input"), ("model",)),
    **dict.fromkeys(("batch_size", "concurrency", "retries", "token_env"), ("url",)),
    "timeout_seconds": ("function", "url", "match"),
}


class Match(Settings):
    column: str = Field(min_length=1)
    """The column that holds the right answer."""
    pattern: str | None = Field(None, min_length=1, max_length=1024)
    """A regular expression. Its last match, or that match's group, is the answer. Unset: the whole response."""

    @field_validator("pattern")
    @classmethod
    def _compiles(cls, pattern: str) -> str:
        try:
            groups = re.compile(pattern).groups
        except (re.error, OverflowError, RecursionError) as error:
            raise ValueError(f"is not a regular expression: {error}") from None
        if groups > 1:
            raise ValueError(f"has {groups} groups, but one marks the answer; write the others as (?:...)")
        return pattern


class RewardTerm(Settings):
    name: str = Field(pattern=r"^[A-Za-z][A-Za-z0-9_-]*$", max_length=63)
    """Its name in metrics and messages."""
    weight: float = 1
    """Its weight in the sum."""
    phase: Literal["reward"] | None = None
    """Score with the model that this phase trained."""
    model: str | None = Field(None, min_length=1, max_length=4096)
    """Score with a Hugging Face sequence classifier: a hub id, id@revision, or a folder."""
    label: str | None = Field(None, min_length=1)
    """For a model with several labels: the one whose probability is the score."""
    input: Literal["exchange", "pair", "response"] = "exchange"
    """What a model reads: prompt and response as one text or chat, as a pair of texts, or the response alone."""
    function: str | None = Field(None, pattern=r"^.+\.py:[A-Za-z_][A-Za-z0-9_]*$", max_length=4096)
    """Score with a Python function, written file.py:name."""
    match: Match | None = None
    """Score 1 for an answer that equals a column's, and 0 for any other."""
    url: str | None = Field(None, pattern=r"^https?://[^\s/]\S*$", max_length=4096)
    """Score with a service, which is sent a function's keywords as JSON."""
    token_env: str | None = Field(None, pattern=r"^[A-Z_][A-Z0-9_]*$", max_length=253)
    """For a url: the environment variable whose value is sent as a bearer token."""
    batch_size: int = Field(16, ge=1)
    """For a url: responses in one request."""
    concurrency: int = Field(8, ge=1, le=256)
    """For a url: requests that each rank has open at once."""
    retries: int = Field(4, ge=0, le=20)
    """For a url: how often a request is repeated after a timeout, a lost connection, or status 408, 429 or 5xx."""
    timeout_seconds: float | None = Field(None, gt=0)
    """How long one request or call may take. Unset: 60 for a url, else nine tenths of stallTimeoutSeconds."""

    @model_validator(mode="after")
    def _one_kind(self) -> Self:
        kinds = [kind for kind in _KINDS if getattr(self, kind) is not None]
        if len(kinds) != 1:
            raise ValueError("set exactly one of phase, model, function, url and match")
        for option, takers in _OPTION_KINDS.items():
            if option in self.model_fields_set and kinds[0] not in takers:
                alias = RewardTerm.model_fields[option].alias
                raise ValueError(f"{alias} is for {' or '.join(takers)}, and does nothing with {kinds[0]}; remove it")
        return self
