"""Turns on torch's variable-length attention kernel, after checking that it agrees with ordinary attention."""

import logging

import torch
from torch import Tensor

from rlhf_trainer.models.attention import VARLEN_KERNELS, Layer, PackedLayout, VarlenKernel

logger = logging.getLogger(__name__)


LENGTHS = [1, 7, 150, 7]
# As a fraction of the largest value. bf16's rounding error is below 0.01, and a wrong mask gives an error of about 1.
TOLERANCE = 0.05


def enable_varlen(device: torch.device, dtype: torch.dtype, kernel: VarlenKernel | None = None) -> None:
    """Lets PackedLayout attend to all its sequences in one kernel call, or warns if the kernel fails the check."""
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
