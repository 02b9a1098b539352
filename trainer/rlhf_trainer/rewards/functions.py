"""Users' reward functions: loading one, and checking what it returns."""

import asyncio
import importlib.util
import inspect
import sys
import traceback
from collections.abc import Callable, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch

from rlhf_api.outcomes import InvalidData, InvalidSpec
from rlhf_trainer.data.store import STORED_NAMES

OWN_ARGUMENTS = ("prompts", "completions", "completion_ids")


def load_function(folder: Path, reference: str, field: str) -> Callable[..., Any]:
    """`folder` holds the stored copy of the file that `reference` names."""
    file, _, name = reference.rpartition(":")
    module_spec = importlib.util.spec_from_file_location(
        f"rlhf_reward_{folder.name}", folder / STORED_NAMES["function"]
    )
    assert module_spec and module_spec.loader
    # Several functions of one file share its module, and so any model that it loads.
    if (module := sys.modules.get(module_spec.name)) is None:
        module = sys.modules[module_spec.name] = importlib.util.module_from_spec(module_spec)
        try:
            module_spec.loader.exec_module(module)
        except (Exception, SystemExit) as error:
            del sys.modules[module_spec.name]
            raise InvalidSpec(f"spec.{field}: {file} cannot be imported: {_describe(error)}") from None
    if not callable(function := getattr(module, name, None)):
        raise InvalidSpec(f"spec.{field}: {file} has no function called {name}.")
    return function


def call_function(function: Callable[..., Any], name: str, arguments: dict[str, list[Any]]) -> list[Any]:
    """What it gives for each response."""
    count = len(arguments["prompts"])
    try:
        returned = function(**arguments)
        if inspect.iscoroutine(returned):
            returned = _event_loop().run_until_complete(returned)
    except (torch.OutOfMemoryError, MemoryError):
        raise  # no fault of the function's, and worth another try
    except (Exception, SystemExit) as error:
        traceback.print_exception(error)
        raise InvalidData(f"The reward {name} raised {_describe(error)}") from None
    values = returned.tolist() if hasattr(returned, "tolist") else returned
    if not isinstance(values, Sequence) or isinstance(values, str) or len(values) != count:
        raise InvalidData(f"The reward {name} must return a list of {count} numbers, but returned {returned!r:.200}.")
    return list(values)


@cache
def _event_loop() -> asyncio.AbstractEventLoop:
    """One for good: a function's clients and semaphores belong to the loop that first used them."""
    return asyncio.new_event_loop()


def _describe(error: BaseException) -> str:
    frames = traceback.extract_tb(error.__traceback__)
    lines = [frame.lineno for frame in frames if Path(frame.filename).name == STORED_NAMES["function"]]
    return f"{type(error).__name__}: {error}" + (f" (line {lines[-1]})" if lines else "")
