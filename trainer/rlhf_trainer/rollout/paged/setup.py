"""Finds out whether a model can decode with pages on its device, and sizes each rollout's pool by the free memory."""

import logging
from dataclasses import dataclass
from typing import Any

import torch

from rlhf_trainer.rollout.cache import DRAW_BYTES, MAX_SLOTS
from rlhf_trainer.rollout.graphs import Capture
from rlhf_trainer.rollout.paged.checks import check_attention, check_fused_layers, check_merging
from rlhf_trainer.rollout.paged.cpu_kernels import compile_kernels
from rlhf_trainer.rollout.paged.decoder import PagedDecoder
from rlhf_trainer.rollout.paged.fused import FusedTrunk, can_fuse, merged_bytes
from rlhf_trainer.rollout.paged.kernels import FlashKernels, Kernels
from rlhf_trainer.rollout.paged.layouts import LayerShape, PagedKv, layer_shapes, token_elements
from rlhf_trainer.rollout.paged.pages import PagePool
from rlhf_trainer.rollout.paged.passes import Passes

logger = logging.getLogger(__name__)

# Shares of a GPU's free memory: all that a rollout plans to use, and the most for logits and for merged adapters.
USED_SHARE, DRAWS_SHARE, MERGED_SHARE = 0.9, 0.1, 0.3


def kernels_for(device: torch.device, dtype: torch.dtype) -> Kernels | None:
    if device.type == "cuda" and dtype != torch.float32:
        from torch.nn.attention.varlen import varlen_attn

        return FlashKernels(varlen_attn)
    return compile_kernels(dtype) if device.type == "cpu" else None


def unreserved_bytes(device: torch.device) -> int | None:
    """Leaves out the gaps between live tensors, which are too small for a pool. None: the device is not a GPU."""
    if device.type != "cuda":
        return None
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


@dataclass(frozen=True)
class Paging:
    """The fast paths that have passed their checks for one model."""

    model: Any
    shapes: list[LayerShape]
    kernels: Kernels
    fuses: bool
    may_merge: bool

    @classmethod
    def checked(cls, model: Any, kernels: Kernels) -> "Paging | None":
        shapes = layer_shapes(model)
        if problem := check_attention(model, shapes, kernels):
            logger.warning(f"The paged KV cache is off, so sampling is slower: {problem}")
            return None
        if problem := check_fused_layers(model, shapes, kernels) if can_fuse(model) else "":
            logger.warning(f"Fused layers are off, so sampling is slower: {problem}")
        fuses = can_fuse(model) and not problem
        may_merge = fuses and model.dtype != torch.float16 and merged_bytes(model) > 0
        if problem := check_merging(model) if may_merge else "":
            logger.warning(f"LoRA is not merged for decoding, so sampling is slower: {problem}")
        return cls(model, shapes, kernels, fuses, may_merge and not problem)

    def decoder(
        self, responses: int, capacity: int, prefill_tokens: int, capture: Capture | None, free: int | None
    ) -> PagedDecoder:
        """`free` is the memory that it may plan with, or None for a pool that holds all `responses` at `capacity`."""
        model, page_tokens = self.model, self.kernels.page_tokens
        slots, row_pages = min(responses, MAX_SLOTS[model.device.type]), -(-capacity // page_tokens)
        pages, merges = slots * (row_pages + 1), False  # `joining` wants a page to spare for each row
        if free is not None:
            draw_bytes = DRAW_BYTES * model.config.get_text_config().vocab_size
            slots = min(slots, max(_coarse(int(free * DRAWS_SHARE) // draw_bytes), 1))
            merges = self.may_merge and merged_bytes(model) <= free * MERGED_SHARE
            room = int(free * USED_SHARE) - slots * draw_bytes - merges * merged_bytes(model)
            room -= _prefill_bytes(model, min(max(prefill_tokens, capacity), slots * capacity))
            fitting = room // (page_tokens * token_elements(self.shapes) * model.dtype.itemsize)
            pages = min(pages, max(_coarse(fitting), row_pages))
        pages += 1  # the spare one
        trunk = FusedTrunk(model, self.shapes, self.kernels, merges) if self.fuses else None
        passes = Passes(model, PagedKv(model, self.shapes, pages, page_tokens), self.kernels, trunk)
        return PagedDecoder(passes, PagePool(pages, page_tokens), slots, capacity, prefill_tokens, capture)


def _coarse(count: int) -> int:
    """Rounds down to four binary digits, so that a little more or less free memory rarely changes the batches."""
    dropped = max(count.bit_length() - 4, 0)
    return count >> dropped << dropped


def _prefill_bytes(model: Any, tokens: int) -> int:
    """Returns a generous estimate of one layer's activations."""
    config = model.config.get_text_config()
    inner = getattr(config, "moe_intermediate_size", None) or getattr(config, "intermediate_size", None)
    inner, experts = inner or 4 * config.hidden_size, getattr(config, "num_experts_per_tok", None) or 1
    elements = 12 * config.hidden_size + 4 * experts * (inner + config.hidden_size)
    return int(tokens * elements * model.dtype.itemsize)
