"""Serves the page without analytics, and on loopback only. The one exception is the estimator on a Space."""

import os
import sys

import gradio as gr
from starlette.middleware import Middleware

from assets import ASSETS
from engine.data.formats.records import MAX_FILE_BYTES
from engine.errors import UserError
from ui.charts import PLOTLY_JS, plotly_head
from ui.estimate.public import build_public_page
from ui.guard import LocalOnly, NoFiles

_FONTS = ("system-ui", "-apple-system", "Segoe UI", "sans-serif")  # Gradio's default fonts come from another host


def serve(port: int | None, browser: bool, estimator_only: bool = False) -> None:
    if port is not None and not 0 < port < 65536:
        raise UserError(f"The port must be from 1 to 65535, not {port}.")
    os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    gr.set_static_paths([PLOTLY_JS])
    on_space = bool(os.environ.get("SPACE_ID"))
    guards = [] if on_space else [Middleware(LocalOnly)]
    if on_space or estimator_only:
        page, guards = build_public_page(), [*guards, Middleware(NoFiles)]
    else:
        from ui.page import build_page  # needs libraries that the estimator does without

        page = build_page()
    in_notebook = "ipykernel" in sys.modules
    try:
        _, address, _ = page.launch(
            server_name=None if on_space else "127.0.0.1",  # a Space names its own
            server_port=port,
            share=False,
            inline=in_notebook,
            inbrowser=browser and not (in_notebook or on_space),
            prevent_thread_lock=True,
            quiet=True,
            app_kwargs={"middleware": guards},
            max_file_size=MAX_FILE_BYTES,
            theme=gr.themes.Soft(primary_hue="teal", font=_FONTS, font_mono=("ui-monospace", "monospace")),
            css_paths=ASSETS / "app.css",
            head=plotly_head(),
            footer_links=[],
            run_history=False,
            enable_monitoring=False,
            ssr_mode=False,
            mcp_server=False,
        )
    except OSError as error:
        raise UserError(f"Port {port or 7860} is in use. Choose another with --port, or leave --port out.") from error
    print(f"Trickletune is open at {address}", flush=True)
    if not in_notebook:
        page.block_thread()
