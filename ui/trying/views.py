"""Writes the Try tab's verdicts, and draws the chat for assets/chat.js."""

from contextlib import suppress

from trickletune.engine.errors import UserError
from trickletune.engine.inference.turns import forgetting_note
from trickletune.engine.projects.labels import label_of
from trickletune.engine.projects.project import project_of
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.strength import AS_TRAINED
from trickletune.engine.units import duration_text
from trickletune.ui import markup
from trickletune.ui.trying.background import Background
from trickletune.ui.trying.chat import Chat, Work
from trickletune.ui.trying.markdown import safe_html
from trickletune.ui.trying.transcript import Reply, Turn

NOTHING_TO_TRY = markup.verdict(
    "info", "There is nothing to try yet.", ["Train a model first, or open a run that has saved what it learned."]
)
_DOING = {
    "waiting": "Waiting for other work to free the memory...",
    "opening": "Opening the model...",
    "reading": "Reading your message...",
}
_ALONE = "It answers each message alone, without the earlier ones. You can change that under Chat options."
_WORTH_A_FORECAST_S = 60


def training_verdict(run: Run) -> str:
    details = ["You can ask here as soon as it has ended, or once you pause it on that project's Train tab."]
    return markup.verdict("info", f"Training is using the memory: {_in_words(run)}.", details)


def chat_verdict(chat: Chat, work: Work | None) -> str:
    """Say what the chat is doing, or what has come of the last action."""
    if work is None:
        details = chat.notes if chat.choices.remembers else [*chat.notes, _ALONE]
        return chat.notice or markup.verdict("info", "Chat with your tuned model.", details)
    left = work.progress.seconds_left
    replying = f"Replying. At most {duration_text(left)} more." if left > _WORTH_A_FORECAST_S else "Replying..."
    return chat.notice or markup.verdict("info", _DOING.get(work.progress.phase, replying))


def chat_parts(chat: Chat, work: Work | None) -> list[str]:
    """Return the HTML of each turn or, before the first, of the suggestions. The page redraws those that change."""
    if not chat.turns:
        return [_suggestions(chat.background)] if chat.background else []
    return [_turn(turn, work if work and work.turn is turn else None) for turn in chat.turns]


def _in_words(run: Run) -> str:
    """Name a run and its project."""
    name = label_of(run).name
    with suppress(UserError, OSError):  # its project is being deleted
        return f"{name} of the project {project_of(run).name}"
    return name


def _suggestions(background: Background) -> str:
    if background.continues_text:
        return markup.hint("This model has learned from plain text. Type the start of a text, and see how it goes on.")
    if not background.suggestions:
        return ""
    which = "it never saw in training" if background.are_held_out else "it was taught"
    buttons = [markup.Button(prompt, "suggest", str(index)) for index, prompt in enumerate(background.suggestions)]
    return markup.hint(f"Type a message below, or click one that {which}:") + markup.offer("", buttons)


def _turn(turn: Turn, work: Work | None) -> str:
    left_out = max(reply.so_far.messages_left_out for reply in turn.replies)
    replies = "".join(_reply(turn, reply, work) for reply in turn.replies)
    return (
        f'<div class="bubble user asked">{markup.text(turn.question)}</div>'
        f'{markup.hint(forgetting_note(left_out) if left_out else "")}<div class="replies">{replies}</div>'
    )


def _reply(turn: Turn, reply: Reply, work: Work | None) -> str:
    is_growing = bool(work and reply in work.replies.values() and not reply.so_far.ending)
    body = safe_html(reply.text) or (markup.progress_bar(0, 0) if is_growing else markup.hint("No text."))
    buttons = [markup.Button("Edit", "edit", reply.key)]
    if reply.so_far.ending == "finished" and reply.text.strip() and turn.rival_of(reply) and not reply.mark:
        buttons.append(markup.Button("This is better", "prefer", reply.key))
    return (
        f'<div class="bubble reply {"base" if reply.side == "base" else "learned"}" '
        f'data-reply="{reply.key}" data-text="{markup.text(reply.text)}" aria-busy="{str(is_growing).lower()}">'
        f"<small>{markup.text(_caption(turn, reply))}</small>"
        f'<div class="markdown">{body}</div>{"" if work else markup.offer(_remark(reply), buttons)}</div>'
    )


def _caption(turn: Turn, reply: Reply) -> str:
    """Say whose reply it is, and name whatever it was not generated with as trained."""
    options, is_tuned = reply.options, reply.side == "tuned"
    parts = ["Tuned model" if is_tuned else "Original model"]
    if is_tuned and reply is not turn.tries[-1]:
        parts.append("earlier try")
    if is_tuned and options.step:
        parts.append(f"update {options.step:,}")
    if is_tuned and options.strength != AS_TRAINED:
        parts.append(f"strength {options.strength:g}")
    if not options.sampling.is_greedy:
        parts.append(f"temperature {options.sampling.temperature:g}")
    return ", ".join(parts)


def _remark(reply: Reply) -> str:
    if reply.mark:
        return f"\u2713 {reply.mark}"
    return {"finished": "", "at its limit": "It reached the longest reply.", None: "Stopped."}[reply.so_far.ending]
