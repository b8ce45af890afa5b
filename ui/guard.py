"""Guards the server with ASGI middleware that keeps other web pages out, and files away from the public estimator.

Listening on loopback is not enough. Any page open in the user's browser can send requests there (a foreign Origin), or
point its own name at 127.0.0.1 and read the answers too (a foreign Host, known as DNS rebinding).
"""

import re
from urllib.parse import urlsplit

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from trickletune.engine.places import own_folder
from trickletune.ui.charts import PLOTLY_ROUTE
from trickletune.ui.hosted import admitted_proxy

_LOOPBACK_HOST = re.compile(r"(127\.0\.0\.1|localhost|\[::1\])(:\d+)?", re.IGNORECASE)
_COLAB_MACHINE = re.compile(r"[\w.-]+\.(colab|codatalab)-user-runtimes\.internal(:\d+)?", re.IGNORECASE)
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
    """Answers only requests that are addressed to loopback, and that come from the app's own page or from no page.

    On Colab and Kaggle, the app's own page is at the one address of their proxy that the notebook has recorded.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app, self._app_folder = app, own_folder()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            await self._app(scope, receive, send)
            return
        headers = Headers(scope=scope)
        proxy = admitted_proxy(self._app_folder, scope["server"][1])
        if proxy and _is_through_proxy(headers, proxy):
            await self._app(_rooted_at(proxy, scope), receive, send)
        elif _is_from_our_page(headers):
            await self._app(scope, receive, send)
        else:
            await _refuse("Trickletune answers only its own page, on this computer.", scope, receive, send)


def _is_from_our_page(headers: Headers) -> bool:
    host = headers.get("host", "")
    return bool(_LOOPBACK_HOST.fullmatch(host)) and headers.get("origin", f"http://{host}") == f"http://{host}"


def _is_through_proxy(headers: Headers, address: str) -> bool:
    """Return whether a request came by the notebook's proxy, from the app's page there or from no page.

    A proxy passes the browser's Origin on, but may put a Host of its own. Colab's names the machine. Kaggle's is
    recognised by the path that it says it has removed, which holds the session's secret.
    """
    proxy, host = urlsplit(address), headers.get("host", "")
    origin, prefix = f"{proxy.scheme}://{proxy.netloc}", proxy.path.rstrip("/")
    has_known_host = host == proxy.netloc or _LOOPBACK_HOST.fullmatch(host) or _COLAB_MACHINE.fullmatch(host)
    has_secret_prefix = prefix and headers.get("x-forwarded-prefix") == prefix
    return bool(has_known_host or has_secret_prefix) and headers.get("origin", origin) == origin


def _rooted_at(address: str, scope: Scope) -> Scope:
    """Tell Gradio the page's address, from which it builds all others.

    Its `root_path` is fixed at launch, before the address is known. This header is how its own front server does it.
    """
    scope = {**scope}
    headers = MutableHeaders(scope=scope)
    del headers["x-forwarded-host"]  # which Gradio would prefer
    del headers["x-forwarded-proto"]
    headers["x-gradio-server"] = address
    return scope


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
