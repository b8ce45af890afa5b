"""Measures how many of a page's invented facts a model recalls: untrained, trained on the text, and on written pairs.

    python -m benchmarks.recall FOLDER [--ollama NAME] [--set NAME=VALUE ...] [--only VARIANT ...]

The writer is SmolLM2-1.7B-Instruct: in our own engine and, with --ollama, that model in this computer's Ollama. The 20
questions were written before it saw the page, and it never sees them. A reply is right if it contains one of the listed
answers, so the scorecard's grading plays no part. FOLDER keeps the pairs and the runs, and what is there is reused.
"""

import argparse
import json
import re
import time
from pathlib import Path
from typing import Any

from trickletune.engine.api.documents import Documents
from trickletune.engine.api.job import TrainingJob
from trickletune.engine.api.scoring import score_run
from trickletune.engine.events import Step
from trickletune.engine.hardware.ollama_server import local_address, unload_ollama
from trickletune.engine.inference.chat import LocalAnswerer, RunChat
from trickletune.engine.projects.goals import GOALS
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Settings
from trickletune.engine.units import duration_text

PAGE = Path(__file__).parent / "recall_data" / "orlovane.md"
QUESTIONS: list[tuple[str, list[str]]] = json.loads(PAGE.with_name("questions.json").read_bytes())["questions"]
WRITER, STUDENT = "HuggingFaceTB/SmolLM2-1.7B-Instruct", "HuggingFaceTB/SmolLM2-360M-Instruct"
_REPLY_TOKENS = 40


def write_pairs(out: Path, **writer: str) -> Path:
    documents, started = Documents(PAGE), time.monotonic()
    plan, written = documents.plan_questions(out, **writer), documents.write_questions(out, **writer)
    if plan.requests:
        print(plan.verdict, f"It took {duration_text(time.monotonic() - started)}.", written.sentence, *written.lines())
    return out


def trained(out: Path, data: list[Path], changes: dict[str, Any]) -> Run:
    """Train as the page does for the goal Documents, unless that has been done."""
    if not (out.exists() and Run(out).is_finished):
        goal = GOALS["documents"].page_settings
        chosen = {"model": STUDENT, "rank": goal.rank, "dtype": goal.dtype, "sources": data, "out": out} | changes
        TrainingJob(Settings.from_json(chosen)).train()
    return Run(out)


def replies(run: Run, base: bool, system: str | None = None) -> list[str]:
    """Ask the questions in the model's own chat format."""
    chat = RunChat(run, None if base else run.tuned_weights)
    conversations = [[{"role": "user", "content": question}] for question, _ in QUESTIONS]
    return LocalAnswerer(chat, base, system=system).answer(conversations, _REPLY_TOKENS)


def report(variant: str, run: Run, base: bool = False, system: str | None = None) -> None:
    given = replies(run, base, system)
    wrong = [
        f"{question} {reply!r}"
        for (question, answers), reply in zip(QUESTIONS, given, strict=True)
        if not any(re.search(rf"\b{re.escape(answer)}", reply, re.IGNORECASE) for answer in answers)
    ]
    steps = run.event_log.of(Step)
    training = "" if base else f", after {len(steps)} updates in {duration_text(sum(each.seconds for each in steps))}"
    print(f"{variant}: {len(given) - len(wrong)} of {len(given)} right{training}", flush=True)
    if len(wrong) < len(given) / 2:
        print(*(f"    {line}" for line in wrong), sep="\n", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--ollama", metavar="NAME")
    parser.add_argument("--set", action="append", default=[], metavar="NAME=JSON", help="a setting, such as epochs=3")
    parser.add_argument("--only", action="append", choices=("text", "engine", "ollama"))
    parser.add_argument("--score", action="store_true", help="also print each run's own scorecard")
    chosen = parser.parse_args()
    folder, wanted = chosen.folder.absolute(), chosen.only or ["text", "engine", *["ollama"] * bool(chosen.ollama)]
    changes = {name: json.loads(value) for name, _, value in (each.partition("=") for each in chosen.set)}
    writers = {"engine": {"model": WRITER}, "ollama": {"server": local_address(), "server_model": chosen.ollama}}
    folder.mkdir(parents=True, exist_ok=True)
    for variant in wanted:
        pairs = [write_pairs(folder / f"{variant}.jsonl", **writers[variant])] if variant in writers else []
        if variant == "ollama":
            unload_ollama()
        run = trained(folder / re.sub(r"[^\w.-]", "", "-".join([variant, *chosen.set])), [PAGE, *pairs], changes)
        if variant == "text":
            report("base", run, base=True)
            report("base, with the page as its system prompt", run, base=True, system=Documents(PAGE).system_prompt())
        report(variant, run)
        if pairs and chosen.score:
            print(score_run(run).verdict.sentence, flush=True)


if __name__ == "__main__":
    main()
