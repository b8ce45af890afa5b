"""Fine-tune a language model on your own computer, even one larger than its memory.

This module is the whole public Python interface:

    from trickletune import Settings, TrainingJob

    job = TrainingJob(Settings(model="HuggingFaceTB/SmolLM2-135M-Instruct", data="examples.jsonl"))
    print(job.plan().verdict)
    print(job.train().adapter)
"""

import sys

from engine import cli
from engine.errors import UserError
from engine.job import TrainingJob
from engine.settings import Settings

__all__ = ["Settings", "TrainingJob", "UserError", "launch"]


def launch(port: int | None = None, browser: bool = True, estimator_only: bool = False) -> None:
    """Open the app, on this computer only. In a notebook it appears inline; elsewhere this returns when it closes."""
    from ui.server import serve  # Gradio takes seconds to import, and the commands do not need it

    serve(port, browser, estimator_only)


def main() -> None:
    sys.exit(cli.main(launch))


if __name__ == "__main__":
    main()
