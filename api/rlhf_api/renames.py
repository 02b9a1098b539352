"""Keeps released import paths and keywords working after a rename. Nothing is imported before it is asked for."""

import importlib.util
import sys
from collections.abc import Callable, Mapping
from functools import wraps
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])


class _OldPaths(MetaPathFinder, Loader):
    def __init__(self, new_paths: Mapping[str, str]) -> None:
        self._new_paths = new_paths

    def find_spec(self, name: str, *_: object, **__: object) -> ModuleSpec | None:
        return ModuleSpec(name, self) if name in self._new_paths else None

    def exec_module(self, placeholder: ModuleType) -> None:
        # Python returns whatever sys.modules holds afterwards, so both paths give one module object.
        sys.modules[placeholder.__name__] = importlib.import_module(self._new_paths[placeholder.__name__])


def keep_old_paths(package: str, moved: Mapping[str, str]) -> None:
    """`moved` maps old module paths to new ones, both below `package`, such as {"fence": "storage.fence"}."""
    sys.meta_path.insert(0, _OldPaths({f"{package}.{old}": f"{package}.{new}" for old, new in moved.items()}))


def names_of(module: str) -> Callable[[str], Any]:
    """Returns a `__getattr__` for a package that was once a module, which finds that module's names in `module`."""
    package = module.rpartition(".")[0]

    def find(name: str) -> Any:
        # `from package import submodule` asks here first, and must not pay for importing `module`.
        if (name.startswith("_") and name != "__all__") or importlib.util.find_spec(f"{package}.{name}"):
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        found = importlib.import_module(module)
        return [item for item in vars(found) if not item.startswith("_")] if name == "__all__" else getattr(found, name)

    return find


def renamed_keywords(**new_names: str) -> Callable[[Function], Function]:
    """Lets callers go on using a parameter's released name: `@renamed_keywords(old="new")`."""

    def decorate(function: Any) -> Any:
        @wraps(function)
        def call(*arguments: Any, **keywords: Any) -> Any:
            return function(*arguments, **{new_names.get(name, name): value for name, value in keywords.items()})

        call.renamed_keywords = new_names  # type: ignore[attr-defined]
        return call

    return decorate
