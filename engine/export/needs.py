"""Works out what a run's task needs of the program that runs its export. This module needs no torch.

Chat programs sample at random and send the whole chat. A classifier then invents labels, and is misled by its own
earlier answers, although it was taught neither.
"""

from dataclasses import dataclass

from trickletune.engine.data.store import DETAILS_FILE, TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.inference.scoring.task import task_of
from trickletune.engine.runs.examples import examples_problem
from trickletune.engine.runs.folder import Run

_TASKS_WITH_ONE_ANSWER = {"label": "a label", "number": "a number", "json": "JSON", "facts": "a fact"}


@dataclass(frozen=True)
class Needs:
    """How an export must be run."""

    answer: str = ""
    """What its replies are, in words, if each question has one right answer."""
    last_question_only: bool = False
    """True if the messages before the last question are to be left out of the prompt."""
    problem: str = ""
    """Why the run's task could not be told, if it could not."""

    @property
    def is_greedy(self) -> bool:
        """Whether it is to take the likeliest token each time, which is what a temperature of 0 means."""
        return bool(self.answer)


def needs_of(run: Run) -> Needs:
    """Return what the run's task needs. Damaged examples are no reason to refuse an export, which then gets nothing."""
    try:
        if problem := examples_problem(run):
            return Needs(problem=f"The run's tokenised examples are damaged ({problem}).")
        answer = _TASKS_WITH_ONE_ANSWER.get(task_of(run).kind, "")
    except UserError as error:
        return Needs(problem=str(error))
    return Needs(answer, last_question_only=bool(answer) and _has_only_single_questions(run))


def wants_single_questions(run: Run) -> bool:
    """Return whether a chat should answer each message alone. The cheap check spares most runs `task_of`."""
    return (run.data_folder / DETAILS_FILE).exists() and needs_of(run).last_question_only


def _has_only_single_questions(run: Run) -> bool:
    """Return whether no example has an earlier reply or a tool's call. A correction from a chat may have had some."""
    if not (run.data_folder / DETAILS_FILE).exists() or Summary.open(run.data_folder).report.tool_calls:
        return False  # version 1 of the store does not tell
    store = TokenStore(run.data_folder)
    examples = zip(store.details(), store.is_correction, strict=True)
    return not any(details.other_replies for details, is_correction in examples if not is_correction)
