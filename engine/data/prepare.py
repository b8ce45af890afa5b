"""Tokenise a run's data once, in a worker, into a cache."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from itertools import islice
from pathlib import Path

from filelock import FileLock

from engine.data.examples import Row, read_rows
from engine.data.report import Finding, Report
from engine.data.store import TokenStore
from engine.files import home, read_json_object, whole_folder
from engine.settings import Settings
from engine.tasks import Progress, no_progress, run_task
from engine.weights.hub import SMALL_FILES

_CACHE_VERSION = 1
_DATA_SETTINGS = ("model", "prompt_column", "response_column", "chat_format", "seq_len")


@dataclass(frozen=True)
class Prepared:
    store: TokenStore
    report: Report
    chat_format: str
    has_conversations: bool

    @classmethod
    def open(cls, folder: Path) -> "Prepared":
        summary = read_json_object(folder / "summary.json")
        report = Report(summary["report"]["rows"], [Finding(**item) for item in summary["report"]["findings"]])
        return cls(TokenStore(folder), report, summary["chat_format"], summary["has_conversations"])


def rows_of(settings: Settings) -> Iterator[Row]:
    assert settings.data
    return read_rows(Path(settings.data), settings.prompt_column, settings.response_column)


def is_plain_text(settings: Settings) -> bool:
    return all("text" in row.example for row in islice(rows_of(settings), 200) if row.example)


def prepare(settings: Settings, tokenizer: Path, on_progress: Progress = no_progress) -> Prepared:
    assert settings.data and settings.seq_len
    digest = hashlib.sha256(json.dumps([_CACHE_VERSION, [asdict(settings)[key] for key in _DATA_SETTINGS]]).encode())
    for path in (Path(settings.data), *(tokenizer / name for name in SMALL_FILES)):
        if path.exists():
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
    folder = home() / "tokens" / digest.hexdigest()[:20]
    folder.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            with whole_folder(folder) as draft:
                arguments = {"settings": settings.to_json(), "tokenizer": str(tokenizer), "folder": str(draft)}
                run_task("engine.data.build:build", on_progress, **arguments)
    return Prepared.open(folder)
