"""The two halves of the check, as tasks. Each has the scratch folder as its app folder, and so do its workers."""

import os
from pathlib import Path

from trickletune.engine.check.report import Checking
from trickletune.engine.hardware.imports import importing_torch
from trickletune.engine.hardware.target import Target
from trickletune.engine.tasks import Publish


def check_gradients(publish: Publish[Checking], scratch: Path, target: Target) -> None:
    """Write the trial model into the scratch folder, and compare the engine's gradients with the reference's."""
    os.environ["TRICKLETUNE_HOME"] = str(scratch)
    publish(Checking("Starting the engine"))
    with importing_torch(target.device):
        from trickletune.engine.check.gradients import compare_gradients
        from trickletune.engine.check.trial_model import write_trial_model

    publish(Checking("Making a model to practise on"))
    write_trial_model(scratch / "model")
    compare_gradients(publish, scratch / "model", target)


def check_training(publish: Publish[Checking], scratch: Path, target: Target) -> None:
    """Train the trial model in real workers, and export it."""
    from trickletune.engine.check.trial_runs import try_training

    os.environ["TRICKLETUNE_HOME"] = str(scratch)
    try_training(publish, scratch, target)
