"""Presents the LoRA layers that PEFT has put into a model as the engine's `Adapter`.

PEFT owns the parameters, and its layers never run. Their state is read afresh for each call. So `disable_adapter`,
`set_adapter` and the `ref` adapter that TRL adds all take effect, and what the engine cannot compute is refused.
"""

from typing import Any

from peft.tuners.lora import Linear
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import AuxiliaryTrainingWrapper
from trickletune.engine.notebook.arguments import cannot_honour
from trickletune.engine.notebook.stub_weights import WeightOnDisk
from trickletune.engine.planning.adapters import lora_keys
from trickletune.engine.streaming.adapter import Adapter
from trickletune.engine.streaming.embeddings import Lora

_PLAIN_LORA = "Use plain LoRA or rsLoRA on the blocks' linear layers, as FastLanguageModel.get_peft_model does."


class PeftAdapter(Adapter):
    """One of PEFT's adapters, with the very parameters that a trainer's optimizer steps."""

    def __init__(self, loras: dict[str, Lora], dropout: float, config: Any) -> None:
        self._loras, self.dropout, self._config = loras, dropout, config
        self.parameters = {}
        for name, lora in loras.items():
            self.parameters |= zip(lora_keys(name), (lora.a, lora.b), strict=True)  # type: ignore[arg-type]
        self.rows, self._carried = {}, {}


def active_adapter(model: Any) -> PeftAdapter | None:
    """Return the adapter that PEFT would apply now, or None if it has none or they are disabled."""
    loras, rates, adapters = {}, set(), set()
    for name, layer in model.named_modules():
        if isinstance(layer, AuxiliaryTrainingWrapper):
            raise cannot_honour(f"modules_to_save or trainable_token_indices ({name})", _PLAIN_LORA)
        if not isinstance(layer, BaseTunerLayer):
            continue
        if type(layer) is not Linear:
            raise cannot_honour(f"the adapter on {name}, a {type(layer).__name__}", _PLAIN_LORA)
        for adapter in [] if layer.disable_adapters else layer.lora_A.keys() & set(layer.active_adapters):
            if adapter in layer.lora_variant or layer.lora_bias[adapter]:
                raise cannot_honour(f"a variant of LoRA, such as use_dora or lora_bias ({name})", _PLAIN_LORA)
            if name in model.streamed.linear_names:
                loras[name] = Lora(layer.lora_A[adapter].weight, layer.lora_B[adapter].weight, layer.scaling[adapter])
            elif name.startswith(model.streamed.text_prefixes):  # text never reaches a vision tower
                raise cannot_honour(f"an adapter on {name}", _PLAIN_LORA)
            adapters.add(adapter)
            rates.add(getattr(layer.lora_dropout[adapter], "p", 0.0))
    for name, parameter in model.named_parameters():
        if parameter.requires_grad and isinstance(parameter, WeightOnDisk):
            raise cannot_honour(
                f"requires_grad on {name}", "To train base weights, use TrainingJob with the method full."
            )
    if len(adapters) > 1 or len(rates) > 1:
        raise cannot_honour("several active adapters or dropout rates at once", "Choose one with set_adapter.")
    return PeftAdapter(loras, rates.pop(), model.peft_config[adapters.pop()]) if loras else None
