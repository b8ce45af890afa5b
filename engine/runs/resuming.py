"""Gets a run ready for a worker to carry on: from its newest intact checkpoint, or as a new run from its result."""

import shutil
from dataclasses import replace
from typing import Any

from trickletune.engine import events
from trickletune.engine.data.store import TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.errors import UserError
from trickletune.engine.planning.estimate import planner_for_store
from trickletune.engine.planning.plan import Plan
from trickletune.engine.runs.examples import share_examples
from trickletune.engine.runs.fingerprint import earlier_model_folder, require_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import restore_adapter, restore_examples
from trickletune.engine.settings import Settings
from trickletune.engine.training.checkpoints import State, set_aside
from trickletune.engine.training.limits import planned_updates
from trickletune.engine.weights.store import STORE

_LENGTH_LIMITS = ("steps", "epochs", "max_tokens", "minutes", "stop_by")


def rewind(run: Run, **changes: Any) -> list[str]:
    """Take a run back to its newest intact checkpoint, so that each update appears in its log once.

    `changes` are settings that do not alter the result, such as the memory limit. A run that is refused is unchanged.
    Return the notes that were added to the log. A caller that goes on to start a worker holds `run.reserved()`.
    """
    settings = replace(run.settings, **changes)
    run.require_short_path("The run is safe. Move its folder to a place with a shorter path, and resume it there.")
    with run.exclusively(timeout=1):
        if run.is_finished:
            raise UserError(f"{run.folder} has already finished. To train more, start a new run from its result.")
        require_model(run)
        _require_checkpoints(run)
        run.close_loaded_weights()
        state = run.checkpoints.newest_intact()
        must_not_train = _must_not_train(run, state)
        damaged = run.checkpoints.set_aside_after(state)
        notes = [f"The checkpoint of update {step} is damaged, and is not used." for step in damaged]
        if _adapter_may_be_ahead(run, state):
            aside = set_aside(run.folder / "adapter", "adapter-set-aside")
            notes.append(f"The adapter may have learned more than this checkpoint, so it is kept in {aside}.")
        if state.step and not run.fingerprint_file.exists():
            notes.append("The run's model.json is missing, so the model cannot be compared with the one it began on.")
        if (last_update := max((event.step for event in run.event_log.of(events.Step)), default=0)) > state.step:
            notes.append(f"The run had reached update {last_update}, but has no intact checkpoint of it.")
        if must_not_train:
            notes.append("Another run is built on this one's model, so that is written again, and no update is made.")
        if overflowed := any(failure.overflowed for failure in run.event_log.of(events.RunFailed)):
            notes.append("Its numbers overflowed in fp16, so it goes on in fp32.")
        is_searching = not state.step and run.trials_folder.exists()
        notes.append("Resumed the search for good settings." if is_searching else resumed_note(state.step))
        run.event_log.remove(lambda event: is_undone(event, state))
        run.save_settings(replace(settings, dtype="fp32") if overflowed else _with_number_format(run, settings, state))
        run.clear_request()
        if must_not_train:
            run.request("stop")
        for note in notes:
            run.event_log.append(events.Note(message=note))
    return notes


def resumed_note(step: int) -> str:
    return f"Resumed after update {step}."


def _must_not_train(run: Run, state: State) -> bool:
    """Refuse to resume a run that another depends on, unless that only writes its lost `model/` again, unchanged.

    A run that has made all its updates does nothing else. Return True for a stopped run, which must stop again at once.
    """
    has_lost_model = run.settings.training_method.trains_base_weights and run.model is None
    ended_here = run.published_step is not None and state.step == run.last_saved_step
    is_complete = state.step == state.time_limited_total or (ended_here and run.has_reached_its_end)
    if has_lost_model and is_complete:
        return False
    try:
        run.require_no_dependants("Resuming")
    except UserError:
        if has_lost_model and ended_here and isinstance(run.event_log.of(events.Ending)[-1], events.RunStopped):
            return True
        raise
    return False


def _require_checkpoints(run: Run) -> None:
    """Refuse a run that has lost its checkpoints. Starting again from update 0 would replace what it had learned."""
    if run.checkpoints.steps() or run.trials_folder.exists():
        return
    result = run.adapter or run.model
    if result or run.event_log.of(events.Saved) or any((run.folder / STORE).glob("*")):
        other_remedy = f"start a new run from its result, {result}" if result else "start a new run"
        raise UserError(
            f"The checkpoints of {run.folder} are missing, so it cannot carry on. Nothing has been changed. Put its "
            f"checkpoints folder back, or {other_remedy}."
        )


