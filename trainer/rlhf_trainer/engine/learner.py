"""A network that DeepSpeed trains: gradients over micro-batches, and the optimiser's step."""

import logging
import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any
from unittest import mock

import deepspeed
import torch
from torch import Tensor, nn

from rlhf_api.training import Training
from rlhf_trainer.batch import Exchange, Item, sequences_of
from rlhf_trainer.engine.experts import keep_experts_in_step
from rlhf_trainer.engine.placing import load_into_shards, to_device
from rlhf_trainer.engine.runner import ItemT, Runner
from rlhf_trainer.engine.setup import Placement, training_config
from rlhf_trainer.engine.shards import TrainingState
from rlhf_trainer.engine.sliced_step import SlicedStep
from rlhf_trainer.engine.weights import Weights
from rlhf_trainer.losses import language_model_loss
from rlhf_trainer.models.networks import Network
from rlhf_trainer.models.paths import why_batched

logger = logging.getLogger(__name__)

ADAM_BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class LossOutput:
    """What a loss function returns for one micro-batch. A unit is what the loss is averaged over: a token or a pair."""

    loss: Tensor  # [units] unreduced
    metrics: dict[str, Tensor] = field(default_factory=dict)  # [units] each


@dataclass(frozen=True)
class _KeptPass:
    """This rank's one forward pass over its part of `exchanges`, with its autograd graph."""

    exchanges: Sequence[Exchange]  # of all ranks, so that all decide alike whether to reuse their pass
    options: dict[str, Any]
    output: Any

    def is_over(self, items: Sequence[Item]) -> bool:
        exchanges = [getattr(item, "exchange", item) for item in items]
        return list(map(id, exchanges)) == list(map(id, self.exchanges))

    def was_made_with(self, options: dict[str, Any]) -> bool:
        """Returns whether this pass computed all that `options` asks for. It may also have computed entropies."""
        spare = {"with_entropy": True} if self.options.get("with_entropy") else {}
        return options | spare == self.options


