"""How a run is going, in words."""

from engine.files import size_text
from ui import markup
from ui.follower import RunView

_RECENT_STEPS = 20


def run_status(view: RunView) -> str:
    if view.ending:
        return _ending(view, view.ending["kind"])
    if view.stopping:
        return markup.verdict("info", "Saving what it has learned so far...") + markup.progress_bar(0, 0)
    if view.phase == "train":
        return _training(view)
    amount = ""
    if view.phase in ("download", "fingerprint", "convert") and view.total:
        amount = f" {size_text(view.done)} of {size_text(view.total)}"
    return markup.verdict("info", f"{view.message}...{amount}") + markup.progress_bar(view.done, view.total)


def _training(view: RunView) -> str:
    done, total = len(view.steps), view.planned_steps
    if not done:
        return markup.verdict("info", f"Training: working on the first of {total:,} updates.") + markup.progress_bar(
            0, 0
        )
    recent = view.steps[-_RECENT_STEPS:]
    seconds = sum(step["seconds"] for step in recent)
    left = markup.duration(seconds / len(recent) * (total - done))
    speed = sum(step["tokens"] for step in recent) / seconds
    details = f"{speed:,.0f} tokens a second, using up to {recent[-1]['peak_gib']:.2f} GiB. You can close this page."
    headline = f"Training: update {done:,} of {total:,}. About {left} left."
    return markup.verdict("info", headline, [details]) + markup.progress_bar(done, total)


def _ending(view: RunView, kind: str) -> str:
    assert view.ending
    adapter = view.run.adapter
    saved = f"The adapter, which holds what the model learned, is in {adapter}"
    if kind == "failed":
        safe = "Your data and the model are unchanged. Click Start to try again."
        if view.steps:
            safe = "Its checkpoints are safe. Click Resume to carry on from the last one."
        return markup.verdict("bad", view.ending["message"], [safe])
    if kind == "paused":
        freed = "Its memory is free again, and you can turn the computer off. Click Resume to carry on."
        return markup.verdict("info", f"Paused after {len(view.steps):,} updates.", [freed])
    if kind == "stopped":
        if adapter is None:
            return markup.verdict("info", "Stopped before the first update, so there is no adapter.")
        return markup.verdict("good", f"Stopped after {len(view.steps):,} of {view.planned_steps:,} updates.", [saved])
    losses = [event["loss"] for event in view.evals if event["loss"] is not None]
    if len(losses) < 2:
        return markup.verdict("good", "Finished.", [saved])
    change = f"from {losses[0]:.2f} to {losses[-1]:.2f}"
    if losses[-1] < losses[0]:
        return markup.verdict("good", f"Finished. On examples it never saw, the loss fell {change}.", [saved])
    advice = "It may have memorised your examples. Try more of them, or fewer epochs."
    return markup.verdict("info", f"Finished, but on examples it never saw, the loss went {change}.", [advice, saved])
