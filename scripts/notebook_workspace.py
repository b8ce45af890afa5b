"""Does the work behind the cells of examples/colab.ipynb, on Colab and on Kaggle.

Trickletune gets an environment of its own on the machine's local disk, and runs there in its own processes. Of the
platform's packages, that environment borrows torch and what torch requires, and nothing else. So gigabytes are not
downloaded again, the notebook's Python stays as it is, and its older or unrelated packages cannot get in the way.

This module is imported by the notebook's Python, and so uses only the standard library.
"""

import codecs
import contextlib
import hashlib
import importlib
import importlib.metadata
import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import tomllib
import venv
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

from trickletune.engine.errors import UserError
from trickletune.ui.hosted import on_colab, show_in_notebook

ROOT = Path(__file__).resolve().parents[1]
OLDEST_TORCH = (2, 6)
"""transformers refuses an older one."""
_KEPT_FOLDERS = ("runs", "exports", "added", "projects")
_LOG_LINES_SHOWN = 15
_IS_TRAINING = (
    "from trickletune.engine.runs.folder import past_runs; from trickletune.engine.workers.queue import has_driver; "
    "print(has_driver() or any(run.is_being_trained() for run in past_runs()))"
)


class Refusal(Exception):
    """A step cannot go on. The notebook shows the message alone, without a traceback."""

    def _render_traceback_(self) -> list[str]:
        return [str(self)]


