"""Works around the gaps in Gradio's event handling. docs/page.md lists the rules that handlers follow."""

import json
from collections.abc import Callable, Generator, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from functools import wraps
from typing import Any, ParamSpec, TypeVar

import gradio as gr
from gradio.blocks import Block
from starlette.datastructures import QueryParams
from starlette.exceptions import HTTPException
from starlette.types import ASGIApp, Receive, Scope, Send
from trickletune.engine.tasks import Progress

_P = ParamSpec("_P")
_Result = TypeVar("_Result")
_Shown = TypeVar("_Shown")
_REDRAW_S = 0.3
Page = dict[Any, Any]
"""What a handler returns to change only some of its outputs: a new value or new properties, by widget."""
_Stream = Iterator[Page]


def on_any(triggers: Sequence[Any], *arguments: Any, **options: Any) -> None:
    """Attach one handler to several triggers. Unlike `gr.on`, this also accepts an earlier event's `then`."""
    if direct := [trigger for trigger in triggers if hasattr(trigger, "has_trigger")]:
        gr.on(direct, *arguments, **options)
    for trigger in triggers:
        if trigger not in direct:
            trigger(*arguments, **options)


def clear_when_tab_opens(message: gr.HTML, hiding: Sequence[gr.Row] = ()) -> None:
    """Empty a message, and hide some rows, the moment that their tab opens. Call this as they are created.

    Gradio runs an event's listeners in turn. One that is attached later would wait for the server's answers to those
    before it, and then wipe out the answer to a click that the user has made meanwhile.
    """
    tab = message.parent
    while not isinstance(tab, gr.Tab):
        assert tab is not None, "The message must lie on a tab."
        tab = tab.parent
    cleared = [gr.update(value="")] + [gr.update(visible=False)] * len(hiding)
    tab.select(None, outputs=[message, *hiding], js=f"() => {json.dumps(cleared)}")


def untrack_hidden_progress(page: gr.Blocks) -> None:
    """Keep the browser from tracking the progress of handlers that show none. Call this once the page is connected.

    At every message about any handler, Gradio's client looks up and redraws each widget that was ever a handler's
    output. With hundreds of widgets, that would take more processor time than all the rest of the page.
    """
    for handler in page.fns.values():
        if handler.show_progress == "hidden":
            handler.show_progress_on = []


class QuietReloads:
    """Middleware that keeps a reload from printing a traceback.

    A page that is left with requests pending can have two streams of results cut off. Gradio forgets the page's session
    at the end of each, and raises a `KeyError` the second time. If the second stream is still open, it raises
    "not found" instead, which Starlette reports as a `RuntimeError`, since the response has begun.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            await self._app(scope, receive, send)
        except (KeyError, RuntimeError) as error:
            session = QueryParams(scope.get("query_string", b"")).get("session_hash")
            is_not_found = isinstance(error.__cause__, HTTPException) and error.__cause__.status_code == 404
            is_forgotten = error.args == (session,) or is_not_found
            if not scope.get("path", "").endswith("/queue/data") or not is_forgotten:
                raise


def repeat_property_updates(handler: Callable[_P, _Stream]) -> Callable[_P, _Stream]:
    """Decorate a streaming handler so that each yield repeats the property updates of the earlier ones.

    A property update is a value such as `gr.Button(visible=False)`. Gradio's client patches one yield with the next in
    place, so an update that it has not drawn yet would be lost. Plain values are safe, and are not repeated, because
    the user may have typed over them.
    """

    @wraps(handler)
    def repeating(*arguments: _P.args, **options: _P.kwargs) -> _Stream:
        property_updates: dict[Any, Any] = {}
        for outputs in handler(*arguments, **options):
            merged = property_updates | outputs
            property_updates = {widget: change for widget, change in merged.items() if isinstance(change, Block)}
            yield merged

    return repeating


def with_progress(
    work: Callable[[Progress], _Result], draw: Callable[[float, float], _Shown]
) -> Generator[_Shown, None, _Result]:
    """Do some work on a thread, yield `draw(done, total)` whenever its progress has changed, and return its result.

    A handler cannot yield from inside a callback, and Gradio falls behind at more than a few yields a second.
    """
    latest, drawn = (0.0, 0.0), None

    def on_progress(done: float, total: float) -> None:
        nonlocal latest
        latest = done, total

    with ThreadPoolExecutor(1) as thread:
        result = thread.submit(work, on_progress)
        while not result.done():
            if drawn != latest:
                drawn = latest
                yield draw(*drawn)
            wait([result], timeout=_REDRAW_S)
    return result.result()
