"""Turns on the GPU kernel that attends to all of a pack's sequences in one call, if it agrees with the plain path."""

import logging

import torch
from torch import Tensor

from rlhf_trainer.models.attention import VARLEN_KERNELS, Layer, PackedLayout, VarlenKernel

logger = logging.getLogger(__name__)


LENGTHS = [1, 7, 150, 7]
# Of the largest value. bf16 rounds to less than a hundredth, and a wrong mask is off by about 1.
TOLERANCE = 0.05


def enable_varlen(device: torch.device, dtype: torch.dtype, kernel: VarlenKernel | None = None) -> None:
    key = device.type, dtype
    if kernel is None:
        if device.type != "cuda" or dtype == torch.float32:
            return
        from torch.nn.attention.varlen import varlen_attn

        kernel = varlen_attn

    VARLEN_KERNELS.pop(key, None)
    plain = _outputs_and_gradients(device, dtype)
    VARLEN_KERNELS[key] = kernel
    try:
        pairs = zip(_outputs_and_gradients(device, dtype), plain, strict=True)
        agrees = all((fast - slow).abs().max() <= TOLERANCE * slow.abs().max() for fast, slow in pairs)
        problem = "" if agrees else "its results differ"
    except (RuntimeError, TypeError) as error:  # a GPU or a torch that is too old
        problem = str(error).partition("\n")[0]
    if problem:
        del VARLEN_KERNELS[key]
        logger.warning(f"Variable-length attention is off, so training is slower: {problem}")


@torch.enable_grad()
def _outputs_and_gradients(device: torch.device, dtype: torch.dtype) -> list[Tensor]:
    generator, results = torch.Generator().manual_seed(0), []
    *inputs, upstream = (
        torch.randn(1, heads, sum(LENGTHS), 64, generator=generator).to(device, dtype) for heads in (4, 2, 2, 4)
    )
    for window in (None, 3):
        tracked = [tensor.clone().requires_grad_() for tensor in inputs]
        output = PackedLayout(LENGTHS).attend(Layer(0, 0.2, window, None), *tracked)
        results += [output.detach(), *torch.autograd.grad(output, tracked, upstream.transpose(1, 2))]
    return results
