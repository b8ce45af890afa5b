"""Greedy replies against transformers' `generate` and llama.cpp: python -m benchmarks.generation gsm8k_train.jsonl

Every contender answers the file's first questions on the CPU, with an adapter of rank 16 on all linear layers, which a
few updates on the same file have trained. The contenders take turns in each round, each in a process of its own, and
the ratios are of their median rates. A rate counts the replies' tokens, over the time for the prompts and the replies.
The benchmark fails unless Trickletune's tokens are those of transformers in fp32.

llama.cpp and Ollama are only anchors, and have the adapter merged into an F16 file. llama.cpp gets random prompts of
the same mean length. Ollama gets the real ones, but may end a reply early. conda-forge's llama.cpp uses no vector
instructions beyond SSE3, so Ollama, which has its kernels for each CPU, is the fairer anchor of the two.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from trickletune.engine.api.job import TrainedRun, TrainingJob
from trickletune.engine.inference.prompts import Prompter
from trickletune.engine.runs.fingerprint import model_folder
from trickletune.engine.settings import Settings
from trickletune.engine.units import GIB

from benchmarks.ollama_replies import ollama_tokens_per_s

ROOT = Path(__file__).parents[1]
OURS, OURS_ALONE, STOCK = "Trickletune", "Trickletune, one reply", "transformers + PEFT"


class Timing(NamedTuple):
    tokens_per_s: float
    replies: list[list[int]] | None = None
    peak_gib: float | None = None


def in_a_process(contender: str, job: dict[str, Any], folder: Path, checkout: Path = ROOT) -> Timing:
    (folder / "job.json").write_text(json.dumps(job), encoding="utf-8")
    script = ROOT / "benchmarks" / "contenders" / "replies.py"
    command = [sys.executable, "-P", str(script), contender, str(folder / "job.json")]
    environment = os.environ | {"PYTHONPATH": str(checkout)}
    output = subprocess.run(command, env=environment, stdout=subprocess.PIPE, text=True, check=True).stdout
    result = json.loads(output.splitlines()[-1])
    return Timing(sum(map(len, result["replies"])) / result["seconds"], result["replies"], result["peak"] / GIB)


def llama_cpp(program: str, gguf: Path, job: dict[str, Any]) -> Timing:
    import torch

    replies, new_tokens = len(job["prompts"]), job["new_tokens"]
    length = round(statistics.mean(map(len, job["prompts"])))
    sizes = {"-c": replies * (length + new_tokens + 256), "-npp": length, "-ntg": new_tokens, "-npl": replies}
    flags = [str(part) for pair in (sizes | {"-t": torch.get_num_threads()}).items() for part in pair]
    command = [program, "-m", str(gguf), *flags, "--output-format", "jsonl"]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    result = json.loads(next(line for line in output.splitlines() if line.startswith("{")))
    return Timing(replies * new_tokens / result["t"])


def ollama(program: str, gguf: Path, job: dict[str, Any], prompter: Prompter) -> Timing:
    texts, longest = list(map(prompter.format.encoder.decode, job["prompts"])), max(map(len, job["prompts"]))
    return Timing(ollama_tokens_per_s(program, gguf, texts, job["new_tokens"], longest + job["new_tokens"] + 1))


def find_program(package: str, name: str) -> str | None:
    program = shutil.which(name, path=ROOT / ".tools" / package / "bin") or shutil.which(name)
    if program is None:
        print(f"{package} is left out, because {name} is neither in .tools nor on the PATH.")
    return program


def exported_gguf(run: TrainedRun, folder: Path) -> Path:
    if not (folder / "gguf").exists():
        run.export("gguf", folder / "gguf", quant="f16")
    [gguf] = (folder / "gguf").glob("*.gguf")
    return gguf


def trained_run(chosen: argparse.Namespace, folder: Path) -> TrainedRun:
    if not (folder / "run").exists():
        options: dict[str, Any] = {"rank": 16, "targets": "all", "steps": 3, "batch": 2, "holdout": 0, "lr": 1e-3}
        TrainingJob(Settings(model=chosen.model, data=chosen.data, out=str(folder / "run"), **options)).train()
    return TrainedRun(folder / "run")


def contenders(chosen: argparse.Namespace, folder: Path) -> dict[str, Callable[[], Timing]]:
    run = trained_run(chosen, folder)
    prompter = Prompter.of_run(run, model_folder(run))
    with Path(chosen.data).open(encoding="utf-8") as lines:
        questions = [json.loads(line)["question"] for line in islice(lines, chosen.replies)]
    prompts = [prompter.ids([{"role": "user", "content": question}]) for question in questions]
    job = {"model": str(model_folder(run)), "adapter": str(run.adapter), "prompts": prompts}
    every = job | {"new_tokens": chosen.new_tokens, "memory_gib": chosen.memory_gib}
    one, few = every | {"prompts": prompts[:1]}, every | {"prompts": prompts[: chosen.few]}
    found: dict[str, Callable[[], Timing]] = {
        OURS: partial(in_a_process, "trickletune", every, folder),
        STOCK: partial(in_a_process, "transformers", every, folder),
        "transformers, adapter merged": partial(in_a_process, "transformers-merged", every, folder),
        OURS_ALONE: partial(in_a_process, "trickletune", one, folder),
    }
    if chosen.before:
        found["before, one at a time"] = partial(in_a_process, "before-alone", few, folder, chosen.before)
        found["before, all at once"] = partial(in_a_process, "before-together", every, folder, chosen.before)
    if program := find_program("llama.cpp", "llama-batched-bench"):
        found["llama.cpp, F16"] = partial(llama_cpp, program, exported_gguf(run, folder), every)
        found["llama.cpp, F16, one reply"] = partial(llama_cpp, program, exported_gguf(run, folder), one)
    if program := find_program("ollama", "ollama"):
        found["Ollama, F16"] = partial(ollama, program, exported_gguf(run, folder), every, prompter)
        found["Ollama, F16, one reply"] = partial(ollama, program, exported_gguf(run, folder), one, prompter)
    return {name: contender for name, contender in found.items() if not chosen.only or name in chosen.only}


def report(timings: dict[str, list[Timing]]) -> bool:
    """Print the medians and their ratios, and return whether all of Trickletune's replies were transformers'."""
    rates = {name: statistics.median(timing.tokens_per_s for timing in rounds) for name, rounds in timings.items()}
    expected, all_agree = timings[STOCK][0].replies if STOCK in timings else None, True
    print(f"\n{'':<32}{'tokens/s':>10}{'ours over it':>14}{'peak GiB':>10}  replies equal to transformers'")
    for name, rounds in timings.items():
        ratio = f"{rates[OURS] / rates[name]:.2f}x" if OURS in rates else ""
        peak = f"{max(timing.peak_gib or 0 for timing in rounds):.2f}" if rounds[0].peak_gib else ""
        pairs = [pair for timing in rounds for pair in zip(timing.replies or (), expected or (), strict=False)]
        equal = sum(reply == stock for reply, stock in pairs)
        all_agree &= name not in (OURS, OURS_ALONE) or equal == len(pairs)
        print(f"{name:<32}{rates[name]:>10.1f}{ratio:>14}{peak:>10}  {f'{equal} of {len(pairs)}' if pairs else ''}")
    return all_agree


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", help="a JSONL file with a question and an answer in each row")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--replies", type=int, default=64)
    parser.add_argument("--new-tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--memory-gib", type=float, help="Trickletune's budget")
    parser.add_argument("--before", type=lambda path: Path(path).resolve(), help="a checkout with generation/greedy.py")
    parser.add_argument("--few", type=int, default=3, help="how many replies that checkout gives one at a time")
    parser.add_argument("--only", action="append", metavar="NAME", help="run this contender; may be repeated")
    parser.add_argument("--keep", type=Path, metavar="DIR", help="keep the adapter and the GGUF here, and reuse them")
    chosen = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        folder = (chosen.keep or Path(scratch)).resolve()
        folder.mkdir(parents=True, exist_ok=True)
        turns = contenders(chosen, folder)
        timings: dict[str, list[Timing]] = {name: [] for name in turns}
        for number in range(1, chosen.rounds + 1):
            for name, contender in turns.items():
                timings[name].append(contender())
                print(f"Round {number}, {name}: {timings[name][-1].tokens_per_s:.1f} tokens a second", flush=True)
    if not report(timings):
        raise SystemExit("Trickletune's tokens differ from those of transformers.")


if __name__ == "__main__":
    main()
