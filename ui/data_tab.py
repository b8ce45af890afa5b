"""Data: what will the model learn from?"""

from pathlib import Path

import gradio as gr

from assets import ASSETS
from engine.data.examples import SUFFIXES, Example, read_rows
from engine.data.report import Report
from engine.errors import UserError
from ui import markup
from ui.form import Form

_SAMPLES = {
    "A voice: a ship's captain": "captain.jsonl",
    "A format: notes to JSON": "notes_to_json.jsonl",
    "Prose: a lighthouse diary": "lighthouse.txt",
}
_PREVIEWED = 3
_PREVIEW_CHARACTERS = 600


def build_data_tab(form: Form, page: gr.Blocks) -> None:
    first = next(iter(_SAMPLES))
    chosen = gr.State(_sample_path(first))
    form.bind("data", chosen)
    with gr.Row():
        with gr.Column(scale=2):
            upload = gr.File(label="Your own file", height=130, elem_id="upload")
            sample = gr.Radio(list(_SAMPLES), value=first, label="Or a sample", info="The samples are model-written.")
            gr.HTML(markup.facts([("Kinds of file", ", ".join(SUFFIXES))]))
        with gr.Column(scale=3):
            preview = gr.HTML(elem_id="data", max_height=460)

    def use_sample(name: str) -> tuple[str, str, None]:
        return _sample_path(name), _preview(_sample_path(name)), None

    sample.input(use_sample, sample, [chosen, preview, upload])
    upload.upload(lambda path: (path, _preview(path), None), upload, [chosen, preview, sample])
    upload.clear(lambda: (*use_sample(first)[:2], first), outputs=[chosen, preview, sample])
    page.load(_preview, chosen, preview)


def _sample_path(name: str) -> str:
    return str(ASSETS / "samples" / _SAMPLES[name])


def _preview(path: str) -> str:
    report = Report()
    shown: list[str] = []
    try:
        for row in read_rows(Path(path)):
            report.rows += 1
            if row.example is None:
                report.add("skipped", row.problem, row.number)
            elif len(shown) < _PREVIEWED:
                shown.append(_bubbles(row.example))
    except UserError as error:
        return markup.verdict("bad", str(error))
    headline, *details = report.lines()
    return markup.verdict("good", f"{Path(path).name}: {headline}", details) + "".join(shown)


def _bubbles(example: Example) -> str:
    bubbles = []
    for turn in example.get("messages") or [{"role": "text", "content": example["text"]}]:
        learned = turn["role"] in ("assistant", "text")
        kind = "learned" if learned else "user" if turn["role"] == "user" else ""
        label = f"{turn['role']}{' (learned)' if learned else ''}"
        content = turn["content"][:_PREVIEW_CHARACTERS] + ("..." if len(turn["content"]) > _PREVIEW_CHARACTERS else "")
        bubbles.append(f'<div class="bubble {kind}"><small>{markup.text(label)}</small>{markup.text(content)}</div>')
    return f'<div class="example">{"".join(bubbles)}</div>'
