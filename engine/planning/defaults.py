"""Chooses the settings that the user left open, scaled to the model and the amount of data."""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from trickletune.engine.data.split import MOST_TESTED
from trickletune.engine.data.store import FEW_FACTS
from trickletune.engine.planning.rollouts import default_reply_tokens
from trickletune.engine.planning.shapes import ModelShape
from trickletune.engine.planning.stages import training_stages
from trickletune.engine.settings import Settings


@dataclass(frozen=True)
class ExampleCounts:
    """How many examples a run has, by the kinds that its defaults depend on."""

    own: int
    facts: int = 0
    """Those of its own that state a fact, as `data/facts.py` judges."""
    repeatable: int = 0
    """The brief facts that `fact_repeats` applies to, replayed ones included."""
    rewordings: int = 0
    """Those of its own that can be held out, although they ask for a fact, because it is also asked in other words."""
    replayed: int = 0
    """Those that it takes over from the run that it continues."""
    tested: int = 0
    """Those in a test set that the user gave, which are not among its own."""
    corrections: int = 0
    """The user's corrections, which are not among its own either."""
    oversampling: float = 1
    """How much longer an epoch is than the number of examples, because some repeat to make up a source's share."""

    @property
    def are_mostly_facts(self) -> bool:
        return self.facts >= _MOSTLY_FACTS * self.own

    def epoch_size(self, holdout: float, fact_repeats: int = 1, correction_repeats: int = 1) -> int:
        """Estimate the examples in an epoch: its own that are learned, the replayed ones, and all that is repeated."""
        own = round(self.own * self.oversampling * (1 - holdout)) + correction_repeats * self.corrections
        return max(1, own) + self.replayed + (fact_repeats - 1) * self.repeatable


class _Preset(NamedTuple):
    """How long a preset trains. docs/performance.md has the measurements behind these."""

    updates: int
    """The number of updates to aim for."""
    updates_per_stage: int
    """The number to aim for in each of the elevator's stages, if that makes more."""
    min_epochs: int
    max_epochs: int
    fact_showings: int
    """How often to show each brief fact. Unlike a manner, a fact gains nothing from the other rows."""
    feedback_updates: int
    """Takes the place of `updates` for pairs and verdicts, which are soon known by heart, and for rewards."""


_PRESETS = {"balanced": _Preset(100, 4, 1, 8, 20, 40), "thorough": _Preset(300, 12, 3, 24, 40, 150)}
_REPLIES_PER_UPDATE = 32
_MOSTLY_FACTS = 0.9
_LEAST_FACT_SHARE = 0.05  # fewer than this among other rows are more likely to be wrong guesses
_MOST_FACTS_IN_FULL = 1000  # more than this share the showings that so many would get, to bound the run's time
_WORDINGS_PER_FACT = 3  # of written pairs, which share the fact's showings
_MOSTLY_REWORDED = 0.1  # with fewer spare rewordings than this, most facts have a wording or two
_REWORDED_SHARE, _MOST_REWORDINGS_TESTED = 0.15, 50
_FEWEST_OTHER_ROWS = 30
_FACT_BATCH_FACTOR = 6  # with so many showings, an epoch needs fewer updates, and larger ones are quicker
_CORRECTION_SHOWINGS = 20  # in a whole run, as many as a brief fact gets
_MOST_CORRECTIONS_SHARE = 0.1  # of an epoch, beyond which they are not repeated
_QUICK_UPDATES = 10
_DEFAULT_BATCH = 8
_MIN_UPDATES_PER_EPOCH = 16  # the batch shrinks to give this many
_TRAINED_PER_HELD_OUT = 8  # two evaluations then take about a tenth of a short run
_MIN_HELD_OUT = 4
_MAX_HELD_OUT_SHARE = 0.1
_MIN_EXAMPLES_TO_HOLD_OUT = 10
_SMALL_MODEL_WEIGHTS = 600_000_000


