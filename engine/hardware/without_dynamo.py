"""Keeps Dynamo, the tracer behind `torch.compile`, from being imported by a process that compiles nothing.

transformers and torch's optimizers import `torch._dynamo` only to mark functions for it, and autograd imports its
symbolic shapes, and with them SymPy, only to compare two plain sizes. PEFT and the Hub's client import DTensor only to
ask whether a tensor is one. Together those imports take as long as torch's own, and 70 MiB.

Stubs take their places, which offer just that much. Any other use of a stub imports the real modules, so a library
that does need them only starts more slowly.
"""

import importlib
import sys
from collections.abc import Callable, Sequence
from importlib.abc import Loader
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_DYNAMO = "torch._dynamo"
_TRACING_HELPERS = f"{_DYNAMO}._trace_wrapped_higher_order_op"  # transformers' masks import one class from here
_DTENSOR = "torch.distributed.tensor"
_SYMBOLIC_SHAPES = "torch.fx.experimental.symbolic_shapes"


class _Stub(ModuleType):
    """A module that has only the given attributes, and imports the real one when it is asked for any other."""

    def __init__(self, name: str, **attributes: object) -> None:
        super().__init__(name)
        vars(self).update(attributes, __spec__=ModuleSpec(name, None))

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # `inspect` and `warnings` look for such names in every module
            raise AttributeError(name)
        return getattr(_import_real(self.__name__), name)


class _SubmoduleImporter(Loader):
    """An import hook that answers a request for a stubbed package's module by importing the real package first."""

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        is_wanted = any(
            name.startswith(f"{each}.") and isinstance(sys.modules.get(each), _Stub) for each in (_DYNAMO, _DTENSOR)
        )
        return ModuleSpec(name, self) if is_wanted else None

    def exec_module(self, module: ModuleType) -> None:
        del sys.modules[module.__name__]  # Python returns whatever has this name afterwards
        _import_real(module.__name__)


def _import_real(name: str) -> ModuleType:
    """Remove the stubs, and import a real module. The symbolic shapes need no Dynamo, but Dynamo needs them."""
    for stubbed in [name] if name == _SYMBOLIC_SHAPES else [_DYNAMO, _TRACING_HELPERS, _DTENSOR, _SYMBOLIC_SHAPES]:
        if isinstance(sys.modules.get(stubbed), _Stub):
            del sys.modules[stubbed]
    importlib.import_module(_SYMBOLIC_SHAPES)
    return importlib.import_module(name)


def _unmarked(function: Callable[..., Any] | None = None, *options: object, **named_options: object) -> Any:
    """Return the function as it is. Called with options alone, return a decorator that does so."""
    return _unmarked if function is None else function


def _same_size(one: object, other: object) -> bool:
    """Compare two numbers, or two sequences of them. No size is symbolic while the real module is not imported."""
    if isinstance(one, Sequence) and isinstance(other, Sequence):
        return tuple(one) == tuple(other)
    return one == other


def _real_index_transform() -> Any:
    return _import_real(_TRACING_HELPERS).TransformGetItemToIndex()


def stub_dynamo(torch: ModuleType) -> None:
    """Put the stubs in place for the rest of this process, and have `torch.compile` compile nothing."""
    vars(torch)["compile"] = _unmarked  # bitsandbytes calls it on import, and its fallbacks would start a compiler
    if {_DYNAMO, _DTENSOR, _SYMBOLIC_SHAPES} & sys.modules.keys():
        return
    markers = dict.fromkeys(("allow_in_graph", "assume_constant_result", "disable"), _unmarked)
    config = _Stub(f"{_DYNAMO}.config", error_on_nested_fx_trace=True)  # activation checkpointing reads this default
    sys.modules[_DYNAMO] = _Stub(_DYNAMO, __path__=[], config=config, graph_break=lambda msg="": None, **markers)
    sys.modules[_TRACING_HELPERS] = _Stub(_TRACING_HELPERS, TransformGetItemToIndex=_real_index_transform)
    for stub in (
        _Stub(_SYMBOLIC_SHAPES, expect_true=bool, sym_eq=_same_size),
        _Stub(_DTENSOR, __path__=[], DTensor=type("DTensor", (), {})),  # no tensor is one without the real class
    ):
        package, _, leaf = stub.__name__.rpartition(".")
        sys.modules[stub.__name__] = stub
        setattr(importlib.import_module(package), leaf, stub)
    sys.meta_path.insert(0, _SubmoduleImporter())
