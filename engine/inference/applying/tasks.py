"""Answers a file, as a task. It imports torch only in its own process."""

from trickletune.engine.inference.applying.applied import Applied
from trickletune.engine.inference.applying.table import Table
from trickletune.engine.inference.layout import laid_out_like_training
from trickletune.engine.inference.progress import Working
from trickletune.engine.inference.request import ApplyRequest
from trickletune.engine.runs.folder import Run
from trickletune.engine.tasks import Publish


def apply(publish: Publish[Working], request: ApplyRequest) -> Applied:
    from trickletune.engine.inference.applying.applier import Applier
    from trickletune.engine.inference.batch import opened_for

    publish(Working(f"Reading {request.data.name}"))
    table = Table(laid_out_like_training(Run(request.run), request.data, needs_answers=False), request.prompt_column)
    with opened_for(request, publish) as (result, chat):
        return Applier(result, chat, request).apply(table, publish)