def _adapter_may_be_ahead(run: Run, state: State) -> bool:
    """Return whether `adapter/`, which the worker is about to replace, may come from a later update than `state`."""
    adapter = run.folder / "adapter"
    if not adapter.is_dir() or any(run.checkpoints.is_adapter_of(step, adapter) for step in run.checkpoints.steps()):
        return False
    return max((event.step for event in run.event_log.of(events.Saving)), default=None) != state.step


def is_undone(event: events.Event, state: State) -> bool:
    """Return whether an event tells of something that the checkpoint does not include."""
    match event:
        case events.Ending() | events.Recalled():
            return True
        case events.Evaluated():
            return all(step != event.step for step, _ in state.evals)
        case events.Step() | events.Saving() | events.Saved() | events.StageStarted():
            return event.step > state.step
    return False


def _with_number_format(run: Run, settings: Settings, state: State) -> Settings:
    """Return the settings with the number format that the checkpoint was trained in. The log must be rewound already.

    Most runs have that in their settings. One that still says `auto` has it in the plan of its last update.
    """
    if not (state.step or run.trials_folder.exists()):  # nothing has been learned, so the choice is still open
        return replace(settings, dtype=run.settings_as_given.dtype)
    if settings.dtype != "auto":
        return settings
    planned = trained_in = "auto"
    for event in run.event_log.read():
        if isinstance(event, events.Planned):
            planned = event.layout.get("dtype", "auto")
        elif isinstance(event, events.Step):
            trained_in = planned
    return replace(settings, dtype=trained_in)


def settings_to_reuse(run: Run) -> Settings:
    """Return what the user asked of a run, for another run. If the model has moved, these name its new folder."""
    return replace(run.settings_as_given, model=run.settings.model, out=None)


def starting_point(run: Run) -> dict[str, Any]:
    """Return the settings that make another run start from this one's result, having repaired that if need be."""
    restore_adapter(run)
    return _result_settings(run)


def _result_settings(run: Run) -> dict[str, Any]:
    if not (run.adapter or run.model):
        raise UserError(f"{run.folder.name} has no result yet. Resume it first.")
    return {"from_adapter": str(run.adapter)} if run.adapter else {"model": str(run.model)}


def continuation(run: Run, preset: str | None = None) -> Run:
    """Create the run for Train more, which starts from this one's result and its next example, with the same split.

    It is as long as the preset makes it or, without one, as long as this run.
    """
    restore_adapter(run)
    given, settings = _continuation_settings(run, preset)
    if run.adapter:
        require_model(run)
    restore_examples(run)
    new = Run.create(given)
    new.save_settings(replace(settings, out=str(new.folder)))
    if run.adapter and run.fingerprint_file.exists():
        shutil.copyfile(run.fingerprint_file, new.fingerprint_file)
    share_examples(run, new)
    return new


def continuation_plan(run: Run, preset: str | None = None) -> Plan:
    """Return the plan, on this computer, of the run that `continuation` would create. This changes no file."""
    _, settings = _continuation_settings(run, preset)
    if run.adapter:
        require_model(run)
    summary, store = Summary.open(run.data_folder), TokenStore(run.data_folder)
    planner = planner_for_store(settings, store, summary, earlier_model_folder(run) if run.adapter else None)
    completed = planner.fitter().settings
    updates = planned_updates(
        completed, store.training_order(completed), store.example_lengths(completed.objective_traits.reads)
    )
    return replace(planner, counted_updates=updates).plan()


def _continuation_settings(run: Run, preset: str | None) -> tuple[Settings, Settings]:
    """Return the settings of a continuation as the user is taken to have given them, and as its worker gets them.

    The latter keep the batch size and the held-out share that the planner chose, so that the order of examples carries
    on. The new run has an optimizer of its own, and may be on another computer, so it chooses that and its number
    format afresh.
    """
    start, earlier, given = _result_settings(run), run.settings, settings_to_reuse(run)
    last_update = max((*run.checkpoints.steps(), *(event.step for event in run.event_log.of(events.Saved))), default=0)
    if given.search_minutes:  # it keeps the rate that was found, and has no search to share its time with
        given = replace(given, search_minutes=None, lr=earlier.lr)
        earlier = replace(
            earlier, search_minutes=None, minutes=given.minutes, steps=earlier.steps or last_update or None
        )
    length: dict[str, Any] = {}
    if preset is not None:
        repeats = {"fact_repeats": given.fact_repeats, "correction_repeats": given.correction_repeats}
        length = dict.fromkeys(_LENGTH_LIMITS) | {"preset": preset} | repeats
    elif earlier.stop_by:  # that time of day may now be minutes away, or a day
        length = {"stop_by": None, "steps": last_update or None}
    afresh: dict[str, Any] = {"dtype": given.dtype, "optimizer": given.optimizer, "out": None}
    completed = replace(earlier, skip_updates=earlier.skip_updates + last_update, **afresh, **length, **start)
    return replace(given, **length, **start), completed
