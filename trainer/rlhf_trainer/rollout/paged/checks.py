"""Compares the paged path's kernels with their slow twins at start-up. Each check returns a problem, or ""."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from rlhf_trainer.rollout.paged.fused import FusedTrunk, merged_weight
from rlhf_trainer.rollout.paged.kernels import Kernels, PagedRows
from rlhf_trainer.rollout.paged.layouts import LayerShape, PagedKv
from rlhf_trainer.rollout.paged.passes import Passes, Unread

# Errors as a fraction of the result's norm, by the dtype's size. A wrong mask or position gives an error of about 1.
ATTENTION_TOLERANCE = {4: 1e-4, 2: 0.03}
LAYERS_TOLERANCE = {4: 1e-3, 2: 0.1}
# The share of an adapter's change that merging may lose or add. Rounding to the nearest bf16 loses over 0.9.
MERGING_TOLERANCE = 0.1
BF16_STEP = 2**-6  # between two neighbouring values from 2 to 4, which the largest merged weights reach


def check_attention(model: Any, shapes: Sequence[LayerShape], kernels: Kernels) -> str:
    """Tries each kind of layer that the model has on random pages, with one new token for each row and with several."""
    page, device, generator = kernels.page_tokens, model.device, torch.Generator().manual_seed(0)
    lengths, table = [2 * page + 3, 2, page], [[4, 1, 3], [2, 0, 0], [4, 0, 0]]

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(device, model.dtype)

    def agrees(shape: LayerShape, counts: list[int]) -> bool:
        # A model's own window is too long for these rows, and its scale may be meant for normalised queries.
        layer = replace(shape.layer, window=shape.layer.window and page + 1, scale=0.8 * shape.head_dim**-0.5)
        rows = PagedRows.of(counts, lengths, table, device)
        inputs = random(sum(counts), shape.heads, shape.head_dim), random(2, 5, page, shape.kv_heads, shape.head_dim)
        errors = _errors(*(each.attend(layer, *inputs, rows).flatten(1) for each in (kernels, Kernels())))
        return bool(errors.max() <= ATTENTION_TOLERANCE[model.dtype.itemsize])

    kinds = {replace(shape, layer=replace(shape.layer, index=0, sinks=None)): shape for shape in shapes}
    return _problem(lambda: all(agrees(shape, counts) for shape in kinds.values() for counts in ([1] * 3, [5, 2, 1])))


def check_fused_layers(model: Any, shapes: Sequence[LayerShape], kernels: Kernels) -> str:
    """Decodes a token of five short texts with the fused layers and with the model's own."""
    texts = [[(row + 2 * place) % 4 for place in range(1 + row % 2)] for row in range(5)]
    cache, device = PagedKv(model, shapes, len(texts), kernels.page_tokens), model.device
    table = torch.arange(len(texts), dtype=torch.int32, device=device)[:, None]
    tokens, positions = torch.tensor([[3, 2, 1, 0, 1], list(map(len, texts))], device=device)

    def agrees() -> bool:
        own = Passes(model, cache, kernels)
        own.read([Unread(text, [page], 0) for page, text in enumerate(texts)])
        fused = Passes(model, cache, kernels, FusedTrunk(model, shapes, kernels, merges_adapters=False))
        logits = (passes.decode(table, tokens, positions, kernels.page_tokens) for passes in (fused, own))
        # The median, since in 16 bits rounding may send one token to another expert.
        return bool(_errors(*logits).median() <= LAYERS_TOLERANCE[model.dtype.itemsize])

    return _problem(agrees)


def check_merging(model: Any) -> str:
    """Merges a change that is far below bf16's rounding. The model's own adapters would not do: a new one is zero."""
    generator = torch.Generator().manual_seed(0)
    weight = (1 + torch.rand(512, 512, generator=generator)).to(model.dtype)
    down, up = torch.randn(1, 512, generator=generator), 5e-4 * torch.randn(512, 1, generator=generator)
    change = up @ down

    def agrees() -> bool:
        merged = merged_weight(*(part.to(model.device) for part in (weight, down, up))).cpu().float()
        kept = ((merged - weight) * change).sum() / change.square().sum()
        return bool((merged - weight - change).abs().max() <= BF16_STEP and (kept - 1).abs() <= MERGING_TOLERANCE)

    return _problem(agrees)


def _errors(fast: Tensor, slow: Tensor) -> Tensor:  # [rows, any] each -> [rows]
    errors: Tensor = (fast.float() - slow.float()).norm(dim=1) / slow.float().norm(dim=1).clamp(min=1e-12)
    return errors


def _problem(agrees: Callable[[], bool]) -> str:
    try:
        return "" if agrees() else "the results differ from the plain ones"
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError) as error:  # a GPU or a torch that is too old, or heads that are too wide
        return str(error).partition("\n")[0]
