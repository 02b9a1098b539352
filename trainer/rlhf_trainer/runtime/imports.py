"""Makes importing the libraries cheaper, which every new rank must do."""

import gc
import importlib
from collections.abc import Iterable
from pathlib import Path


def import_quickly(modules: Iterable[str]) -> None:
    """Imports modules that use transformers. The garbage collector is paused, which saves a fifth of the time."""
    gc.disable()
    try:
        _import_transformers_models()
        for module in modules:
            importlib.import_module(module)
    finally:
        gc.freeze()
        gc.enable()


def _import_transformers_models() -> None:
    """Imports `transformers.models` without reading its thousands of source files a second time.

    Both `transformers` and `transformers.models` scan those files for public names. The scan is cached, but the second
    caller spells the path differently and so misses the cache.
    """
    from transformers.utils import import_utils

    folder = Path(import_utils.__file__).parents[1] / "models"
    scan = import_utils.create_import_structure_from_path
    import_utils.create_import_structure_from_path = lambda _: scan(folder)
    try:
        importlib.import_module("transformers.models")
    finally:
        import_utils.create_import_structure_from_path = scan
