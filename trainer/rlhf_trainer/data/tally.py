"""Collects the statistics in findings.json, such as row counts and length percentiles, as rows pass through prepare."""

import sys
from collections import Counter
from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Literal

from rlhf_api.findings import Lengths, Stretch, UseFindings
from rlhf_trainer.data.chat_tokenizer import ChatTokenizer
from rlhf_trainer.data.conversation import Conversation, opening
from rlhf_trainer.data.encode import Segments
from rlhf_trainer.data.sources import Row

EMPTY_PROMPT = "with an empty prompt"


class LongerWins:
    """Counts how often the chosen answer has more characters than the rejected one. A tie counts as half."""

    def __init__(self) -> None:
        self._pairs, self._wins = 0, 0.0

    def add(self, answers: tuple[str, ...]) -> None:
        if len(answers) == 2:
            chosen, rejected = (len(answer.strip()) for answer in answers)
            self._pairs, self._wins = self._pairs + 1, self._wins + (0.5 if chosen == rejected else chosen > rejected)

    @property
    def share(self) -> float | None:
        return self._wins / self._pairs if self._pairs else None


class SourceTally:
    """Counts one source's rows, and how many have each trait, such as "multi-turn"."""

    def __init__(self) -> None:
        self.rows, self.longer_wins = 0, LongerWins()
        self.traits: Counter[str] = Counter()

    def watch(self, rows: Iterable[Row]) -> Iterator[Row]:
        for row in rows:
            self.rows += 1
            if not row.fault:
                self.longer_wins.add(row.answers)
                self.traits.update(_traits(row))
            yield row


def _traits(row: Row) -> list[str]:
    roles = [role for role, _ in row.prompt.turns] if isinstance(row.prompt, Conversation) else []
    traits = {
        "multi-turn": "assistant" in roles,
        "with a system message": "system" in roles,
        "with one speaker's turns joined": row.spoke_twice,
        EMPTY_PROMPT: not opening(row.prompt).strip(),
        "with an empty answer": not all(answer.strip() for answer in row.answers),
        "with identical answers": len(set(row.answers)) < len(row.answers),
    }
    return [name for name, holds in traits.items() if holds]


class _LengthTally:
    def __init__(self) -> None:
        self._lengths: Counter[int] = Counter()
        self._kept = self._cut = 0

    def add(self, whole: int, kept: int) -> None:
        self._lengths[whole] += 1
        self._kept, self._cut = self._kept + kept, self._cut + (kept < whole)

    def summary(self) -> Lengths | None:
        if not (count := self._lengths.total()):
            return None
        lengths = sorted(self._lengths)
        reached = list(zip(lengths, accumulate(self._lengths[length] for length in lengths), strict=True))
        median, high = (next(length for length, seen in reached if seen >= share * count) for share in (0.5, 0.95))
        shares = {"mean_kept": self._kept / count, "cut_fraction": self._cut / count}
        return Lengths(median=median, percentile_95=high, longest=lengths[-1], **shares)


class UseTally:
    """Counts the samples of one use, such as sft, with their lengths before and after truncation."""

    def __init__(self, codec: ChatTokenizer, measures_lengths: bool) -> None:
        self._codec, self._measures_lengths = codec, measures_lengths
        self._prompts, self._responses, self._longer_wins = _LengthTally(), _LengthTally(), LongerWins()
        self._example: Segments = []
        self.rows: Counter[str] = Counter()  # by table: "train" or "eval"

    def add(self, table: str, row: Row, segments: Segments, prompt_length: int | None = None) -> None:
        """Counts one sample. Passing `prompt_length`, the length before any cut, saves tokenising the prompt again."""
        self.rows[table] += 1
        self._example = self._example or segments
        prompt, *responses = segments
        if table == "eval" and len(responses) == 2:
            self._longer_wins.add(row.answers)
        if not self._measures_lengths:
            return
        codec = self._codec
        self._prompts.add(prompt_length or len(codec.framed(row.prompt)), len(prompt))
        for answer, kept in zip(row.answers, responses, strict=False):
            whole = (
                kept if codec.has_ended(kept) else codec.response(codec.lead(row.prompt) + answer, limit=sys.maxsize)
            )
            self._responses.add(len(whole), len(kept))

    def findings(self) -> UseFindings:
        roles: tuple[Literal["prompt", "response", "chosen", "rejected"], ...]
        roles = ("prompt", "chosen", "rejected") if len(self._example) == 3 else ("prompt", "response")
        return UseFindings(
            rows=self.rows["train"],
            held_out_rows=self.rows["eval"],
            prompt_lengths=self._prompts.summary(),
            response_lengths=self._responses.summary(),
            held_out_longer_wins=self._longer_wins.share,
            example=[
                Stretch(role=role, text=self._codec.tokenizer.decode(tokens), tokens=len(tokens))
                for role, tokens in zip(roles, self._example, strict=False)
            ],
        )
