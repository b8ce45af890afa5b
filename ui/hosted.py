"""Shows the app in a Colab or Kaggle notebook, through the proxy that the platform offers for the machine's ports.

There the browser is on another computer. The server stays on loopback, and no public tunnel is opened. The notebook
asks the platform for the port's address, and leaves that in a file for the server's guard, which admits no other. It is
a file because the app may be another process, and because the address is known only once the server has its port.

This module needs only the standard library and what the platform has installed, so that a notebook can import it
without having the app's libraries.
"""

import html
import importlib
import os
import sys
from pathlib import Path
from urllib.parse import urlsplit

from trickletune.engine.errors import UserError

KAGGLE_ORIGIN = "https://kkb-production.jupyter-proxy.kaggle.net"
_FRAME_HEIGHT = 760


def on_kaggle() -> bool:
    return "KAGGLE_KERNEL_RUN_TYPE" in os.environ


def on_colab() -> bool:
    return "google.colab" in sys.modules and not on_kaggle()  # Kaggle's image is built on Colab's


def show_in_notebook(local_address: str, app_folder: Path) -> None:
    """Show the app below the running cell. On Colab and Kaggle, first have its guard admit the platform's proxy."""
    from IPython.display import HTML, IFrame, display

    address = local_address
    if on_colab() or on_kaggle():
        port = urlsplit(local_address).port or 0
        address = _colab_address(port) if on_colab() else _kaggle_address(port)
        admit_proxy(app_folder, port, address)
    if on_kaggle():  # Colab's address works only in a frame of the notebook
        display(HTML(f'<a href="{html.escape(address)}" target="_blank">Open Trickletune in a tab of its own</a>'))
    display(IFrame(address, "100%", _FRAME_HEIGHT, extras=['allow="clipboard-write"']))


def _colab_address(port: int) -> str:
    """Ask the notebook's page, in the user's browser, for the address. Colab serves it to that user alone."""
    output = importlib.import_module("google.colab.output")
    address = output.eval_js(f"google.colab.kernel.proxyPort({port}, {{cache: false}})")
    if not isinstance(address, str) or urlsplit(address).scheme not in ("http", "https"):
        raise UserError("Colab gave no address for the app. Reload the notebook's page, and run this cell again.")
    return address.rstrip("/") + "/"


def _kaggle_address(port: int) -> str:
    """Return the port's address below that of the session's Jupyter server, whose path holds the session's secret."""
    servers = list(importlib.import_module("jupyter_server.serverapp").list_running_servers())
    if not servers:
        raise UserError(
            "Kaggle can show the app only in the notebook's editor, not in a saved version. Open the editor, or train "
            "without the app."
        )
    return f"{KAGGLE_ORIGIN}{servers[0]['base_url'].rstrip('/')}/proxy/{port}/"


def admit_proxy(app_folder: Path, port: int, address: str) -> None:
    """Record the address at which the browser reaches that port, in place of any earlier one."""
    file = _proxy_file(app_folder, port)
    file.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    temporary = file.with_suffix(".new")
    temporary.write_text(address, encoding="utf-8")
    temporary.replace(file)


def admitted_proxy(app_folder: Path, port: int) -> str | None:
    """Return the address that a notebook has recorded for that port. On the user's own computer there is none."""
    try:
        return _proxy_file(app_folder, port).read_text(encoding="utf-8")
    except OSError:
        return None


def _proxy_file(app_folder: Path, port: int) -> Path:
    return app_folder / "notebook-proxy" / f"{port}.txt"
