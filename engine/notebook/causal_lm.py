"""The model that a notebook sees: transformers' own class, whose weights are stubs and whose work the engine does.

Being the real class, it has the config, the module names and the methods that PEFT and TRL expect. None of its modules
ever runs. `forward` and `generate` send the work to a `BudgetedModel`, with whichever adapter PEFT has made active.
"""

import hashlib
import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import GenerationConfig, StoppingCriteriaList, StopStringCriteria
from transformers.modeling_outputs import CausalLMOutputWithPast
from trickletune.engine.errors import UserError
from trickletune.engine.notebook.arguments import cannot_honour, refuse_unless_default
from trickletune.engine.notebook.batches import Batch
from trickletune.engine.notebook.budgeted_model import BudgetedModel
from trickletune.engine.notebook.decoding import Decoder
from trickletune.engine.notebook.forward import Forward, require_right_gradients
from trickletune.engine.notebook.peft_adapter import active_adapter
from trickletune.engine.notebook.saving import Saver, destination
from trickletune.engine.notebook.stub_weights import NoLogits, WeightOnDisk, stub_weights
from trickletune.engine.streaming.context import ForwardContext
from trickletune.engine.weights.meta_model import build_empty, load_config
from trickletune.engine.weights.source import ModelSource, files_of

_SAID_BY_POSITIONS = ("cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k", "seq_idx")
_CHANGE_NOTHING = ("use_cache", "router_aux_loss_coef", *_SAID_BY_POSITIONS)
_TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
_HARMLESS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("output_attentions", "output_hidden_states", "output_router_logits"), (False,)),
    "return_dict": (True,),
}
_REMEDIES = {"output_router_logits": "The experts' balancing loss is not computed: set router_aux_loss_coef=0."}
_NOT_FOR_GENERATING = (
    *("assistant_model", "custom_generate", "past_key_values", "cache"),
    *("inputs_embeds", "pixel_values", "position_ids"),
)
_NEED_WHOLE_BATCH = (
    *("streamer", "logits_processor", "stopping_criteria", "prefix_allowed_tokens_fn"),
    *("encoder_repetition_penalty", "encoder_no_repeat_ngram_size"),
)


class _FusedHead(NamedTuple):
    """What a trainer of TRL's wants when it calls the model with `fused_lm_head=True`."""

    temperature: float
    outputs: tuple[str, ...]
    result_class: Any


