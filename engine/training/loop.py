"""The training loop: updates, with checkpoints and evaluations between them.

A run is one or more stages. A stage has its own trained parameters, optimizer state and learning rate schedule. Only
the elevator has more than one.
"""

import datetime
import math
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

from trickletune.engine.data.order import Indices
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import BrokeDown, Overflowed, Paused, Stopped, UserError
from trickletune.engine.evaluation.held_out import held_out_metrics, loss_by_family
from trickletune.engine.evaluation.recall import facts_to_ask
from trickletune.engine.events import (
    BlockEntered,
    Evaluated,
    Note,
    Recalled,
    Saved,
    Saving,
    StageStarted,
    Step,
    TrainingStarted,
)
from trickletune.engine.objectives.registry import objective_for
from trickletune.engine.observer import Observer, phase
from trickletune.engine.planning.rollouts import update_tokens
from trickletune.engine.planning.stages import training_stages, updates_per_stage
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.autotuner import Autotuner
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.model import StreamedModel
from trickletune.engine.training.baseline import Baseline, Evaluation
from trickletune.engine.training.block_store import BlockStore
from trickletune.engine.training.cadence import Cadence
from trickletune.engine.training.checkpoints import Checkpoints, State
from trickletune.engine.training.clock import AwakeClock
from trickletune.engine.training.data_parallel import MainReplica
from trickletune.engine.training.int8_check import start_int8, usable_layers
from trickletune.engine.training.limits import TimeLimit, deadline, planned_updates
from trickletune.engine.training.optimizer import LossScale, learning_rate
from trickletune.engine.training.process_group import ProcessGroup
from trickletune.engine.training.reference import Reference
from trickletune.engine.training.replica import Replica
from trickletune.engine.training.reward_signal import follow_rewards
from trickletune.engine.units import GIB
from trickletune.engine.weights.names import public_name

_MOST_SKIPPED_IN_A_ROW = 3
_LARGEST_EXPONENT = 700  # above which a perplexity would overflow


