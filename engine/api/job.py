"""Plans, trains and exports a run from a notebook or a script."""

import logging
import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Unpack

from trickletune.engine.api.applying import apply_run
from trickletune.engine.api.conversation import ChatKeywords, Conversation, reply_once
from trickletune.engine.api.exporting import add_run_to_ollama, export_run, score_in_ollama
from trickletune.engine.api.following import Callback, train_in_worker
from trickletune.engine.api.scoring import score_run, write_base_answers
from trickletune.engine.errors import UserError
from trickletune.engine.events import Note
from trickletune.engine.export.request import Exported, Request
from trickletune.engine.hardware.target import Target
from trickletune.engine.inference.applying.applied import Applied
from trickletune.engine.objectives.reward_functions import RewardFunction, recorded_names, require_functions
from trickletune.engine.places import damaged_places_warning, home
from trickletune.engine.planning.estimate import exact_planner, preflight
from trickletune.engine.planning.plan import Plan
from trickletune.engine.projects.project import Project
from trickletune.engine.runs.fingerprint import relocate_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_starting_point, repair_finished_run
from trickletune.engine.runs.resuming import rewind
from trickletune.engine.runs.scorecard import Scorecard
from trickletune.engine.runs.strength import AS_TRAINED
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import Progress, no_progress
from trickletune.engine.workers.queue import require_turn
from trickletune.engine.workers.verdicts import estimate, require_disk

_log = logging.getLogger("trickletune")


class TrainedRun(Run):
    """A run as `TrainingJob` returns it, which can also be asked and exported."""

    def chat(self, prompt: str, **options: Unpack[ChatKeywords]) -> str:
        """Return the tuned model's reply, which is greedy unless `temperature`, `top_p` or `top_k` is given.

        The model is opened in a process of its own, so its memory is returned with the reply.
        """
        return reply_once(self, prompt, options)

    def conversation(self, *, remember: bool | None = None, **options: Unpack[ChatKeywords]) -> Conversation:
        """Start a conversation whose model stays loaded between its turns. The options are those of `chat`.

        `remember` is whether the model sees the earlier messages. By default it does, unless it is a classifier.
        """
        return Conversation(self, options, remember)

    def score(
        self,
        data: str | os.PathLike[str] | None = None,
        *,
        task: str | None = None,
        step: int | None = None,
        max_new_tokens: int | None = None,
        device: str | None = None,
        memory_gib: float | None = None,
    ) -> Scorecard:
        """Have the base model and the tuned one answer the held-out examples or a test file, and compare them."""
        test_file, changes = None if data is None else Path(data), _given(device=device, memory_gib=memory_gib)
        return score_run(self, data=test_file, task=task, step=step, max_new_tokens=max_new_tokens, **changes)

    def apply(
        self,
        data: str | os.PathLike[str],
        out: str | os.PathLike[str],
        *,
        prompt_column: str | None = None,
        step: int | None = None,
        strength: float = AS_TRAINED,
        max_new_tokens: int | None = None,
        device: str | None = None,
        memory_gib: float | None = None,
    ) -> Applied:
        """Answer or label each row of a file, and write the rows with their answers to the new file `out`."""
        choices = _given(step=step, max_new_tokens=max_new_tokens, device=device, memory_gib=memory_gib)
        return apply_run(self, Path(data), Path(out), prompt_column=prompt_column, strength=strength, **choices)

    def rehearse(
        self, out: str | os.PathLike[str], *, device: str | None = None, memory_gib: float | None = None
    ) -> int:
        """Write the base model's answers to general questions as examples to mix in, and return their number."""
        return write_base_answers(self, Path(out), **_given(device=device, memory_gib=memory_gib))

    def export(
        self,
        format: str,
        out: str | os.PathLike[str],
        quant: str | None = None,
        step: int | None = None,
        *,
        strength: float = AS_TRAINED,
    ) -> Exported:
        """Write the `adapter`, a `merged` model, a `gguf` or a `gguf-adapter` to the new folder `out`, and check it."""
        request = Request(run=self.folder, format=format, out=Path(out), quant=quant, step=step, strength=strength)
        return export_run(request)

    def add_to_ollama(
        self,
        name: str,
        format: str | None = None,
        out: str | os.PathLike[str] | None = None,
        quant: str | None = None,
        step: int | None = None,
        *,
        strength: float = AS_TRAINED,
        score: bool = True,
    ) -> Exported:
        """Add the run to this computer's Ollama under a new name. The export is kept only if `out` is given.

        A run on a GGUF goes as an adapter on top of it, unless `format` is `gguf` or a `quant` is given. With
        `score`, the run's test is then put to the model there.
        """
        exported = add_run_to_ollama(self, name, format, Path(out) if out else None, quant, step, strength)
        return score_in_ollama(self, name, exported) if score else exported


