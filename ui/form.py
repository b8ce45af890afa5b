"""Gathers the choices that are spread over the tabs into one `Settings`, so that nothing is asked twice."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields, replace
from typing import Any

import gradio as gr
from gradio.components import Component
from trickletune.engine.errors import UserError
from trickletune.engine.settings import RULES, Settings

Values = Mapping[Any, Any]
"""What Gradio passes to a handler whose inputs are a set: each component's value."""

_DEFAULTS = {item.name: item.default for item in fields(Settings) if item.default is not MISSING}


@dataclass(frozen=True)
class _Binding:
    """The widgets that hold one setting, and the conversions between their values and the setting's."""

    widgets: Sequence[Component]
    read: Callable[..., Any]
    show: Callable[[Any], Sequence[Any]]
    context: Sequence[Component]
    """Further components that `read` needs. They are never shown a value, and their changes are not the setting's."""

    def value(self, values: Values) -> Any:
        return self.read(*(values[component] for component in (*self.widgets, *self.context)))


class Form:
    """Maps each setting's name to the widget that holds its value. Every tab adds its own widgets."""

    def __init__(self) -> None:
        self._bindings: dict[str, _Binding] = {}

    @property
    def inputs(self) -> set[Any]:
        """All that the settings are read from, as a set, so that Gradio passes a handler the values in one mapping."""
        return {*self.widgets, *(component for binding in self._bindings.values() for component in binding.context)}

    @property
    def widgets(self) -> list[Component]:
        return [widget for binding in self._bindings.values() for widget in binding.widgets]

    @property
    def changes(self) -> list[Any]:
        """The event of each widget that fires when its value changes."""
        return [widget.change for widget in self.widgets]  # type: ignore[attr-defined]

    def values(self, settings: Settings, leaving: Sequence[str] = ()) -> dict[Any, Any]:
        """Return the value that each widget needs in order to show these settings, apart from those in `leaving`."""
        values = settings.to_json() | {"sources": settings.all_sources}
        return self.values_by_name({name: values[name] for name in self if name not in leaving})

    def values_by_name(self, changes: Mapping[str, Any]) -> dict[Any, Any]:
        """Return the widget values that show just these settings, given by name."""
        shown: dict[Any, Any] = {}
        for name, value in changes.items():
            shown |= dict(zip(self._bindings[name].widgets, self._bindings[name].show(value), strict=True))
        return shown

    def __getitem__(self, name: str) -> Component:
        return self._bindings[name].widgets[0]

    def __iter__(self) -> Iterator[str]:
        return iter(self._bindings)

    def bind(self, name: str, widget: Component, clean: Callable[[str], str] = str) -> None:
        """Make a widget's value the setting of that name. Text is passed through `clean` first."""

        def show(value: Any) -> list[Any]:
            return [("" if value is None else str(value)) if isinstance(widget, gr.Textbox) else value]

        self.bind_together(name, [widget], lambda value: parse_setting(name, value, clean), show)

    def bind_together(
        self,
        name: str,
        widgets: Sequence[Component],
        read: Callable[..., Any],
        show: Callable[[Any], Sequence[Any]],
        context: Sequence[Component] = (),
    ) -> None:
        """Make several widgets one setting.

        `read` turns their values, followed by those of `context`, into the setting's. `show` turns it back again.
        """
        self._bindings[name] = _Binding(widgets, read, show, context)

    def add_control(self, name: str, label: str, placeholder: str = "automatic", **textbox: Any) -> Component:
        """Create and bind a widget for a setting, using the setting's own type, default and help text."""
        rule, default = RULES[name], _DEFAULTS[name]
        widget: Component
        named: dict[str, Any] = {"label": label, "info": rule.help, "elem_id": f"setting-{name}"}
        if rule.kind is bool:
            widget = gr.Checkbox(default, **named)
        elif rule.choices:
            widget = gr.Dropdown(list(rule.choices), value=default, filterable=False, **named)
        else:  # text even for numbers, so that empty can mean automatic and 2e-4 can be typed
            shown = "" if default is None else str(default)
            options: dict[str, Any] = named | {"max_lines": 6 if rule.kind is str else 1} | textbox
            widget = gr.Textbox(shown, placeholder=placeholder, **options)
        self.bind(name, widget)
        return widget

    def settings(self, values: Values) -> Settings:
        """Build validated settings from the widgets' values. An empty box leaves its setting at the default."""
        chosen = {name: binding.value(values) for name, binding in self._bindings.items()}
        return Settings(**{name: value for name, value in chosen.items() if value is not None})

    def usable_settings(self, values: Values, earlier: Settings) -> Settings:
        """Do as `settings` does, but keep the earlier value of any setting that is refused, as a half-typed one is."""
        with suppress(UserError):
            return self.settings(values)
        for name, binding in self._bindings.items():
            with suppress(UserError):
                value = binding.value(values)
                earlier = replace(earlier, **{name: _DEFAULTS[name] if value is None else value})
        return earlier


def parse_setting(name: str, value: Any, clean: Callable[[str], str] = str) -> Any:
    """Convert a widget's value to the setting's type. Blank text becomes None."""
    if not isinstance(value, str):
        return value
    if not value.strip():
        return None
    if RULES[name].kind is str:
        return clean(value).strip()
    try:
        return float(value)
    except ValueError:
        raise UserError(
            f"The setting {name.replace('_', '-')} must be a number, such as 2 or 0.5, not {value!r}."
        ) from None
