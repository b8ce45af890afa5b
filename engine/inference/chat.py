"""Replies from a run's model, through the same engine and within the same budget as its training.

Using this module imports torch, so only the `chat` command and tasks may do so.
"""

import gc
import time
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from trickletune.engine.data.examples import Message
from trickletune.engine.data.store import TokenStore
from trickletune.engine.errors import UserError
from trickletune.engine.generation.options import GREEDY, Sampling
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.answerer import Answerer
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.planning.shapes import ModelShape
from trickletune.engine.runs.examples import examples_to_show
from trickletune.engine.runs.fingerprint import model_folder, require_unchanged
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.result import Result

_TEXT_PROMPT_TOKENS = 24
_PLACEHOLDER = "Qq1"  # a question that is easy to find again in a rendered prompt


class Prompt(NamedTuple):
    ids: list[int]
    base: bool
    """True if the base model should reply, and False if the tuned model should."""
    strength: float = 1.0
    """How strongly the tuned model's adapter applies."""


class _Request(NamedTuple):
    prompt: Prompt
    max_new_tokens: int
    sampling: Sampling


class PartialReplies(NamedTuple):
    texts: list[str]
    """The reply so far to each prompt."""
    seconds_left: float
    """The most time that the rest can take, or 0 while the pace is unknown."""


