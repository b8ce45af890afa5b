"""The part of a training worker that needs torch: it opens the model, and runs the loop on every process."""

import datetime
from dataclasses import asdict, replace
from pathlib import Path

from trickletune.engine.data.store import TokenStore
from trickletune.engine.data.summary import Summary
from trickletune.engine.events import Note, Planned
from trickletune.engine.hardware.sharing import share_computer
from trickletune.engine.observer import Observer
from trickletune.engine.planning.planner import Planner
from trickletune.engine.runs.examples import held_out_identity
from trickletune.engine.runs.fingerprint import model_checksums
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.resuming import resumed_note
from trickletune.engine.streaming.opening import Opened, prepare_model
from trickletune.engine.training.baseline import Baseline
from trickletune.engine.training.checkpoints import State
from trickletune.engine.training.loop import Trainer
from trickletune.engine.workers.ranks import other_ranks
from trickletune.engine.workers.search import Search


def open_and_train(run: Run, planner: Planner, folder: Path, observer: Observer, state: State) -> Opened:
    """Train from `state` to the run's end, on the model in `folder` and the planner's checkpoint."""
    share_computer(planner.settings.keep_usable)
    with other_ranks(run, planner, observer) as group:
        opener = prepare_model(planner, folder, observer)
        plan, spec = opener.plan, opener.spec
        if not state.step:  # from here on, a resume must use the same number format and optimizer
            run.save_settings(replace(spec.settings, chat_format=Summary.open(run.data_folder).chat_format))
        unrecorded = "settings", "obstacle", "obstacle_is_in_rewards", "updates", "kind_of_work"
        fields = {key: value for key, value in asdict(plan).items() if key not in unrecorded}
        observer.emit(Planned(**fields, memory_limit=plan.settings.memory_gib))
        store, began = TokenStore(run.data_folder), _began(run)
        checksums = [model_checksums(run), held_out_identity(run)]
        if spec.settings.search_minutes and not state.step:
            Search(run, opener, observer, began, checksums if all(checksums) else None).run()
            state = run.checkpoints.newest_intact()
            opened = opener.open_at(run.last_checkpoint, state.stage, run.settings)
        else:
            opened = opener.open()
        model, _, spec, autotuner, _ = opened
        baseline = Baseline(model, spec, checksums) if all(checksums) and not group else None
        Trainer(model, spec, store, run.folder, observer, state, autotuner, group, began, baseline).train()
    return opened


def _began(run: Run) -> datetime.datetime:
    """Return when the run began. One that is resumed with nothing learned begins anew."""
    history = run.event_log.read()
    restarts = [each for each in history if isinstance(each, Note) and each.message == resumed_note(0)]
    return datetime.datetime.fromtimestamp((restarts[-1] if restarts else history[0]).time)
