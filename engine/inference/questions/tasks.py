"""Asks the writer, as a task. Ending the task is therefore a pause, whatever a server or a pass is in the middle of."""

import time
from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.generation.options import GREEDY, Sampling
from trickletune.engine.hardware.target import find_target
from trickletune.engine.inference.answerer import Answerer
from trickletune.engine.inference.answers import Answer, AnswerLog
from trickletune.engine.inference.progress import Working, holding_device, stage
from trickletune.engine.inference.questions.forecast import WAVE, record_pace, reply_tokens
from trickletune.engine.inference.questions.prompts import LONG, SHORT, Kind
from trickletune.engine.inference.questions.requests import Request, drafts_in
from trickletune.engine.inference.questions.workbook import log_file
from trickletune.engine.inference.questions.writers import Writer
from trickletune.engine.inference.server_answerer import OllamaServerAnswerer, ServerAnswerer
from trickletune.engine.settings import Settings
from trickletune.engine.tasks import Publish
from trickletune.engine.weights.source import open_source

_SECOND_TRY = Sampling(temperature=0.7, draws_like_transformers=False)
_FEWEST_TO_GIVE_UP_ON = 8


def ask_server(publish: Publish[Working], writer: Writer, requests: list[Request]) -> None:
    assert writer.server
    answerer = (OllamaServerAnswerer if writer.is_in_ollama else ServerAnswerer)(writer.server, writer.model)
    _Asking(publish, writer, requests).ask_all(lambda kind: replace(answerer, schema=kind.schema))


def ask_model(
    publish: Publish[Working],
    writer: Writer,
    requests: list[Request],
    settings: Settings,
    path: Path,
    in_background: bool,
) -> None:
    """Have our own engine write, with the model at this path."""
    from trickletune.engine.inference.chat import LocalAnswerer, ModelChat, importing_torch_for
    from trickletune.engine.inference.prompts import Prompter

    chat: ModelChat | None = None
    device = find_target(settings.device).device
    with holding_device(device, publish, in_background, lambda: chat.device_bytes if chat else 0):
        with importing_torch_for(settings):
            prompter = Prompter.of_tokenizer(open_source(path).small_files, settings.model)
        asking, chat = _Asking(publish, writer, requests), ModelChat(settings, path, prompter)
        answerer = LocalAnswerer(chat, base=True, on_share=asking.on_share)
        asking.ask_all(lambda kind: answerer)


class _Asking:
    """Puts the requests to an answerer in waves, and logs each usable reply as it ends."""

    def __init__(self, publish: Publish[Working], writer: Writer, requests: list[Request]) -> None:
        self._writer, self._requests, self._show = writer, requests, stage(publish, "Writing questions")
        log_file(writer).parent.mkdir(parents=True, exist_ok=True)
        self._log, self._total = AnswerLog(log_file(writer)), reply_tokens(requests)
        self._done = self._shown = 0.0
        """The work that has ended, and the most that has been shown, in `reply_tokens`."""
        self._before_the_batch, self._batch = 0.0, list[Request]()

    def ask_all(self, answerer_for: Callable[[Kind], Answerer]) -> None:
        started = time.monotonic()
        self._show(0)
        for first in range(0, len(self._requests), WAVE):
            wave = self._requests[first : first + WAVE]
            for sampling in (GREEDY, _SECOND_TRY):
                for kind in (SHORT, LONG):
                    if batch := [each for each in self._lacking(wave) if each.kind is kind]:
                        self._ask(answerer_for(kind), batch, sampling)
            is_telling = len(wave) >= (
                WAVE if self._log.answers else _FEWEST_TO_GIVE_UP_ON
            )  # leftovers are the hardest
            if is_telling and self._lacking(wave) == wave:
                raise UserError(
                    f"{self._writer.name} gave no usable reply to {len(wave)} requests in a row: none held a question "
                    "in JSON. Choose a larger model that is made for chat."
                )
            record_pace(self._writer, self._requests[: first + WAVE], time.monotonic() - started)

    def _lacking(self, requests: Sequence[Request]) -> list[Request]:
        return [request for request in requests if request.id not in self._log.answers]

    def _ask(self, answerer: Answerer, batch: list[Request], sampling: Sampling) -> None:
        def on_reply(index: int, reply: str) -> None:
            if drafts_in(reply):
                self._log.add({batch[index].id: Answer(reply)})
                self._done += batch[index].kind.typical_tokens
                self._advance_to(self._done)

        self._before_the_batch, self._batch = self._done, batch
        conversations = [request.conversation(self._writer.is_small) for request in batch]
        answerer.answer(conversations, batch[0].kind.most_tokens, sampling, on_reply)

    def on_share(self, share: float) -> None:
        """Take in how far a batch's replies have grown towards their limit, which they seldom reach."""
        kind = self._batch[0].kind
        self._advance_to(self._before_the_batch + min(share * kind.most_tokens, kind.typical_tokens) * len(self._batch))

    def _advance_to(self, work: float) -> None:
        self._shown = max(self._shown, work)
        self._show(self._shown / self._total)
