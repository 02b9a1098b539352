"""Keeps the global torch settings that a reward function's file changes from reaching the trainer.

For example, a file may call `torch.set_grad_enabled(False)` at its top. Its functions then run without gradients, as
their author expects, while the trainer still computes them.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any

import torch


def _matmul_precision() -> str | None:
    with suppress(RuntimeError):  # torch refuses to answer once its old and new TF32 switches have been mixed
        return torch.get_float32_matmul_precision()
    return None


# How to read and how to write each setting. A setting that reads as None is not written.
_SETTINGS: dict[str, tuple[Callable[[], Any], Callable[[Any], object]]] = {
    "grad mode": (torch.is_grad_enabled, torch.set_grad_enabled),
    "default dtype": (torch.get_default_dtype, torch.set_default_dtype),
    "default device": (
        torch.get_default_device,
        lambda device: torch.set_default_device(None if device.type == "cpu" else device),
    ),
    "current GPU": (
        lambda: torch.cuda.current_device() if torch.cuda.is_initialized() else None,
        torch.cuda.set_device,
    ),
    "threads": (torch.get_num_threads, torch.set_num_threads),
    "matmul precision": (_matmul_precision, torch.set_float32_matmul_precision),
    "anomaly detection": (torch.is_anomaly_enabled, torch.set_anomaly_enabled),
    "deterministic algorithms": (torch.get_deterministic_debug_mode, torch.set_deterministic_debug_mode),
    **{
        f"{kind} autocast": (partial(torch.is_autocast_enabled, kind), partial(torch.set_autocast_enabled, kind))
        for kind in ("cpu", "cuda")
    },
}

_CHANGED_BY_FILE: dict[str, dict[str, Any]] = defaultdict(dict)


@contextmanager
def own_torch_settings(folder: Path) -> Iterator[None]:
    """Runs the block with the settings that the file stored in `folder` has made, then restores the trainer's."""
    trainers = _read()
    try:
        _write(_CHANGED_BY_FILE[folder.name])
        yield
    finally:
        _CHANGED_BY_FILE[folder.name] = {name: value for name, value in _read().items() if value != trainers[name]}
        _write(trainers)


def _read() -> dict[str, Any]:
    return {name: read() for name, (read, _) in _SETTINGS.items()}


def _write(values: dict[str, Any]) -> None:
    for name, value in values.items():
        read, write = _SETTINGS[name]
        if value is not None and read() != value:
            write(value)
