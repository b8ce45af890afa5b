"""Reads what the Try tab needs to know of a run's training: its system prompt, its task and a few of its prompts."""

from dataclasses import dataclass
from itertools import islice

from trickletune.engine.data.store import TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.export.needs import wants_single_questions
from trickletune.engine.inference.turns import ChatOptions
from trickletune.engine.runs.examples import examples_to_show
from trickletune.engine.runs.fingerprint import require_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import restore_examples
from trickletune.engine.workers.chat_client import OnNote, verified_weights


@dataclass(frozen=True)
class Background:
    system: str | None
    continues_text: bool
    """True if the run has learned only plain text, and no conversation."""
    last_question_only: bool
    """True if it does worse when earlier messages stay in its context, as a classifier does. Its exports drop them."""
    suggestions: list[str]
    are_held_out: bool
    """Whether the suggested prompts were kept out of training."""


def read_background(run: Run, on_note: OnNote) -> Background:
    """Verify the run's files, repairing what can be repaired, and read the background from its examples."""
    require_model(run)
    verified_weights(run, ChatOptions(), base_only=False, on_note=on_note)
    if note := restore_examples(run):
        on_note(note)
    store, summary = TokenStore(run.data_folder), Summary.open(run.data_folder)
    indices, are_held_out = examples_to_show(run, store)
    shown = set(indices.tolist())
    details = [each for index, each in islice(enumerate(store.details()), max(shown, default=-1) + 1) if index in shown]
    return Background(
        system=summary.system_prompt(run.settings),
        continues_text=not summary.has_conversations,
        last_question_only=wants_single_questions(run),
        suggestions=[each.prompt for each in details if each.prompt and not each.other_replies],
        are_held_out=are_held_out,
    )
