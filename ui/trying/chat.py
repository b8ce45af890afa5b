"""Holds one run's chat, and gets its replies on a thread of the app, so that they go on when the page is reloaded."""

import threading
from contextlib import closing
from dataclasses import dataclass, field, replace

from trickletune.engine.errors import UserError
from trickletune.engine.inference.turns import ChatOptions, Side, TurnProgress
from trickletune.engine.runs.folder import Run
from trickletune.engine.workers.chat_client import ChatClient
from trickletune.ui import markup
from trickletune.ui.trying.background import Background, read_background
from trickletune.ui.trying.transcript import Reply, Turn, conversation

_TRIES_SHOWN = 2


@dataclass(frozen=True)
class Choices:
    """How the user wants to be answered."""

    options: ChatOptions = field(default_factory=ChatOptions)
    both: bool = False
    """Whether the base model replies too."""
    remembers: bool = True
    """Whether the models see the earlier turns."""


@dataclass(eq=False)
class Work:
    """The replies that are being generated for a turn."""

    turn: Turn
    replies: dict[Side, Reply]
    progress: TurnProgress = field(default_factory=lambda: TurnProgress("reading"))


class Chat:
    """The turns, and the model that answers them. Every page that shows the run shares this."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.background: Background | None = None
        self.choices = Choices()
        """Those of the last question, which a reloaded page starts from."""
        self.turns: list[Turn] = []
        self.work: Work | None = None
        self.notes: list[str] = []
        """What had to be repaired in the run's files."""
        self.notice = ""
        """The outcome of the last action, as HTML, if it needs saying."""
        self._unanswered: str | None = None
        self._client = ChatClient(run, self.notes.append)
        self._client_lock = threading.Lock()  # a stopped turn takes a moment to let go of the client
        self._lock = threading.Lock()  # for changing `work` and its turn

    def prepare(self) -> None:
        """Verify the run's files, and start from the choices that suit the run. That may take a while."""
        try:
            self.background = background = read_background(self.run, self.notes.append)
        except (UserError, OSError) as error:
            self.notice = markup.failure(error)
            return
        self.notice = ""
        if not self.turns:
            self.choices = Choices(ChatOptions(system=background.system), remembers=not background.last_question_only)

    def ask(self, question: str, choices: Choices) -> None:
        """Start the replies to a new question. The chat must not be at work."""
        self.turns.append(turn := Turn(question))
        self._start(turn, choices, choices.options)

    def retry(self, choices: Choices) -> None:
        """Answer the last question again. Unless a choice has changed, the new reply is sampled, so that it differs."""
        turn, options = self.turns[-1], choices.options
        is_repeat = choices == self.choices and any(reply.so_far.ending for reply in turn.tries)
        self._start(turn, choices, options.for_retry(1) if is_repeat else options)

    def stop(self) -> None:
        """End the replies where they are."""
        with self._lock:
            self.work = None

    def clear(self) -> None:
        self.stop()
        self.turns, self.notice, self._unanswered = [], "", None

    def take_back_question(self) -> str | None:
        """Return the question that has just failed, once, so that the user can change it."""
        question, self._unanswered = self._unanswered, None
        return question

    def _start(self, turn: Turn, choices: Choices, options: ChatOptions) -> None:
        earlier = self.turns[:-1] if choices.remembers else []
        keeps_base = choices == self.choices and turn.base and turn.base.so_far.ending
        sides: list[Side] = ["base", "tuned"] if choices.both and not keeps_base else ["tuned"]
        replies = {side: Reply(side, conversation(earlier, turn.question, side), options) for side in sides}
        before = replace(turn)
        turn.base, turn.preferred = replies.get("base", turn.base), None
        turn.tries = [*(reply for reply in turn.tries if reply.text), replies["tuned"]][-_TRIES_SHOWN:]
        self.choices, self.notice, self._unanswered = choices, "", None
        self.work = work = Work(turn, replies)
        threading.Thread(
            target=self._generate, args=(work, options, before), name="trickletune-try", daemon=True
        ).start()

    def _generate(self, work: Work, options: ChatOptions, before: Turn) -> None:
        """Copy the turn's progress into its replies, until they end or the work is no longer the chat's."""
        conversations, failure = {side: reply.messages for side, reply in work.replies.items()}, ""
        try:
            with self._client_lock, closing(self._client.ask(conversations, options)) as stream:
                for progress in stream:
                    with self._lock:
                        if self.work is not work:
                            return
                        work.progress = progress
                        for side, so_far in progress.replies.items():
                            work.replies[side].so_far = so_far
        except Exception as error:
            failure = markup.failure(error, fault_details=["The run is safe."])
        with self._lock:
            if self.work is work:
                if failure and not any(reply.text for reply in work.replies.values()):
                    self._undo(before)
                self.notice, self.work = failure or self.notice, None

    def _undo(self, before: Turn) -> None:
        """Put the last turn back as it was before the work that has failed. A new question goes back to the user."""
        self.turns = [*self.turns[:-1], before] if before.replies else self.turns[:-1]
        self._unanswered = None if before.replies else before.question
