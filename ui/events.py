"""What Gradio's events lack."""

from collections.abc import Callable, Iterator, Sequence
from functools import wraps
from typing import Any, ParamSpec

import gradio as gr
from gradio.blocks import Block

_P = ParamSpec("_P")
_Stream = Iterator[dict[Any, Any]]


def on_any(triggers: Sequence[Any], *arguments: Any, **options: Any) -> None:
    """As `gr.on`, which does not take an earlier event's `then`."""
    if own := [trigger for trigger in triggers if hasattr(trigger, "has_trigger")]:
        gr.on(own, *arguments, **options)
    for trigger in triggers:
        if trigger not in own:
            trigger(*arguments, **options)


def lasting(handler: Callable[_P, _Stream]) -> Callable[_P, _Stream]:
    """Repeats each change of properties, such as `gr.Button(visible=False)`, in the handler's later yields.

    Gradio's page patches a yield with the next one in place, so a change that it has not drawn yet would be lost.
    Plain values are safe, and are not repeated: the user may have typed over them.
    """

    @wraps(handler)
    def repeating(*arguments: _P.args, **options: _P.kwargs) -> _Stream:
        changes: dict[Any, Any] = {}
        for page in handler(*arguments, **options):
            whole = changes | page
            changes = {widget: change for widget, change in whole.items() if isinstance(change, Block)}
            yield whole

    return repeating
