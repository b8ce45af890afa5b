"""Refuses, by name, an argument that a streamed model cannot honour. Passing over one would change results silently."""

from collections.abc import Mapping
from types import MappingProxyType

from trickletune.engine.errors import UserError


def cannot_honour(argument: str, remedy: str = "") -> UserError:
    return UserError(f"A streamed model cannot honour {argument}. {remedy or 'Leave it out.'}")


def refuse_unless_default(
    function: str,
    given: Mapping[str, object],
    harmless: Mapping[str, tuple[object, ...]] = MappingProxyType({}),
    remedies: Mapping[str, str] = MappingProxyType({}),
) -> None:
    """Refuse each argument that is neither None nor one of its `harmless` values. A value is never shown."""
    for name, value in given.items():
        if value is not None and not any(
            type(value) is type(each) and value == each for each in harmless.get(name, ())
        ):
            raise cannot_honour(f"the argument {name} of {function}", f"Leave it out. {remedies.get(name, '')}".strip())
