"""Holds what has been asked of one checkpoint of one run: the before-and-after comparison, and a chat."""

from pathlib import Path

from trickletune.engine.app_files import read_cache_file
from trickletune.engine.data.examples import Message
from trickletune.engine.data.store import TokenStore
from trickletune.engine.files import write_json
from trickletune.engine.inference.tasks import compare, converse
from trickletune.engine.runs.examples import examples_to_show
from trickletune.engine.runs.fingerprint import require_model
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.repair import check_before_use, restore_examples
from trickletune.engine.runs.result import result_of
from trickletune.engine.tasks import stream_task
from trickletune.ui.trying.generations import Generation, Generations, Turn

_REPLY_TOKENS = 256
_BASE, _TUNED = 1, 2
"""Each model's index in a turn."""


class Trial:
    """One checkpoint's comparison and chat. It belongs to the run, so a page that is reloaded finds it again."""

    def __init__(self, generations: Generations, run: Run, step: int | None) -> None:
        self.run, self._generations, self._step = run, generations, step
        self.comparison: Generation | None = None
        self.is_skipped = False
        """Whether the user skipped the comparison, which then waits until it is asked for."""
        self.are_held_out = True
        """Whether the comparison's questions were kept out of training."""
        self.notes: list[str] = []
        """What had to be repaired before the comparison."""
        self.chat: list[Generation] = []
        self.notice = ""
        """Why the last question was not put to the models or not answered, as HTML."""

    @property
    def pending(self) -> list[Generation]:
        """The generations that are at work or waiting, in their order."""
        return [each for each in (self.comparison, *self.chat) if each and each.is_pending]

    def compare(self) -> None:
        """Start the comparison, unless it is made or being made."""
        self.is_skipped, self.notice = False, ""
        if not (self.comparison and (self.comparison.is_pending or self.comparison.is_complete)):
            self.comparison = Generation(self.run)
            self._generations.start(self.comparison, self._compare)

    def ask(self, question: str) -> None:
        """Have both models reply, after whatever was asked before."""
        self.notice = ""
        self.chat.append(reply := Generation(self.run, [[question, "", ""]]))
        self._generations.start(reply, self._reply)

    def skip(self) -> None:
        """End the first of the pending generations."""
        for generation in self.pending[:1]:
            generation.is_cancelled = True
            self.is_skipped |= generation is self.comparison

    def put_aside(self) -> None:
        """End a comparison that nobody waits for. It starts again when this checkpoint is next opened."""
        if self.comparison and self.comparison.is_pending:
            self.comparison.is_cancelled = True

    def clear_chat(self) -> None:
        for reply in self.chat:
            reply.is_cancelled = True
        self.chat, self.notice = [], ""

    def take_back_question(self) -> str | None:
        """Remove the last question from the chat and return it, if it failed, so that the user can change it."""
        if not (self.chat and self.chat[-1].failure):
            return None
        failed = self.chat.pop()
        self.notice = failed.failure
        return failed.turns[0][0]

    def _verified_weights(self) -> tuple[Path, list[str]]:
        """Return the folder that chat and export would use, and a note on each repair that it needed."""
        notes = check_before_use(self.run, result=self._step is None)
        return result_of(self.run, self._step).tuned_weights, notes

    def _compare(self, comparison: Generation) -> None:
        """Get both models' answers to a few of the run's prompts, from `answers.json` or else by generating them."""
        run = self.run
        require_model(run)
        tuned_weights, notes = self._verified_weights()
        if note := restore_examples(run):  # only these prompts need the tokens
            notes.append(note)
        self.notes += notes
        _, self.are_held_out = examples_to_show(run, TokenStore(run.data_folder))
        path, key = run.folder / "answers.json", f"{tuned_weights.name}/{tuned_weights.stat().st_mtime_ns}"
        if key in (known := _stored_answers(path)):
            comparison.turns = known[key]
            return
        self._generations.wait_for_turn(comparison)
        self._generations.follow(comparison, stream_task(compare, run.folder, tuned_weights))
        write_json(path, _stored_answers(path) | {key: comparison.turns})

    def _reply(self, reply: Generation) -> None:
        """Continue both conversations. Each model sees its own earlier replies, and not the other's."""
        self._generations.wait_for_turn(reply)
        earlier = [each.turns[0] for each in self.chat if each.is_over and not each.failure]
        base, tuned = (_conversation(earlier, side, reply.turns[0][0]) for side in (_BASE, _TUNED))
        tuned_weights, _ = self._verified_weights()
        task = stream_task(converse, self.run.folder, tuned_weights, base, tuned, _REPLY_TOKENS)
        self._generations.follow(reply, task)


def _stored_answers(path: Path) -> dict[str, list[Turn]]:
    """Return a run's finished comparisons, each under a key that changes whenever its weights are written anew."""
    return read_cache_file(path, dict[str, list[Turn]]) or {}


def _conversation(turns: list[Turn], side: int, question: str) -> list[Message]:
    """Return the chat as one model saw it, ending with the new question."""
    exchanges = [(("user", turn[0]), ("assistant", turn[side])) for turn in turns if turn[side]]
    pairs = [*(pair for exchange in exchanges for pair in exchange), ("user", question)]
    return [{"role": role, "content": content} for role, content in pairs]
