"""One contender of the generation benchmark, in a process of its own: python replies.py CONTENDER JOB.json

It prints the replies' tokens and the seconds that they took, once the model was open. No reply stops early. This file
is run by its path and imports late, so that PYTHONPATH can name another checkout of Trickletune.
"""

import importlib
import json
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

Job = dict[str, Any]
"""The `model`, the `adapter`, the `prompts` as tokens, `new_tokens`, and Trickletune's `memory_gib`."""
Generate = Callable[[], list[list[int]]]


def trickletune(job: Job) -> Generate:
    from trickletune.engine.hardware.imports import importing_torch
    from trickletune.engine.hardware.target import find_target
    from trickletune.engine.observer import Unobserved
    from trickletune.engine.planning.catalogue import load_shape
    from trickletune.engine.planning.planner import Planner
    from trickletune.engine.settings import Settings

    with importing_torch():
        from trickletune.engine.generation.decoding import Reply
        from trickletune.engine.generation.planned import generate_as_planned
        from trickletune.engine.streaming.opening import open_model

    settings = Settings(model=job["model"], device="cpu", dtype="fp32", memory_gib=job["memory_gib"])
    planner = Planner(settings, load_shape(job["model"]), find_target("cpu"), checkpoint=Path(job["adapter"]))
    planner = planner.for_prompts(job["prompts"], job["new_tokens"])
    opened = open_model(planner, Path(job["model"]), Unobserved())
    plan, layout = opened.plan, opened.plan.layout
    forecast = f", {plan.tokens_per_s:.1f} tokens a second" if plan.tokens_per_s else ""
    print(f"  plan: {layout.rows} rows, {layout.resident} resident, {plan.peak_gib:.2f} GiB{forecast}", file=sys.stderr)

    def generate() -> list[list[int]]:
        replies = [Reply(prompt, opened.model.context(), job["new_tokens"]) for prompt in job["prompts"]]
        for _ in generate_as_planned(opened, planner, replies, ()):
            pass
        return [reply.ids for reply in replies]

    return generate


def before(job: Job, together: bool) -> Generate:
    """Use a checkout from before continuous batching, whose `generation.greedy` has a growing cache for each reply."""
    import numpy as np
    from trickletune.engine.hardware.imports import importing_torch
    from trickletune.engine.hardware.target import find_target
    from trickletune.engine.observer import Unobserved
    from trickletune.engine.planning.catalogue import load_shape
    from trickletune.engine.planning.planner import Planner
    from trickletune.engine.settings import Settings

    with importing_torch():
        greedy = importlib.import_module("trickletune.engine.generation.greedy")
        from trickletune.engine.streaming.backbone import Backbone
        from trickletune.engine.streaming.opening import open_model

    lengths, new_tokens = np.array([len(prompt) for prompt in job["prompts"]]), job["new_tokens"]
    settings = Settings(model=job["model"], device="cpu", dtype="fp32", seq_len=int(lengths.max()), batch=len(lengths))
    shape, target = load_shape(job["model"]), find_target("cpu")
    planner = Planner(settings, shape, target, lengths, reply_tokens=new_tokens, checkpoint=Path(job["adapter"]))
    model = open_model(planner, Path(job["model"]), Unobserved()).model

    def generate() -> list[list[int]]:
        replies = [greedy.Reply(prompt, model.context()) for prompt in job["prompts"]]
        for batch in [replies] if together else [[reply] for reply in replies]:
            list(greedy.generate(Backbone(model), batch, (), new_tokens))
        return [reply.ids for reply in replies]

    return generate


def transformers(job: Job, merged: bool) -> Generate:
    import torch
    from peft import PeftModel
    from transformers import AutoModelForCausalLM

    base: Any = AutoModelForCausalLM.from_pretrained(job["model"], dtype=torch.float32)
    base.generation_config.eos_token_id = None
    model: Any = PeftModel.from_pretrained(base, job["adapter"]).eval()
    model = model.merge_and_unload() if merged else model
    longest = max(map(len, job["prompts"]))
    ids = torch.tensor([[0] * (longest - len(prompt)) + prompt for prompt in job["prompts"]])
    mask = torch.tensor([[0] * (longest - len(prompt)) + [1] * len(prompt) for prompt in job["prompts"]])

    def generate() -> list[list[int]]:
        output = model.generate(input_ids=ids, attention_mask=mask, max_new_tokens=job["new_tokens"], do_sample=False)
        replies: list[list[int]] = output[:, longest:].tolist()
        return replies

    return generate


CONTENDERS: dict[str, Callable[[Job], Generate]] = {
    "trickletune": trickletune,
    "before-alone": partial(before, together=False),
    "before-together": partial(before, together=True),
    "transformers": partial(transformers, merged=False),
    "transformers-merged": partial(transformers, merged=True),
}


def main() -> None:
    from trickletune.engine.hardware.process import peak_resident_bytes

    generate = CONTENDERS[sys.argv[1]](json.loads(Path(sys.argv[2]).read_text(encoding="utf-8")))
    started = time.perf_counter()
    replies = generate()
    print(json.dumps({"replies": replies, "seconds": time.perf_counter() - started, "peak": peak_resident_bytes()}))


if __name__ == "__main__":
    main()
