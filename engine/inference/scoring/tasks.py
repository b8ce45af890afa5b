"""Scoring, as tasks. Each imports torch or transformers only in its own process."""

from pathlib import Path
from typing import TYPE_CHECKING

from trickletune.engine.data.examples import Example
from trickletune.engine.hardware.process import hide_package
from trickletune.engine.inference.progress import Working, stage
from trickletune.engine.inference.request import ScoreRequest
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.scorecard import Scorecard
from trickletune.engine.tasks import Publish

if TYPE_CHECKING:  # task.py imports this module
    from trickletune.engine.inference.scoring.grading import Case


def score(publish: Publish[Working], request: ScoreRequest) -> Scorecard:
    from trickletune.engine.inference.batch import opened_for
    from trickletune.engine.inference.scoring.scorer import Scorer

    with opened_for(request, publish) as (result, chat):
        return Scorer(result, chat, request, publish).score()


def answer_general_questions(publish: Publish[Working], request: ScoreRequest) -> list[Example]:
    """Return the base model's answers to the questions for rehearsal."""
    from trickletune.engine.inference.batch import opened_for
    from trickletune.engine.inference.scoring.rehearsal import base_answers
    from trickletune.engine.inference.scoring.scorer import run_journal

    with opened_for(request, publish) as (result, chat):
        return base_answers(chat, run_journal(result), stage(publish, "The base model is answering general questions"))


def read_test(folder: Path) -> "list[Case]":
    """Return the cases of the run's own test."""
    hide_package("torch")  # transformers would import it, which takes seconds and is not needed here
    from trickletune.engine.inference.prompts import Prompter
    from trickletune.engine.inference.scoring.cases import own_test
    from trickletune.engine.inference.scoring.task import task_of
    from trickletune.engine.runs.fingerprint import model_folder

    run = Run(folder)
    return own_test(run, Prompter.of_run(run, model_folder(run)), task_of(run)).cases


def decode_replies(folder: Path) -> list[str | None]:
    """Return the text of each stored sample's last reply, or None for plain text."""
    hide_package("torch")
    from trickletune.engine.inference.scoring.cases import last_replies

    return list(last_replies(Run(folder)))
