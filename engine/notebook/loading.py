"""Opens a model for a notebook, and gives it an adapter."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig, PeftModel, get_peft_model
from tqdm.auto import tqdm
from transformers import AutoTokenizer
from trickletune.engine.data.tokenizer_files import require_readable_vocabulary
from trickletune.engine.errors import UserError, shown_path
from trickletune.engine.hardware.ownership import exclusive_device
from trickletune.engine.hardware.process import resident_bytes
from trickletune.engine.hardware.target import find_target
from trickletune.engine.notebook.budgeted_model import BudgetedModel
from trickletune.engine.notebook.causal_lm import StreamedCausalLM, build_causal_lm
from trickletune.engine.notebook.peft_adapter import active_adapter
from trickletune.engine.observer import Unobserved
from trickletune.engine.planning.adapters import lora_keys, mismatch
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.planning.planner import Planner
from trickletune.engine.settings import Settings
from trickletune.engine.streaming.adapter import adapted_linears, peft_target_modules
from trickletune.engine.streaming.opening import prepare_model
from trickletune.engine.streaming.saved_adapter import Placement
from trickletune.engine.weights.finding import fetch_model, is_on_disk, recorded_name
from trickletune.engine.weights.hub import holds_tokenizer
from trickletune.engine.weights.mapping import read_span
from trickletune.engine.weights.source import open_source


def load(settings: Settings) -> tuple[Any, Any]:
    """Return the model, with any adapter that the settings start from, and its tokenizer."""
    adapter = Path(settings.from_adapter) if settings.from_adapter else None
    # No adapter is known yet, so this plan is for the smallest, and for one sequence of the longest length.
    settings = replace(settings, model=recorded_name(settings.model), from_adapter=None, rank=1, batch=1)
    target = find_target(settings.device)
    if target.traits.libraries_share_budget:  # the budget bounds this whole process, with what it has already
        target = replace(target, free_bytes=target.free_bytes + resident_bytes())
    planner = Planner(settings, load_shape(settings.model), target)
    planner.require_fit()
    path = _fetch(settings.model)
    with exclusive_device(target.device), torch.random.fork_rng([]):  # the self-check seeds the generator
        opener = prepare_model(planner, path, Unobserved())
    model = build_causal_lm(BudgetedModel(opener), open_source(path), settings.model)
    model.max_seq_length = opener.plan.settings.seq_len
    vocabulary = adapter if adapter and holds_tokenizer(adapter) else open_source(path).small_files
    require_readable_vocabulary(vocabulary)
    model.streamed_tokenizer = AutoTokenizer.from_pretrained(vocabulary, trust_remote_code=False)
    return _with_saved_adapter(model, adapter) if adapter else model, model.streamed_tokenizer


def _fetch(model: str) -> Path:
    with tqdm(desc=f"Downloading {model}", unit="B", unit_scale=True, disable=is_on_disk(model)) as bar:

        def show(done: float, total: float) -> None:
            bar.total = total
            bar.update(done - bar.n)

        return fetch_model(model, show)


def with_new_adapter(model: Any, settings: Settings, layers: list[int] | None) -> Any:
    """Wrap the model in PEFT, with the adapter that the settings describe, in these blocks or else in all."""
    if hasattr(model, "peft_config"):
        raise UserError("This model has an adapter already. Train that one, or call from_pretrained again first.")
    if not isinstance(model, StreamedCausalLM):
        raise UserError("get_peft_model needs the model that FastLanguageModel.from_pretrained returned.")
    meta_model = model.streamed.model.meta_model
    assert settings.alpha
    config = LoraConfig(
        task_type="CAUSAL_LM",
        r=settings.rank,
        lora_alpha=int(settings.alpha) if settings.alpha.is_integer() else settings.alpha,
        lora_dropout=settings.dropout,
        use_rslora=settings.rslora,
        target_modules=peft_target_modules(meta_model, adapted_linears(meta_model, settings.targets)),
        layers_to_transform=layers,
    )
    torch.manual_seed(settings.seed)
    return get_peft_model(model, config)


def _with_saved_adapter(model: Any, folder: Path) -> Any:
    """Load an adapter, and refuse what PEFT would only warn about: a tensor that reaches no layer."""
    placement = Placement(folder, model.streamed.model.meta_model)
    if placement.rows or any(each.saved.is_of_a_table or each.saved.is_of_the_projection for each in placement.layers):
        raise UserError(
            f"The adapter in {shown_path(folder)} also changes the embeddings or the head, which FastLanguageModel "
            "cannot. Go on from it with TrainingJob and from_adapter, or export it as a merged model."
        )
    wrapped = PeftModel.from_pretrained(model, str(folder), is_trainable=True, torch_device="cpu")
    adapter = active_adapter(model)
    assert adapter
    for layer in (each for each in placement.layers if each.is_trained):
        loaded = adapter.parameters.get(lora_keys(layer.name)[1])
        if loaded is None or not torch.equal(loaded.cpu(), read_span(layer.saved.b).float()):
            raise mismatch(folder, f"PEFT found no place for {layer.saved.name}")
    return wrapped
