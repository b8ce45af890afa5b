"""Scoring, as tasks. Each imports torch or transformers only in its own process."""

from pathlib import Path

from trickletune.engine.runs.folder import Run


def decode_replies(folder: Path) -> list[str | None]:
    """Return the text of each stored sample's last reply, or None for plain text."""
    from trickletune.engine.inference.scoring.cases import last_replies

    return list(last_replies(Run(folder)))
