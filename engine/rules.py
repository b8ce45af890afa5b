"""Declares the values that a dataclass field takes, and checks them with pydantic, in words for the user."""

import math
import os
from dataclasses import dataclass, field, fields
from functools import cache
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, ConfigDict, Field, TypeAdapter, ValidationError
from trickletune.engine.errors import UserError
from trickletune.engine.tables_in_memory import is_table, stored_table

_PATH_FIELDS = ("data", "out", "from_adapter", "path")
_TYPE_NAMES: dict[type, str] = {str: "text", bool: "true or false", int: "a whole number", float: "a number"}
_LARGEST_NUMBER = 10**18 - 1  # which fits in 64 bits


@dataclass(frozen=True)
class Rule:
    """What a setting means and which values it takes."""

    kind: type
    help: str
    choices: tuple[str, ...] = ()
    low: float = 0
    high: float = math.inf
    takes_several: bool = False
    """Whether a list of values is accepted as well as a single one. Either is then stored as a tuple."""

    def check(self, name: str, value: Any) -> Any:
        """Return a setting's value in the rule's own type, or raise a message that says what would be accepted."""
        subject = f"The setting {name.replace('_', '-')}"
        if not self.takes_several:
            return self.check_as(subject, value)
        values = (self.check_as(subject, each) for each in (value if isinstance(value, list | tuple) else [value]))
        return tuple(dict.fromkeys(filter(None, values))) or None

    def check_as(self, subject: str, value: Any) -> Any:
        """Do as `check` does for a value that is not a setting. The message begins with `subject`."""
        if isinstance(value, os.PathLike):
            value = os.fspath(value)
        try:
            return _validator(self.kind, self.choices, self.low, self.high).validate_python(value)
        except ValidationError:
            if value is None:  # an emptied box, or null in a file
                raise UserError(f"{subject} is empty. It must be {self._wanted}.") from None
            raise UserError(f"{subject} must be {self._wanted}, not {value!r}.") from None

    @property
    def _wanted(self) -> str:
        """Words for the values that are accepted, to complete "must be ..."."""
        if self.choices:
            return f"one of {', '.join(self.choices)}"
        if self.kind not in (int, float):
            return _TYPE_NAMES[self.kind]
        span = f"of {self.low:g} or more" if self.high == math.inf else f"from {self.low:g} to {self.high:.10g}"
        return f"{_TYPE_NAMES[self.kind]} {span}"


@cache
def _validator(kind: type, choices: tuple[str, ...], low: float, high: float) -> TypeAdapter[Any]:
    """Build pydantic's validator for a rule. It is strict, so that neither "8" nor true passes for a number."""
    if choices:
        one_of: Any = Literal[choices]
        return TypeAdapter(one_of)
    if kind is int:
        span = Field(strict=True, ge=math.ceil(low), le=int(min(high, _LARGEST_NUMBER)))
        return TypeAdapter(Annotated[int, span, BeforeValidator(_without_zero_fraction)])
    if kind is float:
        return TypeAdapter(Annotated[float, Field(strict=True, ge=low, le=min(high, _LARGEST_NUMBER))])
    return TypeAdapter(kind, config=ConfigDict(strict=True))


def _without_zero_fraction(value: object) -> object:
    """Turn 8.0 into 8, since the page's number boxes do not tell them apart."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def setting(default: Any, kind: type, help: str, *choices: str, low: float = 0, high: float = math.inf) -> Any:
    """Declare a dataclass field with its default and its rule."""
    return field(default=default, metadata={"rule": Rule(kind, help, choices, low, high)})


def text_list_setting(help: str) -> Any:
    """Declare a dataclass field that takes one text or several, and is None unless it is set."""
    return field(default=None, metadata={"rule": Rule(str, help, takes_several=True)})


def validate(instance: Any) -> None:
    """Check each field of a frozen dataclass by its rule, and store it in the rule's type, with `~` expanded."""
    for item in fields(instance):
        value = getattr(instance, item.name)
        if item.name in ("data", "path") and is_table(value):
            value = stored_table(value)
        if "rule" in item.metadata and (value is not None or item.default is not None):
            value = item.metadata["rule"].check(item.name, value)
            if item.name in _PATH_FIELDS:
                value = os.path.expanduser(value)  # noqa: PTH111 (pathlib would also rewrite the rest)
            object.__setattr__(instance, item.name, value)


def rules_of(kind: Any) -> dict[str, Rule]:
    """Return the rule of each field of a dataclass, by name."""
    return {item.name: item.metadata["rule"] for item in fields(kind) if item.metadata}