class StreamedCausalLM(nn.Module):
    """Comes before a family's own class, and takes over the methods that would need its weights."""

    streamed: BudgetedModel
    streamed_original: ModelSource
    streamed_tokenizer: Any
    _fused_head: _FusedHead | None = None

    def __setattr__(self, name: str, value: Any) -> None:
        """Take note of the `forward` that TRL's `add_fused_lm_head` sets, and do its work in this class's own.

        TRL's would read the head's whole matrix, and its tiles of logits alone can take more than a GiB.
        """
        if name == "forward" and inspect.ismethod(value) and value.__code__.co_name == "_fused_forward":
            enclosed = inspect.getclosurevars(value)
            if enclosed.nonlocals.get("cast_lm_head_to_fp32") and self.streamed.model.dtype != torch.float32:
                raise cannot_honour("cast_lm_head_to_fp32", "Give from_pretrained dtype=torch.float32.")
            if {"temperature", "outputs"} <= enclosed.nonlocals.keys() and "FusedCausalLMOutput" in enclosed.globals:
                options = enclosed.nonlocals["temperature"], enclosed.nonlocals["outputs"]
                self._fused_head = _FusedHead(*options, enclosed.globals["FusedCausalLMOutput"])
                return
            raise UserError("This version of TRL is not one that a streamed model knows. Install trl==1.20.0.")
        super().__setattr__(name, value)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        position_ids: Tensor | None = None,
        labels: Tensor | None = None,
        logits_to_keep: int | Tensor = 0,
        num_items_in_batch: Tensor | int | None = None,
        fused_lm_head: bool = False,
        **others: Any,
    ) -> Any:
        """Return the loss if there are labels, and otherwise the logits."""
        unused = {
            *_CHANGE_NOTHING,
            *(name for name in _TOKEN_TYPES if others.get(name) is not None and not others[name].any()),
        }
        refuse_unless_default("forward", {name: others[name] for name in others.keys() - unused}, _HARMLESS, _REMEDIES)
        if input_ids is None or input_ids.ndim != 2:
            raise UserError("A streamed model needs input_ids, as a tensor of (rows, tokens).")
        if getattr(self.get_input_embeddings(), "neftune_noise_alpha", None):  # type: ignore[operator]
            raise cannot_honour("neftune_noise_alpha")
        forward, engine = self._call(self.training), self.streamed.model
        learns = torch.is_grad_enabled() and forward.has_trained_parameters
        if learns and (self.training or labels is not None):
            require_right_gradients(engine.dtype, engine.device.torch)
        with torch.set_grad_enabled(learns), torch.autocast(engine.device.torch.type, enabled=False):
            if labels is None:
                every = torch.arange(input_ids.shape[1])
                columns = every[-logits_to_keep:] if isinstance(logits_to_keep, int) else every[logits_to_keep.cpu()]
                batch = Batch(input_ids, attention_mask, position_ids, torch.isin(every, columns))
                return CausalLMOutputWithPast(logits=forward.logits(batch, columns))
            batch = Batch.of_labels(input_ids, attention_mask, position_ids, labels)
            fused = self._fused_head if fused_lm_head else None
            values = forward.token_values(batch, labels, *(fused[:2] if fused else ()))
            count = values["label_mask"].sum().clamp(min=1) if num_items_in_batch is None else num_items_in_batch
            loss = -values["log_probs"].sum() / count
        if fused:
            return fused.result_class(loss=loss, **values)
        shape = torch.Size([*input_ids.shape, engine.head.stored.shape[0]])
        return CausalLMOutputWithPast(loss=loss, logits=NoLogits(shape, loss.dtype, loss.device))

    def generate(self, *args: Any, **kwargs: Any) -> Any:
        """Generate as transformers does, greedily or by sampling, and without the adapter's dropout."""
        refuse_unless_default("generate", {name: kwargs.pop(name, None) for name in _NOT_FOR_GENERATING})
        decoder = Decoder(
            self._call(has_dropout=False), kwargs.get("streamer"), list(filter(kwargs.get, _NEED_WHOLE_BATCH))
        )
        # With a loop of ours, transformers forgets the tokenizer that it needs for stop_strings.
        if stop_strings := kwargs.pop("stop_strings", None):
            criterion = StopStringCriteria(kwargs.pop("tokenizer", None) or self.streamed_tokenizer, stop_strings)
            kwargs["stopping_criteria"] = StoppingCriteriaList([*(kwargs.get("stopping_criteria") or ()), criterion])
        with torch.autocast(self.streamed.model.device.torch.type, enabled=False):
            return super().generate(*args, custom_generate=decoder, **kwargs)  # type: ignore[misc]

    def save_pretrained(self, *args: Any, **kwargs: Any) -> None:
        """Refuse. With an adapter, PEFT's method of this name comes first, and saves that."""
        raise UserError("This model has no adapter, so there is nothing to save. Call get_peft_model first.")

    def save_pretrained_merged(
        self,
        save_directory: str | os.PathLike[str],
        tokenizer: Any = None,
        save_method: str = "merged_16bit",
        **others: Any,
    ) -> Path:
        """Write the model with its adapter added to its weights, into a new folder, and return that."""
        refuse_unless_default("save_pretrained_merged", others)
        if save_method != "merged_16bit":
            remedy = "Use merged_16bit, or save_pretrained for the adapter, or save_pretrained_gguf for 4 bits."
            raise cannot_honour(f"the save_method {save_method}", remedy)
        return self._saver(tokenizer).merged(destination(save_directory))

    def save_pretrained_gguf(
        self,
        save_directory: str | os.PathLike[str],
        tokenizer: Any = None,
        quantization_method: str | Sequence[str] = "q8_0",
        **others: Any,
    ) -> list[Path]:
        """Write the merged model as GGUF at each of these precisions, and return the files."""
        refuse_unless_default("save_pretrained_gguf", others)
        return self._saver(tokenizer).gguf(destination(save_directory), quantization_method)

    def push_to_hub_merged(self, *args: Any, **kwargs: Any) -> None:
        raise cannot_honour("push_to_hub_merged", "Use save_pretrained_merged, and huggingface_hub's upload_folder.")

    def push_to_hub_gguf(self, *args: Any, **kwargs: Any) -> None:
        raise cannot_honour("push_to_hub_gguf", "Use save_pretrained_gguf, and huggingface_hub's upload_folder.")

    def _call(self, has_dropout: bool) -> Forward:
        adapter = active_adapter(self)
        # The key comes from torch's generator, whose state a trainer saves and restores.
        key = str(int(torch.randint(2**62, ()))) if has_dropout and adapter and adapter.dropout else None
        weights = sum(each.numel() for each in self.parameters() if not isinstance(each, WeightOnDisk))
        return Forward(self.streamed, ForwardContext(adapter=adapter, dropout_key=key), weights)

    def _saver(self, tokenizer: Any) -> Saver:
        if (adapter := active_adapter(self)) is None:
            raise UserError("This model has no active adapter, so there is nothing to save. Call get_peft_model first.")
        name, tokenizer = str(self.name_or_path), self.streamed_tokenizer if tokenizer is None else tokenizer
        return Saver(self.streamed, self.streamed_original, name, adapter, tokenizer)


def build_causal_lm(streamed: BudgetedModel, original: ModelSource, name: str) -> Any:
    """Return the model's own class around the streamed one. `original` is its source before any quantising."""
    config, device = load_config(original), streamed.model.device.torch
    config.name_or_path = name
    with torch.random.fork_rng([]):
        model = build_empty(config, streamed.model.dtype, "eager")
    model.tie_weights()
    stub_weights(model, device)
    family = type(model)
    model.__class__ = type(family.__name__, (StreamedCausalLM, family), {"__module__": family.__module__})
    model.streamed, model.streamed_original = streamed, original
    if (original.small_files / "generation_config.json").is_file():
        model.generation_config = GenerationConfig.from_pretrained(original.small_files)
    # TRL caches a reference's log-probabilities under a hash of the state, which must therefore tell models apart.
    identity = str([streamed.source, *((path, path.stat().st_mtime_ns) for path in files_of(original.path))])
    model.register_buffer("streamed_identity", torch.tensor(list(hashlib.sha256(identity.encode()).digest())))
    model.register_state_dict_post_hook(_drop_stubs)
    return model.to(device)


def _drop_stubs(module: nn.Module, state: dict[str, Tensor], prefix: str, metadata: object) -> None:
    for name in [name for name, value in state.items() if isinstance(value, WeightOnDisk)]:
        del state[name]