def with_defaults(settings: Settings, shape: ModelShape, counts: ExampleCounts | None) -> Settings:
    """Return a copy with the batch size, alpha and learning rate; and, given the examples, the holdout and epochs.

    The epochs go by the run's own examples, so that those are learned as well as they would be with none replayed.
    """
    batch, holdout, epochs, steps = settings.batch, settings.holdout, settings.epochs, settings.steps
    stages, objective = len(training_stages(settings, shape.layers)), settings.objective_traits
    if objective.generates:
        batch = batch or max(settings.processes, math.ceil(_REPLIES_PER_UPDATE / settings.group_size))
    follows_preset = epochs is None and steps is None and settings.max_tokens is None
    if follows_preset and settings.preset == "quick":
        steps = max(_QUICK_UPDATES, stages)
    elif (
        follows_preset and objective.generates
    ):  # it writes new replies each time, so the prompts' number matters little
        steps = max(_PRESETS[settings.preset].feedback_updates, stages * _PRESETS[settings.preset].updates_per_stage)
    fact_repeats = settings.fact_repeats
    if counts is not None:
        if holdout is None:
            holdout = _default_holdout(counts, steps, batch or _DEFAULT_BATCH)
        unmixed = replace(counts, oversampling=1)  # repeating a source to make up its share does not enlarge the batch
        epoch = unmixed.epoch_size(holdout)
        training = epoch - counts.replayed
        if follows_preset and steps is None:
            preset, own_batch = _PRESETS[settings.preset], batch or _default_batch(training)
            if not objective.imitates:
                preset = preset._replace(updates=preset.feedback_updates)
            epochs = _default_epochs(preset, math.ceil(round(training * counts.oversampling) / own_batch), stages)
            if fact_repeats is None and (showings := _fact_showings(preset, counts)):
                if counts.repeatable >= _MOSTLY_FACTS * epoch and stages == 1:
                    epochs, epoch = max(epochs, math.ceil(showings)), epoch * _FACT_BATCH_FACTOR
                else:
                    fact_repeats = math.ceil(showings / epochs)
                    epoch = unmixed.epoch_size(holdout, fact_repeats)
        batch = batch or _default_batch(epoch)
    method = settings.training_method
    default_lr = method.small_model_lr if shape.matrix_weights < _SMALL_MODEL_WEIGHTS else method.lr
    completed = replace(
        settings,
        batch=batch or _DEFAULT_BATCH,
        holdout=holdout,
        epochs=epochs,
        steps=steps,
        fact_repeats=fact_repeats,
        alpha=settings.alpha or 2 * settings.rank,
        lr=round(default_lr * objective.lr_factor, 12) if settings.lr is None else settings.lr,
        beta=objective.beta if settings.beta is None else settings.beta,
        reply_tokens=settings.reply_tokens or (default_reply_tokens(settings) if objective.generates else None),
    )
    if counts and counts.corrections and settings.correction_repeats is None:
        return replace(completed, correction_repeats=_default_correction_repeats(completed, counts))
    return completed


def _default_correction_repeats(settings: Settings, counts: ExampleCounts) -> int:
    """Return how often an epoch shows each correction: enough to learn it, if that does not crowd out the rest.

    A run that ends within its first epoch needs more repeats, to come upon each correction as often.
    """
    assert settings.batch
    others = counts.epoch_size(settings.holdout or 0, settings.fact_repeats or 1, correction_repeats=0)
    epochs_by_steps = settings.steps and settings.steps * settings.batch / others
    epochs = min(filter(None, [settings.epochs, epochs_by_steps]), default=1)
    room = others * _MOST_CORRECTIONS_SHARE / (1 - _MOST_CORRECTIONS_SHARE)
    return max(1, min(math.ceil(_CORRECTION_SHOWINGS / epochs), math.floor(room / counts.corrections)))


def _fact_showings(preset: _Preset, counts: ExampleCounts) -> float:
    """Return how often to show each brief fact, or 0 if they are to be treated as any other row.

    That is so where many lie among other rows, as in general instructions, whose answers the model mostly knows.
    """
    are_few = _LEAST_FACT_SHARE * counts.own <= counts.repeatable <= FEW_FACTS
    if not (counts.repeatable and (are_few or counts.are_mostly_facts or counts.rewordings)):
        return 0
    wordings = _WORDINGS_PER_FACT if counts.rewordings >= _MOSTLY_REWORDED * counts.repeatable else 1
    return preset.fact_showings * min(1 / wordings, _MOST_FACTS_IN_FULL / counts.repeatable)


def _default_holdout(counts: ExampleCounts, steps: int | None, batch: int) -> float:
    """Return the share to hold out: a tenth, less where testing so many would slow the run, and none of facts.

    A test set that the user gave takes its place. Where facts are asked in several ways, some of those ways do.
    """
    examples = counts.own
    if counts.rewordings and not counts.tested:
        return min(_REWORDED_SHARE, _MOST_REWORDINGS_TESTED / examples)
    others = examples - counts.facts  # among many facts, a few other rows are likely to be facts that were missed
    if (
        counts.tested
        or examples < _MIN_EXAMPLES_TO_HOLD_OUT
        or counts.are_mostly_facts
        or others < min(counts.facts, _FEWEST_OTHER_ROWS)
    ):
        return 0.0
    affordable = (steps or math.inf) * batch / _TRAINED_PER_HELD_OUT
    return min(_MAX_HELD_OUT_SHARE, min(MOST_TESTED, max(_MIN_HELD_OUT, affordable)) / examples)


def _default_batch(training_examples: int) -> int:
    """Return the default batch size, or a smaller power of two if an epoch would have too few updates."""
    largest = max(1, training_examples // _MIN_UPDATES_PER_EPOCH)
    return min(_DEFAULT_BATCH, 1 << (largest.bit_length() - 1))


def _default_epochs(preset: _Preset, updates_per_epoch: int, stages: int) -> int:
    """Return the epochs that reach the preset's updates within its limits, and at least one update for each stage."""
    wanted = math.ceil(max(preset.updates, stages * preset.updates_per_stage) / updates_per_epoch)
    return max(math.ceil(stages / updates_per_epoch), min(preset.max_epochs, max(preset.min_epochs, wanted)))
