"""The statistics with which evaluate compares two models' responses to the same prompts."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from rlhf_api.verdict import wilson_interval


def win_rate(before: Sequence[float], after: Sequence[float]) -> dict[str, float]:
    """Returns how often `after` scores higher, with a confidence interval and the counts. A tie is half a win."""
    signs = np.sign(np.subtract(after, before))
    rate = float(signs.mean() + 1) / 2
    low, high = wilson_interval(rate, len(signs))
    counts = {name: int((signs == sign).sum()) for name, sign in {"wins": 1, "ties": 0, "losses": -1}.items()}
    return {"win_rate": rate, "win_rate_low": low, "win_rate_high": high, "prompts": len(signs), **counts}


def length_share(gains: np.ndarray, growths: np.ndarray) -> float | None:
    """Returns the fraction of the mean gain in reward that the change in response length explains.

    It fits a line to each prompt's gain in reward against its growth in length. The intercept is the gain at equal
    length, and the rest of the mean gain is put down to length. Returns None if the mean gain is not positive.
    """
    if gains.mean() <= 0:
        return None
    spread = growths.var()
    slope = ((growths - growths.mean()) * gains).mean() / spread if spread else 0.0
    return float(slope * growths.mean() / gains.mean())


def diversity(responses: Sequence[Sequence[int]]) -> float:
    """Returns distinct-2: the distinct token bigrams over all bigrams. A response's first token counts as one too."""
    pairs = [pair for response in responses for pair in pairwise([-1, *response])]
    return len(set(pairs)) / len(pairs)
