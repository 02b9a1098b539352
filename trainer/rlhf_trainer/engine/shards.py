"""Where DeepSpeed keeps this rank's share of the float32 weights and of Adam's moments, at each ZeRO stage."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from rlhf_trainer.checkpoints.state import Stateful, TensorShard
from rlhf_trainer.engine.setup import Placement
from rlhf_trainer.engine.weights import Weights

MOMENTS = ("exp_avg", "exp_avg_sq")
_LOSS_SCALE = ("cur_scale", "cur_iter", "last_overflow_iter", "cur_hysteresis")


@dataclass(frozen=True)
class _Share:
    master: Tensor  # what Adam steps: a parameter, or a flat buffer that holds many
    offset: int  # in `master`
    start: int  # in the parameter
    count: int

    def of(self, tensor: Tensor) -> Tensor:
        return tensor.detach().view(-1)[self.offset : self.offset + self.count]


class TrainingState:
    """What a checkpoint holds of one learner: float32 weights, Adam's moments, its step count and the loss scale."""

    def __init__(self, engine: Any, adam: torch.optim.Optimizer, weights: Weights, placement: Placement) -> None:
        self._wrapper, self._adam, self._weights, self._placement = engine.optimizer, adam, weights, placement
        self.updates = 0

    def pieces(self) -> Iterator[TensorShard]:
        # Under ZeRO-0 every rank holds everything.
        saved = self._placement.compute.stage > 0 or self._placement.ranks.is_leader
        for name, share in self._shares():
            yield TensorShard(f"weight/{name}", share.start, share.of(share.master), saved)
            for moment in MOMENTS:
                values = share.of(adam_state(self._adam, share.master)[moment])
                yield TensorShard(f"{moment}/{name}", share.start, values, saved)
        # The 16-bit weights are not saved. On a resume they are filled from the saved float32 weights.
        for piece in self._weights.held():
            yield TensorShard(f"weight/{piece.name}", piece.start, piece.values, saved=False)

    def state_dict(self) -> dict[str, Any]:
        scaler = self._loss_scaler()
        return {"updates": self.updates, "loss_scale": scaler and {name: getattr(scaler, name) for name in _LOSS_SCALE}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.updates = state["updates"]
        for of_tensor in self._adam.state.values():
            of_tensor["step"].fill_(self.updates)
        if scaler := self._loss_scaler():
            for name, value in (state["loss_scale"] or {}).items():
                setattr(scaler, name, value)
        self._weights.forget_copies()

    def is_finite(self) -> bool:
        return self._weights.are_finite()

    def _loss_scaler(self) -> Any:
        if self._placement.dtype != torch.float16:
            return None
        return self._wrapper.loss_scaler

    def _shares(self) -> Iterator[tuple[str, _Share]]:
        find = [self._whole, self._flat_share, self._flat_share, self._sharded_share][self._placement.compute.stage]
        for name, parameter in self._weights.trained.items():
            if share := find(parameter):
                yield name, share

    def _whole(self, parameter: nn.Parameter) -> _Share:
        groups = zip(getattr(self._wrapper, "fp16_groups", ()), getattr(self._wrapper, "fp32_groups", ()), strict=True)
        masters = (master for group in groups for half, master in zip(*group, strict=True) if half is parameter)
        return _Share(next(masters, parameter), 0, 0, parameter.numel())

    def _flat_share(self, parameter: Any) -> _Share | None:
        if (mapping := parameter._hp_mapping) is None:
            return None
        master = self._wrapper.single_partition_of_fp32_groups[mapping.param_group_index]
        within = mapping.lp_fragment_address
        return _Share(master, mapping.hp_fragment_address.start, within.start, within.numel)

    def _sharded_share(self, parameter: Any) -> _Share:
        group, offset, padded = self._wrapper.grad_position[self._wrapper.get_param_id(parameter)]
        start = self._placement.ranks.rank * padded
        count = min(padded, max(parameter.ds_numel - start, 0))
        return _Share(self._wrapper.fp32_partitioned_groups_flat[group], offset, start, count)


def adam_state(adam: torch.optim.Optimizer, master: Tensor) -> dict[str, Tensor]:
    """Returns Adam's state for a tensor, and allocates it if Adam has not yet taken its first step."""
    state: dict[str, Tensor] = adam.state[master]
    if not state:
        state.update({moment: torch.zeros_like(master) for moment in MOMENTS}, step=master.new_zeros(()))
    return state


def are_finite(states: Iterable[Stateful]) -> bool:
    """Returns whether the weights of every learner among `states` are finite. Call it on every rank."""
    return all(state.is_finite() for state in states if isinstance(state, TrainingState))