class RunChat:
    """Generates replies from a run's base model and from its tuned model."""

    def __init__(self, run: Run, tuned_weights: Path | None, **changes: Any) -> None:
        """`tuned_weights` is the folder of an adapter, a checkpoint or a model. `changes` override settings."""
        changes = {"dtype": run.settings_as_given.dtype} | changes  # chosen afresh, since it may be another computer
        self._run, self._tuned_weights, self.settings = run, tuned_weights, replace(run.settings, **changes)
        if not run.data_folder.exists():
            raise UserError(f"{run.folder} has not trained yet. Let its training finish first.")
        self.folder = model_folder(run)
        require_unchanged(run, self.folder)
        target = find_target(self.settings.device)
        with importing_torch(target.device, target.budget(self.settings.memory_gib)):
            self.prompter = Prompter(run, self.folder)
        self._format = self.prompter.format

    def prompts_to_show(self) -> list[tuple[list[int], str]]:
        """Return a few held-out prompts or, if there are none, a few that were taught.

        Each comes as its tokens, and as its question in the way that a person reads it.
        """
        store, encoder = TokenStore(self._run.data_folder), self._format.encoder
        indices, _ = examples_to_show(self._run, store)
        rendered = encoder.decode(self.prompter.ids([{"role": "user", "content": _PLACEHOLDER}]))
        before, _, after = rendered.partition(_PLACEHOLDER)
        prompts = []
        for sample in store.read(indices):
            ids = sample.ids[: _TEXT_PROMPT_TOKENS if sample.is_plain_text else int(sample.loss_mask.argmax())].tolist()
            prompts.append((ids, encoder.decode(ids).removeprefix(before).removesuffix(after)))
        return prompts

    def require_readable(self, prompts: Sequence[list[int]], shape: ModelShape) -> None:
        """Refuse prompts that leave no room for a reply, or that have a token which the model lacks."""
        if (longest := max(map(len, prompts))) >= shape.context:
            raise UserError(f"The prompt has {longest:,} tokens, and the model reads {shape.context:,}. Shorten it.")
        if (last_token := max(map(max, prompts))) >= shape.vocab:
            token = self._format.encoder.decode([last_token])
            raise UserError(f"The prompt has the token {token!r}, for which the model has no embedding. Reword it.")

    def stream(
        self, prompts: Sequence[Prompt], max_new_tokens: int, sampling: Sampling = GREEDY
    ) -> Iterator[PartialReplies]:
        """Reply to any number of prompts, yielding the texts so far after each pass over the weights."""
        shape = load_shape(str(self.folder))
        self.require_readable([prompt.ids for prompt in prompts], shape)
        limits = [min(max_new_tokens, shape.context - len(prompt.ids)) for prompt in prompts]
        requests = list(map(_Request, prompts, limits, sampling.for_each([prompt.ids for prompt in prompts])))
        target, rounds = find_target(self.settings.device), self._rounds(prompts)
        texts = [""] * len(prompts)
        with exclusive_device(target.device):
            for number, (checkpoint, indices) in enumerate(rounds):
                planner = Planner(self.settings, shape, target, checkpoint=checkpoint)
                planner = planner.for_prompts([prompts[index].ids for index in indices], max(limits))
                later_passes, last_pass_at = (len(rounds) - number - 1) * max(limits), None
                for changed, passes_left in self._generate(planner, {index: requests[index] for index in indices}):
                    for index, text in changed.items():
                        texts[index] = text
                    # The first pass reads whole prompts, so it says nothing of the pace.
                    pace = 0.0 if last_pass_at is None else time.monotonic() - last_pass_at
                    last_pass_at = time.monotonic()
                    yield PartialReplies(list(texts), pace * (passes_left + later_passes))

    def _rounds(self, prompts: Sequence[Prompt]) -> list[tuple[Path | None, list[int]]]:
        """Return the weights to open in turn, and the indices of the prompts that each answers.

        An adapter can be left out for some replies of a pass. Trained base weights are another model.
        """
        if not self.settings.training_method.trains_base_weights:
            return [(self._tuned_weights, list(range(len(prompts))))]
        tuned = [index for index, prompt in enumerate(prompts) if not prompt.base]
        base = [index for index, prompt in enumerate(prompts) if prompt.base]
        return [
            (checkpoint, indices) for checkpoint, indices in ((self._tuned_weights, tuned), (None, base)) if indices
        ]

    def _generate(self, planner: Planner, requests: dict[int, _Request]) -> Iterator[tuple[dict[int, str], float]]:
        """Open the planner's model, generate, and then free its memory.

        After each pass, yield the texts that have grown, by their request's key, and how many passes may remain.
        """
        from trickletune.engine.generation.decoding import Reply
        from trickletune.engine.generation.planned import generate_as_planned
        from trickletune.engine.streaming.opening import open_model

        opened = open_model(planner, self.folder, Unobserved())
        device, rows = opened.model.device, opened.model.layout.rows
        keys = {
            Reply(prompt.ids, opened.model.variant(prompt.base, prompt.strength), limit, sampling): key
            for key, (prompt, limit, sampling) in requests.items()
        }
        for advance in generate_as_planned(opened, planner, list(keys), self._format.stop_ids):
            texts = {}
            for reply in advance.replies:
                texts[keys[reply]], has_stopped = self._format.encoder.until_stop(reply.ids)
                reply.stopped |= has_stopped
            tokens_left = [reply.tokens_left for reply in keys]
            yield texts, max(*tokens_left, sum(tokens_left) / rows)
        del opened, keys, advance, reply  # the replies' contexts hold the adapter
        gc.collect()
        device.release_freed()


@dataclass(frozen=True)
class LocalAnswerer:
    """An `Answerer` that generates on this computer, with a run's base model or its tuned model."""

    chat: RunChat
    base: bool

    def answer(
        self, conversations: Sequence[list[Message]], max_new_tokens: int, sampling: Sampling = GREEDY
    ) -> list[str]:
        if not conversations:
            return []
        prompts = [Prompt(self.chat.prompter.ids(messages), self.base) for messages in conversations]
        [finished] = deque(self.chat.stream(prompts, max_new_tokens, sampling), maxlen=1)
        return finished.texts


def open_answerer(run: Run, result: Result | None, **changes: Any) -> Answerer:
    """Return the run's model with that result or, given none, its base model. `changes` override the run's settings."""
    return LocalAnswerer(RunChat(run, result.tuned_weights if result else None, **changes), base=result is None)