class Workspace:
    """Trickletune on one hosted machine. `kept` outlives the machine, and `local` goes with it."""

    def __init__(self, kept: Path, local: Path) -> None:
        self._kept, self._local = kept, local
        self._home, self._environment = local / "home", local / "environment"
        self._python = self._environment / "bin" / "python"

    def set_up(self) -> None:
        """Install Trickletune unless this machine has it already, and point its runs at the kept folder."""
        torch = _their_torch()
        stamp, wanted = self._environment / "installed.txt", f"{_source_digest()} {torch.version}"
        if not stamp.exists() or stamp.read_text() != wanted:
            print(f"Installing Trickletune beside PyTorch {torch.version}. This takes a few minutes.", flush=True)
            self._install(torch)
            stamp.write_text(wanted)
        self._link_kept_folders()
        print(f"Trickletune is ready. Your runs and exports are kept in {self._kept}.")
        if not shutil.which("nvidia-smi"):
            menu = "Runtime > Change runtime type" if on_colab() else "Settings > Accelerator"
            print(f"This machine has no GPU, so training will be slow. Choose one under {menu}, and start again.")

    def _install(self, torch: importlib.metadata.Distribution) -> None:
        venv.create(self._environment, clear=True, symlinks=True)  # without pip, which Colab's Python cannot add
        borrowed = _with_requirements(torch)
        _link_packages(borrowed, self._environment / "borrowed")
        [site_packages] = self._environment.glob("lib/*/site-packages")
        (site_packages / "borrowed.pth").write_text(f"{self._environment / 'borrowed'}\n", encoding="utf-8")

        # The tested version of every library, but for those whose version their torch decides.
        lines = (ROOT / "constraints.txt").read_text(encoding="utf-8").splitlines()
        pins = [line for line in lines if "==" in line and _package_name(line) not in borrowed]
        constraints = self._environment / "constraints.txt"
        constraints.write_text("\n".join([*pins, f"torch=={torch.version}"]), encoding="utf-8")
        project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))["project"]
        libraries = [library for library in project["dependencies"] if _package_name(library) != "torch"]
        self._pip_install("--constraint", str(constraints), *libraries)
        self._pip_install("--no-deps", "--no-cache-dir", str(ROOT))

    def _pip_install(self, *arguments: str) -> None:
        log = self._local / "install.log"
        command = [sys.executable, "-m", "pip", "--python", str(self._python), "install", "--no-compile", *arguments]
        with log.open("ab") as file:
            status = subprocess.run(command, stdout=file, stderr=file, check=False).returncode
        if status:
            raise Refusal(
                "Trickletune could not be installed. On Kaggle, turn on Internet in the notebook's settings. Then run "
                f"this step again. The end of {log} says:\n{_end_of(log)}"
            )

    def _link_kept_folders(self) -> None:
        """Make the app's folder a local one, for models and caches, in which only the user's work leads elsewhere.

        The links lie on the local disk, since Drive cannot hold any.
        """
        self._home.mkdir(parents=True, exist_ok=True)
        for name in _KEPT_FOLDERS:
            (self._kept / name).mkdir(parents=True, exist_ok=True)
            (self._home / name).unlink(missing_ok=True)
            (self._home / name).symlink_to(self._kept / name)

    def _variables(self) -> dict[str, str]:
        """Return the environment variables for Trickletune's processes, provided that the kept folder is in reach."""
        if not (self._kept / "runs").is_dir():
            raise Refusal(f"{self._kept} is not connected. Run step 1 again.")
        return os.environ | {"TRICKLETUNE_HOME": str(self._home), "TRICKLETUNE_SCRATCH": str(self._local)}

    def _command(self, *arguments: str) -> list[str]:
        return [str(self._python), "-P", "-u", "-m", "trickletune", *arguments]

    def open_app(self) -> None:
        """Show the app below the cell, and return when the user quits it. Stopping the cell leaves the app open."""
        print("Opening Trickletune...", flush=True)
        address = self._start_app()
        try:
            show_in_notebook(address, self._home)
        except UserError as error:
            raise Refusal(str(error)) from None
        # A machine on which no cell is running counts as idle, even while it trains.
        while _is_listening(address):
            time.sleep(1)

    def _start_app(self) -> str:
        """Start the app and return its address. If one is open already, the new process reports that one's and ends."""
        log = self._local / f"app-{time.time_ns()}.log"
        with log.open("wb") as file:
            app = subprocess.Popen(
                self._command("--no-browser"), stdout=file, stderr=file, env=self._variables(), start_new_session=True
            )
        while True:
            has_ended = app.poll() is not None
            if found := re.search(r"open at (http://\S+)\n", log.read_text(encoding="utf-8", errors="replace")):
                return found[1]
            if has_ended:
                raise Refusal(f"Trickletune could not open. It said:\n{_end_of(log)}")
            time.sleep(0.2)

    def train(self, model: str, data: str) -> None:
        """Train in the cell, without the app. `data` is a file in the kept folder, or a full path."""
        if not data.strip() or not (self._kept / data.strip()).exists():
            raise Refusal(f"Put your examples in {self._kept}, and type that file's name as DATA.")
        self.run("train", f"--model={model.strip()}", f"--data={self._kept / data.strip()}")

    def resume(self) -> None:
        """Carry on the run that was active last."""
        self.run("resume", str(self._last_run()))

    def export(self, format_name: str) -> None:
        """Export the run that was active last, as `gguf` for Ollama and LM Studio, or as a `merged` model."""
        run = self._last_run()
        out = self._kept / "exports" / f"{run.name}-{format_name}-{time.strftime('%H%M%S')}"
        self.run("export", str(run), f"--format={format_name}", f"--out={out}")

    def _last_run(self) -> Path:
        logs = list(self._kept.glob("runs/*/events.jsonl"))
        if not logs:
            raise Refusal(f"There is no run in {self._kept / 'runs'}. Train one first, or run step 1 to connect it.")
        return max(logs, key=lambda log: log.stat().st_mtime).parent

    def run(self, *arguments: str) -> None:
        """Run one of Trickletune's commands, and show what it prints. Stopping the cell acts as Ctrl-C does."""
        decode = codecs.getincrementaldecoder("utf-8")(errors="replace").decode
        with subprocess.Popen(
            self._command(*arguments),
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            env=self._variables(),
            start_new_session=True,
        ) as process:
            assert process.stdout
            while True:
                try:
                    if not (output := os.read(process.stdout.fileno(), 4096)):
                        break
                    print(decode(output), end="", flush=True)
                except KeyboardInterrupt:
                    process.send_signal(signal.SIGINT)
        if process.returncode:
            raise Refusal("Trickletune stopped before the end. The lines above say why.")

    def finish(self) -> None:
        """Wait for any run to end, and then until Drive has received everything."""
        if self._is_training():
            print("A run is still training. This step waits for it.", flush=True)
            while self._is_training():
                time.sleep(10)
        if on_colab():
            importlib.import_module("google.colab.drive").flush_and_unmount()
            print("Everything is on your Drive, and you can close this page. To do more, start at step 1.")
        else:
            print(f"Your work is in {self._kept}. Download what you need from the notebook's Output panel.")

    def _is_training(self) -> bool:
        command = [str(self._python), "-P", "-c", _IS_TRAINING]
        return subprocess.check_output(command, env=self._variables(), text=True).strip() == "True"


