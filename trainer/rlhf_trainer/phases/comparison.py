"""The figures by which two models' answers to the same prompts are compared."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rlhf_api.verdict import wilson_interval


def win_rate(before: Sequence[float], after: Sequence[float]) -> dict[str, float]:
    """A tie counts as half."""
    signs = np.sign(np.subtract(after, before))
    rate = float(signs.mean() + 1) / 2
    low, high = wilson_interval(rate, len(signs))
    counts = {name: int((signs == sign).sum()) for name, sign in {"wins": 1, "ties": 0, "losses": -1}.items()}
    return {"win_rate": rate, "win_rate_low": low, "win_rate_high": high, "prompts": len(signs), **counts}


def length_share(gains: np.ndarray, growths: np.ndarray) -> float | None:
    """Of the mean gain in reward, the part that a line through each prompt's growth in length and gain accounts for.

    The line's intercept is the gain at equal length. None where there is no gain to account for.
    """
    if gains.mean() <= 0:
        return None
    spread = growths.var()
    slope = ((growths - growths.mean()) * gains).mean() / spread if spread else 0.0
    return float(slope * growths.mean() / gains.mean())


def diversity(responses: Sequence[Sequence[int]]) -> float:
    """The share of all the responses' token pairs that differ from each other, each one's first token included."""
    pairs = [pair for response in responses for pair in pairwise([-1, *response])]
    return len(set(pairs)) / len(pairs)
