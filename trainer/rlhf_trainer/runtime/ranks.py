"""Our own collectives. Every rank must make each of these calls, in the same order."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from rlhf_api.renames import renamed_keywords
from rlhf_trainer.runtime.heartbeat import Cancelled, Heartbeat

T = TypeVar("T")
R = TypeVar("R")


@dataclass(frozen=True)
class Ranks:
    rank: int
    size: int
    device: torch.device
    heartbeat: Heartbeat

    @property
    def vigil(self) -> Heartbeat:
        """The released name of `heartbeat`."""
        return self.heartbeat

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    def gather(self, value: T) -> list[T]:
        """Every rank's value, in rank order. Tensors in it must be on the CPU."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value)
        return values

    def from_leader(self, look: Callable[[], T]) -> T:
        """What the leader sees. Nodes may see a shared volume differently for a while."""
        values: list[Any] = self.gather(look() if self.is_leader else None)
        seen: T = values[0]
        return seen

    def merge(self, results: dict[int, R]) -> list[R]:
        """Joins results that the ranks hold by index into one list, on every rank."""
        merged = {index: result for share in self.gather(results) for index, result in share.items()}
        return [merged[index] for index in range(len(merged))]

    def map_shares(self, function: Callable[[Sequence[T]], Sequence[R]], items: Sequence[T]) -> list[R]:
        """Applies `function` to one contiguous share of the items on each rank. It may make no collective call."""
        start, end = (len(items) * rank // self.size for rank in (self.rank, self.rank + 1))
        return self.merge(dict(enumerate(function(items[start:end]) if end > start else (), start)))

    def abandon_if_stopping(self) -> None:
        if any(self.gather(self.heartbeat.stop_requested)):
            raise Cancelled

    def barrier(self) -> None:
        self.gather(None)


Ranks.__init__ = renamed_keywords(vigil="heartbeat")(Ranks.__init__)  # type: ignore[method-assign]
