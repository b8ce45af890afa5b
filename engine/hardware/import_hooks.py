"""Runs a function on a module right after the module's first import, before any other code can use it."""

import importlib.util
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType


def after_import(name: str, adjust: Callable[[ModuleType], None]) -> None:
    """Call `adjust` on the module of that name when it is first imported. One already imported is left alone."""
    if name not in sys.modules:
        sys.meta_path.insert(0, _Hook(name, adjust))


class _Hook(Loader):
    """A finder and loader for one module, which leaves the finding and the loading to Python's own."""

    def __init__(self, name: str, adjust: Callable[[ModuleType], None]) -> None:
        self._name, self._adjust = name, adjust
        self._is_finding = self._is_spent = False
        self._loader: Loader | None = None

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self._name or self._is_finding or self._is_spent:
            return None
        self._is_finding = True  # so that the search below passes this finder by
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_finding = False
        if spec and spec.loader:
            self._loader, spec.loader = spec.loader, self
        return spec

    def exec_module(self, module: ModuleType) -> None:
        assert module.__spec__ and self._loader
        self._is_spent, module.__spec__.loader, module.__loader__ = True, self._loader, self._loader
        self._loader.exec_module(module)
        self._adjust(module)
