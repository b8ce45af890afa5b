"""Fine-tune a language model on your own computer, even one larger than its memory.

The names here are the whole public Python interface. The subpackages `engine`, `ui` and `assets` are private.

    from trickletune import Settings, TrainingJob

    job = TrainingJob(Settings(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="examples.jsonl"))
    print(job.plan().verdict)
    print(job.train().adapter)
"""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from trickletune.engine.api.documents import Documents
    from trickletune.engine.api.job import TrainingJob, open_run
    from trickletune.engine.api.models import local_models
    from trickletune.engine.api.project import Project
    from trickletune.engine.api.queue import Queue
    from trickletune.engine.check.checking import check_computer
    from trickletune.engine.errors import UserError
    from trickletune.engine.hardware.ollama_server import unload_ollama
    from trickletune.engine.notebook.fast_language_model import FastLanguageModel, is_bfloat16_supported
    from trickletune.engine.settings import Settings

__all__ = [
    "Documents",
    "FastLanguageModel",
    "Project",
    "Queue",
    "Settings",
    "TrainingJob",
    "UserError",
    "check_computer",
    "is_bfloat16_supported",
    "launch",
    "local_models",
    "open_run",
    "unload_ollama",
]

# A wheel has the subpackages inside this folder. A checkout has them beside it.
if not (Path(__file__).parent / "engine" / "__init__.py").exists():
    __path__.append(str(Path(__file__).resolve().parents[1]))


def __getattr__(name: str) -> object:
    """Import a public name when it is first used, so that a worker or the installer loads only what it needs."""
    if name == "Documents":
        from trickletune.engine.api.documents import Documents

        return Documents
    if name == "FastLanguageModel":
        from trickletune.engine.notebook.fast_language_model import FastLanguageModel

        return FastLanguageModel
    if name == "is_bfloat16_supported":
        from trickletune.engine.notebook.fast_language_model import is_bfloat16_supported

        return is_bfloat16_supported
    if name == "Project":
        from trickletune.engine.api.project import Project

        return Project
    if name == "Queue":
        from trickletune.engine.api.queue import Queue

        return Queue
    if name == "Settings":
        from trickletune.engine.settings import Settings

        return Settings
    if name == "TrainingJob":
        from trickletune.engine.api.job import TrainingJob

        return TrainingJob
    if name == "UserError":
        from trickletune.engine.errors import UserError

        return UserError
    if name == "check_computer":
        from trickletune.engine.check.checking import check_computer

        return check_computer
    if name == "local_models":
        from trickletune.engine.api.models import local_models

        return local_models
    if name == "open_run":
        from trickletune.engine.api.job import open_run

        return open_run
    if name == "unload_ollama":
        from trickletune.engine.hardware.ollama_server import unload_ollama

        return unload_ollama
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def launch(port: int | None = None, browser: bool = True, estimator_only: bool = False) -> None:
    """Open the app, on this computer only. In a notebook it appears inline; elsewhere this returns when it closes.

    On Colab and Kaggle it appears through the platform's own proxy, without a public tunnel.
    """
    from trickletune.engine.hardware.proxies import without_proxies

    with without_proxies():  # importing Gradio makes an HTTP client
        from trickletune.ui.server import serve  # Gradio takes seconds to import, and the commands do not need it

    serve(port, browser, estimator_only)
