"""Packed batches, and how a step's items are divided among ranks and micro-batches.

Nothing here looks at a token's id: every position and every loss mask comes from lengths and recorded spans.
"""

from bisect import bisect_right
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain, pairwise
from typing import Protocol

import torch
from torch import Tensor

# Computing a shared prompt once costs extra copies in every layer, so it must save at least this share of the tokens.
MIN_SHARED = 0.05
# A padded micro-batch may be this many times as large as its sequences. A lower limit would mean more passes.
MAX_PADDED = 2


class Item(Protocol):
    """Something that must stay whole in one micro-batch: an exchange, a preference pair or a scored response."""

    @property
    def size(self) -> int:
        """The number of tokens."""


def sequence_lengths(item: Item) -> Sequence[int]:
    """An item of several sequences, such as a pair, lists their `lengths`."""
    return getattr(item, "lengths", (item.size,))


@dataclass(frozen=True)
class Exchange:
    """Token ids: a prompt, which is never trained on, and all that follows it. As a rule, that is one sequence."""

    prompt: list[int]  # never empty, since its last token predicts the response's first token
    response: list[int]
    # The loss mask: (start, end) spans of `response` that the model did not write, such as a tool's output. The model
    # attends to these tokens, but they get no loss, log-prob, value or advantage.
    observed: tuple[tuple[int, int], ...] = ()
    # Where in `response` a new sequence starts, because an episode's history was rewritten. An observed span starts
    # there too, and is that sequence's prompt.
    forks: tuple[int, ...] = ()
    continues: bool = False  # whether this is a later one of another exchange's `sequences`

    def __post_init__(self) -> None:
        bounds = [0, *chain.from_iterable(self.observed), len(self.response)]
        if bounds != sorted(bounds):
            raise ValueError(f"The spans {self.observed} must be in order, within {len(self.response)} tokens.")
        if self.forks and [start for start, end in self.observed if start in self.forks and start < end] != [
            *self.forks
        ]:
            raise ValueError(f"Each of the forks {self.forks} must start one of the spans {self.observed}.")

    def sequences(self) -> list["Exchange"]:
        """Returns the sequences that a model reads apart. Their trained tokens, end to end, are this exchange's."""
        if not self.forks:
            return [self]
        ends, parts = dict(self.observed), []
        for start, stop in pairwise([None, *self.forks, len(self.response)]):
            first = 0 if start is None else ends[start]
            assert stop is not None
            prompt = self.prompt if start is None else self.response[start:first]
            spans = tuple((begin - first, end - first) for begin, end in self.observed if first <= begin < stop)
            parts.append(Exchange(prompt, self.response[first:stop], spans, continues=start is not None))
        return parts

    @property
    def size(self) -> int:
        return len(self.prompt) + len(self.response)

    @property
    def trained_tokens(self) -> int:
        """The number of response tokens that the model wrote."""
        return len(self.response) - sum(end - start for start, end in self.observed)

    def loss_mask(self) -> Tensor:  # [response tokens] True where the model wrote the token
        mask = torch.ones(len(self.response), dtype=torch.bool)
        for start, end in self.observed:
            mask[start:end] = False
        return mask

    def as_plain_text(self) -> "Exchange":
        """Returns the same tokens as a document, in which every token but the first is trained on."""
        return Exchange(self.prompt[:1], self.prompt[1:] + self.response)


@dataclass(frozen=True)
class Packed:
    """The exchanges of one micro-batch as tensors, end to end and without padding."""

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens] from 0 in each exchange
    response_index: Tensor  # [trained tokens] their indices in `tokens`
    lengths: list[int]
    response_lengths: list[int]  # the number of trained tokens of each exchange
    sharing: tuple[Tensor, Tensor] | None  # see `find_shared_prompts`

    @classmethod
    def of(cls, exchanges: Sequence[Exchange], device: torch.device) -> "Packed":
        exchanges = sequences_of(exchanges)
        tokens = torch.tensor(list(chain.from_iterable(item.prompt + item.response for item in exchanges)))
        lengths = [item.size for item in exchanges]
        positions = torch.cat([torch.arange(length) for length in lengths])
        prompt_lengths = torch.tensor([len(item.prompt) for item in exchanges]).repeat_interleave(torch.tensor(lengths))
        response_index = only_trained((positions >= prompt_lengths).nonzero()[:, 0], exchanges)
        response_lengths = [item.trained_tokens for item in exchanges]
        on_device = tokens.to(device), positions.to(device), response_index.to(device)
        return cls(*on_device, lengths, response_lengths, find_shared_prompts(exchanges, device))

    @property
    def predictor_index(self) -> Tensor:
        """[trained tokens] the index of the token before each. Its output predicts the token, and gives its value."""
        return self.response_index - 1


