"""One handler for several events."""

from collections.abc import Sequence
from typing import Any

import gradio as gr


def on_any(triggers: Sequence[Any], *arguments: Any, **options: Any) -> None:
    """As `gr.on`, which does not take an earlier event's `then`."""
    if own := [trigger for trigger in triggers if hasattr(trigger, "has_trigger")]:
        gr.on(own, *arguments, **options)
    for trigger in triggers:
        if trigger not in own:
            trigger(*arguments, **options)
