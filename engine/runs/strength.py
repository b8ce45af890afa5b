"""Says at which strengths a run's adapter can be applied. The strength multiplies LoRA's low-rank update."""

from trickletune.engine.errors import UserError
from trickletune.engine.rules import Rule
from trickletune.engine.runs.folder import Run

AS_TRAINED = 1.0
STRENGTH = Rule(float, "How strongly the adapter applies: 0 is the base model, and 1 is as trained.", low=0, high=2)


def checked_strength(run: Run, strength: object) -> float:
    """Return a strength that the user gave, or refuse one that is out of range or that the run cannot have."""
    checked = float(STRENGTH.check_as("The strength", strength))
    if checked != AS_TRAINED and run.settings.training_method.trains_base_weights:
        raise UserError(
            f"Only an adapter has a strength, and the method {run.settings.method} trains the model's own weights. "
            "Leave the strength at 1."
        )
    return checked
