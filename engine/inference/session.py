"""Answers the turns of a chat from a model that stays loaded, so that a turn computes only its new tokens.

Each turn brings its whole conversation, and the KV cache is matched against that conversation's tokens. So nothing has
to be told of Retry, an edited reply or another system prompt: whatever differs is computed again.

Using this module imports torch, so only the chat server's process may do so.
"""

import gc
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

from trickletune.engine.data.encoder import Encoder
from trickletune.engine.errors import UserError
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.chat import RunChat
from trickletune.engine.inference.history import History, Recent
from trickletune.engine.inference.turns import ReplySoFar, Side, TurnProgress, TurnRequest
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.conversation import conversation_capacity, for_conversations
from trickletune.engine.planning.planner import Planner
from trickletune.engine.runs.folder import Run

if TYPE_CHECKING:
    from trickletune.engine.generation.decoding import Reply
    from trickletune.engine.generation.loaded import LoadedModel

_LEAST_SHARE_FOR_A_REPLY = 4  # the history gives way before a reply's room falls below a quarter of the capacity


class Session:
    """Holds one of a run's models and its cache. The caller has the device for as long as this lives."""

    def __init__(self, run: Run, **changes: Any) -> None:
        """`changes` override the run's settings."""
        self._chat = chat = RunChat(run, None, **changes)
        # The free memory is read once, before any of it is taken.
        self._planner = Planner(chat.settings, load_shape(str(chat.folder)), find_target(chat.settings.device))
        self._loaded: LoadedModel | None = None
        self._histories: defaultdict[Side, History] = defaultdict(History)

    @property
    def device_bytes(self) -> int:
        """The most memory that it has used, in the measure that the budget bounds."""
        return self._loaded.model.device.peak_bytes() if self._loaded else 0

    def answer(self, request: TurnRequest, between_blocks: Callable[[], None] = lambda: None) -> Iterator[TurnProgress]:
        """Yield the turn's progress after each pass over the weights. `between_blocks` may raise to end the turn."""
        progress = TurnProgress("opening")
        for weights, sides in self._rounds(request):
            prompts, capacity = self._prompts(request, weights, sides)
            if not self._serves(weights, len(sides), capacity):
                yield replace(progress, phase="opening", seconds_left=0)
                self._open(weights, len(sides), capacity)
            yield (progress := replace(progress, phase="reading", seconds_left=0))
            for progress in self._reply(request, weights, prompts, progress, between_blocks):  # noqa: B020
                yield progress
        yield replace(progress, phase="done", seconds_left=0)

    def _rounds(self, request: TurnRequest) -> list[tuple[Path | None, list[Side]]]:
        """Return the weights to use in turn, and who replies with each.

        An adapter can be left out of a pass. Trained base weights are another model, and the open one goes first.
        """
        sides = sorted(request.conversations)
        if not self._chat.settings.training_method.trains_base_weights:
            return [(request.tuned_weights, sides)]
        rounds = [(request.tuned_weights if side == "tuned" else None, [side]) for side in reversed(sides)]
        return sorted(rounds, key=lambda each: not (self._loaded and self._loaded.tuned_weights == each[0]))

    def _prompts(self, request: TurnRequest, weights: Path | None, sides: list[Side]) -> tuple[dict[Side, Recent], int]:
        """Return as much of each conversation as there is room for, and the capacity of a row that holds them."""
        options, shape = request.options, self._planner.shape
        encode = partial(self._chat.prompter.ids, system=options.system)
        conversations = {side: request.conversations[side] for side in sides}
        # A message that cannot be answered is refused before anything is forgotten or reopened for it.
        alone = [encode(messages[-1:]) for messages in conversations.values()]
        self._chat.require_readable(alone, shape)
        prompts = {side: self._histories[side].since_the_cut(each, encode) for side, each in conversations.items()}
        needed = min(max(len(prompt.ids) for prompt in prompts.values()) + options.max_new_tokens, shape.context)
        if self._loaded and self._serves(weights, len(sides), needed):
            capacity = self._loaded.capacity
        else:
            planner = replace(self._planner, checkpoint=weights)
            capacity = conversation_capacity(planner, len(sides), needed)
            for_conversations(planner, len(sides), capacity).require_fit()
        if (longest := max(map(len, alone))) >= capacity:
            raise UserError(
                f"The prompt has {longest:,} tokens, and the memory has room for {capacity:,}. Shorten it, or allow "
                "more memory."
            )
        for side, prompt in prompts.items():
            if len(prompt.ids) + min(options.max_new_tokens, capacity // _LEAST_SHARE_FOR_A_REPLY) > capacity:
                prompts[side] = self._histories[side].cut(conversations[side], encode, capacity // 2)
        self._chat.require_readable([prompt.ids for prompt in prompts.values()], shape)
        return prompts, capacity

    def _serves(self, weights: Path | None, sequences: int, capacity: int) -> bool:
        """Return whether the open model can do that work, if need be with another checkpoint's adapter."""
        loaded = self._loaded
        if loaded is None or loaded.sequences < sequences or loaded.capacity < capacity:
            return False
        return loaded.model.adapter is not None or loaded.tuned_weights == weights

    def _open(self, weights: Path | None, sequences: int, capacity: int) -> None:
        from trickletune.engine.generation.loaded import LoadedModel

        if self._loaded:
            device, self._loaded = self._loaded.model.device, None
            gc.collect()
            device.release_freed()
        planner = for_conversations(replace(self._planner, checkpoint=weights), sequences, capacity)
        self._loaded = LoadedModel(planner, self._chat.folder)

    def _reply(
        self,
        request: TurnRequest,
        weights: Path | None,
        prompts: dict[Side, Recent],
        progress: TurnProgress,
        between_blocks: Callable[[], None],
    ) -> Iterator[TurnProgress]:
        """Generate with the open model, and yield `progress` with what each pass has added."""
        from trickletune.engine.generation.decoding import Reply

        loaded, options, chat_format = self._loaded, request.options, self._chat.prompter.format
        assert loaded
        if weights and weights != loaded.tuned_weights:
            loaded.load_adapter(weights)
        sides: dict[Reply, Side] = {}
        for side, (ids, _) in prompts.items():
            limit, [sampling] = (
                min(options.max_new_tokens, loaded.capacity - len(ids)),
                options.sampling.for_each([ids]),
            )
            sides[Reply(ids, loaded.model.variant(side == "base", options.strength), limit, sampling)] = side
        last_pass_at = None  # the first pass reads the prompts, so it says nothing of the pace
        for advance in loaded.generate(list(sides), chat_format.stop_ids, lambda *_: between_blocks()):
            grown = {
                sides[reply]: _so_far(reply, chat_format.encoder, prompts[sides[reply]].messages_left_out)
                for reply in advance.replies
            }
            pace, last_pass_at = time.monotonic() - last_pass_at if last_pass_at else 0, time.monotonic()
            passes_left = sum(reply.tokens_left for reply in sides) / len(advance.replies)
            computed = progress.computed_tokens + advance.tokens
            yield (progress := TurnProgress("replying", progress.replies | grown, computed, pace * passes_left))


def _so_far(reply: "Reply", encoder: Encoder, messages_left_out: int) -> ReplySoFar:
    """Return a reply's text, and stop the reply if that holds a stop text."""
    text, has_stop_text = encoder.until_stop(reply.ids)
    reply.stopped |= has_stop_text
    if reply.tokens_left:
        return ReplySoFar(settled_text(text, encoder.stop_texts), None, messages_left_out)
    return ReplySoFar(text, "finished" if reply.stopped else "at its limit", messages_left_out)


def settled_text(text: str, stop_texts: list[str]) -> str:
    """Return a text without an end that later tokens may change: part of a character, or the start of a stop text."""
    text = text.rstrip("\ufffd")
    begun = (count for stop in stop_texts for count in range(1, len(stop)) if text.endswith(stop[:count]))
    return text[: len(text) - max(begun, default=0)]
