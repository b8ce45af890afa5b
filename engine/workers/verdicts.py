"""Makes a plan's verdict true of the whole run. The planner knows only memory, but `train` refuses for more."""

import json
from dataclasses import replace
from functools import cache
from pathlib import Path

import huggingface_hub as hf
from trickletune.engine.data.earlier import run_that_made
from trickletune.engine.data.tokenizer_files import require_readable_vocabulary
from trickletune.engine.errors import UserError
from trickletune.engine.files import Version, drive_of, require_space, version_of
from trickletune.engine.places import home
from trickletune.engine.planning.adapters import CONFIG_FILE, WEIGHTS_FILE
from trickletune.engine.planning.catalogue import catalogue
from trickletune.engine.planning.estimate import planner_for
from trickletune.engine.planning.footprint import copy_bytes, int8_bytes, model_bytes, run_bytes
from trickletune.engine.planning.matching import require_matching_weights
from trickletune.engine.planning.notes import no_gguf_text
from trickletune.engine.planning.plan import Plan
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.rollouts import reward_obstacle
from trickletune.engine.planning.search import search_obstacle
from trickletune.engine.planning.shapes import FAMILIES, ModelShape
from trickletune.engine.planning.starting_point import require_learning, starting_notes
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import run_task
from trickletune.engine.weights.copies import has_int8_copy, has_nf4_copy
from trickletune.engine.weights.finding import (
    downloaded_bytes,
    fetch_config,
    fetch_model,
    fetch_tokenizer,
    has_tokenizer,
    is_on_disk,
)
from trickletune.engine.weights.gguf.tokenizer_obstacles import tokenizer_file_obstacle
from trickletune.engine.weights.hub import download_cache
from trickletune.engine.weights.source import open_source
from trickletune.engine.workers.tasks import adapter_problem, family_problem


def estimate(settings: Settings, tokenise: bool = True) -> Plan:
    """Return the plan for some settings, on the computer that they name. Of the model, only its config is fetched."""
    planner, guesses = planner_for(settings, tokenise)
    plan = checked_plan(planner)
    notes = [*plan.notes, *guesses, *starting_notes(settings)]
    if settings.computer:
        notes.append(f"This estimate is for another computer ({settings.computer}). Training here uses this one.")
    return replace(plan, notes=notes)


def checked_plan(planner: Planner) -> Plan:
    """Return the planner's plan, having checked the settings, the model and the drives as `train` would.

    Of another computer, neither the drives nor the model's files are known, and an unlisted family cannot be tried.
    """
    settings, family = planner.settings, planner.shape.model_type
    require_learning(settings)
    if settings.computer:
        return planner.plan_elsewhere()
    home()  # refuses if its drive is gone
    if family not in FAMILIES and (problem := _family_problem(json.dumps(fetch_config(settings.model)))):
        raise UserError(problem)
    obstacle = _model_obstacle(settings.model, planner.shape)
    if settings.from_adapter and not obstacle and is_on_disk(settings.model):
        _require_continuable(Path(settings.from_adapter), fetch_model(settings.model))
    plan = planner.plan().blocked_by(obstacle)
    if not obstacle:
        plan = plan.blocked_by(reward_obstacle(settings, planner.store), in_rewards=True)
    if not (obstacle or plan.obstacle):
        plan = plan.blocked_by(search_obstacle(plan, planner.lengths, _may_hold_out(planner, plan)))
    if not plan.fits:
        return plan
    try:
        require_disk(planner, plan)
    except UserError as error:
        return replace(plan, fits=False, verdict=f"Does not fit on the disk. {error}")
    if reason := _tokenizer_obstacle(settings.model, planner.shape):
        return replace(plan, notes=[*plan.notes, no_gguf_text(reason)])
    return plan


def _may_hold_out(planner: Planner, plan: Plan) -> bool:
    """Return whether the run may have held-out examples: its own, a test set's or an earlier run's."""
    has_test_set = any(source.held_out for source in plan.settings.all_sources)
    has_others = planner.counts is not None and planner.counts.tested + planner.counts.replayed > 0
    return bool(plan.settings.holdout) or has_test_set or has_others


def _tokenizer_obstacle(model: str, shape: ModelShape) -> str | None:
    """Return why the tokenizer rules a GGUF out, if it is on this computer and the config has not done so already."""
    if shape.gguf or shape.gguf_obstacle or not has_tokenizer(model):
        return None
    return tokenizer_file_obstacle(fetch_tokenizer(model, ask_hub=False) / "tokenizer.json")


@cache
def _family_problem(config: str) -> str | None:
    """Try an unlisted family once. That takes some seconds, and the page estimates again at every change."""
    return run_task(family_problem, config)


def _model_obstacle(model: str, shape: ModelShape) -> str | None:
    """Say what the user must still do to get the model. One on this computer that cannot be used is refused."""
    if not is_on_disk(model):
        is_locked = model in catalogue() and catalogue()[model].gated and not hf.get_token()
        return f"It cannot be downloaded yet: {model} is gated, and needs an access token." if is_locked else None
    path = fetch_model(model)
    if not has_tokenizer(model) and all(file.suffix in (".json", ".md") for file in path.iterdir()):
        return f"It cannot be trained yet: {path} holds only the model's config."
    require_matching_weights(source := open_source(path), shape)
    if not has_tokenizer(model):
        return f"It cannot be trained yet: {path} has no tokenizer files."
    require_readable_vocabulary(source.small_files)  # building a GGUF's refuses a faulty tokenizer or template
    return None


def _require_continuable(adapter: Path, model: Path) -> None:
    """Refuse what only transformers and PEFT can tell of an adapter that another program made."""
    if run_that_made(adapter):
        return
    versions = tuple(map(version_of, (model, adapter / CONFIG_FILE, adapter / WEIGHTS_FILE)))
    if problem := _adapter_problem(adapter.absolute(), model, versions):
        raise UserError(problem)


@cache
def _adapter_problem(adapter: Path, model: Path, versions: tuple[Version, ...]) -> str | None:
    """Try an adapter once for each version of its files, since that takes some seconds too."""
    return run_task(adapter_problem, adapter, model)


def require_disk(planner: Planner, plan: Plan) -> None:
    """Refuse a new run unless each drive has room for its part of the download, any copies and the run."""
    settings, shape = plan.settings, planner.shape
    examples = 1 if planner.lengths is None else len(planner.lengths)
    copy = copy_bytes(plan, shape)
    if copy and not plan.obstacle and has_nf4_copy(settings):
        copy = 0
    int8_copy = int8_bytes(plan, shape)
    if int8_copy and not plan.obstacle and has_int8_copy(settings, plan.layout.dtype):
        int8_copy = 0
    download = 0 if is_on_disk(settings.model) else max(0, model_bytes(shape) - downloaded_bytes(settings.model))
    needs = [
        ("the download", download_cache(), download),
        ("the 4-bit copy", home(), copy),
        ("the copy for faster arithmetic", home(), int8_copy),
        ("the run", Path(settings.out or home()), run_bytes(plan, shape, examples)),
    ]
    for _, folder, _ in needs:
        on_this_drive = {name: size for name, other, size in needs if size and drive_of(other) == drive_of(folder)}
        require_space(folder, sum(on_this_drive.values()), " with ".join(on_this_drive).capitalize())
