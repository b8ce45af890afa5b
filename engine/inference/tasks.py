"""The ways into the code that replies, for tasks and the chat server. Each imports torch only in its own process."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from trickletune.engine.data.examples import Message
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.turns import ChatOptions
from trickletune.engine.runs.folder import Run

if TYPE_CHECKING:
    from trickletune.engine.inference.session import Session


def answer_once(
    run: Path, tuned_weights: Path | None, messages: list[Message], options: ChatOptions, changes: dict[str, Any]
) -> str:
    """Return the reply of the run's model with these weights or, given none, of its base model."""
    from trickletune.engine.inference.chat import LocalAnswerer, RunChat

    chat = RunChat(Run(run), tuned_weights, **changes)
    answerer = LocalAnswerer(chat, tuned_weights is None, options.strength, options.system)
    with exclusive_device(find_target(chat.settings.device).device):
        return answerer.answer([messages], options.max_new_tokens, options.sampling)[0]


def open_session(run: Path, changes: dict[str, Any]) -> "Session":
    """Return a session with the run's model, whose settings `changes` override."""
    from trickletune.engine.inference.session import Session

    return Session(Run(run), **changes)
