"""The steps of set-up. Everything that can be known to fail is checked before anything is downloaded."""

import sys
import webbrowser
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from trickletune.engine.errors import VISUAL_CPP_DOWNLOAD, VISUAL_CPP_REMEDY, UserError
from trickletune.engine.hardware.install_checks import LONGEST_ENVIRONMENT_PATH, disk_shortage, require_short_path
from trickletune.engine.hardware.torch_builds import TORCH_INDEX, InstallSize, torch_size, torch_variant
from trickletune.engine.units import GIB

from . import leftovers
from .console import ask, can_ask, say
from .environment import SETUP_VARIABLE, Environment, is_running
from .gpus import has_amd_gpu, nvidia_gpu
from .pip_runner import PipRunner
from .windows_runtime import runtime_problem

LONGEST_CHECKOUT_PATH = 180  # on Windows; the rest is for our own files
_OTHER_LIBRARIES = InstallSize(download=0.25 * GIB, installed=1.1 * GIB)
_NOTHING = InstallSize(0, 0)
_ANSWER_WAIT_S = 60


class SetupBusy(UserError):
    """Another window holds the set-up lock."""


def ensure_installed(environment: Environment, tests: bool) -> None:
    """Install Trickletune unless it is ready. With `tests`, also install the tools that the tests need."""
    require_short_path(
        environment.checkout, LONGEST_CHECKOUT_PATH, "Move that folder into Documents, say, and start it there."
    )
    if environment.is_ready(tests):
        with suppress(SetupBusy, OSError), _one_at_a_time(environment.setup_folder):
            _tidy_up(environment)
        return
    _check_windows(environment)
    with _one_at_a_time(environment.setup_folder):
        _tidy_up(environment)
        if not environment.is_ready(tests):
            _install(environment, tests)


def _tidy_up(environment: Environment) -> None:
    if environment.is_shared:
        leftovers.note_use(environment)
        leftovers.remove_unused(environment)


def _check_windows(environment: Environment) -> None:
    require_short_path(
        environment.folder,
        LONGEST_ENVIRONMENT_PATH,
        'Search the Start menu for "Edit environment variables for your account", add a variable named '
        rf"{SETUP_VARIABLE} whose value is a short folder such as C:\Trickletune-setup, and start again.",
    )
    if environment.is_shared and (problem := runtime_problem()):
        if can_ask() and ask(f"{problem}\nDownload it from Microsoft in your browser now?", _ANSWER_WAIT_S):
            webbrowser.open(VISUAL_CPP_DOWNLOAD)
            raise UserError(f"Run the file that your browser gets from {VISUAL_CPP_DOWNLOAD}, and then start again.")
        raise UserError(f"{problem} {VISUAL_CPP_REMEDY}")


def _install(environment: Environment, tests: bool) -> None:
    say("Setting up Trickletune. The first time takes a few minutes; later starts are quick.")
    pip = PipRunner(environment)
    say("[1/3] Making a private Python environment")
    _prepare_environment(environment, pip)

    pins = (environment.checkout / "constraints.txt").read_text(encoding="utf-8").splitlines()
    torch = next(pin for pin in pins if pin.startswith("torch=="))
    variant = torch_variant(sys.platform, nvidia_gpu(), has_amd_gpu())
    has_torch = _is_installed(environment, f"{torch}+{variant}" if variant else torch)
    size_of_torch = _NOTHING if has_torch else torch_size(sys.platform, variant)
    _check_disk(environment, pip, size_of_torch)

    environment.mark_not_ready()
    say("[2/3] Installing PyTorch, the largest part")
    if not has_torch:
        _install_torch(environment, pip, torch, variant)
    say("[3/3] Installing everything else")
    project = ("--constraint", "constraints.txt", "--editable", ".[test]" if tests else ".")
    if failure := pip.install(*project, expected_download=_OTHER_LIBRARIES.download):
        raise pip.error(f"Trickletune's libraries could not be installed. {failure.advice}")
    environment.mark_ready(tests)
    say("Trickletune is set up.")


def _prepare_environment(environment: Environment, pip: PipRunner) -> None:
    """Keep the environment that is there if it is sound, and make a new one otherwise."""
    if environment.unfinished_marker.exists():
        # pip trusts a package's metadata even if it was stopped before unpacking the rest. What it had downloaded is
        # still in its cache.
        say("The last set-up did not finish, so this one starts afresh.")
    else:
        python_suits = pip.output_of(str(environment.checkout / "scripts" / "check_python.py")) is not None
        if python_suits and pip.output_of("-m", "pip", "--version") is not None:
            return
    if environment.is_shared and is_running(environment.folder):
        raise UserError("Trickletune has to repair its libraries, but is still open or training. Quit it, and retry.")
    pip.make_environment()


def _is_installed(environment: Environment, pin: str) -> bool:
    """Return whether a pin such as `torch==2.13.0` is met. One that names no build is met by any."""
    folder = pin.replace("==", "-")
    return any(any(environment.packages.glob(f"{folder}{build}.dist-info")) for build in ("", "+*"))


def _check_disk(environment: Environment, pip: PipRunner, torch: InstallSize) -> None:
    """Refuse if the libraries do not fit. If only pip's cache does not, do without that."""
    download = torch.download + _OTHER_LIBRARIES.download
    needs = [(environment.folder, torch.installed + _OTHER_LIBRARIES.installed + download)]
    if shortage := disk_shortage(needs):
        raise UserError(shortage)
    cache = pip.cache_folder()
    # On its way into the cache, each download has a second copy in the temporary folder.
    if cache and disk_shortage([*needs, (environment.folder, download), (cache, download)]):
        pip.keep_no_cache()


def _install_torch(environment: Environment, pip: PipRunner, torch: str, variant: str | None) -> None:
    """Install the build that suits the GPU. The default one stands in only if PyTorch's index has none to give."""
    gpu_failure = None
    if variant:
        gpu_build = (f"{torch}+{variant}", "--index-url", f"{TORCH_INDEX}/{variant}")
        gpu_failure = pip.install(*gpu_build, expected_download=torch_size(sys.platform, variant).download)
        if gpu_failure is None:
            return
        if not gpu_failure.found_nothing or gpu_failure.cause in ("disk", "path", "access", "memory"):
            raise pip.error(f"PyTorch for your graphics card could not be installed. {gpu_failure.advice}")
    default_build = ("--constraint", "constraints.txt", torch)
    if failure := pip.install(*default_build, expected_download=torch_size(sys.platform, None).download):
        raise pip.error(f"PyTorch could not be installed. {failure.advice}")
    if gpu_failure:
        retry = 'click "Enable my GPU" on the Hardware tab' if environment.is_shared else f"delete {environment.folder}"
        say(
            f"PyTorch for your graphics card could not be fetched from {TORCH_INDEX}. {gpu_failure.advice}\n"
            f"The standard PyTorch is used for now, so training may run on the processor. To try again, {retry}."
        )


@contextmanager
def _one_at_a_time(setup_folder: Path) -> Iterator[None]:
    """Hold a lock, so that a second double-click cannot install over the first.

    The operating system releases the lock if this process is killed.
    """
    setup_folder.mkdir(parents=True, exist_ok=True)
    with (setup_folder / "setup.lock").open("a") as file:
        try:
            if sys.platform == "win32":
                import msvcrt

                msvcrt.locking(file.fileno(), msvcrt.LK_NBLCK, 1)
            else:
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError as error:
            raise SetupBusy("Trickletune is already being set up in another window. Let that one finish.") from error
        yield
