"""Files for the browser to download."""

import tempfile
import zipfile
from functools import cache
from pathlib import Path


def zipped(adapter: Path, name: str) -> str:
    """`adapter` may be a checkpoint, of which only the adapter's own files are taken."""
    return _zipped(adapter, name, (adapter / "adapter_config.json").stat().st_mtime_ns)


@cache
def _folder() -> tempfile.TemporaryDirectory[str]:
    """Gradio serves files from the temporary folder, and so need not be allowed into the runs' own."""
    return tempfile.TemporaryDirectory(prefix="trickletune-")


def download_folder() -> Path:
    return Path(_folder().name)


@cache
def _zipped(adapter: Path, name: str, modified: int) -> str:
    path = download_folder() / f"{name}.zip"
    with zipfile.ZipFile(path, "w") as archive:  # stored, since weights hardly compress
        for file in adapter.glob("adapter_*"):
            archive.write(file, file.name)
    return str(path)
