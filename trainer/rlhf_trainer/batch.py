"""Packed batches, and how a step's items are cut over ranks and micro-batches.

Nothing here looks at a token's id: every position and every mask comes from lengths.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Protocol

import torch
from torch import Tensor

# Reading shared prompts once costs copies in every layer, so it must spare this share of the tokens.
MIN_SHARED = 0.05


class Item(Protocol):
    """What must stay together in one micro-batch: an exchange, a pair, a scored response."""

    @property
    def size(self) -> int: ...


@dataclass(frozen=True)
class Exchange:
    prompt: list[int]  # never empty: its last token predicts the response's first
    response: list[int]

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.response)

    def as_plain_text(self) -> "Exchange":
        """The same tokens, with all but the first to be predicted."""
        return Exchange(self.prompt[:1], self.prompt[1:] + self.response)


@dataclass(frozen=True)
class Packed:
    tokens: Tensor  # [tokens] every exchange end to end, without padding
    positions: Tensor  # [tokens] from 0 in each exchange
    response_index: Tensor  # [response tokens] where they are in `tokens`
    lengths: list[int]
    response_lengths: list[int]
    sharing: tuple[Tensor, Tensor] | None  # see `find_shared_prompts`

    @classmethod
    def of(cls, exchanges: Sequence[Exchange], device: torch.device) -> "Packed":
        tokens = torch.tensor(list(chain.from_iterable(item.prompt + item.response for item in exchanges)))
        lengths = [item.size for item in exchanges]
        positions = torch.cat([torch.arange(length) for length in lengths])
        prompt_lengths = torch.tensor([len(item.prompt) for item in exchanges]).repeat_interleave(torch.tensor(lengths))
        response_index = (positions >= prompt_lengths).nonzero()[:, 0]
        response_lengths = [len(item.response) for item in exchanges]
        on_device = tokens.to(device), positions.to(device), response_index.to(device)
        return cls(*on_device, lengths, response_lengths, find_shared_prompts(exchanges, device))

    @property
    def predictor_index(self) -> Tensor:
        """[response tokens] the position before each, whose output predicts it and values the state before it."""
        return self.response_index - 1


def find_shared_prompts(exchanges: Sequence[Exchange], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """The places of the packed tokens that repeat no earlier prompt; and for every token, which of those it is."""
    spared = sum(len(item.prompt) for item in exchanges) - sum(map(len, {tuple(item.prompt) for item in exchanges}))
    if spared < sum(item.size for item in exchanges) * MIN_SHARED:
        return None
    starts: dict[tuple[int, ...], int] = {}
    distinct: list[int] = []
    sources: list[int] = []
    for item in exchanges:
        start = starts.setdefault(tuple(item.prompt), len(distinct))
        repeated = len(item.prompt) if start < len(distinct) else 0
        own = range(len(sources) + repeated, len(sources) + item.size)
        sources += [*range(start, start + repeated), *range(len(distinct), len(distinct) + len(own))]
        distinct += own
    return torch.tensor(distinct, device=device), torch.tensor(sources, device=device)


def cut_by_tokens(indices: Sequence[int], sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Runs of at most `budget` tokens. An item that alone is larger gets a run of its own."""
    runs: list[list[int]] = []
    room = 0
    for index in indices:
        if sizes[index] > room:
            runs.append([])
            room = budget
        runs[-1].append(index)
        room -= sizes[index]
    return runs


def plan_micro_batches(sizes: Sequence[int], ranks: int, budget: int) -> list[list[list[int]]]:
    """For each rank, its micro-batches of item indices. All get equally many; an empty one means filler work."""
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += sizes[index]
    plans = [cut_by_tokens(share, sizes, budget) for share in shares]
    rounds = max(map(len, plans))
    return [plan + [[] for _ in range(rounds - len(plan))] for plan in plans]
