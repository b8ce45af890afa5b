"""Finds the statements that exist for a GPU's sake, in the modules that use torch."""

import ast
import re
from pathlib import Path
from typing import NamedTuple

_ABOUT_A_GPU = re.compile(
    r"(?i:cuda|nccl|rocm|gpu|stag(ing|ed)|pin_memory)|(?<![a-z])(mps|Mps)|StreamDevice|_on_host|WholeTensors"
    r"|buckets\.(tokens|attention)"
)


class Statement(NamedTuple):
    path: Path
    line: int
    owner: str
    """The function that it is in."""


def gpu_statements(folder):
    """Yield each statement that mentions a GPU, or lies in a class, a function or a branch whose heading does."""
    for path in sorted(folder.rglob("*.py")):
        source = path.read_text(encoding="utf-8")
        if re.search(r"^(import|from) torch\b", source, re.MULTILINE):
            yield from _within(ast.parse(source).body, path, (), for_gpu=False)


def _within(nodes, path, names, for_gpu):
    for node in nodes:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            yield from _within(node.body, path, (*names, node.name), for_gpu or _ABOUT_A_GPU.search(node.name))
        elif hasattr(node, "body"):
            headings = [getattr(node, "test", None), *getattr(node, "items", ())]
            about = for_gpu or any(_ABOUT_A_GPU.search(ast.unparse(each)) for each in headings if each)
            yield from _within(node.body, path, names, about)
            others = [item for part in ("handlers", "orelse", "finalbody") for item in getattr(node, part, ())]
            yield from _within(others, path, names, for_gpu)
        elif _does_something(node) and (for_gpu or _ABOUT_A_GPU.search(ast.unparse(node))):
            yield Statement(path, node.lineno, ".".join(names))


def _does_something(node):
    """Return False for a docstring, and for an annotation without a value."""
    is_text = isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant)
    return not is_text and not (isinstance(node, ast.AnnAssign) and node.value is None)
