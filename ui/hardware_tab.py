"""Hardware: what does this computer have?"""

import gradio as gr

from engine.errors import UserError
from engine.files import GIB
from engine.hardware.computer import describe_computer
from engine.hardware.target import find_target
from ui import markup


def build_hardware_tab(page: gr.Blocks) -> None:
    summary = gr.HTML(markup.verdict("info", "Looking at this computer..."), elem_id="hardware")
    page.load(_describe, outputs=summary, show_progress="hidden")


def _describe() -> str:
    computer = describe_computer()
    try:
        target = find_target()
    except (UserError, OSError) as error:
        return markup.failure(error) + markup.facts(computer.facts())
    where = "the processor" if target.kind == "cpu" else target.name
    details = ["A model does not have to fit in that: Trickletune reads it from disk a piece at a time."]
    if computer.cards and target.kind == "cpu":
        details.append(
            "There is an NVIDIA card, but PyTorch cannot use it. Close programs that fill it. If that does not "
            "help, update its driver, delete the .venv folder, and start Trickletune again."
        )
    headline = f"Ready to train on {where}, with {target.free_bytes / GIB:.1f} GiB of memory free."
    return markup.verdict("good", headline, details) + "<br>" + markup.facts(computer.facts())
