"""Caches the index by which transformers finds its classes.

On every import, transformers reads the source of all its models, over 1,700 files, to learn which module defines which
name, and it does so twice. The index is kept in the app's cache for as long as none of those files changes.
"""

import os
from collections.abc import Callable
from functools import cache
from pathlib import Path
from types import ModuleType

from trickletune.engine.cache import recall, remember
from trickletune.engine.files import versions_of

_CACHE = "imports"

Index = dict[frozenset[str], dict[str, set[str]]]
"""For each set of required libraries, the names that each module defines."""
_Stored = list[tuple[list[str], dict[str, list[str]]]]


def cache_index(import_utils: ModuleType) -> None:
    """Have `transformers.utils.import_utils`, which has just been imported, take its models' index from the cache."""
    scan: Callable[..., Index] | None = getattr(import_utils, "define_import_structure", None)
    if scan is None or import_utils.__file__ is None:
        return
    scanner = Path(import_utils.__file__)
    models = scanner.parents[1] / "models"

    @cache
    def stored_index() -> _Stored:
        key = [versions_of([scanner]), _sources_in(str(models))]
        if (stored := recall(_CACHE, key)) is None:
            stored = [(sorted(needs), _as_lists(modules)) for needs, modules in scan(models).items()]
            remember(_CACHE, key, stored)
        return list(stored)

    def define_import_structure(module_path: str | Path, prefix: str | None = None) -> Index:
        if Path(module_path) not in (models, models / "__init__.py"):  # one model's own folder
            return scan(module_path, prefix)
        start = "" if prefix is None else f"{prefix}."
        return {
            frozenset(needs): {start + module: set(names) for module, names in modules.items()}
            for needs, modules in stored_index()
        }

    vars(import_utils)["define_import_structure"] = define_import_structure


def _as_lists(modules: dict[str, set[str]]) -> dict[str, list[str]]:
    return {module: sorted(names) for module, names in modules.items()}


def _sources_in(folder: str) -> list[tuple[str, int, int]]:
    """Return the path, size and time of change of each Python file. With pathlib this takes several times as long."""
    sources = []
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.endswith(".py"):
                sources.append((entry.path, entry.stat().st_size, entry.stat().st_mtime_ns))
            elif entry.name != "__pycache__" and entry.is_dir():
                sources += _sources_in(entry.path)
    return sorted(sources)
