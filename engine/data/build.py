"""The worker's half of `prepare`: rows in, a token store and its summary out."""

import hashlib
import json
from collections.abc import Iterator
from dataclasses import asdict
from pathlib import Path
from typing import Any

from engine.data.chat_format import choose_format
from engine.data.encoder import load_encoder
from engine.data.packing import Sample
from engine.data.prepare import rows_of
from engine.data.report import Report
from engine.data.store import write_store
from engine.data.tokenise import Tokeniser
from engine.errors import UserError
from engine.files import write_json
from engine.hardware.process import hide_package
from engine.settings import Settings
from engine.tasks import progress


def build(settings: dict[str, Any], tokenizer: str, folder: str) -> None:
    hide_package("torch")  # transformers would import it, which takes seconds and is not needed here
    chosen = Settings.from_json(settings)
    assert chosen.seq_len
    chat_format = choose_format(load_encoder(Path(tokenizer)), chosen.model, chosen.chat_format)
    tokenise, report = Tokeniser(chat_format, chosen.seq_len), Report()
    summary: dict[str, object] = {"chat_format": chat_format.name, "has_conversations": False}

    def samples() -> Iterator[tuple[Sample, int]]:
        for row in rows_of(chosen):
            report.rows += 1
            if report.rows % 500 == 0:
                progress(report.rows, 0)
            if row.example is None:
                report.add("skipped", row.problem, row.number)
                continue
            result = tokenise(row.example)
            if result.problem:
                report.add("shortened" if result.samples else "skipped", result.problem, row.number)
            conversation = "messages" in row.example
            summary["has_conversations"] = summary["has_conversations"] or conversation
            for sample in result.samples:
                identity = json.dumps(row.example).encode() if conversation else sample.ids.tobytes()
                yield sample, int.from_bytes(hashlib.sha256(identity).digest()[:8])

    write_store(Path(folder), samples())
    if not report.used:
        reasons = " ".join(report.lines()[1:])
        raise UserError(f"No example is left to learn from. {reasons} Raise seq-len, or use shorter examples.")
    write_json(Path(folder) / "summary.json", {**summary, "report": asdict(report)})
