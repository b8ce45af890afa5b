"""Keeps a model open with its KV cache, so that each call computes only the tokens that no earlier one has."""

from collections.abc import Collection, Iterator, Sequence
from pathlib import Path

from trickletune.engine.generation.decoding import Advance, KeptCache, Reply, generate
from trickletune.engine.generation.kv_cache import KeyValueCache
from trickletune.engine.generation.planned import pack_as_planned
from trickletune.engine.generation.rows import Rows
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.planner import Planner
from trickletune.engine.streaming.backbone import Backbone
from trickletune.engine.streaming.opening import open_model
from trickletune.engine.streaming.passes import OnBlock


class LoadedModel:
    """An open model and a cache of the size that its plan allows for. Its weights are packed from the start."""

    def __init__(self, planner: Planner, folder: Path) -> None:
        self._opened = open_model(planner, folder, Unobserved())
        self.model, work = self._opened.model, planner.fitter().work
        self.tuned_weights = planner.checkpoint
        self.sequences, self.capacity = work.examples, work.longest_sequence
        """How many sequences it was planned for, and the most tokens in each. They may have to share a row."""
        rows = work.rows(self.model.layout)
        self._kept = KeptCache(KeyValueCache(self.model, rows, self.capacity), Rows(self.model, rows))
        pack_as_planned(self._opened)

    def load_adapter(self, folder: Path) -> None:
        """Replace the adapter's weights with those of another checkpoint of the same run."""
        assert self.model.adapter
        self._kept.rows.forget_tuned()
        self.tuned_weights = None  # in case only some of them can be read
        self.model.adapter.load(folder)
        self.tuned_weights = folder

    def generate(self, replies: Sequence[Reply], stop_ids: Collection[int], on_block: OnBlock) -> Iterator[Advance]:
        """Do as `decoding.generate` does. `on_block` may raise to break a pass off, which spoils no later call."""
        self._opened.autotuner.guard_heap()
        try:
            yield from generate(Backbone(self.model, on_block=on_block), replies, stop_ids, self._kept)
        finally:
            self.model.device.reuse_freed(None)
