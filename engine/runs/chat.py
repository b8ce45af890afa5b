"""One reply from a run's model, through the same engine and within the same budget as its training."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.data.chat_format import CannotFormat, choose_format
from engine.data.encoder import load_encoder
from engine.data.prepare import Prepared
from engine.errors import UserError
from engine.hardware.process import prepare_for_torch
from engine.hardware.target import find_target
from engine.planning.catalogue import load_shape
from engine.planning.planner import Planner
from engine.runs.folder import Run
from engine.weights.hub import fetch_model


class _Unobserved:
    def emit(self, kind: str, **fields: Any) -> None: ...
    def check(self) -> None: ...


def reply(run: Run, prompt: str, base: bool, most_tokens: int) -> str:
    """Imports torch, so only a worker or the `chat` command may call it."""
    settings = run.settings
    if not prompt.strip():
        raise UserError("The prompt is empty. Give something to reply to.")
    if not run.data_folder.exists() or (run.adapter is None and not base):
        raise UserError(f"{run.folder} has no adapter yet. Let its training finish first.")
    prepare_for_torch()
    from engine.streaming.passes import Runner
    from engine.training.generation import generate
    from engine.training.setup import open_model

    folder, shape = fetch_model(settings.model), load_shape(settings.model)
    chat_format = choose_format(load_encoder(folder), settings.model, settings.chat_format)
    encoder, messages = chat_format.encoder, chat_format.guarded([{"role": "user", "content": prompt}])
    try:
        ids = chat_format.prompt_ids(messages)
    except CannotFormat as error:
        raise UserError(f"The model's chat template refuses this prompt ({error}). Reword it.") from error
    if chat_format.name == "plain" and not Prepared.open(run.data_folder).has_conversations:
        ids = encoder.start_ids + encoder.encode(messages[0]["content"])  # it has only ever continued text
    if len(ids) >= shape.context:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model reads {shape.context:,}. Shorten it.")

    length = min(len(ids) + most_tokens, shape.context)
    adapter = None if base else str(run.adapter)
    settings = replace(settings, seq_len=max(8, length), batch=1, dropout=0, from_adapter=adapter)
    planner = Planner(settings, shape, find_target(settings.device), np.array([length]), generating=True)
    model, _ = open_model(planner, folder, _Unobserved())
    tokens = list(generate(Runner(model), ids, chat_format.stop_ids, length - len(ids)))
    return encoder.decode(tokens)
