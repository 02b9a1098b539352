"""Running a network over a step's items, shared out among the ranks.

Every rank holds all of a step's items and draws up the same plan. So each knows how many passes the busiest
makes, and matches them with filler work: under ZeRO a pass is a collective call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import deepspeed
import torch

from rlhf_trainer.batch import Exchange, Item, Packed, plan_micro_batches
from rlhf_trainer.engine.setup import Placement, frozen_config
from rlhf_trainer.models.networks import Network

ItemT = TypeVar("ItemT", bound=Item)
R = TypeVar("R")


class Runner:
    def __init__(self, network: Network, engine: Callable[..., Any], placement: Placement) -> None:
        self._engine, self._ranks = engine, placement.ranks
        self._ranks.heartbeat.beat()
        # The general path makes a pass for each sequence, so only one item at a time keeps the ranks in step.
        self._budget = placement.compute.micro_batch_tokens if network.packs else 1

    def forward(self, exchanges: Sequence[Exchange], **options: Any) -> Any:
        return self._engine(Packed.of(exchanges, self._ranks.device), **options)

    def response_logprobs(self, exchanges: Sequence[Exchange], **options: Any) -> torch.Tensor:  # [exchanges]
        """Of the whole of each response, from one pass of a policy."""
        by_response = self.forward(exchanges, **options).logprobs.split([len(item.response) for item in exchanges])
        return torch.stack([tokens.sum() for tokens in by_response])

    @torch.no_grad()
    def infer(
        self, items: Sequence[ItemT], compute: Callable[[list[ItemT]], Sequence[R]], may_abandon: bool = False
    ) -> list[R]:
        """A result for each item, on every rank. `compute` calls `forward` once, and returns values on the CPU."""
        results: dict[int, R] = {}
        for indices, micro_batch in self._micro_batches(items):
            if may_abandon:
                self._ranks.abandon_if_stopping()
            results.update(zip(indices, compute(micro_batch), strict=False))
        return self._ranks.merge(results)

    def fits(self, items: Sequence[Item], share: float) -> bool:
        """Whether every rank takes its items in one pass, within this share of a micro-batch."""
        loads = (sum(items[index].size for indices in plan for index in indices) for plan in self._plans(items))
        return max(loads) <= self._budget * share

    def _plans(self, items: Sequence[Item]) -> list[list[list[int]]]:
        return plan_micro_batches([item.size for item in items], self._ranks.size, self._budget)

    def _micro_batches(self, items: Sequence[ItemT]) -> Iterator[tuple[list[int], list[ItemT]]]:
        """This rank's work. Filler comes with no indices."""
        for indices in self._plans(items)[self._ranks.rank]:
            self._ranks.heartbeat.beat()
            yield indices, [items[index] for index in indices] or [min(items, key=lambda item: item.size)]


class Frozen(Runner):
    """A model that only scores. It is sharded under ZeRO-3, and may wait in host memory between uses."""

    def __init__(self, network: Network, placement: Placement) -> None:
        network.requires_grad_(False)
        sharded = placement.compute.stage == 3
        self._parked = network if "frozen" in placement.compute.offload and not sharded else None
        if sharded:
            engine = deepspeed.initialize(model=network, config=frozen_config(placement))[0]
        else:
            engine = network if self._parked else network.to(placement.ranks.device)
        super().__init__(network, engine, placement)

    @contextmanager
    def on_device(self) -> Iterator[Runner]:
        if self._parked:
            self._parked.to(self._ranks.device)
        yield self
        if self._parked:
            self._parked.cpu()
