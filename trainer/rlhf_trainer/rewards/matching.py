"""The `match` reward: 1 if the answer in a response equals the answer in a column of its row, and 0 otherwise."""

import re
from collections.abc import Collection, Sequence
from decimal import Decimal
from fractions import Fraction

from rlhf_api.rewards import Match
from rlhf_trainer.rewards.completion import Completion, Reward

# The digits are bounded and exponents are not accepted, so that "1e999999999" is never expanded into a number.
_NUMBER = re.compile(r"[-+]?((\d{1,3}(,\d{3}){1,30}|\d{1,100})(\.\d{1,100})?|\.\d{1,100}|\d{1,100}/[1-9]\d{0,99})")


def find_columns(wanted: str, columns: Collection[str]) -> list[str]:
    """Returns the columns called `wanted`, ignoring letter case and outer spaces, with an exact match first.

    There can be several, because each data source may spell the name in its own way.
    """
    return sorted((name for name in columns if name.strip().lower() == wanted.strip().lower()), key=wanted.__ne__)


def canonical(answer: str) -> Fraction | str:
    """Returns the form in which answers are compared.

    A number becomes its value: "1,000" is 1000 and "$2.50" is 5/2. Other text loses its letter case, extra spaces and
    a closing full stop.
    """
    text = " ".join(answer.split()).casefold().replace("\N{MINUS SIGN}", "-").removesuffix(".")
    number = text.replace("$", "").strip()
    return Fraction(number.replace(",", "")) if _NUMBER.fullmatch(number) else text


def match_reward(settings: Match) -> Reward:
    def find(text: str) -> str | None:
        found = re.findall(settings.pattern, text) if settings.pattern else [text]
        return found[-1] if found else None

    def score(item: Completion) -> float | None:
        values = (item.columns[name] for name in find_columns(settings.column, item.columns))
        given = next((value for value in values if value is not None), "")
        if not (expected := f"{Decimal(repr(given)):f}" if isinstance(given, float) else str(given)).strip():
            return None
        # The column may hold the bare answer, or a whole solution.
        if not isinstance(right := canonical(expected), Fraction):
            right = canonical(find(expected) or expected)
        return float((answer := find(item.text)) is not None and canonical(answer) == right)

    def reward(completions: Sequence[Completion]) -> list[float | None]:
        return [score(item) for item in completions]

    return reward
