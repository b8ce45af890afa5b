"""Runs the example notebook for TRL, and prints its kernel's peak memory: python -m benchmarks.notebook"""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import nbformat
from nbclient import NotebookClient

_NOTEBOOK = Path(__file__).resolve().parents[1] / "examples" / "trl_trainer.ipynb"
_REPORT = """
import json
from trickletune.engine.hardware.process import peak_resident_bytes
*steps, end = trainer.state.log_history
losses, tokens = [step["loss"] for step in steps], steps[-1]["num_tokens"]
found = {"losses": losses, "tokens": tokens, "seconds": end["train_runtime"], "reply": reply}
print(json.dumps(found | {"peak_gib": peak_resident_bytes() / 2**30}))
"""


def run_notebook(folder: Path, replacements: Mapping[str, str]) -> Any:
    """Run the notebook in that folder, with some of its text replaced, and return what it did."""
    text = _NOTEBOOK.read_text(encoding="utf-8")
    for old, new in replacements.items():
        text = text.replace(old, new)
    notebook = nbformat.reads(text, 4)
    notebook.cells.append(nbformat.v4.new_code_cell(_REPORT))
    NotebookClient(notebook, timeout=3600, resources={"metadata": {"path": folder}}).execute()
    return json.loads(notebook.cells[-1].outputs[0].text)


def main() -> None:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        found = run_notebook(Path(folder), {})
    print(f"Peak memory: {found['peak_gib']:.2f} GiB. {found['tokens']:,.0f} tokens in {found['seconds']:.0f} s.")
    print(f"Loss: {found['losses'][0]:.2f} to {found['losses'][-1]:.2f}. Reply: {found['reply']}")


if __name__ == "__main__":
    main()
