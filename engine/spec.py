"""The resolved specification of a run: what it really uses, as opposed to what the user asked for."""

from dataclasses import dataclass
from pathlib import Path

from trickletune.engine.methods import Method
from trickletune.engine.settings import Settings


@dataclass(frozen=True, kw_only=True)
class RunSpec:
    """Everything that opening and training a model needs, with no choice left open. `Planner.resolve` makes it."""

    settings: Settings
    """A copy of the user's settings with the planner's choices filled in, the number format and optimizer included."""
    checkpoint: Path | None = None
    """The run's own checkpoint, if it is being resumed."""
    adapter: Path | None = None
    """The saved adapter to load: the checkpoint's on a resume, or else the one that the user chose to start from."""
    trained_weights: Path | None = None
    """For a method that trains base weights, the checkpoint or trained model whose tensors replace the base's."""
    stage: int = 0
    """The index of the elevator's current stage. Every other method has a single stage."""
    special_tokens: tuple[int, ...] = ()
    """The ids of the tokens whose embedding rows a new adapter trains."""

    @property
    def method(self) -> Method:
        return self.settings.training_method

    @property
    def batch(self) -> int:
        """The number of examples in an update."""
        assert self.settings.batch, "the planner always chooses a batch size"
        return self.settings.batch

    @property
    def rounding_seed(self) -> str:
        """The root of every seed for stochastic rounding. It differs between a run and its continuation."""
        return f"{self.settings.seed}/{self.settings.skip_updates}"
