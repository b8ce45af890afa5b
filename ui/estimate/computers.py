"""Lets the user choose the computer to estimate for: this one, one from a list, or one that is typed in."""

from contextlib import suppress
from typing import Any

import gradio as gr
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.data_sheets import KINDS, USUAL_RAM_GIB, OtherComputer, data_sheets, is_card
from trickletune.ui.form import Form

THIS_COMPUTER, TYPED_COMPUTER = "This computer", "Another, typed in"
_PUBLIC_DEFAULT = "GeForce RTX 3060, 12 GiB"
_FIRST_TYPED = OtherComputer("NVIDIA card", memory_gib=8, tflops=25)


class ComputerChoice:
    """The list of computers, and the boxes that describe one. Together they hold the setting `computer`."""

    def __init__(self, form: Form, local: bool) -> None:
        """`local` says whether the list offers the computer that the app runs on."""
        self._form, self._default = form, THIS_COMPUTER if local else _PUBLIC_DEFAULT
        others = [*data_sheets(), TYPED_COMPUTER]
        self.choice = gr.Dropdown(
            [THIS_COMPUTER, *others] if local else others,
            value=self._default,
            label="Computer",
            info="For estimates only." if local else "The one that would train.",
            filterable=False,
            interactive=True,
            scale=4,
        )

    def build_details(self) -> None:
        """Create the boxes and bind the setting. The boxes go on a row of their own, so this is called later."""
        kind, memory, ram, tflops = (
            {"value": box["value"], "visible": box["visible"], "interactive": True} for box in self._show(None)[1:]
        )
        with gr.Row():
            boxes: dict[str, Any] = {
                "kind": gr.Dropdown(list(KINDS), label="Kind", filterable=False, **kind),
                "memory": gr.Number(label="Its memory, GiB", info="The card's; or else the RAM.", **memory),
                "ram": gr.Number(label="RAM beside the card, GiB", info="It holds what the card cannot.", **ram),
                "tflops": gr.Number(label="TFLOPS", info="In 16 bits, from its data sheet.", **tflops),
            }
        self.widgets: dict[str, Any] = {"computer": self.choice, **boxes}
        self._form.bind_together("computer", list(self.widgets.values()), _read, self._show)
        gr.on(
            [self.choice.change, boxes["kind"].change],
            lambda choice, kind: [gr.update(visible=governs) for governs in _governing(choice, kind)],
            [self.choice, boxes["kind"]],
            list(boxes.values()),
            trigger_mode="always_last",
            show_progress="hidden",
        )

    def _show(self, computer: str | None) -> list[Any]:
        """Return the list's value and an update of each box. A computer that is not understood shows as the default.

        The updates also show or hide the boxes, since a widget on a tab that is not drawn yet fires no event.
        """
        choice, typed, ram_gib = self._default, _FIRST_TYPED, None
        with suppress(UserError):
            if other := OtherComputer.parse(computer):
                choice, typed = (TYPED_COMPUTER, other) if other.name in KINDS else (other.name, _FIRST_TYPED)
                ram_gib = other.ram_gib
        values = typed.name, typed.memory_gib, ram_gib or USUAL_RAM_GIB, typed.tflops
        boxes = zip(values, _governing(choice, typed.name), strict=True)
        return [choice, *(gr.update(value=value, visible=governs) for value, governs in boxes)]


def _governing(choice: str, kind: str) -> tuple[bool, bool, bool, bool]:
    """Return whether each box counts for this choice, and so is shown: the kind, the memory, the RAM and the TFLOPS."""
    is_typed = choice == TYPED_COMPUTER
    return is_typed, is_typed, is_card(kind if is_typed else choice), is_typed


def _read(choice: str, kind: str, *numbers: float | None) -> str | None:
    """Return the setting's value. A box that is hidden counts for nothing, whatever it holds."""
    if choice == THIS_COMPUTER:
        return None
    is_typed, *governing = _governing(choice, kind)
    memory, ram, tflops = (number if governs else None for number, governs in zip(numbers, governing, strict=True))
    if ram == USUAL_RAM_GIB:  # the box starts with that, which must not count as a change
        ram = None
    return str(OtherComputer(kind if is_typed else choice, memory_gib=memory, tflops=tflops, ram_gib=ram))
