"""The optimiser step of a single CPU rank in bf16.

DeepSpeed's step makes a float32 copy of all the gradients, and goes over it several times. This one converts, clips and
applies one slice at a time, while that slice is in the processor's cache.
"""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.optim.adamw import adamw

from rlhf_trainer.engine.shards import MOMENTS, adam_state

SLICE_ELEMENTS = 2**20
CLIP_EPSILON = 1e-6  # added to the norm, as in DeepSpeed and torch


class SlicedStep:
    def __init__(self, wrapper: Any, adam: torch.optim.Optimizer, max_grad_norm: float) -> None:
        """`wrapper` is DeepSpeed's optimiser at ZeRO-0. It has given `adam` float32 copies of the weights."""
        self._adam, self._max_grad_norm = adam, max_grad_norm or math.inf
        self._groups: list[list[Any]] = wrapper.fp16_groups
        self._buffer = torch.empty(SLICE_ELEMENTS)

    def grad_norm(self) -> float:
        gradients = (gradient for group in self._groups for weight in group for _, gradient in self._slices(weight))
        return math.sqrt(sum(float(gradient.dot(gradient)) for gradient in gradients))

    @torch.no_grad()
    def apply(self, grad_norm: float) -> None:
        """Clips the gradients, steps the float32 weights, and rounds them into the model's."""
        excess = (grad_norm + CLIP_EPSILON) / self._max_grad_norm
        for group, weights in zip(self._adam.param_groups, self._groups, strict=True):
            settings = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            settings["beta1"], settings["beta2"] = group["betas"]
            for master, weight in zip(group["params"], weights, strict=True):
                state = adam_state(self._adam, master)
                flat = [tensor.view(-1) for tensor in (master, *(state[moment] for moment in MOMENTS))]
                for part, gradient in self._slices(weight):
                    stepped, first, second = (tensor[part] for tensor in flat)
                    clipped = gradient.div_(excess) if excess > 1 else gradient
                    count = state["step"].clone()  # adamw adds 1 to it, which must happen once for all the slices
                    adamw([stepped], [clipped], [first], [second], [], [count], fused=True, **settings)
                    weight.view(-1)[part] = stepped
                state["step"] += 1

    def _slices(self, weight: Any) -> Iterator[tuple[slice, Tensor]]:
        """Yields the weight's gradient in float32. Each slice overwrites the one before it."""
        for index, gradient in enumerate(weight.grad.reshape(-1).split(SLICE_ELEMENTS)):
            start = index * SLICE_ELEMENTS
            yield slice(start, start + len(gradient)), self._buffer[: len(gradient)].copy_(gradient)
