"""Says what each setting that is left open comes to, for the chosen data and model."""

from trickletune.engine.planning.estimate import counted_chat_format
from trickletune.engine.planning.plan import Plan
from trickletune.engine.settings import Settings

WHEN_EMPTY = {
    "system_prompt": "none",
    "from_adapter": "none",
    "max_tokens": "no limit",
    "minutes": "no limit",
    "patience": "never stops early",
    "save_every": "by time only",
    "keep_every": "none",
}
"""The settings that nothing fills in, and what an empty box means for each."""


def automatic_values(settings: Settings, plan: Plan, blocks: int) -> dict[str, str]:
    """Return, by setting, the value that a run would use. One that depends on data that is not there is left out."""
    used, layout = plan.settings, plan.layout
    values: dict[str, object] = {
        "seq_len": used.seq_len,
        "chat_format": counted_chat_format(settings) or "decided when the data is counted",
        "holdout": used.holdout,
        "fact_repeats": used.fact_repeats or 1,
        "correction_repeats": used.correction_repeats or 1,
        "epochs": used.epochs or (plan.updates and "set by the updates"),
        "steps": used.steps or (plan.updates and f"about {plan.updates}"),  # chance decides how many are held out
        "batch": used.batch,
        "eval_every": "up to 20 tests",
        "alpha": used.alpha,
        "lr": used.lr,
        "beta": "not used" if used.beta is None else used.beta,
        "reply_tokens": used.reply_tokens or "not used",
        "optimizer": layout.optimizer,
        "optimizer_on": layout.optimizer_on,
        "device": plan.device,
        "dtype": "int8" if used.dtype == "int8" else layout.dtype,
        "window": f"{layout.resident} of {blocks} blocks at first",
        "matmul": "the faster, timed when it starts",
    }
    known = {name: value for name, value in values.items() if value is not None}
    return {name: f"{value:.3g}" if isinstance(value, float) else str(value) for name, value in known.items()}
