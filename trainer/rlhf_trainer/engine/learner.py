"""A network that DeepSpeed trains: gradients over micro-batches, and the optimiser's step."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import deepspeed
import torch
from torch import Tensor, nn

from rlhf_api.training import Training
from rlhf_trainer.batch import Exchange
from rlhf_trainer.engine.runner import ItemT, Runner
from rlhf_trainer.engine.setup import Placement, training_config
from rlhf_trainer.engine.shards import TrainingState
from rlhf_trainer.engine.weights import Weights
from rlhf_trainer.losses import language_model_loss
from rlhf_trainer.models.networks import Network

ADAM_BETAS = (0.9, 0.95)


@dataclass(frozen=True)
class LossOutput:
    loss: Tensor  # [units] one for each token or pair, unreduced
    metrics: dict[str, Tensor] = field(default_factory=dict)  # [units] each


class Learner(Runner):
    def __init__(self, network: Network, placement: Placement, settings: Training) -> None:
        if placement.compute.gradient_checkpointing:
            network.recompute_layers()
        network.to(placement.ranks.device)
        self._parameters = [parameter for parameter in network.parameters() if parameter.requires_grad]
        groups = _parameter_groups(network, settings.weight_decay)
        self._optimizer = torch.optim.AdamW(groups, lr=0.0, betas=ADAM_BETAS, fused=True)
        # Unwrapped, DeepSpeed would clip without telling us the norm, and step on a gradient that is not finite.
        self._is_wrapped = placement.compute.stage > 0 or placement.dtype != torch.float32
        self._max_grad_norm = settings.max_grad_norm
        config = training_config(placement, settings.max_grad_norm if self._is_wrapped else 0.0)
        engine = deepspeed.initialize(model=network, optimizer=self._optimizer, config=config)[0]
        # In 16 bits, ZeRO-0 makes a step on zero gradients to allocate Adam's state, which shifts its bias correction.
        self._optimizer.state.clear()
        super().__init__(network, engine, placement)
        self._deepspeed = engine
        self.weights = Weights(network, engine, placement)
        self.state = TrainingState(engine, self._optimizer, self.weights, placement)
        self.scales_loss = placement.dtype == torch.float16
        self.grad_norm = 0.0

    def accumulate(
        self, items: Sequence[ItemT], compute: Callable[[list[ItemT]], LossOutput], units: int
    ) -> dict[str, float]:
        """Adds the gradient of the loss's mean over `units`, counted over all ranks. Returns the metrics' means."""
        sums: Counter[str] = Counter()
        for indices, micro_batch in self._micro_batches(items):
            terms = compute(micro_batch)
            # DeepSpeed averages gradients over the ranks, where we want their sum.
            self._deepspeed.backward(terms.loss.sum() * (self._ranks.size / units if indices else 0.0))
            if indices:
                sums.update({name: values.detach().sum() for name, values in terms.metrics.items()})
        shares = self._ranks.gather({name: float(total) for name, total in sums.items()})
        return {name: sum(share.get(name, 0.0) for share in shares) / units for name in shares[0]}

    def set_learning_rate(self, rate: float, value_head_rate: float = 0.0) -> None:
        for group in self._optimizer.param_groups:
            group["lr"] = value_head_rate if group["value_head"] else rate

    def step(self, may_apply: Callable[[], bool] = lambda: True) -> bool:
        """Returns whether the weights changed. `may_apply` is asked only if the gradient is finite."""
        applied = False
        adam_step = self._optimizer.step

        @cache
        def decide() -> bool:
            if not self._is_wrapped:
                self.grad_norm = float(nn.utils.clip_grad_norm_(self._parameters, self._max_grad_norm or math.inf))
            else:
                self.grad_norm = float(self._deepspeed.optimizer._global_grad_norm)
            return math.isfinite(self.grad_norm) and may_apply()

        # DeepSpeed reaches the optimiser, once for each group, only after its own check for overflow.
        def guarded_step(*_: object) -> None:
            nonlocal applied
            if applied := decide():
                adam_step()

        self.grad_norm = math.inf
        self._optimizer.step = guarded_step  # type: ignore[method-assign,assignment]
        try:
            self._deepspeed.step()
        finally:
            del self._optimizer.step
        self.state.updates += applied
        return applied

    def step_metrics(self, prefix: str = "") -> dict[str, float]:
        """The last step's gradient norm. In fp16 an overflow is routine, and shows as a skipped step instead."""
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

    return learner.accumulate(exchanges, terms, units=sum(len(item.response) for item in exchanges))["loss"]


def step_together(learners: Sequence[Learner]) -> bool:
    """In fp16, an overflow in one learner skips them all, so that none moves on data that another has not seen."""
    if len(learners) == 1 or not learners[0].scales_loss:
        return all([learner.step() for learner in learners])  # noqa: C419 - each must step
    first, second = learners
    applied = first.step(may_apply=second.step)
    if not math.isfinite(first.grad_norm):
        second.step(may_apply=lambda: False)
    return applied


def _parameter_groups(network: nn.Module, weight_decay: float) -> list[dict[str, Any]]:
    grouped: dict[tuple[bool, float], list[nn.Parameter]] = {}
    for name, parameter in network.named_parameters():
        if parameter.requires_grad:
            decay = weight_decay if parameter.dim() > 1 else 0.0
            grouped.setdefault((name.startswith("value_head."), decay), []).append(parameter)
    return [{"params": params, "value_head": head, "weight_decay": decay} for (head, decay), params in grouped.items()]


Terms = LossOutput  # the released name
