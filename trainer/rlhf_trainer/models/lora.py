"""Adds LoRA adapters to a model, switches them off to get the reference model, and merges them for saving."""

import logging
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from rlhf_api.training import Lora

logger = logging.getLogger(__name__)


# Warn if rounding the merged weights to 16 bits gives an error above this fraction of the adapters' change, by norm.
MAX_ROUNDING = 0.25


def linear_layers(model: Any) -> list[str]:
    """Returns the names of the base model's linear layers, which are those that can take an adapter."""
    return [name for name, module in model.base_model.named_modules() if isinstance(module, nn.Linear | Conv1D)]


def matches(layer: str, target: str) -> bool:
    return f".{layer}".endswith(f".{target}")


def add_adapters(model: Any, lora: Lora) -> None:
    from peft import LoraConfig, inject_adapter_in_model  # slow to import, and most runs have no use for it

    wanted = lora.target_modules
    layers = [name for name in linear_layers(model) if not wanted or any(matches(name, target) for target in wanted)]
    transposed = isinstance(model.base_model.get_submodule(layers[0]), Conv1D)
    model.requires_grad_(False)
    config = LoraConfig(r=lora.rank, lora_alpha=lora.alpha, target_modules=layers, fan_in_fan_out=transposed)
    inject_adapter_in_model(config, model.base_model)


@contextmanager
def adapters_off(model: nn.Module) -> Iterator[None]:
    layers = _adapted_layers(model).values()
    for layer in layers:
        layer.enable_adapters(False)
    yield
    for layer in layers:
        layer.enable_adapters(True)


def merge_adapters(model: nn.Module, state: dict[str, Tensor]) -> dict[str, Tensor]:
    """Returns `state` with the adapters merged into the base weights, as the state dict of a model without adapters.

    The merged state is in float32, because most of a small change would round away when added to a 16-bit weight.
    If the model has no adapters, `state` is returned as it is.
    """
    if not _adapted_layers(model):
        return state
    widened = {id(tensor): tensor.float() if tensor.is_floating_point() else tensor for tensor in state.values()}
    merged = {name: widened[id(tensor)] for name, tensor in state.items()}  # tied weights stay one tensor
    changed = rounded_away = 0.0
    for name, layer in _adapted_layers(model).items():
        down, up = (merged.pop(f"{name}.lora_{part}.default.weight") for part in "AB")
        change = up @ down * layer.scaling["default"]
        weight = merged.pop(f"{name}.base_layer.weight")
        weight = merged[f"{name}.weight"] = weight + (change.T if layer.fan_in_fan_out else change)
        changed += float(change.square().sum())
        rounded_away += float((weight - weight.to(state[f"{name}.base_layer.weight"].dtype)).square().sum())
        if (bias := merged.pop(f"{name}.base_layer.bias", None)) is not None:
            merged[f"{name}.bias"] = bias
    if rounded_away > changed * MAX_ROUNDING**2:
        logger.warning(
            f"Loaded in 16 bits, this model is off by {(rounded_away / changed) ** 0.5:.0%} of what its "
            "adapters learnt. Load it in float32 (for a later phase, compute.precision: fp32), or train it further."
        )
    return merged


def _adapted_layers(model: nn.Module) -> dict[str, Any]:
    return {name: module for name, module in model.named_modules() if hasattr(module, "lora_A")}
