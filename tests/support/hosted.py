"""Stand-ins for Colab's and Kaggle's machines, on which a real notebook runs in a real kernel.

A machine is a folder. The notebook's fixed paths are moved into it, `google.colab` is the stub in colab/, and the port
proxy is `reverse_proxy`, with the headers that the platform's own is reported to send.
"""

import contextlib
import os
import re
import shutil
import sysconfig
import threading
from pathlib import Path

import nbformat
import psutil
from nbclient import NotebookClient

from tests.support.commands import ROOT
from tests.support.ports import free_port
from tests.support.proxies import reverse_proxy
from tests.support.waiting import has_ended, wait_until

_MACHINE_VARIABLE = "STUB_MACHINE"
_COLAB_HOST = "m-s-1a2b3c.us-west1-b.c.codatalab-user-runtimes.internal"
_KAGGLE_BASE_URL = "/k/123/session-secret/proxy/"
_START_COLAB = f"""
import sys
sys.path.insert(0, {str(Path(__file__).parent / "colab")!r})
import google.colab
"""
_START_KAGGLE = f"""{_START_COLAB}
import types
sys.modules["jupyter_server"] = types.ModuleType("jupyter_server")
sys.modules["jupyter_server.serverapp"] = types.SimpleNamespace(
    list_running_servers=lambda: iter([dict(base_url={_KAGGLE_BASE_URL!r})])
)
"""


class Machine:
    """Runs cells in a kernel, from a thread, so that a test can use the page that a running cell shows."""

    def __init__(self, folder, address, first_cell):
        self.address, self._folder, self._first_cell = address, folder, first_cell
        self.drive, self.kaggle, self.local = folder / "drive", folder / "kaggle", folder / "local"

    def cells(self, *names, **fields):
        """Return cells of the shipped notebook by their ids, with some of their forms' fields filled in."""
        sources = {cell.id: cell.source for cell in nbformat.read(ROOT / "examples" / "colab.ipynb", 4).cells}
        moves = {"/content/drive": self.drive, "/kaggle": self.kaggle, "/var/tmp/trickletune": self.local}
        assert all(f'Path("{path}")' in sources["set-up"] for path in moves)
        chosen = []
        for source in map(sources.get, names):
            for path, moved in moves.items():
                source = source.replace(f'Path("{path}")', f"Path({str(moved)!r})")
            for field, value in fields.items():
                source = re.sub(rf"^{field} = .*(?=  # @param)", f"{field} = {value!r}", source, flags=re.MULTILINE)
            chosen.append(source)
        return chosen

    def start(self, *sources):
        """Begin to run these cells in a new kernel."""
        cells = list(map(nbformat.v4.new_code_cell, (self._first_cell, *sources)))
        self._notebook, self.error = nbformat.v4.new_notebook(cells=cells), None
        client = NotebookClient(self._notebook, timeout=None, resources={"metadata": {"path": self._folder}})

        def execute():
            try:
                client.execute()
            except Exception as error:
                self.error = error

        self._thread = threading.Thread(target=execute, daemon=True)
        self._thread.start()

    def run(self, *sources):
        """Run these cells in a new kernel, and return what they show."""
        self.start(*sources)
        return self.wait()

    def wait(self):
        self._thread.join()
        return self.shown()

    def shown(self):
        """Return all that the cells have printed, displayed or shown of an error."""
        outputs = [output for cell in self._notebook.cells for output in list(cell.outputs)]
        return "".join(
            output.get("text") or output.get("data", {}).get("text/html") or "\n".join(output.get("traceback", ()))
            for output in outputs
        )

    def framed_address(self):
        """Wait for a cell to show the app, however long the install takes, and return the frame's address."""
        while not (frame := re.search(r'<iframe[^>]*src="([^"]+)"', self.shown())):
            assert self._thread.is_alive(), (self.shown(), self.error)
            self._thread.join(0.2)
        return frame[1]

    def borrow_test_libraries(self, monkeypatch):
        """Let pip find every library installed already, which saves a minute."""
        monkeypatch.setenv("PYTHONPATH", sysconfig.get_path("purelib"), prepend=os.pathsep)

    def disconnect(self):
        """Kill the kernel and all that it has started, and wipe the local disk."""
        started = []
        for process in psutil.process_iter():
            with contextlib.suppress(psutil.Error):
                if process.pid != os.getpid() and process.environ().get(_MACHINE_VARIABLE) == str(self._folder):
                    process.kill()
                    started.append(process)
        wait_until(lambda: all(map(has_ended, started)), "the machine's processes to end")
        self.wait()
        shutil.rmtree(self.local, ignore_errors=True)


@contextlib.contextmanager
def _machine(folder, monkeypatch, port, address, first_cell):
    folder.mkdir()
    machine = Machine(folder, address, first_cell)
    variables = {_MACHINE_VARIABLE: folder, "GRADIO_SERVER_PORT": port, "HF_HOME": machine.local / "huggingface"}
    for name, value in variables.items():
        monkeypatch.setenv(name, str(value))
    try:
        yield machine
    finally:
        for log in machine.local.glob("*.log"):
            print(log.name, log.read_text(errors="replace")[-3000:])
        machine.disconnect()


@contextlib.contextmanager
def colab(folder, monkeypatch):
    """Yield a machine whose proxy has an origin of its own, and names the machine as the Host."""
    port = free_port()
    with reverse_proxy(port, {"host": _COLAB_HOST, "x-forwarded-proto": "https"}) as proxy:
        monkeypatch.setenv("STUB_PROXY_ADDRESS", proxy.origin)
        with _machine(folder, monkeypatch, port, f"{proxy.origin}/", _START_COLAB) as machine:
            yield machine


@contextlib.contextmanager
def kaggle(folder, monkeypatch):
    """Yield a machine whose proxy serves a port below a path, as jupyter-server-proxy does."""
    port = free_port()
    prefix = f"{_KAGGLE_BASE_URL}proxy/{port}"
    with reverse_proxy(port, {"host": "10.0.0.2:8888", "x-forwarded-prefix": prefix}, prefix) as proxy:
        monkeypatch.setenv("KAGGLE_KERNEL_RUN_TYPE", "Interactive")
        first_cell = f"{_START_KAGGLE}\nimport trickletune.ui.hosted as hosted\nhosted.KAGGLE_ORIGIN = {proxy.origin!r}"
        with _machine(folder, monkeypatch, port, f"{proxy.origin}{prefix}/", first_cell) as machine:
            (machine.kaggle / "working").mkdir(parents=True)
            yield machine
