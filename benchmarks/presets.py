"""What each preset teaches, by the kind of data and its size.

    python -m benchmarks.presets facts:12,60 labels:12,5000 voice:60 --alpaca FILE [--presets balanced thorough]

Each run has default settings. Its adapter then answers greedily, in stock transformers + PEFT.
"""

import argparse
import json
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks import lessons
from benchmarks.lessons import Lesson
from trickletune import Settings, TrainingJob

_REPLY_TOKENS = 60


def mark(model_name: str, adapter: Path, lesson: Lesson) -> tuple[int, float]:
    """Return how many of the lesson's questions the adapter gets right, and its loss on the right replies."""
    tokenizer: Any = AutoTokenizer.from_pretrained(model_name, padding_side="left")
    base = AutoModelForCausalLM.from_pretrained(model_name, dtype=torch.float32)
    model: Any = PeftModel.from_pretrained(base, adapter).merge_and_unload()
    chats = [[{"role": "user", "content": question}] for question, _ in lesson.asked]
    prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    expected = [reply + tokenizer.eos_token for _, reply in lesson.asked]
    endings = tokenizer(expected, padding=True, padding_side="right", add_special_tokens=False, return_tensors="pt")
    ids, mask = (torch.cat([prompts[key], endings[key]], 1) for key in ("input_ids", "attention_mask"))
    length = prompts.input_ids.shape[1]
    targets = ids.masked_fill((mask == 0) | (torch.arange(ids.shape[1]) < length), -100)
    with torch.no_grad():
        loss = float(model(input_ids=ids, attention_mask=mask, labels=targets).loss)
        generated = model.generate(**prompts, max_new_tokens=_REPLY_TOKENS, do_sample=False)
    replies = tokenizer.batch_decode(generated[:, length:], skip_special_tokens=True)
    return sum(lesson.is_right(reply, right) for reply, (_, right) in zip(replies, lesson.asked, strict=True)), loss


def measure(model_name: str, lesson: Lesson, **settings: Any) -> str:
    """Train on a lesson, and return the figures as cells of a table."""
    with tempfile.TemporaryDirectory() as folder:
        data = Path(folder) / "lesson.jsonl"
        data.write_text("".join(json.dumps({"question": q, "answer": a}) + "\n" for q, a in lesson.taught))
        run = TrainingJob(Settings(model=model_name, data=str(data), out=f"{folder}/run", **settings)).train()
        assert run.adapter
        right, loss = mark(model_name, run.adapter, lesson)
        updates = sum(event["kind"] == "step" for event in run.events)
        return f"{run.settings.epochs:g} | {updates} | {right} of {len(lesson.asked)} | {loss:.3f}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="+", help="a kind and its sizes, as in facts:12,60")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--alpaca", type=Path, help="a JSON list of instruction, input and output, for the voice")
    parser.add_argument("--presets", nargs="+", default=["balanced"])
    parser.add_argument("--settings", type=json.loads, default={}, help='other settings, as in {"epochs": 4}')
    arguments = parser.parse_args()
    kinds: dict[str, Any] = {"facts": lessons.facts, "formats": lessons.formats, "labels": lessons.labels}
    kinds["voice"] = partial(lessons.voice, alpaca=arguments.alpaca)
    print("| Kind | Rows | Preset | Epochs | Updates | Right | Loss |")
    for kind, _, sizes in (case.partition(":") for case in arguments.cases):
        for lesson in (kinds[kind](int(size)) for size in sizes.split(",")):
            for preset in arguments.presets:
                cells = measure(arguments.model, lesson, preset=preset, **arguments.settings)
                print(f"| {kind} | {len(lesson.taught):,} | {preset} | {cells} |", flush=True)


if __name__ == "__main__":
    main()
