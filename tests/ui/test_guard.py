"""Which requests the guards let through, asked in this process and without a socket."""

import re

import pytest
from gradio.routes import App
from starlette.responses import PlainTextResponse
from starlette.testclient import TestClient
from starlette.websockets import WebSocketDisconnect
from trickletune.engine.places import own_folder
from trickletune.ui.charts import PLOTLY_JS, PLOTLY_ROUTE
from trickletune.ui.estimate.public import build_public_page
from trickletune.ui.guard import EstimatorRoutesOnly, LocalOnly
from trickletune.ui.hosted import admit_proxy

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


COLAB = "https://7860-gpu-t4-s-abc.us-west1-1.prod.colab.dev"
COLAB_MACHINE = "gpu-t4-s-abc.us-west1-b.c.codatalab-user-runtimes.internal"
KAGGLE, PREFIX = "https://kaggle.example", "/k/1/secret/proxy/proxy/7860"


def status_behind(proxy, port=7860, **headers):
    """Return the guard's answer to a request with these headers, once a notebook has recorded that proxy."""
    if proxy:
        admit_proxy(own_folder(), 7860, proxy)
    client = TestClient(LocalOnly(PlainTextResponse("reached")), base_url=f"http://127.0.0.1:{port}")
    return client.post("/", headers={name.replace("_", "-"): value for name, value in headers.items()}).status_code


def test_colabs_proxy_is_admitted_only_once_recorded_and_only_with_its_own_origin():
    assert status_behind(None, host=COLAB_MACHINE, origin=COLAB) == status_behind(None, host=COLAB_MACHINE) == 403
    for host in (COLAB_MACHINE, "localhost:7860", COLAB.removeprefix("https://")):
        assert status_behind(f"{COLAB}/", host=host, origin=COLAB) == 200
        for foreign in (COLAB.replace("abc", "xyz"), COLAB.replace("https", "http"), f"{COLAB}.evil.example", "null"):
            assert status_behind(f"{COLAB}/", host=host, origin=foreign) == 403
    for foreign in ("evil.example", f"{COLAB_MACHINE}.evil.example"):
        assert status_behind(f"{COLAB}/", host=foreign, x_forwarded_prefix="") == 403
    assert status_behind(f"{COLAB}/", port=7861, host=COLAB_MACHINE, origin=COLAB) == 403


def test_kaggles_proxy_is_known_by_its_secret_path():
    proxy, host = f"{KAGGLE}{PREFIX}/", "10.0.0.2:8888"
    assert status_behind(proxy, host=host, origin=KAGGLE, x_forwarded_prefix=PREFIX) == 200
    assert status_behind(proxy, host=host, origin=KAGGLE, x_forwarded_prefix=PREFIX.replace("secret", "guess")) == 403
    assert status_behind(proxy, host=host, origin="https://evil.example", x_forwarded_prefix=PREFIX) == 403
