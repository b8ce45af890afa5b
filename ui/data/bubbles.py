"""Draws examples as chat bubbles, and highlights the parts that the loss covers."""

from trickletune.engine.data.adapting import tools_as_text
from trickletune.engine.data.examples import Example, Message
from trickletune.engine.data.feedback import prompt_and_reply
from trickletune.engine.events import RepliesCompared
from trickletune.engine.objective_traits import Reads
from trickletune.ui import markup

_MAX_CHARACTERS = 700
_MAX_TURNS = 10


def example_html(example: Example, row: int, reads: Reads = "examples") -> str:
    """Draw one example: a conversation as a bubble for each turn, or plain text as a single bubble."""
    if "text" in example:
        bubbles = _bubble("text", example["text"], supervised=True)
    else:
        names = [str(tool["function"].get("name")) for tool in example.get("tools", [])]
        bubbles = _bubble("tools", ", ".join(names), supervised=False) if names else ""
        bubbles += _turns(example["messages"]) if reads == "examples" else _with_feedback(example, reads)
    return f'<div class="example"><small>Row {row}</small>{bubbles}</div>'


def _turns(turns: list[Message]) -> str:
    bubbles = []
    for index, (turn, as_text) in enumerate(zip(turns, tools_as_text(turns[:_MAX_TURNS], None), strict=False)):
        supervised = turn["role"] == "assistant" and index > 0 and turn.get("weight") != 0
        if reasoning := turn.get("reasoning_content"):
            bubbles.append(_bubble("reasoning", reasoning, supervised))
        bubbles.append(_bubble(turn["role"], as_text["content"], supervised))
    if len(turns) > _MAX_TURNS:
        bubbles.append(f"<small>and {len(turns) - _MAX_TURNS} more turns</small>")
    return "".join(bubbles)


def _with_feedback(example: Example, reads: Reads) -> str:
    """Draw a prompt, and below it a pair side by side, a reply with its verdict, or what is expected."""
    prompt, reply = prompt_and_reply(example["messages"])
    if "rejected" in example:
        judged = side_by_side(("better", _text_of(reply)), ("worse", _text_of(example["rejected"])))
    elif reads == "verdicts":
        judged = (
            _labelled("learned", "good", _text_of(reply))
            if example["label"]
            else _labelled("avoided", "bad", _text_of(reply))
        )
    else:
        judged = _labelled("", "the right answer, if a reward asks for it", _text_of(reply)) if reply else ""
    return _turns(prompt) + judged


def _text_of(turns: list[Message]) -> str:
    texts = (text for turn in tools_as_text(turns, None) for text in (turn.get("reasoning_content"), turn["content"]))
    return "\n\n".join(filter(None, texts))


def side_by_side(better: tuple[str, str], worse: tuple[str, str]) -> str:
    """Draw two replies, each given as its label and its text."""
    return f'<div class="pair">{_labelled("learned", *better)}{_labelled("avoided", *worse)}</div>'


def compared_html(compared: RepliesCompared | None) -> str:
    """Draw the best and the worst of the replies that a run on rewards last wrote to one prompt."""
    if compared is None:
        return ""
    best = f"best reply: earns {compared.best_reward:.2f}", compared.best
    worst = f"worst reply: earns {compared.worst_reward:.2f}", compared.worst
    bubbles = _bubble("user", compared.prompt, supervised=False) + side_by_side(best, worst)
    return f'<div class="example"><small>What it tried in update {compared.step:,}</small>{bubbles}</div>'


def template_prompt_html(prompt: str) -> str:
    """Draw the system prompt that the model's chat template adds by itself, if there is one."""
    about = "The model adds this to each conversation that has no system prompt. To replace it, set one under Advanced."
    return f'<div class="example">{markup.hint(about)}{_bubble("system", prompt, False)}</div>' if prompt else ""


def _bubble(role: str, content: str, supervised: bool) -> str:
    """Draw one turn, shortened if it is long. `supervised` says whether the loss covers it."""
    kind = "learned" if supervised else "user" if role == "user" else ""
    kind += " reasoning" if role == "reasoning" else ""
    return _labelled(kind, f"{role}{' (learned)' if supervised else ''}", content)


def _labelled(kind: str, label: str, content: str) -> str:
    hidden = len(content) - _MAX_CHARACTERS
    more = f"<small>and {hidden:,} more characters</small>" if hidden > 0 else ""
    body = markup.text(content[:_MAX_CHARACTERS])
    return f'<div class="bubble {kind}"><small>{markup.text(label)}</small>{body}{more}</div>'
