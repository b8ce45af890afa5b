"""Data sets for the stub Hub, laid out as the real ones are."""

import io
import json

import datasets

_CARD = b"""---
configs:
- config_name: main
  data_files:
  - {split: train, path: main/train-*}
  - {split: test, path: main/test-*}
- config_name: moods
  data_files:
  - {split: train, path: moods/train-*}
---
"""


def _parquet(rows, features=None):
    output = io.BytesIO()
    datasets.Dataset.from_list(rows, features=features).to_parquet(output)
    return output.getvalue()


def hub_datasets():
    sums = [{"question": f"Add {number}", "answer": str(2 * number)} for number in range(300)]
    moods = datasets.Features({"text": datasets.Value("string"), "label": datasets.ClassLabel(names=["sad", "glad"])})
    lines = "".join(
        json.dumps({"instruction": "Say", "context": "", "response": str(n)}) + "\n" for n in range(9)
    ).encode()
    by_label = [{"text": f"Day {n}", "label": ("sad", "calm", "glad")[n // 300]} for n in range(900)]
    return {
        "org/sums": {
            "README.md": _CARD,
            "main/train-00000-of-00001.parquet": _parquet(sums),
            "main/test-00000-of-00001.parquet": _parquet(sums[-2:]),
            "moods/train-00000-of-00001.parquet": _parquet([{"text": "Sun", "label": 1}], moods),
        },
        "org/sorted": {"train.parquet": _parquet(by_label)},
        "org/lines": {"lines.jsonl": lines},
        "org/gated": {"lines.jsonl": lines},
        "org/scripted": {"scripted.py": b"raise SystemExit('ran')"},
    }
