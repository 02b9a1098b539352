"""Turns evaluate's metrics into the verdict that the CLI summary, the HTML report and the model card all show."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Literal

Z_95 = 1.959964
MOSTLY = 0.5

_HEADLINES = {"better": "The model got better", "worse": "The model got worse", "unclear": "No clear difference"}


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    """Returns the 95% Wilson interval of a proportion. It is too wide, never too narrow, if ties count as halves."""
    pull = Z_95**2 / count
    centre, reach = share + pull / 2, math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((centre - reach) / (1 + pull), 0.0), min((centre + reach) / (1 + pull), 1.0)


def with_interval(share: float, count: float) -> str:
    low, high = wilson_interval(share, count)
    return f"{share:.1%} (95% interval {low:.1%} to {high:.1%})"


@dataclass(frozen=True)
class Verdict:
    kind: Literal["better", "worse", "unclear"]
    detail: str
    cautions: list[str]

    @classmethod
    def of(cls, metrics: Mapping[str, float]) -> "Verdict":
        better, worse = metrics["win_rate_low"] > 0.5, metrics["win_rate_high"] < 0.5
        detail = (
            f"Its win rate against the model that it started from is "
            f"{with_interval(metrics['win_rate'], metrics['prompts'])} on {metrics['prompts']:,.0f} held-out prompts: "
            f"{metrics['wins']:,.0f} won, {metrics['ties']:,.0f} tied, {metrics['losses']:,.0f} lost."
        )
        return cls("better" if better else "worse" if worse else "unclear", detail, _cautions(metrics))

    @property
    def headline(self) -> str:
        return _HEADLINES[self.kind]

    def __str__(self) -> str:
        return " ".join([f"{self.headline}.", self.detail, *self.cautions])


def _cautions(metrics: Mapping[str, float]) -> list[str]:
    cautions = []
    if metrics["judge_was_trained_on"]:
        cautions.append(
            "The judge is a reward that the model was trained on, so it cannot tell a better model from one that "
            "games it. Name another in evaluate.rewards."
        )
    if metrics.get("length_share", 0) > MOSTLY:
        cautions.append(
            f"The gain is mostly length: answers went from {metrics['response_tokens_before']:.1f} to "
            f"{metrics['response_tokens_after']:.1f} tokens, which accounts for "
            f"{min(metrics['length_share'], 1):.0%} of it."
        )
    return cautions
