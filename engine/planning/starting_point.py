"""Refuses, or remarks on, what a new run starts from: its settings, its model's folder and its adapter."""

from collections.abc import Iterator
from pathlib import Path

from trickletune.engine.errors import UserError
from trickletune.engine.planning.adapters import CONFIG_FILE, WEIGHTS_FILE
from trickletune.engine.planning.named_base import stated_base, with_named_base
from trickletune.engine.settings import Settings
from trickletune.engine.weights.finding import local_path
from trickletune.engine.weights.gguf.ollama_template import template_obstacle
from trickletune.engine.weights.names import public_name
from trickletune.engine.weights.ollama_store import OllamaModel, is_manifest

_LEAST_LR = 1e-8  # AdamW moves a weight by about the learning rate, and fp32 cannot hold a much smaller change


def require_learning(settings: Settings) -> None:
    """Refuse settings under which no weight would change."""
    if settings.lr is not None and settings.lr < _LEAST_LR:
        raise UserError(
            f"At a learning rate of {settings.lr:g}, the model would learn nothing. Leave lr empty for the usual "
            "rate, or set it to something like 0.0002."
        )


def starting_notes(settings: Settings) -> Iterator[str]:
    """Yield a sentence about each thing in the run's starting point that may not be what the user means."""
    if settings.rewards and not settings.objective_traits.generates:
        yield f"The objective is {settings.objective}, which uses no reward. To learn from rewards, choose grpo."
    if (real := with_named_base(settings, ask_hub=False)) != settings:
        yield f"{settings.model} is an adapter, so training carries on from it, on the base model {real.model}."
        return
    folder = local_path(settings.model)
    adapter = Path(settings.from_adapter).resolve() if settings.from_adapter else None
    if folder and folder != adapter and (folder / CONFIG_FILE).is_file() and (folder / WEIGHTS_FILE).is_file():
        yield (
            f"{folder} also holds an adapter, which is not applied: training starts from the model's own weights. To "
            "go on from that adapter, set from-adapter to the same folder."
        )
    if folder and is_manifest(folder) and (obstacle := template_obstacle(model := OllamaModel(folder))):
        yield (
            f"{model.name} is not trained on the prompts that Ollama now gives it, because {obstacle}. Training uses "
            "the chat template in its GGUF file, or plain text if there is none, and the tuned model gets that format."
        )
    if adapter and (made_for := _other_base(adapter, settings.model)):
        yield (
            f"The starting adapter was made for {made_for}, and this run's model is {settings.model}. Unless those "
            "are the same weights, the adapter will not work as it did. Choose the model that it was made for."
        )


def _other_base(adapter: Path, model: str) -> str | None:
    """Return the base model that an adapter was made for, if it is known and seems to be another one."""
    if not (adapter / CONFIG_FILE).is_file() or (named := stated_base(adapter)) is None:
        return None
    folder = local_path(model)
    if folder and Path(named).is_absolute() and Path(named).is_dir():
        return None if folder.samefile(named) else named
    last_names = {Path(public_name(name)).name.casefold() for name in (named, str(folder or model))}
    return named if len(last_names) > 1 else None
