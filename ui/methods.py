"""The ways to train, in plain words."""

from typing import NamedTuple


class Method(NamedTuple):
    label: str
    advice: str


METHODS = {
    "lora": Method(
        "LoRA", "LoRA trains a small add-on and leaves the model as it is. Choose it for a voice, a format or answers."
    ),
    "qlora": Method(
        "QLoRA", "QLoRA is LoRA on a copy of the model that is a quarter of the size. Choose it for a large model."
    ),
    "elevator": Method(
        "Elevator",
        "The elevator trains the model itself, a few blocks at a time, and makes a new one. Choose it for documents.",
    ),
    "full": Method(
        "Full", "Full trains all of the model at once. Choose it for a small model, with much data and much memory."
    ),
}
