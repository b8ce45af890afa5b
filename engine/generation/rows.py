"""Decides which row of the KV cache each sequence gets, and which of its tokens need computing.

A new sequence takes the longest prefix that any row holds already, or will hold after this pass. That covers a system
prompt, several samples of one prompt, and what a finished reply has left behind, such as a chat's earlier turns.
"""

from dataclasses import dataclass, field

from trickletune.engine.data.packing import common_prefix_length
from trickletune.engine.generation.forward import Variant, variant_of
from trickletune.engine.generation.kv_cache import Feed
from trickletune.engine.streaming.context import ForwardContext
from trickletune.engine.streaming.model import StreamedModel

_MIN_SHARED_PREFIX = 8  # tokens; a shorter prefix is not worth copying


@dataclass
class _Row:
    ids: list[int] = field(default_factory=list)
    """The tokens that it will hold after the coming pass. They stay when the row is released."""
    variant: Variant | None = None
    is_free: bool = True


class Rows:
    """Collects the feeds of a pass. Call `extend` for the rows that go on, then `admit`, and then `take_feeds`."""

    def __init__(self, model: StreamedModel, count: int) -> None:
        self._model, self._rows = model, [_Row() for _ in range(count)]
        self._steps: list[Feed] = []
        self._prompts: dict[int, Feed] = {}  # by row, in the order of admission

    def can_extend(self, row: int) -> bool:
        """Return False if one more token would switch LongRoPE's frequencies, which makes the row's keys stale."""
        length = len(self._rows[row].ids)
        return self._model.uses_long_rope(length + 1) == self._model.uses_long_rope(length)

    def extend(self, row: int, token: int, context: ForwardContext) -> None:
        ids = self._rows[row].ids
        self._steps.append(Feed(row=row, start=len(ids), ids=[token], length=len(ids) + 1, context=context))
        ids.append(token)

    def release(self, row: int) -> None:
        self._rows[row].is_free = True

    def release_all(self) -> None:
        for row in self._rows:
            row.is_free = True

    def abandon(self, feeds: list[Feed]) -> None:
        """Forget the tokens of a pass that was broken off, and so reached only some of the blocks."""
        for feed in feeds:
            is_spoiled = self._model.is_recurrent or feed.copied_from is not None
            del self._rows[feed.row].ids[0 if is_spoiled else feed.start :]

    def forget_tuned(self) -> None:
        """Forget what was computed with an adapter, because its weights have changed."""
        for row in self._rows:
            if row.variant and row.variant.context.adapter:
                row.ids.clear()

    def admit(self, ids: list[int], context: ForwardContext) -> int | None:
        """Give a sequence a row and return it, or return None if no row is free or the pass is full."""
        free = next((number for number, row in enumerate(self._rows) if row.is_free), None)
        if free is None:
            return None
        variant = variant_of(self._model, context, len(ids))
        source, shared = self._longest_prefix(ids, variant)
        tokens = len(ids) - shared + sum(len(feed.ids) for feed in self._prompts.values())
        if self._prompts and tokens > self._model.layout.pass_tokens:
            return None
        if source is not None and self._rows[source].is_free:  # so no row is copied from while it is overwritten
            free, source = source, None
        self._rows[free] = _Row(list(ids), variant, is_free=False)
        self._prompts[free] = Feed(
            row=free, start=shared, ids=ids[shared:], length=len(ids), context=context, copied_from=source
        )
        return free

    def take_feeds(self) -> list[Feed]:
        """Return the pass's feeds, in an order in which every prefix is computed before it is copied."""
        prompts = list(self._prompts.values())
        if self._model.is_recurrent:
            prompts = [piece for feed in prompts for piece in self._cut_where_copied(feed)]
            prompts.sort(key=lambda feed: (feed.start, feed.copied_from is None))
        feeds = sorted(self._steps, key=lambda feed: feed.row) + prompts
        self._steps, self._prompts = [], {}
        return feeds

    def _longest_prefix(self, ids: list[int], variant: Variant) -> tuple[int | None, int]:
        """Return the row with the most of these tokens, and how many. The last is always computed, for its logits."""
        earlier = [number for number in range(len(self._rows)) if number not in self._prompts]
        earlier.sort(key=lambda number: not self._rows[number].is_free)  # taking over a free row saves the copy
        source, longest, wanted = None, _MIN_SHARED_PREFIX - 1, ids[:-1]
        for number in [*earlier, *self._prompts] if self._model.layout.share_prefixes else ():
            row = self._rows[number]
            # Only a row that also has the next token can beat the longest so far, and lists compare quickly.
            if row.variant == variant and len(wanted) > longest and row.ids[: longest + 1] == wanted[: longest + 1]:
                shared = common_prefix_length(row.ids, wanted)
                if self._can_copy(number, shared):
                    source, longest = number, shared
        return source, 0 if source is None else longest

    def _can_copy(self, row: int, shared: int) -> bool:
        """Linear attention keeps only its latest state, so a prefix is of use only where the state is at its end.

        That is where this pass goes by it, or where the sequence of a free row has ended.
        """
        if not self._model.is_recurrent:
            return True
        if row in self._prompts:
            return shared > self._prompts[row].start
        return self._rows[row].is_free and shared == len(self._rows[row].ids)

    def _cut_where_copied(self, feed: Feed) -> list[Feed]:
        pieces = [feed]
        for position in sorted({other.start for other in self._prompts.values() if other.copied_from == feed.row}):
            if position < feed.end:
                pieces += pieces.pop().split(position)
        return pieces
