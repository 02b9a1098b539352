"""Verifiable answers: 1 where a response's answer equals its row's, and 0 where it does not."""

import re
from collections.abc import Collection, Sequence
from fractions import Fraction

from rlhf_api.rewards import Match
from rlhf_trainer.scoring.completion import Completion, Reward

# Bounded, so that no answer can ask for a number of a billion digits.
_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3}){1,30}|\d{1,100})(\.\d{1,100})?|\.\d{1,100}|\d{1,100}/[1-9]\d{0,99})")


def find_column(wanted: str, columns: Collection[str]) -> str | None:
    """Letter case and outer spaces do not count."""
    alike = (name for name in columns if name.strip().lower() == wanted.strip().lower())
    return wanted if wanted in columns else next(alike, None)


def canonical(answer: str) -> Fraction | str:
    """1,000 is 1000 and $2.50 is 5/2. Other text loses its letter case, extra spaces and a closing full stop."""
    text = " ".join(answer.split()).casefold().replace("\N{MINUS SIGN}", "-").removesuffix(".")
    number = text.replace("$", "").strip()
    return Fraction(number.replace(",", "")) if _NUMBER.fullmatch(number) else text


def match_reward(settings: Match) -> Reward:
    def find(text: str) -> str | None:
        found = re.findall(settings.pattern, text) if settings.pattern else [text]
        return found[-1] if found else None

    def score(item: Completion) -> float | None:
        given = item.columns[find_column(settings.column, item.columns) or settings.column]
        if given is None or not (expected := str(given)).strip():
            return None
        # The column may hold a whole solution, or the bare answer.
        answer, right = find(item.text), find(expected) or expected
        return float(answer is not None and canonical(answer) == canonical(right))

    def reward(completions: Sequence[Completion]) -> list[float | None]:
        return [score(item) for item in completions]

    return reward
