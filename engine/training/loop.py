"""The training loop."""

import math
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from engine.data.order import Order, split, total_updates
from engine.data.packing import Sample
from engine.data.store import TokenStore
from engine.errors import UserError
from engine.files import GIB, whole_folder
from engine.settings import Settings
from engine.streaming.model import StreamedModel
from engine.streaming.passes import Runner
from engine.training.observer import Observer, phase
from engine.training.optimizer import LossScale, Optimizer, learning_rate

_EVALUATED_TOGETHER = 256
_MOST_SKIPPED_IN_A_ROW = 3


class Trainer:
    def __init__(
        self, model: StreamedModel, settings: Settings, store: TokenStore, folder: Path, observer: Observer
    ) -> None:
        assert model.adapter and settings.batch and settings.holdout is not None
        self._model, self._adapter, self._settings = model, model.adapter, settings
        self._store, self._folder, self._observer = store, folder, observer
        self._runner = Runner(model, folder, lambda block: observer.check())
        self._optimizer = Optimizer(list(model.adapter.parameters.values()), settings, model.layout)
        self._scale = LossScale.for_dtype(model.layout.dtype)
        training, self._held_out = split(store.groups, settings.holdout, settings.seed)
        order = Order(training, store.sources, settings.shares or [None], settings.seed)
        self._updates = order.updates(settings.batch)
        self.total = total_updates(order.epoch_samples, settings.batch, settings.epochs, settings.steps)
        self.step = 0
        self._skipped = 0
        self._learned = False
        observer.emit("start", steps=self.total, training=len(training), held_out=len(self._held_out))

    def train(self) -> None:
        """Ends with the adapter saved, also when it is stopped or fails."""
        self._evaluate("Testing the model before training")
        phase(self._observer, "train", "Training")
        try:
            while self.step < self.total:
                self._update(self._store.read(next(self._updates)))
                if self._settings.save_every and self.step % self._settings.save_every == 0:
                    self._save(self._folder / "checkpoints" / f"step-{self.step:08d}")
        except Exception:
            if self._learned:
                with suppress(OSError):  # the first cause is the one to report
                    self._save(self._folder / "adapter")
            raise
        self._save(self._folder / "adapter")  # first, so that nothing after it can lose the work
        self._evaluate("Testing the tuned model")

    def _update(self, samples: Sequence[Sample]) -> None:
        step, started = self.step + 1, time.perf_counter()
        rate = learning_rate(self._settings, step, self.total)
        while True:  # an fp16 overflow repeats the update, as there may be few of them
            loss = self._runner.accumulate(samples, f"{self._settings.seed}/{step}", self._scale.value)
            norm = self._optimizer.step(rate, self._scale.value)
            if math.isfinite(norm) or not math.isfinite(loss) or not self._scale.shrink():
                break
        self.step = step
        if math.isfinite(norm):
            self._skipped, self._learned = 0, True
            self._scale.succeeded()
        else:
            self._skip()
        self._observer.emit(
            "step",
            step=step,
            loss=loss,
            tokens=sum(map(len, samples)),
            seconds=time.perf_counter() - started,
            peak_gib=self._model.device.peak_bytes() / GIB,
            lr=rate,
            grad_norm=norm,
        )

    def _skip(self) -> None:
        self._skipped += 1
        if self._skipped >= min(_MOST_SKIPPED_IN_A_ROW, self.total):
            remedy = "Set dtype to fp32" if self._model.layout.dtype == "fp16" else "Lower the learning rate"
            raise UserError(
                f"Training broke down at update {self.step}: the gradients are no longer finite numbers. "
                f"{remedy}; if it happens from the first update, download the model again."
            )
        self._observer.emit("note", message=f"Update {self.step} was skipped: its gradients were not finite.")

    def _evaluate(self, message: str) -> None:
        if not len(self._held_out):
            return
        phase(self._observer, "evaluate", message)
        total = supervised = 0.0
        for first in range(0, len(self._held_out), _EVALUATED_TOGETHER):
            samples = self._store.read(self._held_out[first : first + _EVALUATED_TOGETHER])
            total += self._runner.evaluate(samples)
            supervised += sum(sample.supervised for sample in samples)
        loss = total / supervised
        self._observer.emit("eval", step=self.step, loss=loss, perplexity=math.exp(min(loss, 700)))

    def _save(self, folder: Path) -> None:
        with whole_folder(folder) as draft:
            self._adapter.save(draft, self._settings.model)
