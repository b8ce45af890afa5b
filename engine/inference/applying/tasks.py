"""Answers a file, as a task. It imports torch only in its own process."""

from trickletune.engine.inference.applying.applied import Applied
from trickletune.engine.inference.applying.table import Table
from trickletune.engine.inference.layout import laid_out_like_training
from trickletune.engine.inference.progress import Working, holding_device
from trickletune.engine.inference.request import ApplyRequest
from trickletune.engine.runs.folder import Run
from trickletune.engine.runs.result import result_of
from trickletune.engine.tasks import Publish


def apply(publish: Publish[Working], request: ApplyRequest) -> Applied:
    from trickletune.engine.inference.applying.applier import Applier
    from trickletune.engine.inference.chat import RunChat

    publish(Working(f"Reading {request.data.name}"))
    result = result_of(Run(request.run), request.step)
    table = Table(laid_out_like_training(result.run, request.data, needs_answers=False), request.prompt_column)
    with holding_device(request.device, publish, request.in_background):
        chat = RunChat(result.run, result.tuned_weights, **request.changes)
        return Applier(result, chat, request).apply(table, publish)