class Trainer:
    """Trains an open model on a token store, and writes its checkpoints into the run's folder."""

    def __init__(
        self,
        model: StreamedModel,
        spec: RunSpec,
        store: TokenStore,
        folder: Path,
        observer: Observer,
        state: State | None = None,
        autotuner: Autotuner | None = None,
        group: ProcessGroup | None = None,
        began: datetime.datetime | None = None,
        baseline: Baseline | None = None,
    ) -> None:
        """To resume, pass a checkpoint's state and a model that was opened with that checkpoint.

        `began` is when the run was first started, which decides the day that `stop_by` means. With a `baseline`, an
        earlier run's evaluation of the untrained model is reused.
        """
        settings = spec.settings
        self._model, self._spec, self._settings, self._store, self._observer = model, spec, settings, store, observer
        self._objective, self._baseline = objective_for(spec, store, model), baseline
        parts = Backbone(model, folder, self._on_block), self._objective, spec, autotuner
        self._replica = MainReplica(*parts, group) if group else Replica(*parts)
        self._stages = training_stages(settings, len(model.blocks))

        self._checkpoints, self.state = Checkpoints(folder), state or State()
        self._block_store = BlockStore(model, folder, self._checkpoints.folder(self.state.step))
        self._order = order = store.training_order(settings)
        if settings.dtype == "int8":  # the check comes before the optimizer, whose memory it borrows
            first = store.read(next(order.updates(spec.batch, settings.skip_updates + self.state.step)))
            self.state.int8 = start_int8(Replica(*parts), self.state.int8, first, observer)
            self._replica.use_int8(usable_layers(model, self.state.int8))
        checkpoint = self._checkpoints.folder(self.state.step) if self.state.step else None
        self._replica.start_optimizer(checkpoint)
        self._loss_scale = LossScale.for_dtype(model.layout.dtype)
        if self._loss_scale.dynamic and self.state.loss_scale:
            self._loss_scale.value, self._loss_scale.clean_updates = self.state.loss_scale, self.state.clean_updates

        assert settings.holdout is not None
        self._learned, self._held_out = store.split(settings.holdout, settings.seed)
        self._updates = order.updates(spec.batch, settings.skip_updates + self.state.step)
        self._lengths = store.example_lengths(settings.objective_traits.reads)
        self._planned = planned_updates(settings, order, self._lengths)
        self._reference = None
        if settings.objective_traits.needs_reference_log_probs:
            self._reference = Reference.of_run(spec, store, checkpoint)
        self.total = self.state.time_limited_total or self._planned
        """The run's length in updates. A limit on time changes it as the run goes."""

        self._longest = self._planned
        """The most updates that a limit on time may allow."""
        self._deadline = deadline(settings, began or datetime.datetime.now())
        self._clock, self._cadence = AwakeClock(), Cadence(spec)
        self._evaluation_s, self._saved_step = 0.0, self.state.step
        self._weights_in_flux = False
        """True while the weights may not match `state`, so that they must not be saved."""
        observer.emit(
            TrainingStarted(
                steps=self.total, done=self.state.step, blocks=len(model.blocks), resident=model.resident_blocks
            )
        )
        self._announce_stage()

    def train(self) -> None:
        """Train to the end, and leave a checkpoint, and any adapter, of the last whole update.

        That holds for a stop or a failure too, unless it fails while the weights are changing, or a process with part
        of the optimizer's state has gone. Then the last checkpoint stands.
        """
        with self._saving_if_interrupted():
            self._run()

    def advance(self, until: int, should_end: Callable[[], bool] = lambda: False) -> bool:
        """Train as far as update `until` and save, as a trial does. The updates are those that `train` would make.

        `should_end` is asked after each update. If it ends the work, return False without saving.
        """
        state = self.state
        with self._saving_if_interrupted():
            if not state.step:
                self._begin()
            time_limit = TimeLimit(self._settings, self._deadline, state.step, state.seconds, self._clock)
            while state.step < until:
                self._next_update(time_limit)
                if should_end():
                    return False
            self._save()
        return True

    def evaluate(self) -> None:
        """Measure and report the held-out loss, unless that has been done since the last update."""
        with self._clock:
            self._evaluate("Testing on the held-out examples")

    @contextmanager
    def _saving_if_interrupted(self) -> Iterator[None]:
        try:
            with self._clock:
                yield
        except Stopped:
            self._save_and_publish()
            raise
        except Exception:
            if not self._weights_in_flux and self._replica.can_save:
                with suppress(OSError, UserError):  # the first cause is the one to report
                    self._save_and_publish()
            raise

    def _run(self) -> None:
        state = self.state
        if not state.step:
            self._begin()
        if self._reference:
            self._longest = int(min(self._longest, self._reference.most_updates))
            self.total = min(self.total, self._longest)
        phase(self._observer, "train", "Training")
        if state.step and self._settings.eval_every:  # the last worker may have ended between a save and its evaluation
            self._evaluate_if_due()
        if time.time() >= self._deadline:
            self._go_on_past_deadline()
        time_limit = TimeLimit(self._settings, self._deadline, state.step, state.seconds, self._clock)
        while state.step < self.total and not self._has_stalled():
            self._next_update(time_limit)
            self._evaluate_if_due()
        self._explain_early_end()
        self._save_and_publish()
        self._evaluate("Testing the tuned model")
        self._test_recall()

    def _begin(self) -> None:
        """Do what needs the model as it is before the first update."""
        if self._reference:
            show = phase(self._observer, "reference", "Noting how likely it finds each reply before training")
            self._reference.measure(
                self._replica, (self._learned, self._held_out), self._order, self._planned, self._deadline, show
            )
        self._evaluate("Testing the model before training", self._baseline)

    def _with_reference(self, samples: Sequence[Sample]) -> list[Sample]:
        return self._reference.attach(samples) if self._reference else list(samples)

    def _next_update(self, time_limit: TimeLimit) -> None:
        """Make the next update, with any change of stage before it, and any checkpoint that is due after it."""
        self._observer.check()  # this rank's shard may be empty, and then no block checks
        if self.state.step - self.state.stage_start >= self._stage_updates():
            self._next_stage()
        self._update(next(self._updates), time_limit)
        if self._cadence.save_is_due(self.state.step):
            self._save()

    def _go_on_past_deadline(self) -> None:
        """Keep the length that was fitted to `stop_by`. A longer one would raise the learning rate again."""
        state, stop_by = self.state, self._settings.stop_by
        if not state.step:
            raise BrokeDown(f"The run was to be done by {stop_by}, which has passed. Start it again with a later time.")
        self._deadline, self._longest = math.inf, self.total
        if left := self.total - state.step:
            message = f"The run was to be done by {stop_by}, which has passed. It makes its last {left:,} updates now."
            self._observer.emit(Note(message=message))

    def _on_block(self, block: int, backward: bool) -> None:
        self._observer.check()
        self._observer.emit(BlockEntered(block=block, backward=backward))

    def _update(self, indices: Indices, time_limit: TimeLimit) -> None:
        """Make one optimizer step on these samples, and report it."""
        state, replica, started = self.state, self._replica, self._clock.now()
        samples = self._with_reference(self._store.read(indices))
        step, waited_s, flop = state.step + 1, self._model.waited_s, replica.flop()
        rate = learning_rate(self._settings, step - state.stage_start, self._stage_updates())
        dropout_key = f"{self._settings.seed}/{self._settings.skip_updates + step}"
        while True:  # an fp16 overflow repeats the update with a smaller scale, since a run may have few updates
            metrics = replica.accumulate(samples, dropout_key, self._loss_scale.value)
            loss = metrics["loss"]
            self._weights_in_flux, computed = True, self._clock.now()
            norm = replica.step(rate, self._loss_scale.value)
            if math.isfinite(norm) or not math.isfinite(loss) or not self._loss_scale.shrink():
                break
            self._weights_in_flux = False
        if math.isfinite(norm):
            state.skipped_in_a_row, state.applied = 0, state.applied + 1
            self._loss_scale.succeeded()
        else:
            self._weights_in_flux = False
            self._skip(step)
        state.seconds = time_limit.spent_s
        overslept = time_limit.slept_past_the_end()
        if not overslept:
            self.total = time_limit.fitted_total(self._longest, step, self._evaluation_s)
        figures = self._objective.figures(metrics)
        tokens = update_tokens(self._lengths[indices], figures.get("reply_tokens"), self._settings.group_size)
        if self._settings.objective_traits.generates:
            self.total = follow_rewards(state, figures, replica.compared, self.total, self._observer)
        state.time_limited_total = self.total
        self._observer.emit(
            Step(
                step=step,
                loss=loss,
                tokens=tokens,
                seconds=self._clock.now() - started,
                peak_gib=replica.peak_bytes() / GIB,
                lr=rate,
                grad_norm=norm,
                reading_s=self._model.waited_s - waited_s,
                optimizer_s=self._clock.now() - computed,
                flop=replica.flop() - flop,
                steps=self.total,
                **figures,
            )
        )
        state.step, self._weights_in_flux = step, False  # only now, so that no checkpoint is ever ahead of the events
        if step < self.total:
            if overslept:  # ending here would leave the learning rate high, and going on would ignore the user's wish
                message = f"{self._settings.stop_by} passed while the run was suspended, so it is paused."
                self._observer.emit(Note(message=message))
                raise Paused
            replica.autotune()

    def _skip(self, step: int) -> None:
        """Note an update whose gradients were not finite, or end the run if that keeps happening."""
        if self.state.skipped_in_a_row + 1 >= min(_MOST_SKIPPED_IN_A_ROW, self.total):
            problem = f"Training broke down at update {step}: the gradients are no longer finite numbers"
            if self._model.layout.dtype == "fp16":
                raise Overflowed(f"{problem} in fp16. Resume the run, which then goes on in fp32.")
            raise BrokeDown(
                f"{problem}. Start a new run with a lower learning rate; if it happens from the first update, "
                "download the model again."
            )
        self.state.skipped_in_a_row += 1
        self._observer.emit(Note(message=f"Update {step} was skipped: its gradients were not finite."))

    def _stage_updates(self) -> int:
        """Return the length of the current stage: an equal share of the updates that were left when it began."""
        return updates_per_stage(self.total - self.state.stage_start, len(self._stages) - self.state.stage)

    def _next_stage(self) -> None:
        """Write the blocks that were being trained to the block store, and start training the next ones."""
        state = self.state
        self._save()  # since nothing can be saved from a change of stage that fails halfway
        finished_blocks = self._block_store.write_trained_blocks(state.step, self._spec.rounding_seed)
        self._weights_in_flux = True
        self._replica.enter_stage(state.stage + 1, finished_blocks)
        self._replica.start_optimizer()
        state.stage, state.stage_start, self._weights_in_flux = state.stage + 1, state.step, False
        self._announce_stage()

    def _announce_stage(self) -> None:
        method, state = self._spec.method, self.state
        if method.trains_base_weights:
            sweeps = self._settings.sweeps if method.trains_in_stages else 1
            self._observer.emit(
                StageStarted(
                    step=state.step,
                    trained=list(self._stages[state.stage]),
                    sweep=1 + state.stage * sweeps // len(self._stages),
                    sweeps=sweeps,
                    resident=self._model.resident_blocks,
                )
            )

    def _has_stalled(self) -> bool:
        """Return whether `patience` evaluations have passed since the best one."""
        patience, state = self._settings.patience, self.state
        return bool(patience and sum(step > (state.best_step or 0) for step, _ in state.evals) >= patience)

    def _explain_early_end(self) -> None:
        state = self.state
        if state.step < self.total:
            measure = "reward" if self._settings.objective_traits.generates else "loss"
            message = f"Stopped early: the held-out {measure} has not improved since update {state.best_step or 0}."
            self._observer.emit(Note(message=message))
        elif self.total < self._planned and (state.has_compared or not self._settings.objective_traits.generates):
            message = f"To keep to its time limit, the run took {self.total:,} of {self._planned:,} updates."
            self._observer.emit(Note(message=message))
        if state.stage + 1 < len(self._stages):
            message = f"The run ended at stage {state.stage + 1} of the elevator's {len(self._stages)}."
            self._observer.emit(Note(message=message))

    def _evaluate_if_due(self) -> None:
        is_last = self.state.step == self.total  # the last evaluation comes once the result is published
        if len(self._held_out) and not is_last and self._cadence.evaluation_is_due(self.state, self.total):
            started = time.monotonic()
            self._save()  # first, so that the evaluation cannot lose the work, and the best checkpoint is on disk
            self._evaluate("Testing on the held-out examples")
            self._cadence.evaluated(time.monotonic() - started)
            phase(self._observer, "train", "Training")

    def _evaluate(self, message: str, baseline: Baseline | None = None) -> None:
        state, started = self.state, self._clock.now()
        if not len(self._held_out) or (state.evals and state.evals[-1][0] == state.step):
            return
        phase(self._observer, "evaluate", message)
        metrics, self._evaluation_s = (baseline and baseline.read()) or self._measure_held_out(started, baseline)
        imitates = self._settings.objective_traits.imitates
        event = Evaluated(
            step=state.step,
            loss=metrics.get("loss"),
            perplexity=math.exp(min(metrics["loss"], _LARGEST_EXPONENT)) if imitates else None,
            seconds=self._evaluation_s,
            parts=loss_by_family(self._store, self._held_out, metrics),
            examples=None if imitates else len(self._held_out),
            **self._objective.figures(metrics),
        )
        self._observer.emit(event)
        if event.score is not None and math.isfinite(event.score):
            state.evals.append((state.step, event.score))
            self._checkpoints.update(state)
        self._cadence.evaluated(self._evaluation_s)

    def _measure_held_out(self, started: float, baseline: Baseline | None) -> Evaluation:
        layout = self._model.layout
        metrics = held_out_metrics(
            self._store, self._held_out, lambda part: self._replica.evaluate(self._with_reference(part))
        )
        evaluation = Evaluation(metrics, self._clock.now() - started)
        if baseline and self._model.layout == layout:  # which the autotuner changes if the memory runs out
            baseline.write(evaluation)
        return evaluation

    def _test_recall(self) -> None:
        if not self._settings.objective_traits.imitates:
            return
        step, were_repeated = self.state.step, (self._settings.fact_repeats or 1) > 1
        if len(asked := facts_to_ask(self._store, self._learned, were_repeated, step * self._spec.batch)):
            phase(self._observer, "evaluate", "Asking what it was taught")
            replies, token_share = self._replica.recall(self._store.read(asked))
            self._observer.emit(Recalled(step=step, asked=len(asked), recalled=replies, token_share=token_share))

    def _save(self) -> None:
        """Write a checkpoint, unless this update has one already or no weight has changed yet."""
        state = self.state
        if state.step == self._saved_step or not state.applied:
            return

        def write_tensors(folder: Path) -> None:
            if self._model.adapter:
                self._model.adapter.save(folder, public_name(self._settings.model))
            else:
                self._block_store.save_checkpoint(folder)
            self._replica.save_optimizer(folder)
            self._objective.save(folder)
            if self._reference:
                self._reference.save(folder)

        if self._loss_scale.dynamic:
            state.loss_scale, state.clean_updates = self._loss_scale.value, self._loss_scale.clean_updates
        started = time.monotonic()
        self._model.device.release_freed()
        self._observer.emit(Saving(step=state.step))
        self._checkpoints.save(state, write_tensors, self._settings.keep_every)
        self._saved_step, seconds = state.step, time.monotonic() - started
        self._cadence.saved(seconds)
        self._observer.emit(Saved(step=state.step, seconds=seconds))

    def _save_and_publish(self) -> None:
        """Save, and make the last checkpoint's adapter the run's result."""
        self._save()
        if self._saved_step:
            self._checkpoints.publish(self._saved_step)