def _their_torch() -> importlib.metadata.Distribution:
    """Return the platform's torch, without importing it, or refuse if there is none that will do."""
    remedy = "Choose the latest runtime version with a GPU in the notebook's settings, and run this step again."
    if not (torch := _installed("torch")):
        raise Refusal(f"This machine has no PyTorch that Trickletune can use. {remedy}")
    if tuple(map(int, re.findall(r"\d+", torch.version)[:2])) < OLDEST_TORCH:
        oldest = ".".join(map(str, OLDEST_TORCH))
        raise Refusal(f"This machine has PyTorch {torch.version}, and Trickletune needs {oldest} or later. {remedy}")
    return torch


def _package_name(requirement: str) -> str:
    """Return the name with which a requirement begins, in its canonical spelling."""
    return re.sub(r"[-_.]+", "-", re.split(r"[^\w.-]", requirement, maxsplit=1)[0]).lower()


def _with_requirements(package: importlib.metadata.Distribution) -> dict[str, importlib.metadata.Distribution]:
    """Return a package and, by name, every installed one that it needs, such as NVIDIA's libraries for torch."""
    found, pending = {_package_name(package.name): package}, [(package, "")]
    while pending:
        current, extras = pending.pop()
        for name, its_extras in _requirements(current, extras):
            if name not in found and (required := _installed(name)):
                found[name] = required
                pending.append((required, its_extras))
    return found


def _installed(name: str) -> importlib.metadata.Distribution | None:
    """Return a package of the notebook's Python, provided that it lists its files. Debian's own packages do not."""
    package = next(iter(importlib.metadata.distributions(name=name)), None)
    return package if package and package.read_text("RECORD") else None


def _requirements(package: importlib.metadata.Distribution, extras: str) -> Iterator[tuple[str, str]]:
    """Yield the name and the extras of each requirement that a package has, when it is asked for with these extras."""
    wanted = {_package_name(extra.strip()) for extra in extras.split(",")}
    for requirement in package.requires or ():
        only_for = re.search(r"""extra\s*==\s*["']([^"']+)""", requirement)
        if not only_for or _package_name(only_for[1]) in wanted:
            its_extras = re.search(r"\[(.*?)\]", requirement)
            yield _package_name(requirement), its_extras[1] if its_extras else ""


def _link_packages(packages: dict[str, importlib.metadata.Distribution], folder: Path) -> None:
    """Fill a new folder with links to the packages' modules and metadata, and to nothing that lies beside them."""
    folder.mkdir()
    for package in packages.values():
        for name in {file.parts[0] for file in package.files or ()} - {"..", "__pycache__"}:
            if not (folder / name).is_symlink():  # NVIDIA's packages share one folder
                (folder / name).symlink_to(str(package.locate_file(name)))


def _source_digest() -> str:
    """Return a checksum that changes with the release, so that a newer ZIP is installed."""
    files = [ROOT / "pyproject.toml", ROOT / "constraints.txt"]
    files += [path for name in ("trickletune", "engine", "ui", "assets") for path in sorted((ROOT / name).rglob("*.*"))]
    return hashlib.sha256(b"".join(path.read_bytes() for path in files if path.suffix != ".pyc")).hexdigest()


def _is_listening(address: str) -> bool:
    parts = urlsplit(address)
    with contextlib.suppress(ConnectionError), socket.create_connection((parts.hostname, parts.port or 0)):
        return True
    return False


def _end_of(log: Path) -> str:
    return "\n".join(log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LOG_LINES_SHOWN:])
