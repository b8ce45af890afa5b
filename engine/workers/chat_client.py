"""Talks to the chat server from a process without torch, and starts the server again whenever it has left."""

import itertools
import logging
from collections.abc import Callable, Generator
from dataclasses import replace
from pathlib import Path
from typing import Any

from trickletune.engine.data.examples import Message
from trickletune.engine.errors import UserError
from trickletune.engine.inference.turns import ChatOptions, Side, TurnProgress, TurnRequest
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_before_use
from trickletune.engine.runs.result import result_of
from trickletune.engine.runs.strength import checked_strength
from trickletune.engine.tasks import Server, TaskKilled
from trickletune.engine.workers.chat_server import Order, Report, serve_chat

IDLE_S = 600
"""How long a model stays loaded after its last reply."""

OnNote = Callable[[str], None]
_log = logging.getLogger("trickletune")


def verified_weights(run: Run, options: ChatOptions, base_only: bool, on_note: OnNote = _log.warning) -> Path | None:
    """Check the options and the run's files, and return the tuned weights that are meant. Each repair gets a note."""
    checked_strength(run, options.strength)
    for note in check_before_use(run, result=not base_only and options.step is None):
        on_note(note)
    return None if base_only else result_of(run, options.step).tuned_weights


class ChatClient:
    """Gets replies from a run's model, which stays loaded between them. It takes one turn at a time."""

    def __init__(self, run: Run, on_note: OnNote = _log.warning, idle_s: float = IDLE_S, **changes: Any) -> None:
        """`changes` override the run's settings."""
        replace(run.settings, **changes)  # refuses a bad one now
        self._run, self._on_note, self._idle_s, self._changes = run, on_note, idle_s, changes
        self._server: Server[Order, Report] | None = None
        self._numbers = itertools.count()
        self._weights: dict[tuple[int | None, bool], Path | None] = {}
        """The folders that have been verified for this server. Training, which could change them, would end it."""

    @property
    def is_loaded(self) -> bool:
        return self._server is not None and self._server.is_running

    def ask(
        self, conversations: dict[Side, list[Message]], options: ChatOptions
    ) -> Generator[TurnProgress, None, None]:
        """Yield a turn's progress after each token, and at least twice a second. Closing this stops the replies."""
        has_left = True
        while has_left:
            if not self.is_loaded:
                self.close()
            request = TurnRequest(conversations, options, self._tuned_weights(options, "tuned" not in conversations))
            has_left = yield from self._follow(request)

    def close(self) -> None:
        """End the server, which frees its memory. A later turn starts another."""
        if self._server:
            self._server.close()
        self._server, self._weights = None, {}

    def _tuned_weights(self, options: ChatOptions, base_only: bool) -> Path | None:
        """Verify a checkpoint only when it is first used, since reading it takes longer than a turn's first token."""
        if (key := (options.step, base_only)) in self._weights:
            checked_strength(self._run, options.strength)
        else:
            self._weights[key] = verified_weights(self._run, options, base_only, self._on_note)
        return self._weights[key]

    def _follow(self, request: TurnRequest) -> Generator[TurnProgress, None, bool]:
        """Send a request and yield its progress. Return True if the server left before it had replied anything."""
        progress, number = TurnProgress("reading" if self._server else "opening"), next(self._numbers)
        self._server = server = self._server or Server(serve_chat, self._run.folder, self._changes, self._idle_s)
        server.send(Order(number, request))
        try:
            while progress.phase != "done":
                yield progress
                report = self._receive(server)
                if report is None or report.number not in (number, None):
                    continue
                if report.refusal:
                    raise UserError(report.refusal)
                if report.is_leaving:
                    self.close()
                    if progress.replies:
                        raise UserError(
                            "The reply was cut short, because other work needs the memory. Ask again later."
                        )
                    return True
                progress = report.progress or progress
        finally:
            if progress.phase != "done" and self._server is server:
                server.send(Order(next(self._numbers), None))
        yield progress
        return False

    def _receive(self, server: Server[Order, Report]) -> Report | None:
        try:
            return server.receive()
        except Exception as error:
            self.close()
            if isinstance(error, TaskKilled):
                raise UserError(
                    "The model ended unexpectedly, perhaps for lack of memory. Close other programs, and ask again."
                ) from error
            raise
