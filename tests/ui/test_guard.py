"""Which routes of the public estimator can be reached, asked in this process and without a socket."""

import re

import pytest
from gradio.routes import App
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from trickletune.ui.charts import PLOTLY_JS, PLOTLY_ROUTE
from trickletune.ui.estimate.public import build_public_page
from trickletune.ui.guard import EstimatorRoutesOnly

guarded = TestClient(EstimatorRoutesOnly(PlainTextResponse("reached")))


def test_of_gradios_routes_only_those_of_the_page_are_reached():
    paths = App.create_app(build_public_page()).openapi()["paths"]
    routes = {(method.upper(), path) for path, methods in paths.items() for method in methods}
    assert ("POST", "/gradio_api/upload") in routes
    reached = {
        f"{method} {path}"
        for method, path in routes
        if guarded.request(method, re.sub(r"{\w+}", "1", path)).status_code == 200
    }
    assert reached == {
        *(f"GET /{name}" for name in ("", "config", "theme.css", "favicon.ico", "manifest.json", "robots.txt")),
        *(
            f"GET /{name}"
            for name in ("pwa_icon", "pwa_icon/{size}", "assets/{path}", "static/{path}", "svelte/{path}")
        ),
        *(f"GET /gradio_api/{name}" for name in ("info", "app_id", "startup-events", "queue/data")),
        "GET /gradio_api/heartbeat/{session_hash}",
        *(f"POST /gradio_api/{name}" for name in ("queue/join", "cancel", "reset")),
        "HEAD /",
    }


def test_a_route_that_a_later_gradio_adds_is_refused():
    assert guarded.get("/gradio_api/something_new").status_code == 403
    with pytest.raises(WebSocketDisconnect), guarded.websocket_connect("/config"):
        pass


def test_the_only_file_that_is_served_is_plotlys_script():
    assert guarded.get(PLOTLY_ROUTE).status_code == 200
    assert guarded.get(f"/gradio_api/file={PLOTLY_JS.as_posix()}").status_code == 403
