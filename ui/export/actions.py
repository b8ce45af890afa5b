"""Carries out what the export buttons ask for. Each action returns its report as HTML."""

from pathlib import Path

from trickletune.engine.api.job import export_run
from trickletune.engine.errors import UserError
from trickletune.engine.export import ollama
from trickletune.engine.export.adapter import zip_folder
from trickletune.engine.export.request import Exported, OnStatus, Request, Status
from trickletune.engine.export.upload import upload
from trickletune.engine.tasks import run_with_progress
from trickletune.engine.units import size_text
from trickletune.ui import markup
from trickletune.ui.transfers import new_zip_path


def lm_studio_folder() -> Path:
    """Return where to put a model for LM Studio, which looks for publisher/model/file.gguf in its models folder."""
    return Path.home() / ".lmstudio" / "models" / "trickletune"


class Actions:
    """Exports, and remembers the last export so that it can be uploaded or given to Ollama."""

    def __init__(self) -> None:
        self.last: tuple[Request, Exported] | None = None

    def save(self, request: Request, on_status: OnStatus) -> str:
        """Export to a folder."""
        exported, advice = self._export(request, on_status), []
        if request.out.parent == lm_studio_folder():
            advice = ["LM Studio lists it under My Models."]
        elif request.format == "gguf":
            advice = [f"For LM Studio, move this folder into {lm_studio_folder()}."]
        return _report(f"Exported {size_text(exported.size)} to {exported.path}", advice, exported)

    def add_to_ollama(self, request: Request, on_status: OnStatus) -> str:
        """Export a GGUF, unless the same one has just been exported, and register it with Ollama."""
        name = request.out.name
        ollama.require_new(name)
        just_made = self.last and self.last[0] == request and self.last[1].path.exists()
        exported = self.last[1] if self.last and just_made else self._export(request, on_status)
        checked = ollama.add_to_ollama(exported, name, on_status)
        advice = [f"Ollama has its own copy, so you may delete {exported.path}."]
        return _report(f"Added to Ollama. Choose {name} there, and chat.", advice, exported, checked)

    def upload(self, name: str, private: bool, on_status: OnStatus) -> str:
        """Upload the last export to the Hugging Face Hub."""
        request, exported = self._last_export()
        status = Status(f"Uploading {size_text(exported.size)}")
        name = name.strip() or request.out.name
        model = run_with_progress(lambda done, total: on_status(status), upload, exported.path, name, private)
        details = ["Only you can see it." if private else "Anyone can see it.", "\u2713 Every file arrived whole."]
        return markup.verdict("good", f"Uploaded to https://huggingface.co/{model}", details)

    def zip_last(self) -> Path:
        """Write a zip of the last export for the browser, and return its path."""
        request, exported = self._last_export()
        zip_folder(exported.path, path := new_zip_path(request.out.name))
        return path

    def _last_export(self) -> tuple[Request, Exported]:
        if not self.last or not self.last[1].path.exists():
            raise UserError("That export is out of date, or its folder is no longer there. Export it again first.")
        return self.last

    def _export(self, request: Request, on_status: OnStatus) -> Exported:
        self.last = request, export_run(request, on_status)
        return self.last[1]


def _report(headline: str, advice: list[str], exported: Exported, *more: str) -> str:
    checks = [f"\u2713 {check}" for check in (*exported.checks, *more)]
    return markup.verdict("good", headline, [*advice, *exported.notes, *checks])
