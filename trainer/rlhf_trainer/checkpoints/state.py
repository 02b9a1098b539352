"""What a checkpoint is made of."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, Protocol

from torch import Tensor


@dataclass(frozen=True)
class TensorShard:
    """A stretch of a named, flattened tensor that this rank holds. It is saved from, and loaded into, in place.

    A piece says nothing of ranks or ZeRO stages, so a checkpoint loads on any shape.
    """

    name: str
    start: int
    values: Tensor  # [elements]
    saved: bool = True  # false where it is a copy of what some rank saves


class Stateful(Protocol):
    """Whatever outlives a step."""

    def state_dict(self) -> dict[str, Any]:
        """Plain values, the same on every rank."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called after the pieces have been filled."""

    def pieces(self) -> Iterable[TensorShard]: ...


class PlainState:
    """For a class whose whole state is the attributes named in `remembered`."""

    remembered: tuple[str, ...] = ()

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in self.remembered}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name in self.remembered:
            setattr(self, name, state[name])

    def pieces(self) -> Iterable[TensorShard]:
        return ()


Piece = TensorShard  # the released name
