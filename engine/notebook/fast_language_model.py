"""`FastLanguageModel`, with the names and arguments of Unsloth's class. Nothing here needs torch until it is called."""

import os
from collections.abc import Iterable
from typing import Any

from trickletune.engine.errors import UserError
from trickletune.engine.hardware.process import prepare_for_torch
from trickletune.engine.hardware.target import find_target
from trickletune.engine.methods import LORA, QLORA
from trickletune.engine.notebook.arguments import refuse_unless_default
from trickletune.engine.planning.named_base import with_named_base
from trickletune.engine.settings import Settings

_DTYPES = {"None": "auto", "float32": "fp32", "bfloat16": "bf16", "float16": "fp16"}
_LOADING_DEFAULTS: dict[str, tuple[object, ...]] = {
    **dict.fromkeys(("load_in_8bit", "load_in_16bit", "full_finetuning", "trust_remote_code"), (False,)),
    "fast_inference": (False,),
    "device_map": ("auto", "sequential"),
    "use_gradient_checkpointing": (True, False, "unsloth"),  # which never changes a result
}
_LOADING_REMEDIES = {
    "load_in_8bit": "The weights are streamed as they are stored, or with load_in_4bit in 4 bits.",
    "full_finetuning": "To train every weight, use TrainingJob with the method full or elevator.",
    "trust_remote_code": "Downloaded code is never run.",
    "fast_inference": "It generates by itself, without vLLM.",
    "device_map": "Choose the one device with device=.",
    "token": "Put the token in the environment variable HF_TOKEN.",
}
_ADAPTER_DEFAULTS: dict[str, tuple[object, ...]] = {
    "bias": ("none",),
    "loftq_config": ({},),
    "modules_to_save": ([],),
    "use_dora": (False,),
    "task_type": ("CAUSAL_LM",),
}


class FastLanguageModel:
    """Opens a model whose weights stay on disk, for TRL's trainers. docs/notebooks.md describes it."""

    @staticmethod
    def from_pretrained(
        model_name: str | os.PathLike[str],
        max_seq_length: int | None = None,
        dtype: object = None,
        load_in_4bit: bool = False,
        *,
        memory_gib: float | None = None,
        device: str = "auto",
        **others: object,
    ) -> tuple[Any, Any]:
        """Return a transformers model and its tokenizer. Given an adapter, return its base model with that adapter."""
        refuse_unless_default("from_pretrained", others, _LOADING_DEFAULTS, _LOADING_REMEDIES)
        if (number_format := _DTYPES.get(str(dtype).removeprefix("torch."))) is None:
            raise UserError(f"dtype must be None, torch.float32, torch.bfloat16 or torch.float16, not {dtype!r}.")
        settings = Settings(
            model=os.fspath(model_name),
            seq_len=max_seq_length,
            dtype=number_format,
            method=(QLORA if load_in_4bit else LORA).name,
            memory_gib=memory_gib,
            device=device,
        )
        settings = with_named_base(settings)
        prepare_for_torch()
        from trickletune.engine.notebook.loading import load

        return load(settings)

    @staticmethod
    def get_peft_model(
        model: Any,
        r: int = 16,
        target_modules: Iterable[str] | str | None = None,
        lora_alpha: float = 16,
        lora_dropout: float = 0.0,
        *,
        random_state: int = 3407,
        use_rslora: bool = False,
        layers_to_transform: list[int] | None = None,
        use_gradient_checkpointing: object = None,
        max_seq_length: int | None = None,
        **others: object,
    ) -> Any:
        """Return the model as a `peft.PeftModel` with a new LoRA adapter, by default on all its blocks' linear layers.

        `use_gradient_checkpointing` and `max_seq_length` change nothing, since each batch is planned as it comes.
        """
        refuse_unless_default("get_peft_model", others, _ADAPTER_DEFAULTS | {"init_lora_weights": (True,)})
        if target_modules is None or target_modules == "all-linear":
            target_modules = "all"
        targets: Any = target_modules if isinstance(target_modules, str) else list(target_modules)
        settings = Settings(
            model="-",
            rank=r,
            alpha=lora_alpha,
            dropout=lora_dropout,
            targets=targets,
            seed=random_state,
            rslora=use_rslora,
        )
        from trickletune.engine.notebook.loading import with_new_adapter

        return with_new_adapter(model, settings, layers_to_transform)

    @staticmethod
    def for_inference(model: Any) -> Any:
        """Turn the adapter's dropout off, and return the model."""
        return model.eval()

    @staticmethod
    def for_training(model: Any, use_gradient_checkpointing: object = None) -> Any:
        """Undo `for_inference`."""
        return model.train()


def is_bfloat16_supported() -> bool:
    """Return whether bf16 is the fastest number format of the device that would be chosen."""
    return find_target().fast_dtype == "bf16"
