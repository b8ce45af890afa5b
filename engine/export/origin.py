"""What an export is made from: what a run had learned at some update, and the model that it was trained on."""

from dataclasses import dataclass
from pathlib import Path
from typing import Self

from trickletune.engine.export.request import QUANT_BYTES
from trickletune.engine.planning.catalogue import load_shape
from trickletune.engine.runs.fingerprint import earlier_model_folder
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.result import Result, result_of
from trickletune.engine.units import size_text
from trickletune.engine.weights.names import hub_id, public_name


@dataclass(frozen=True)
class Origin(Result):
    """The state of a run that is being exported, with its base model."""

    @classmethod
    def choose(cls, run: Run, step: int | None = None) -> Self:
        return cls(run, result_of(run, step).tuned_weights)

    @property
    def model_folder(self) -> Path | None:
        """The base model's folder, if it is on this computer."""
        return earlier_model_folder(self.run) or (None if self.hub_id else Path(self.run.settings.model))

    @property
    def hub_id(self) -> str | None:
        """The base model's Hub id, if it has one. A run records a local folder by its full path."""
        return hub_id(self.run.settings.model)

    @property
    def base_name(self) -> str:
        """The base model's name, with no part of a path but the last."""
        return public_name(self.run.settings.model)


def size_in_words(run: Run, format: str, quant: str) -> str:
    """Estimate an export's size from the model's shapes alone."""
    settings = run.settings
    shape = load_shape(str(earlier_model_folder(run) or settings.model))
    blocks = shape.block_weights
    if format == "adapter":
        return f"about {size_text(4 * shape.adapter_weights(settings.rank, settings.targets))}"
    if format == "gguf":
        tables = (shape.parameters - blocks) * max(QUANT_BYTES[quant], QUANT_BYTES["q8_0"])
        return f"about {size_text(blocks * QUANT_BYTES[quant] + tables)}"
    size = shape.parameters * shape.stored_bytes
    if shape.stored_bytes >= 4 or settings.training_method.trains_base_weights:
        return f"about {size_text(size)}"
    return f"about {size_text(size)}, or up to {size_text(size + 2 * blocks)} if the tuning needs 32 bits"
