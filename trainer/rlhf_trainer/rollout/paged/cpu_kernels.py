"""Compiles cpu_kernels.c for this processor, which takes about a second, and calls it with tensors."""

import ctypes
import logging
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import torch
from torch import Tensor

from rlhf_trainer.models.attention import Layer
from rlhf_trainer.rollout.paged.kernels import Kernels, PagedRows

logger = logging.getLogger(__name__)

# gcc, and not any compiler, since torch has loaded gcc's OpenMP library and so the two share their threads.
_COMPILE = ("gcc", "-O2", "-march=native", "-fopenmp", "-ffp-contract=fast", "-fno-trapping-math", "-shared", "-fPIC")
_DTYPE_FLAGS = {torch.float32: (), torch.bfloat16: ("-DBFLOAT16",)}
# The most rows for each of the two ways to multiply. With more than both, the copy that BLAS makes of a weight pays.
DOT_ROWS, WIDE_ROWS = 24, 96
# In bf16, torch uses the processor's bf16 instructions, which win once reading the weight is not the limit.
_MOST_ROWS = {torch.float32: WIDE_ROWS, torch.bfloat16: 6}
_TILE, _MOST_LANES = 6, 16
_POINTER, _LONG, _DOUBLE = ctypes.c_void_p, ctypes.c_long, ctypes.c_double
_PARAMETERS = {
    "add_norm": [*[_POINTER] * 4, _LONG, _LONG, _DOUBLE],
    "rotate": [*[_POINTER] * 3, *[_LONG] * 3],
    "gate": [_POINTER, _POINTER, _LONG, _LONG],
    "attend": [*[_POINTER] * 8, *[_LONG] * 6, _DOUBLE, _DOUBLE, _LONG],
    "linear": [*[_POINTER] * 5, *[_LONG] * 4],
}


def compile_kernels(dtype: torch.dtype) -> "CpuKernels | None":
    """Returns None if this machine cannot compile them."""
    try:
        return _compiled(dtype) if dtype in _DTYPE_FLAGS else None
    except (OSError, subprocess.CalledProcessError) as error:
        problem = str(getattr(error, "stderr", error)).partition("\n")[0]
        logger.info(f"Sampling would be faster with our own kernels, which need gcc with OpenMP: {problem}")
        return None


@cache
def _compiled(dtype: torch.dtype) -> "CpuKernels":
    source, flags = Path(__file__).with_suffix(".c"), [*_DTYPE_FLAGS[dtype], f"-DPAGE_TOKENS={Kernels.page_tokens}"]
    with tempfile.TemporaryDirectory() as folder:
        built = f"{folder}/kernels.so"
        subprocess.run([*_COMPILE, *flags, source, "-o", built, "-lm"], check=True, capture_output=True, text=True)
        return CpuKernels(ctypes.CDLL(built), dtype)


class CpuKernels(Kernels):
    def __init__(self, library: ctypes.CDLL, dtype: torch.dtype) -> None:
        self._library, self._dtype = library, dtype
        for name, parameters in _PARAMETERS.items():
            function = getattr(library, name)
            function.argtypes, function.restype = parameters, None

    def attend(self, layer: Layer, query: Tensor, stored: Tensor, rows: PagedRows) -> Tensor:
        (_, heads, width), output = query.shape, torch.empty_like(query)
        sinks = None if layer.sinks is None else layer.sinks.float()
        keys = self._address(stored)
        self._library.attend(
            *(self._address(query), keys, keys + stored.nbytes // 2),
            *(_address(part, torch.int32) for part in (rows.bounds, rows.lengths, rows.table)),
            *(None if sinks is None else _address(sinks, torch.float32), output.data_ptr()),
            *(*rows.table.shape, heads, stored.shape[3], width),
            *(layer.window or 0, layer.scale or width**-0.5, layer.softcap or 0.0, torch.get_num_threads()),
        )
        return output

    def linear(self, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        (rows, width), outputs = inputs.shape, weight.shape[0]
        fits = outputs >= _TILE and width % _MOST_LANES == 0 and weight.is_contiguous()
        if not fits or rows > _MOST_ROWS[self._dtype]:
            return super().linear(inputs, weight, bias)
        output = inputs.new_empty(rows, outputs)
        scratch = inputs.new_empty(width, rows + -rows % _MOST_LANES) if rows > DOT_ROWS else None
        self._library.linear(
            *(self._address(inputs), self._address(weight), None if bias is None else self._address(bias)),
            *(output.data_ptr(), None if scratch is None else scratch.data_ptr()),
            *(rows, width, outputs, torch.get_num_threads()),
        )
        return output

    def add_norm(self, hidden: Tensor, change: Tensor | None, weight: Tensor, epsilon: float) -> Tensor:
        output, width = torch.empty_like(hidden), hidden.shape[-1]
        addresses = self._address(hidden), None if change is None else self._address(change), self._address(weight)
        self._library.add_norm(*addresses, output.data_ptr(), hidden.numel() // width, width, epsilon)
        return output

    def rotate(self, states: Tensor, cosines: Tensor, sines: Tensor) -> Tensor:
        self._library.rotate(self._address(states), self._address(cosines), self._address(sines), *states.shape)
        return states

    def gate(self, gates: Tensor, values: Tensor) -> Tensor:
        self._library.gate(self._address(gates), self._address(values), gates.numel(), torch.get_num_threads())
        return gates

    def _address(self, tensor: Tensor) -> int:
        return _address(tensor, self._dtype)


def _address(tensor: Tensor, dtype: torch.dtype) -> int:
    if tensor.dtype != dtype or not tensor.is_contiguous():  # C would read whatever lies there
        raise TypeError(f"a kernel for contiguous {dtype} got {tensor.dtype} with the strides {tensor.stride()}")
    return tensor.data_ptr()
