"""The reference of DPO and KTO: each reply's log-probability under the model as it is before the first update.

They are measured once, before that update, so no second model is ever in memory, and it does not matter whether the run
starts from an adapter or trains the base weights. Every checkpoint holds them. Until there is one, what has been
measured so far is kept in the run's folder, so that a pause loses little.
"""

import io
import math
import time
import zipfile
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Self

import numpy as np
from trickletune.engine.data.order import Indices, Order
from trickletune.engine.data.packing import Sample
from trickletune.engine.data.store import TokenStore
from trickletune.engine.evaluation.held_out import in_parts
from trickletune.engine.files import file_digest, write_atomically
from trickletune.engine.planning.adapters import WEIGHTS_FILE
from trickletune.engine.spec import RunSpec
from trickletune.engine.tasks import Progress
from trickletune.engine.training.checkpoints import REFERENCE_FILE
from trickletune.engine.training.replica import Replica

_SAVE_EVERY_S = 60
_UPDATE_COST = 2.5
"""An update takes at least so many times as long as measuring its samples, since it goes backward too."""


class Reference:
    """The log-probabilities of a store's replies, as far as they have been measured."""

    def __init__(self, store: TokenStore, origin: str = "") -> None:
        """`origin` identifies the starting adapter, which the user could replace while the run is paused."""
        self._store, self._origin = store, origin
        self._values = np.full(
            2 * len(store), np.nan, np.float32
        )  # a partner's key is negative, and counts from the end
        self.most_updates: float = math.inf
        """How many of the run's updates are covered, if a limit on time cut the measuring short."""

    @classmethod
    def of_run(cls, spec: RunSpec, store: TokenStore, checkpoint: Path | None) -> Self:
        """Return what a checkpoint holds or, without one, what the run has measured so far."""
        if checkpoint:
            reference = cls(store)
            with np.load(checkpoint / REFERENCE_FILE) as stored:
                reference._values, reference.most_updates = stored["values"], float(stored["most_updates"])
            return reference
        reference = cls(store, file_digest(spec.adapter / WEIGHTS_FILE) if spec.adapter else "")
        draft = store.folder.parent / REFERENCE_FILE
        with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(draft) as stored:
            if str(stored["origin"]) == reference._origin and stored["values"].shape == reference._values.shape:
                reference._values = stored["values"]
        return reference

    def attach(self, samples: Sequence[Sample]) -> list[Sample]:
        """Return the samples with their `reference`, and with their partners'."""
        return [self._attached(sample) for sample in samples]

    def _attached(self, sample: Sample) -> Sample:
        partner = None if sample.partner is None else self._attached(sample.partner)
        return replace(sample, partner=partner, reference=float(self._values[sample.key]))

    def measure(
        self,
        replica: Replica,
        sides: tuple[Indices, Indices],
        order: Order,
        planned_updates: int,
        deadline: float,
        show: Progress,
    ) -> None:
        """Measure the samples that a run of so many updates will meet. `sides` are its learned and held-out ones."""
        (learned, held_out), settings, batch = sides, replica.spec.settings, replica.spec.batch
        self.measure_tested(replica, held_out)
        updates = islice(order.updates(batch, settings.skip_updates), planned_updates)
        samples = min(len(learned), planned_updates * batch)
        self.measure_learned(replica, updates, samples, settings.minutes, deadline, show)

    def measure_tested(self, replica: Replica, held_out: Indices) -> None:
        """Measure samples that are only evaluated, in the parts in which an evaluation takes them."""
        for part in in_parts(held_out):
            self._measure(replica, part, as_in_training=False)

    def measure_learned(
        self,
        replica: Replica,
        updates: Iterable[Indices],
        samples: int,
        minutes: float | None,
        until: float,
        show: Progress,
    ) -> None:
        """Measure the samples of these updates, which have so many distinct ones at most.

        It ends early once there are as many as could be trained on in `minutes`, or by the timestamp `until`.
        """
        started = saved = time.monotonic()
        done, draft = 0, self._store.folder.parent
        self.most_updates, is_seen = math.inf, np.zeros(len(self._store), bool)
        try:
            for number, indices in enumerate(updates, 1):
                done += len(np.unique(indices[~is_seen[indices]]))
                is_seen[indices] = True
                self._measure(replica, indices, as_in_training=True)
                show(done, samples)
                if done >= samples:
                    return
                if (time.monotonic() - started) * _UPDATE_COST > min((minutes or math.inf) * 60, until - time.time()):
                    self.most_updates = number
                    return
                if time.monotonic() - saved > _SAVE_EVERY_S:
                    self.save(draft)
                    saved = time.monotonic()
        finally:
            with suppress(OSError):  # it only saves time later
                self.save(draft)

    def _measure(self, replica: Replica, indices: Indices, as_in_training: bool) -> None:
        if len(missing := indices[np.isnan(self._values[indices])]):
            for key, value in replica.reply_log_probs(self._store.read(missing), as_in_training).items():
                self._values[key] = value

    def save(self, folder: Path) -> None:
        np.savez(content := io.BytesIO(), values=self._values, most_updates=self.most_updates, origin=self._origin)
        write_atomically(folder / REFERENCE_FILE, content.getvalue())
