"""Writes the Try tab's verdicts, and draws the two models' answers side by side."""

from contextlib import suppress

from trickletune.engine.errors import UserError
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.project import project_of
from trickletune.engine.runs.folder import Run
from trickletune.engine.units import duration_text
from trickletune.ui import markup
from trickletune.ui.trying.generations import Generation, Turn
from trickletune.ui.trying.trial import Trial

NOTHING_TO_TRY = markup.verdict(
    "info", "There is nothing to try yet.", ["Train a model first, or open a run that has saved what it learned."]
)


def training_verdict(run: Run) -> str:
    details = ["You can ask here as soon as it has ended, or once you pause it on that project's Train tab."]
    return markup.verdict("info", f"Training is using the memory: {_in_words(run)}.", details)


def trial_verdict(trial: Trial, at_work: Generation | None) -> str:
    """Say what a trial is doing or has found. `at_work` has the device, and may be another trial's."""
    if pending := trial.pending:
        return _progress(trial, pending, at_work) + markup.progress_bar(0, 0)
    comparison = trial.comparison
    if trouble := trial.notice or (trial.chat and trial.chat[-1].failure) or (comparison and comparison.failure):
        return trouble
    if comparison and comparison.is_complete:
        return markup.verdict("good", f"Before and after: how it starts to answer what {_which(trial)}.", trial.notes)
    return markup.verdict("info", "Ask both models something, or compare them on a few of your examples.")


def _progress(trial: Trial, pending: list[Generation], at_work: Generation | None) -> str:
    if at_work and at_work.is_pending and at_work not in pending:
        details = [f"{_in_words(at_work.run)} is answering, and only one model is opened at a time."]
        return markup.verdict("info", "Waiting for the memory...", details)
    current = at_work if at_work and at_work in pending else pending[0]
    doing = f"Answering questions that {_which(trial)}." if current is trial.comparison else "Replying."
    left = current.seconds_left
    words = f"{doing} At most {duration_text(left)} more." if left else "Opening the model..."
    is_question_waiting = any(each not in (current, trial.comparison) for each in pending)
    return markup.verdict("info", words, ["Your question is next. Skip goes straight to it."] * is_question_waiting)


def comparison_html(trial: Trial) -> str:
    """Draw the comparison so far. One that was broken off is left out, since its answers stop short."""
    comparison = trial.comparison
    if not (comparison and comparison.turns and (comparison.is_pending or comparison.is_complete)):
        return ""
    caption = markup.hint(f"Questions that {_which(trial)}:") if trial.chat else ""
    return caption + _side_by_side(comparison.turns)


def chat_html(trial: Trial) -> str:
    """Draw the chat with its newest turn first, so that a reply appears right below the box for asking."""
    return _side_by_side([reply.turns[0] for reply in reversed(trial.chat)])


def _which(trial: Trial) -> str:
    return "it never saw in training" if trial.are_held_out else "it was taught"


def _in_words(run: Run) -> str:
    """Name a run and its project."""
    name = label_of(run).name
    with suppress(UserError, OSError):  # its project is being deleted
        return f"{name} of the project {project_of(run).name}"
    return name


def _side_by_side(turns: list[Turn]) -> str:
    """Draw each question above the two models' answers."""
    return "".join(
        f'<div class="pair"><div class="bubble asked">{markup.text(question[-1500:])}</div>'
        f'<div class="bubble base"><small>Before (base model)</small>{markup.text(base)}</div>'
        f'<div class="bubble learned"><small>After (tuned)</small>{markup.text(tuned)}</div></div>'
        for question, base, tuned in turns
    )
