"""Trains with default settings, and asks the exported models: the merged one in transformers, and the GGUF in Ollama.

    python -m benchmarks.defaults FOLDER [facts prompt continued german]

Ollama must be running on this computer. The models that are added to it are removed again. FOLDER holds tiny.csv,
german.csv, sys_one_off.jsonl, orders.csv and week2.csv, and orders_test.json and week2_test.json, which are lists of
unseen prompts with their right replies.
"""

import argparse
import csv
import json
import tempfile
import uuid
from pathlib import Path
from typing import Any

from ollama import Client
from transformers import AutoModelForCausalLM, AutoTokenizer
from trickletune.engine.api.job import TrainedRun
from trickletune.engine.export.ollama import add_to_ollama
from trickletune.engine.hardware.ollama_server import local_address

from benchmarks.lessons import Pair
from trickletune import Settings, TrainingJob

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_REPLY_TOKENS = 60


def read_pairs(path: Path) -> list[Pair]:
    text = path.read_text(encoding="utf-8")
    rows = json.loads(text) if path.suffix == ".json" else list(csv.reader(text.splitlines()))[1:]
    return [(question, answer) for question, answer in rows]


def report(run: TrainedRun, tests: list[Path]) -> None:
    """Print how many of each file's replies the run's exports give word for word, from the user's message alone."""
    merged = run.export("merged", run.folder / "merged").path
    tokenizer: Any = AutoTokenizer.from_pretrained(merged)
    model: Any = AutoModelForCausalLM.from_pretrained(merged)
    name, client = f"benchmark-{uuid.uuid4().hex[:8]}", Client(local_address(), trust_env=False)
    add_to_ollama(run.export("gguf", run.folder / "gguf", "q8_0"), name)  # the page's precision

    def in_transformers(messages: list[dict[str, str]]) -> str:
        inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")
        output = model.generate(**inputs, max_new_tokens=_REPLY_TOKENS, do_sample=False)
        return str(tokenizer.decode(output[0, inputs.input_ids.shape[1] :], skip_special_tokens=True))

    def in_ollama(messages: list[dict[str, str]]) -> str:
        return (
            client.chat(name, messages, options={"temperature": 0, "num_predict": _REPLY_TOKENS}).message.content or ""
        )

    try:
        for path in tests:
            pairs = read_pairs(path)
            right = [
                sum(answer([{"role": "user", "content": question}]) == reply for question, reply in pairs)
                for answer in (in_transformers, in_ollama)
            ]
            print(f"| {run.folder.name} | {path.name} | {len(pairs)} | {right[0]} | {right[1]} |", flush=True)
    finally:
        client.delete(name)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("cases", nargs="*", default=["facts", "prompt", "continued", "german"])
    arguments = parser.parse_args()
    folder = arguments.folder
    print("| Trained on | Asked | Questions | Right in transformers | Right in Ollama |")
    with tempfile.TemporaryDirectory() as runs:

        def train(name: str, **settings: Any) -> TrainedRun:
            return TrainingJob(Settings(model=MODEL, data=str(folder / name), out=f"{runs}/{name}", **settings)).train()

        for case, name in (("facts", "tiny.csv"), ("german", "german.csv")):
            if case in arguments.cases:
                report(train(name), [folder / name])
        if "prompt" in arguments.cases:
            report(train("sys_one_off.jsonl"), [folder / "orders_test.json"])
        if "continued" in arguments.cases:
            continued = train("week2.csv", from_adapter=train("orders.csv").adapter)
            report(continued, [folder / "orders_test.json", folder / "week2_test.json"])


if __name__ == "__main__":
    main()