def sequences_of(exchanges: Sequence[Exchange]) -> list[Exchange]:
    return [sequence for exchange in exchanges for sequence in exchange.sequences()]


def only_trained(values: Tensor, exchanges: Sequence[Exchange]) -> Tensor:  # [response tokens] -> [trained tokens]
    """Applies the exchanges' loss masks to a tensor that has an entry for each of their response tokens."""
    if not any(item.observed for item in exchanges):
        return values
    return values[torch.cat([item.loss_mask() for item in exchanges])]


def find_shared_prompts(exchanges: Sequence[Exchange], device: torch.device) -> tuple[Tensor, Tensor] | None:
    """Plans a pass that computes each distinct prompt once. Returns None if that would save too little.

    The first tensor holds the indices of the packed tokens to compute: all but those of repeated prompts. The second
    gives, for every packed token, the entry of the first tensor whose result it takes.
    """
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
    """Cuts `indices` into consecutive batches of at most `budget` tokens. A larger item gets a batch of its own."""
    runs: list[list[int]] = []
    room = 0
    for index in indices:
        if sizes[index] > room:
            runs.append([])
            room = budget
        runs[-1].append(index)
        room -= sizes[index]
    return runs


def pack_by_tokens(indices: Sequence[int], sizes: Sequence[int], budget: int) -> list[list[int]]:
    """Like `cut_by_tokens`, but smaller items fill the room that larger ones leave: first fit, decreasing.

    The fullest batch comes first. The ranks wait for each other in every pass, so their light passes should coincide.
    """
    waiting = sorted(indices, key=lambda index: -sizes[index])[::-1]
    batches = []
    while waiting:
        batch = [waiting.pop()]
        room = budget - sizes[batch[0]]
        while fitting := bisect_right(waiting, room, key=sizes.__getitem__):
            batch.append(waiting.pop(fitting - 1))
            room -= sizes[batch[-1]]
        batches.append(batch)
    return sorted(batches, key=lambda batch: -sum(sizes[index] for index in batch))


def padded_tokens(lengths: Sequence[int]) -> int:
    return len(lengths) * max(lengths, default=0)


def cut_by_padded_tokens(indices: Sequence[int], lengths: Sequence[Sequence[int]], budget: int) -> list[list[int]]:
    """Like `cut_by_tokens`, for batches that are padded. `lengths` has the lengths of each item's sequences.

    Padding counts towards `budget`, and an item starts a new batch rather than make the last one mostly padding.
    """
    runs: list[list[int]] = []
    rows = longest = tokens = 0
    for index in sorted(indices, key=lambda index: -max(lengths[index])):
        own = lengths[index]
        if not runs or (rows + len(own)) * longest > min(budget, MAX_PADDED * (tokens + sum(own))):
            runs.append([])
            rows, longest, tokens = 0, max(own), 0
        runs[-1].append(index)
        rows, tokens = rows + len(own), tokens + sum(own)
    return runs


def divide_among_ranks(sizes: Sequence[int], ranks: int, continues: Sequence[bool] = ()) -> list[list[int]]:
    """Returns each rank's item indices, largest item first, with about the same number of tokens on each rank.

    An item that `continues` stays with the one before it, so that one rank has all the sequences of an episode.
    """
    if any(continues):
        starts = [index for index, is_later in enumerate(continues) if not is_later]
        runs = [range(start, stop) for start, stop in pairwise([*starts, len(sizes)])]
        by_run = divide_among_ranks([sum(sizes[index] for index in run) for run in runs], ranks)
        return [sorted((index for at in own for index in runs[at]), key=lambda index: -sizes[index]) for own in by_run]
    shares: list[list[int]] = [[] for _ in range(ranks)]
    loads = [0] * ranks
    for index in sorted(range(len(sizes)), key=lambda index: -sizes[index]):
        lightest = loads.index(min(loads))
        shares[lightest].append(index)
        loads[lightest] += sizes[index]
    return shares


def plan_micro_batches(
    sizes: Sequence[int],
    ranks: int,
    budget: int,
    padded_lengths: Sequence[Sequence[int]] | None = None,
    continues: Sequence[bool] = (),
) -> list[list[list[int]]]:
    """Returns each rank's micro-batches, as lists of item indices, with about the same number of tokens on each rank.

    Every rank gets the same number of micro-batches. An empty one stands for a dummy pass, which keeps a rank with
    less work in step with the others. For a model that pads, `padded_lengths` has each item's sequences' lengths.
    """
    shares = divide_among_ranks(sizes, ranks, continues)
    if padded_lengths is None:
        plans = [pack_by_tokens(share, sizes, budget) for share in shares]
    else:
        plans = [cut_by_padded_tokens(share, padded_lengths, budget) for share in shares]
    rounds = max(map(len, plans))
    return [plan + [[] for _ in range(rounds - len(plan))] for plan in plans]
