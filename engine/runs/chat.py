"""Replies from a run's model, through the same engine and within the same budget as its training.

This imports torch, so only the `chat` command and tasks may call it.
"""

import gc
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from engine.data.examples import Message
from engine.data.order import split
from engine.data.store import TokenStore
from engine.errors import UserError
from engine.hardware.process import prepare_for_torch
from engine.hardware.target import find_target
from engine.planning.catalogue import load_shape
from engine.planning.planner import Planner
from engine.runs.devices import device_to_ourselves
from engine.runs.fingerprint import model_folder
from engine.runs.folder import Run
from engine.runs.prompts import Prompter
from engine.tasks import publish
from engine.training.observer import Unobserved

_HELD_OUT_SHOWN = 3
_HELD_OUT_REPLY_TOKENS = 64
_TEXT_PROMPT_TOKENS = 24


class Talker:
    def __init__(self, run: Run, tuning: Path | None, **changes: Any) -> None:
        """`changes` override the run's settings."""
        self._run, self._tuning, self._settings = run, tuning, replace(run.settings, **changes)
        if not run.data_folder.exists():
            raise UserError(f"{run.folder} has not trained yet. Let its training finish first.")
        prepare_for_torch()
        self._folder = model_folder(run)
        self.prompter = Prompter(run, self._folder)
        self._format = self.prompter.format

    def held_out_prompts(self) -> list[tuple[list[int], str]]:
        """A few that training never saw: each one's tokens, and its question as a person would read it."""
        store, encoder = TokenStore(self._run.data_folder), self._format.encoder
        _, held_out = split(store.groups, self._settings.holdout or 0, self._settings.seed)
        frame = encoder.decode(self.prompter.ids([{"role": "user", "content": "Qq1"}]))
        before, _, after = frame.partition("Qq1")
        prompts = []
        for sample in store.read(held_out[:_HELD_OUT_SHOWN]):
            is_text = bool(sample.learned[2:].all())
            ids = sample.ids[: _TEXT_PROMPT_TOKENS if is_text else int(sample.learned.argmax())].tolist()
            prompts.append((ids, encoder.decode(ids).removeprefix(before).removesuffix(after)))
        return prompts

    def replies(self, prompts: Sequence[tuple[list[int], bool]], most: int) -> Iterator[tuple[list[str], float]]:
        """For prompts and whether each is for the base model: the texts so far, and the most seconds still to go."""
        shape, longest = load_shape(str(self._folder)), max(len(ids) for ids, _ in prompts)
        if longest >= shape.context:
            raise UserError(f"The prompt has {longest:,} tokens, and the model reads {shape.context:,}. Shorten it.")
        from engine.streaming.passes import Runner
        from engine.training.generation import Reply, generate
        from engine.training.setup import open_model

        most, replies = min(most, shape.context - longest), [Reply(ids, base) for ids, base in prompts]
        settings = replace(self._settings, seq_len=max(8, longest), batch=len(prompts), dropout=0)
        # An adapter is left out for some replies of a pass. Other weights are another model, which answers afterwards.
        turns: list[tuple[list[Reply], Path | None]] = [(replies, None)]
        if settings.trains_own_weights:
            sides = ((False, self._tuning), (True, None))
            turns = [(own, saved) for base, saved in sides if (own := [each for each in replies if each.base == base])]
        else:
            settings = replace(settings, from_adapter=str(self._tuning) if self._tuning else None)
        target = find_target(settings.device)
        with device_to_ourselves(target.device):
            for turn, (own, saved) in enumerate(turns):
                planner = Planner(settings, shape, target, np.array([len(r.prompt) for r in own]), reply_tokens=most)
                model, last = open_model(planner, self._folder, Unobserved(), saved).model, time.monotonic()
                for done, _ in enumerate(generate(Runner(model), own, self._format.stop_ids, most), 1):
                    # The first pass reads the whole prompt, so it says nothing of the pace.
                    left = (time.monotonic() - last) * ((len(turns) - turn) * most - done) * (done > 1)
                    last = time.monotonic()
                    yield [self._format.encoder.decode(reply.ids) for reply in replies], left
                device = model.device
                del model
                gc.collect()
                device.give_back()


def reply(run: Run, prompt: str, base: bool, most_tokens: int, **changes: Any) -> str:
    talker = Talker(run, None if base else run.tuning, **changes)
    if run.tuning is None and not base:
        raise UserError(f"{run.folder} has learned nothing yet. Let its training finish first.")
    ids = talker.prompter.ids([{"role": "user", "content": prompt}])
    *_, (texts, _) = talker.replies([(ids, base)], most_tokens)
    return texts[0]


def converse(run: str, tuning: str, base: list[Message], tuned: list[Message], most_tokens: int) -> None:
    """A task: continue the base model's and the tuned model's conversations, publishing as they grow."""
    talker = Talker(Run(Path(run)), Path(tuning))
    for texts, left in talker.replies(
        [(talker.prompter.ids(base), True), (talker.prompter.ids(tuned), False)], most_tokens
    ):
        publish({"texts": texts, "seconds_left": left})


def compare(run: str, tuning: str) -> None:
    """A task: answer a few held-out prompts before and after tuning, publishing as the answers grow."""
    talker = Talker(Run(Path(run)), Path(tuning))
    prompts = talker.held_out_prompts()
    both = [(ids, base) for ids, _ in prompts for base in (True, False)]
    for texts, left in talker.replies(both, _HELD_OUT_REPLY_TOKENS):
        rows = [[question, *texts[2 * index : 2 * index + 2]] for index, (_, question) in enumerate(prompts)]
        publish({"rows": rows, "seconds_left": left})
