"""Makes the objective that a run's settings name."""

from collections.abc import Callable

from trickletune.engine.data.store import TokenStore
from trickletune.engine.objective_traits import DPO, KTO, ORPO, ObjectiveTraits
from trickletune.engine.objectives.dpo import Dpo
from trickletune.engine.objectives.kto import Kto
from trickletune.engine.objectives.objective import Objective
from trickletune.engine.objectives.orpo import Orpo
from trickletune.engine.objectives.sft import Sft
from trickletune.engine.spec import RunSpec
from trickletune.engine.streaming.model import StreamedModel

_PREFERENCES: dict[ObjectiveTraits, Callable[[float], Objective]] = {DPO: Dpo, ORPO: Orpo, KTO: Kto}


def objective_for(spec: RunSpec, store: TokenStore, model: StreamedModel) -> Objective:
    """Return the objective for a model that has just been opened."""
    settings, traits = spec.settings, spec.settings.objective_traits
    if traits.generates:
        from trickletune.engine.objectives.grpo import Grpo  # which imports all that generation needs

        return Grpo(spec, store, model.adapter)
    if traits in _PREFERENCES:
        assert settings.beta
        return _PREFERENCES[traits](settings.beta)
    return Sft()
