"""One reply from a run's model, through the same engine and within the same budget as its training."""

from dataclasses import replace
from typing import Any

import numpy as np

from engine.data.chat_format import CannotFormat, choose_format
from engine.data.encoder import load_encoder
from engine.data.prepare import Summary
from engine.errors import UserError
from engine.hardware.process import prepare_for_torch
from engine.hardware.target import find_target
from engine.planning.catalogue import load_shape
from engine.planning.planner import Planner
from engine.runs.fingerprint import earlier_model_folder
from engine.runs.folder import Run
from engine.weights.hub import fetch_model


class _Unobserved:
    def emit(self, kind: str, **fields: Any) -> None: ...
    def check(self) -> None: ...


def reply(run: Run, prompt: str, base: bool, most_tokens: int, **changes: Any) -> str:
    """Imports torch, so only a worker or the `chat` command may call it. `changes` override the run's settings."""
    settings = replace(run.settings, **changes)
    if not prompt.strip():
        raise UserError("The prompt is empty. Give something to reply to.")
    if not run.data_folder.exists() or (run.adapter is None and not base):
        raise UserError(f"{run.folder} has no adapter yet. Let its training finish first.")
    prepare_for_torch()
    from engine.streaming.passes import Runner
    from engine.training.generation import generate
    from engine.training.setup import open_model

    folder = earlier_model_folder(run) or fetch_model(settings.model)
    shape = load_shape(str(folder))
    chat_format = choose_format(load_encoder(folder), settings.model, settings.chat_format)
    encoder, summary = chat_format.encoder, Summary.open(run.data_folder)
    shared = summary.shared or {}
    system = shared.get("system") or settings.system_prompt
    turns = [{"role": "system", "content": system}] * bool(system) + [{"role": "user", "content": prompt}]
    try:
        chat = chat_format.adapt(turns, shared.get("tools"))
        ids = chat_format.prompt_ids(chat.messages, chat.tools)
    except CannotFormat as error:
        raise UserError(f"The model's chat template refuses this prompt ({error}). Reword it.") from error
    if chat_format.name == "plain" and not summary.has_conversations:
        ids = encoder.start_ids + encoder.encode(chat.messages[-1]["content"])  # it has only ever continued text
    if len(ids) >= shape.context:
        raise UserError(f"The prompt has {len(ids):,} tokens, and the model reads {shape.context:,}. Shorten it.")

    most_tokens = min(most_tokens, shape.context - len(ids))
    adapter = None if base else str(run.adapter)
    settings = replace(settings, seq_len=max(8, len(ids)), batch=1, dropout=0, from_adapter=adapter)
    planner = Planner(settings, shape, find_target(settings.device), np.array([len(ids)]), reply_tokens=most_tokens)
    model, _ = open_model(planner, folder, _Unobserved())
    tokens = list(generate(Runner(model), ids, chat_format.stop_ids, most_tokens))
    return encoder.decode(tokens)
