"""Lists the settings under Advanced, by group, and finds those that the user has really changed."""

from dataclasses import replace

from trickletune.engine.projects.goals import GOALS
from trickletune.engine.settings import Settings

GROUPS = {
    "The examples": {
        "system_prompt": "System prompt",
        "seq_len": "Length limit",
        "holdout": "Held out",
        "chat_format": "Chat format",
    },
    "How long, in place of the preset": {
        "epochs": "Epochs",
        "steps": "Updates",
        "max_tokens": "Tokens",
        "minutes": "Minutes",
        "patience": "Patience",
        "fact_repeats": "Repeats of a fact",
        "correction_repeats": "Repeats of a correction",
    },
    "What is trained": {
        "rank": "Rank",
        "alpha": "Alpha",
        "targets": "Layers",
        "dropout": "Dropout",
        "rslora": "rsLoRA",
        "train_tokens": "Teach special tokens",
        "elevator_blocks": "Elevator's size",
        "sweeps": "Sweeps",
    },
    "Each update": {
        "lr": "Learning rate",
        "batch": "Batch",
        "schedule": "Schedule",
        "warmup": "Warm-up",
        "weight_decay": "Weight decay",
        "clip": "Clipping",
        "optimizer": "Optimizer",
        "seed": "Seed",
    },
    "Preferences and rewards": {
        "beta": "Beta",
        "group_size": "Replies to compare",
        "reply_tokens": "Longest reply to try",
    },
    "Tests and checkpoints": {
        "eval_every": "Test interval",
        "save_minutes": "Save time",
        "save_every": "Save interval",
        "keep_every": "Milestones",
    },
    "Starting from an earlier run": {
        "from_adapter": "Starting adapter",
        "replay": "Replay the earlier run's examples",
        "skip_updates": "Updates to skip",
    },
    "Memory and speed": {
        "device": "Device",
        "processes": "Processes",
        "dtype": "Number format",
        "window": "Window",
        "optimizer_on": "Optimizer's place",
        "matmul": "Matmul library",
        "quantize_head": "4-bit output layer",
    },
}
LABELS = {name: label for group in GROUPS.values() for name, label in group.items()}
_LONGEST_VALUE = 40


def changed_by_user(settings: Settings, goal: str) -> dict[str, object]:
    """Return the settings under Advanced that differ from what a new project with this goal has."""
    usual = GOALS[goal].settings
    settings = replace(settings, dtype=settings.float_dtype)  # faster arithmetic has a box of its own, in plain view
    return {name: getattr(settings, name) for name in LABELS if getattr(settings, name) != getattr(usual, name)}


def changes_text(changes: dict[str, object]) -> str:
    """Name each changed setting with its value."""

    def shown(value: object) -> str:
        if isinstance(value, bool):
            return "on" if value else "off"
        text = f"{value:g}" if isinstance(value, float) else str(value)
        return text if len(text) <= _LONGEST_VALUE else f"...{text[-_LONGEST_VALUE:]}"

    return ", ".join(f"{LABELS[name]} {shown(value)}" for name, value in changes.items())
