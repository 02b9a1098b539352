"""The keys and values of the responses being sampled: a slot for each, with no padding before any."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from rlhf_trainer.models.attention import Layer, PackedLayout, attend_with_mask, visible

# With more rows than this in a pass, a token gets no cheaper.
MAX_SLOTS = {"cpu": 256, "cuda": 1024}
# The rest is for reading prompts.
SHARE_OF_FREE_MEMORY = 0.6
# What a pass and the drawing of its token hold at once, for each word of the vocabulary.
DRAW_BYTES = 32


def free_bytes(device: torch.device) -> int | None:
    if device.type != "cuda":
        return None
    return torch.cuda.mem_get_info(device)[0] + torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)


def cached_numbers(config: Any) -> int:
    """The keys and values that one layer of a packed family keeps of one token."""
    heads: int = getattr(config, "num_key_value_heads", None) or config.num_attention_heads
    width: int = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    return 2 * heads * width


def count_slots(model: Any, responses: int, capacity: int, free: int | None) -> int:
    """How many responses to decode at once."""
    config, wanted = model.config, min(responses, MAX_SLOTS[model.device.type])
    if free is None:
        return wanted
    slot = config.num_hidden_layers * cached_numbers(config) * capacity * model.dtype.itemsize
    fitting = max(int(free * SHARE_OF_FREE_MEMORY) // (slot + DRAW_BYTES * config.vocab_size), 1)
    # A power of two, so that a little more or less free memory rarely changes the shapes, and so the rounding.
    return wanted if wanted <= fitting else 1 << (fitting.bit_length() - 1)


class KvCache:
    def __init__(self, slots: int, capacity: int) -> None:
        self._slots, self._capacity = slots, capacity
        self._layers: dict[int, Tensor] = {}  # [key or value, slot, heads, position, width]

    def layer(self, index: int, like: Tensor) -> Tensor:
        if index not in self._layers:
            # Zeros, since a masked position is still multiplied: by 0, which would not cancel a NaN.
            self._layers[index] = like.new_zeros(2, self._slots, like.shape[1], self._capacity, like.shape[3])
        return self._layers[index]

    def copy_slots(self, sources: Tensor, targets: Tensor, length: int) -> None:
        for stored in self._layers.values():
            stored[:, targets, :, :length] = stored[:, sources, :, :length]


@dataclass(frozen=True)
class PrefillLayout:
    """Packed prompts, whose keys and values are stored on the way."""

    cache: KvCache
    prompts: PackedLayout
    slots: Tensor  # [tokens]
    positions: Tensor  # [tokens]

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        for stored, new in zip(self.cache.layer(layer.index, key), (key, value), strict=True):
            stored[self.slots, :, self.positions] = new[0].transpose(0, 1)
        return self.prompts.attend(layer, query, key, value)


class DecodeLayout:
    """One new token for each of the first slots."""

    def __init__(self, cache: KvCache, positions: Tensor, longest: int) -> None:
        """`positions` is [rows], and none reaches `longest`."""
        self._cache, self._positions, self._longest = cache, positions, longest
        self._slots = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}  # by window

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        rows, heads, _, width = query.shape
        keys, values = self._cache.layer(layer.index, key)[:, :rows, :, : self._longest]
        keys[self._slots, :, self._positions] = key[:, :, 0]
        values[self._slots, :, self._positions] = value[:, :, 0]
        if layer.window not in self._masks:
            stored = torch.arange(self._longest, device=query.device)
            self._masks[layer.window] = visible(layer, self._positions, stored)[:, None, None]
        # Heads that share their keys attend as that many queries of one head, so the cache is never expanded.
        grouped = query.reshape(rows, key.shape[1], -1, width)
        return attend_with_mask(layer, grouped, keys, values, self._masks[layer.window]).reshape(rows, 1, heads, -1)
