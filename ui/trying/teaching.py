"""Turns a corrected or a preferred reply of the chat into one of the project's corrections."""

from trickletune.engine.data.examples import Message
from trickletune.engine.errors import UserError
from trickletune.engine.inference.turns import ReplySoFar
from trickletune.engine.projects.corrections import keep_example, keep_preference
from trickletune.engine.projects.project import project_of
from trickletune.ui import markup
from trickletune.ui.scoring.correcting import new_label_warning
from trickletune.ui.trying.chat import Chat
from trickletune.ui.trying.transcript import Reply, Turn


def keep_edited(chat: Chat, key: str, text: str) -> None:
    """Keep this text as the right reply, in place of the one with that key. The chat goes on from it."""
    turn, reply = _find(chat, key)
    count = keep_example(project_of(chat.run), _prompt(chat, turn), text)
    reply.so_far = ReplySoFar(text, "finished", reply.so_far.messages_left_out)
    _note_taught(chat, turn, reply, "Kept as an example", count)


def keep_as_better(chat: Chat, key: str) -> None:
    """Keep the reply with that key as better than its rival. The chat goes on from it."""
    turn, reply = _find(chat, key)
    rival = turn.rival_of(reply) or reply
    count = keep_preference(project_of(chat.run), _prompt(chat, turn), reply.text, rival.text)
    _note_taught(chat, turn, reply, "Kept as the better reply", count)


def _find(chat: Chat, key: str) -> tuple[Turn, Reply]:
    for turn in chat.turns:
        for reply in turn.replies:
            if reply.key == key:
                return turn, reply
    raise UserError("That reply is no longer in the chat, so nothing was kept. Ask again.")


def _prompt(chat: Chat, turn: Turn) -> list[Message]:
    """Return the conversation as the tuned model last saw it. Training adds the run's own system prompt by itself."""
    latest, usual = turn.tries[-1], chat.background.system if chat.background else None
    system = (
        [] if latest.options.system in (None, "", usual) else [{"role": "system", "content": latest.options.system}]
    )
    return [*system, *latest.messages[latest.so_far.messages_left_out :]]


def _note_taught(chat: Chat, turn: Turn, reply: Reply, mark: str, count: int) -> None:
    """Mark the reply, and no other of its turn, since a prompt keeps only its latest correction."""
    for other in turn.replies:
        other.mark = ""
    reply.note_taught(mark)
    turn.preferred = reply
    details = [f"The Data tab has your corrections, {count:,} so far. The next run that you start learns them."]
    if warning := new_label_warning(chat.run, reply.text):
        chat.notice = markup.verdict("info", f"{mark}, but {warning}", details)
    else:
        chat.notice = markup.verdict("good", f"{mark}.", details)
