"""Runs a network over a step's items, which are divided among the ranks.

Every rank holds all of a step's items and computes the same plan of micro-batches. A rank with fewer micro-batches
than the busiest one makes up the difference with dummy passes, because under ZeRO a pass is a collective call.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, TypeVar

import torch

from rlhf_trainer.batch import Exchange, Item, Packed, padded_tokens, plan_micro_batches, sequence_lengths, sequences_of
from rlhf_trainer.engine.placing import load_whole, shard_frozen, visiting
from rlhf_trainer.engine.setup import Placement
from rlhf_trainer.models.flops import ModelCost
from rlhf_trainer.models.networks import Network
from rlhf_trainer.runtime.ranks import Ranks

ItemT = TypeVar("ItemT", bound=Item)
R = TypeVar("R")


class Runner:
    def __init__(self, network: Network, engine: Callable[..., Any], placement: Placement) -> None:
        self._engine, self._ranks = engine, placement.ranks
        self._ranks.heartbeat.beat()
        self._budget, self._pads = placement.compute.micro_batch_tokens, not network.packs
        self._cost, self._flops = ModelCost(network.model), placement.flops
        # Whether the micro-batch under way only keeps this rank in step, so that its results must be dropped.
        self.is_dummy_pass = False

    @property
    def ranks(self) -> Ranks:
        return self._ranks

    def forward(self, exchanges: Sequence[Exchange], **options: Any) -> Any:
        batch = Packed.of(exchanges, self._ranks.device)
        if not self.is_dummy_pass:
            self._flops.total += self._cost.of_batch(batch, not self._pads, backward=torch.is_grad_enabled())
        return self._engine(batch, **options)

    def response_logprobs(self, exchanges: Sequence[Exchange], **options: Any) -> torch.Tensor:  # [exchanges]
        """Returns the summed log-prob of each response's trained tokens, from one pass of a policy."""
        by_response = self.forward(exchanges, **options).logprobs.split([item.trained_tokens for item in exchanges])
        return torch.stack([tokens.sum() for tokens in by_response])

    def infer(
        self, items: Sequence[ItemT], compute: Callable[[list[ItemT]], Sequence[R]], may_abandon: bool = False
    ) -> list[R]:
        """Returns a result for each item, on every rank.

        `compute` gets one micro-batch, calls `forward` once, and returns a value on the CPU for each item. With
        `may_abandon`, a request to stop raises Cancelled between two micro-batches.
        """
        return self._ranks.merge(self._infer_own(items, compute, may_abandon))

    @torch.no_grad()
    def _infer_own(
        self, items: Sequence[ItemT], compute: Callable[[list[ItemT]], Sequence[R]], may_abandon: bool = False
    ) -> dict[int, R]:
        results: dict[int, R] = {}
        for indices, micro_batch in self._micro_batches(items):
            if may_abandon:
                self._ranks.abandon_if_stopping()
            results.update(zip(indices, compute(micro_batch), strict=False))
        return results

    def token_outputs(
        self, exchanges: Sequence[Exchange], batch_size: int, own_only: bool = False, **options: Any
    ) -> torch.Tensor:
        """Returns [outputs, trained tokens] on every rank's CPU: three outputs for a policy, and one for a scorer.

        Pass the `batch_size` that the updates will use. Batches of the same shape have the same rounding errors, which
        makes PPO's first probability ratio exactly 1. With `own_only`, a rank gets only the exchanges that it ran.
        """
        return self._token_outputs(exchanges, batch_size, own_only, partial(self.forward, **options))

    def _token_outputs(
        self, exchanges: Sequence[Exchange], batch_size: int, own_only: bool, forward: Callable[[list[Exchange]], Any]
    ) -> torch.Tensor:
        outputs = 0

        def by_exchange(micro_batch: list[Exchange]) -> list[torch.Tensor]:
            nonlocal outputs
            output = forward(micro_batch)
            rows = torch.stack(output if isinstance(output, tuple) else [output]).detach().cpu()
            outputs = len(rows)
            # Copies, since pickling a view would send its whole tensor to the other ranks.
            return [part.clone() for part in rows.split([item.trained_tokens for item in micro_batch], dim=1)]

        parts = []
        for start in range(0, len(exchanges), batch_size):
            own = self._infer_own(sequences_of(exchanges[start : start + batch_size]), by_exchange)
            parts += [own[index] for index in sorted(own)] if own_only else self._ranks.merge(own)
        return torch.cat(parts, dim=1) if parts else torch.zeros(outputs, 0)

    def fits(self, items: Sequence[Item], share: float) -> bool:
        """Whether every rank's part of the items fits one pass of at most `share` times microBatchTokens."""
        plans, count = self._plans(items), padded_tokens if self._pads else sum
        loads = (count([length for index in plan[0] for length in sequence_lengths(items[index])]) for plan in plans)
        return len(plans[0]) == 1 and max(loads) <= self._budget * share

    def _plans(self, items: Sequence[Item]) -> list[list[list[int]]]:
        lengths = [sequence_lengths(item) for item in items] if self._pads else None
        continues = [getattr(item, "continues", False) for item in items]
        return plan_micro_batches([item.size for item in items], self._ranks.size, self._budget, lengths, continues)

    def _micro_batches(self, items: Sequence[ItemT]) -> Iterator[tuple[list[int], list[ItemT]]]:
        """Yields this rank's micro-batches with their items' indices. A dummy pass has one item and no indices."""
        for indices in self._plans(items)[self._ranks.rank]:
            self._ranks.heartbeat.beat()
            self.is_dummy_pass = not indices
            yield indices, [items[index] for index in indices] or [min(items, key=lambda item: item.size)]


class Frozen(Runner):
    """A model that is not trained. It is sharded under ZeRO-3, and with `offload: [frozen]` waits in host memory."""

    def __init__(self, network: Network, placement: Placement) -> None:
        network.requires_grad_(False)
        self._parked = network if placement.parks_frozen else None
        engine: Callable[..., Any] = network
        if placement.compute.stage == 3:
            engine = shard_frozen(network, placement)
        else:
            if not self._parked:
                load_whole(network, placement.ranks)
            # transformers loads some weights in float32, such as routers. Below ZeRO-3, DeepSpeed casts a learner's to
            # its precision, and a reference that kept them would choose other experts than the untrained policy.
            for weight in network.parameters():
                weight.data = weight.data.to(placement.dtype)
        super().__init__(network, engine, placement)

    @contextmanager
    def on_device(self) -> Iterator[Runner]:
        with visiting(self._parked, self._ranks.device) if self._parked else nullcontext():
            yield self

    def close(self) -> None:
        """Call it before dropping the model. ZeRO-3 would otherwise keep it alive, in a list of its own."""
        if destroy := getattr(self._engine, "destroy", None):
            destroy()
