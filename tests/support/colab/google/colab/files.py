import os
from pathlib import Path


def upload():
    """Return the file that the user chooses, or none if they cancel."""
    chosen = os.environ.get("STUB_UPLOAD")
    return {Path(chosen).name: Path(chosen).read_bytes()} if chosen else {}