def open_run(folder: str | os.PathLike[str]) -> TrainedRun:
    """Return the run in a folder, whichever program trained it."""
    run = TrainedRun(Path(folder).expanduser())
    _ = run.settings  # refuses a folder that is not a run
    return run


class TrainingJob:
    """Plans and trains one run. Training happens in a worker process, so its memory is returned when it ends."""

    def __init__(self, settings: Settings, *, reward_funcs: Sequence[RewardFunction] = ()) -> None:
        """`reward_funcs` have TRL's signature, and add to any rewards that the settings name."""
        if names := recorded_names(reward_funcs):
            if not settings.objective_traits.generates:
                raise UserError(f'The objective {settings.objective} uses no reward. Set objective="grpo".')
            settings = replace(settings, reward=",".join([*settings.rewards, *names]))
        self.settings, self._reward_funcs = settings, reward_funcs

    def plan(self) -> Plan:
        """Say whether the run fits, and how it would use memory. Of the model, only its config is downloaded."""
        return estimate(self.settings)

    def train(self, callback: Callback | None = None, *, progress: bool = True) -> TrainedRun:
        """Train to the end and return the run. An interrupt stops it early, and keeps what it has learned.

        `callback` gets each event as a dictionary. If it raises an error, the run stops and saves first.
        """
        with new_run(self.settings, reward_funcs=self._reward_funcs) as run:
            train_in_worker(run, callback, progress, self._reward_funcs)
        return TrainedRun(run.folder)

    @staticmethod
    def resume(
        folder: str | os.PathLike[str],
        *,
        model: str | os.PathLike[str] | None = None,
        device: str | None = None,
        memory_gib: float | None = None,
        processes: int | None = None,
        callback: Callback | None = None,
        progress: bool = True,
        reward_funcs: Sequence[RewardFunction] = (),
    ) -> TrainedRun:
        """Train the run in `folder` from its last checkpoint to its end, and return it. A finished run is not trained.

        `model` is the folder that the run's model has been moved to. The next three replace those settings.
        """
        run = TrainedRun(Path(folder))
        if model is not None:
            relocate_model(run, str(model))
        for note in repair_finished_run(run):
            _log.warning(note)
        if run.is_finished:
            return run
        changes = _given(device=device, memory_gib=memory_gib, processes=processes)
        require_functions(run.settings, reward_funcs)
        require_turn(run)
        with run.reserved():
            *losses, resumed = rewind(run, **changes)
            for note in losses:
                _log.warning(note)
            _log.info(resumed)
            train_in_worker(run, callback, progress, reward_funcs)
        return run


def _given(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}


@contextmanager
def new_run(
    settings: Settings,
    on_progress: Progress = no_progress,
    on_note: Callable[[str], None] = _log.warning,
    project: Project | None = None,
    name: str | None = None,
    target: Target | None = None,
    reward_funcs: Sequence[RewardFunction] = (),
) -> Iterator[Run]:
    """Create a run and reserve its folder. Whatever can be refused beforehand is refused here, and leaves no folder.

    `target` describes the device as the run will find it, if that is not as it is now.
    """
    require_functions(settings, reward_funcs)
    if project and name is not None:
        project.free_run_name(name, Run(Path(settings.out)) if settings.out else None)
    if settings.out:
        Run(Path(settings.out)).require_unused()
    notes = [note for note in (damaged_places_warning(), *check_starting_point(settings)) if note]
    for note in notes:
        on_note(note)
    planner, store, _ = exact_planner(settings, on_progress, target)
    require_disk(planner, preflight(planner, store, Path(settings.out or home())))
    with Run.reserve(settings) as run:
        if project:
            project.adopt(run, name)
        for note in notes:
            run.event_log.append(Note(message=note))
        yield run
