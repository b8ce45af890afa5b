"""Guards the server with ASGI middleware that keeps other web pages out, and files away from the public estimator.

Listening on loopback is not enough. Any page open in the user's browser can send requests there (a foreign Origin), or
point its own name at 127.0.0.1 and read the answers too (a foreign Host, known as DNS rebinding).
"""

import re

from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from trickletune.ui.charts import PLOTLY_ROUTE

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_POLICY_VIOLATION = 1008  # a WebSocket's closing code

_READABLE_ROUTES = (
    # The page, and what a browser asks for beside it.
    r"/",
    r"/config",
    r"/theme\.css",
    r"/favicon\.ico",
    r"/manifest\.json",
    r"/pwa_icon(/\d+)?",
    r"/robots\.txt",
    # Gradio's own scripts and styles, and Plotly's script.
    r"/(assets|static|svelte)/.+",
    re.escape(PLOTLY_ROUTE),
    # What Gradio's client asks as it connects, and the stream of the handlers' answers.
    r"/gradio_api/(info|app_id|startup-events|queue/data|heartbeat/\w+)",
)
_ESTIMATOR_ROUTES = {
    "GET": re.compile("|".join(_READABLE_ROUTES)),
    "HEAD": re.compile("/"),
    "POST": re.compile(r"/gradio_api/(queue/join|run/predict|cancel|reset)"),
}


class LocalOnly:
    """Answers only requests that are addressed to loopback, and that come from the app's own page or from no page."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_from_our_page(Headers(scope=scope)):
            await self._app(scope, receive, send)
        else:
            await _refuse("Trickletune answers only its own page, on this computer.", scope, receive, send)


def _is_from_our_page(headers: Headers) -> bool:
    host = headers.get("host", "")
    return bool(_LOOPBACK_HOST.fullmatch(host)) and headers.get("origin", f"http://{host}") == f"http://{host}"


class EstimatorRoutesOnly:
    """Answers only the routes that the estimator's page needs.

    Gradio serves routes for uploading, fetching and proxying files whether or not a page uses them, and each version
    adds more. A route that is not listed here is refused.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        allowed = _ESTIMATOR_ROUTES.get(scope.get("method", ""))
        if scope["type"] == "lifespan" or (allowed and allowed.fullmatch(scope["path"])):
            await self._app(scope, receive, send)
        else:
            await _refuse("The estimator serves its own page, and handles no files.", scope, receive, send)


async def _refuse(message: str, scope: Scope, receive: Receive, send: Send) -> None:
    if scope["type"] == "websocket":
        await send({"type": "websocket.close", "code": _POLICY_VIOLATION})
    else:
        await PlainTextResponse(message, 403)(scope, receive, send)