class Learner(Runner):
    def __init__(self, network: Network, placement: Placement, settings: Training) -> None:
        if placement.compute.gradient_checkpointing:
            network.recompute_layers()
        if placement.ranks.is_leader:
            path = "packed" if network.packs else f"batched, because {why_batched(network.model.config)}"
            logger.info(f"The {type(network).__name__.lower()} ({network.model.config.model_type}) runs {path}.")
        to_device(network, placement)
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        groups = _parameter_groups(network, settings.weight_decay)
        self._optimizer = torch.optim.AdamW(groups, lr=0.0, betas=ADAM_BETAS, fused=True)
        # At ZeRO-0 in fp32, DeepSpeed does not wrap the optimiser. It would then clip without telling us the norm, and
        # step on a gradient that is not finite, so we clip there ourselves.
        self._is_wrapped = placement.compute.stage > 0 or placement.dtype != torch.float32
        self._max_grad_norm = settings.max_grad_norm
        config = training_config(placement, settings.max_grad_norm if self._is_wrapped else 0.0)
        keep_experts_in_step(network, placement)
        load_into_shards(network, placement, config)
        # In 16 bits, ZeRO-0 would step on zero gradients to allocate Adam's state, which shifts its bias correction.
        with mock.patch.object(self._optimizer, "step", lambda: None):
            engine = deepspeed.initialize(model=network, optimizer=self._optimizer, config=config)[0]
        self._skips_reduction = placement.ranks.size == 1 and placement.compute.stage == 0
        if self._skips_reduction:
            engine.enable_backward_allreduce = False  # it would copy every gradient into a bucket, and back
        is_plain_on_cpu = self._skips_reduction and placement.ranks.device.type == "cpu"
        # Not in 16 bits: sparse rows are added to the sum one by one, and a frequent token's would be rounded away.
        self._sparse_tables = _with_sparse_gradients(network) if is_plain_on_cpu and not self._is_wrapped else []
        is_sliced = is_plain_on_cpu and placement.dtype == torch.bfloat16
        self._sliced = SlicedStep(engine.optimizer, self._optimizer, settings.max_grad_norm) if is_sliced else None
        super().__init__(network, engine, placement)
        self._deepspeed = engine
        self.weights = Weights(network, engine, placement)
        self.state = TrainingState(engine, self._optimizer, self.weights, placement)
        self.scales_loss = placement.dtype == torch.float16
        self.grad_norm = 0.0
        self._kept: _KeptPass | None = None
        self._reusable: _KeptPass | None = None  # set only within an `accumulate` over the same exchanges

    def score_before_update(
        self, exchanges: Sequence[Exchange], batch_size: int, learners: int = 1, own_only: bool = False, **options: Any
    ) -> Tensor:
        """Returns the same as `token_outputs`, and keeps the autograd graph so that `accumulate` can reuse it.

        The graph is kept only if the exchanges are a single batch, and if the graphs of all `learners` together fit the
        memory of one micro-batch. An `accumulate` over other exchanges, or in another order, runs its own forward pass.
        """
        if len(exchanges) > batch_size or not self.fits(sequences := sequences_of(exchanges), 1 / learners):
            return self.token_outputs(exchanges, batch_size, own_only, **options)

        @torch.enable_grad()
        def forward_and_keep(micro_batch: list[Exchange]) -> Any:
            self._kept = _KeptPass(sequences, options, self.forward(micro_batch, **options))
            return self._kept.output

        return self._token_outputs(exchanges, batch_size, own_only, forward_and_keep)

    def forward(self, exchanges: Sequence[Exchange], **options: Any) -> Any:
        kept, self._reusable = self._reusable, None
        return kept.output if kept and kept.was_made_with(options) else super().forward(exchanges, **options)

    def accumulate(
        self, items: Sequence[ItemT], compute: Callable[[list[ItemT]], LossOutput], units: int
    ) -> dict[str, float]:
        """Adds the gradient of the summed loss divided by `units`, and returns the mean of each metric.

        `units` is the number of tokens or pairs on all ranks together, so the split into micro-batches changes nothing.
        """
        self._reusable, self._kept = self._kept if self._kept and self._kept.is_over(items) else None, None
        sums: Counter[str] = Counter()
        for indices, micro_batch in self._micro_batches(items):
            terms = compute(micro_batch)
            # DeepSpeed averages gradients over the ranks, where we want their sum.
            self._deepspeed.backward(terms.loss.sum() * (self._ranks.size / units if indices else 0.0))
            for table in self._sparse_tables:
                table.grad = None if table.grad is None else table.grad.to_dense()
            if indices:
                sums.update({name: values.detach().sum() for name, values in terms.metrics.items()})
        shares = self._ranks.gather({name: float(total) for name, total in sums.items()})
        return {name: sum(share.get(name, 0.0) for share in shares) / units for name in shares[0]}

    def set_learning_rate(self, rate: float, value_head_rate: float = 0.0) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = value_head_rate if group["value_head"] else rate

    def step(self, may_apply: Callable[[], bool] = lambda: True) -> bool:
        """Takes an optimiser step if the gradient is finite and `may_apply()` agrees. Returns whether it did."""
        applied, self._kept = False, None
        guarded: Any = self._optimizer
        apply: Callable[[], object] = self._optimizer.step
        if sliced := self._sliced:  # it takes the place of Adam, and also of DeepSpeed's wrapper around Adam
            guarded, apply = self._deepspeed.optimizer, lambda: sliced.apply(self.grad_norm)

        @cache
        def decide() -> bool:
            if self._sliced:
                self.grad_norm = self._sliced.grad_norm()
            elif not self._is_wrapped:
                self.grad_norm = float(nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm or math.inf))
            else:
                self.grad_norm = float(self._deepspeed.optimizer._global_grad_norm)
            return math.isfinite(self.grad_norm) and may_apply()

        # DeepSpeed calls the optimiser only after its own check for overflow, and once for each parameter group.
        def guarded_step(*_: object) -> None:
            nonlocal applied
            if applied := decide():
                apply()

        if self._skips_reduction:
            # Reducing would give a zero gradient to an expert that got no token. Without one, Adam would pass it over.
            for parameter in self._parameters:
                parameter.grad = torch.zeros_like(parameter) if parameter.grad is None else parameter.grad
        self.grad_norm = math.inf
        with mock.patch.object(guarded, "step", guarded_step):
            self._deepspeed.step()
        self.state.updates += applied
        return applied

    def step_metrics(self, prefix: str = "") -> dict[str, float]:
        """Returns the last step's gradient norm. An overflow in fp16 is routine, and shows as skipped_fraction."""
        if self.scales_loss and not math.isfinite(self.grad_norm):
            return {}
        return {f"{prefix}grad_norm": self.grad_norm}


def accumulate_language_model(learner: Learner, exchanges: Sequence[Exchange], weight: float = 1.0) -> float:
    """Adds the gradient of the mean loss of the responses' tokens, times `weight`. Returns that mean."""

    def terms(micro_batch: list[Exchange]) -> LossOutput:
        output = learner.forward(micro_batch)
        loss = language_model_loss(output.logprobs)
        # A shared value head must take part in every backward pass, or ZeRO waits for its gradient.
        return LossOutput(weight * loss + 0 * output.values, {"loss": loss})

    return learner.accumulate(exchanges, terms, units=sum(item.trained_tokens for item in exchanges))["loss"]


def step_together(learners: Sequence[Learner]) -> bool:
    """Steps the actor and the critic. In fp16, an overflow in either skips both, so they learn from the same data."""
    if len(learners) == 1 or not learners[0].scales_loss:
        return all([learner.step() for learner in learners])  # noqa: C419 - each must step
    first, second = learners
    applied = first.step(may_apply=second.step)
    if not math.isfinite(first.grad_norm):
        second.step(may_apply=lambda: False)
    return applied


def _with_sparse_gradients(network: nn.Module) -> list[Tensor]:
    """Returns the embedding tables. Otherwise each backward pass fills a new table with zeros, and adds all of it."""
    layers = [layer for layer in network.modules() if isinstance(layer, nn.Embedding) and layer.weight.requires_grad]
    for layer in layers:
        layer.sparse = True
    return [layer.weight for layer in layers]


def _parameter_groups(network: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    grouped: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            decay = weight_decay if parameter.dim() > 1 else 0.0
            grouped.setdefault((name.startswith("value_head."), decay), []).append(parameter)
    return [{"params": params, "value_head": head, "weight_decay": decay} for (head, decay), params in grouped.items()]


Terms = LossOutput  # the released name
