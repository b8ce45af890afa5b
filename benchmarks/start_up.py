"""Time from the command to its first work: python -m benchmarks.start_up gsm8k_train.jsonl [--against CHECKOUT]

`train` is timed until its first update begins, without a held-out set and with default settings, under which the model
is evaluated first. `chat` is timed until it has printed a reply of one token. All are warm: each checkout has an app
folder and a bytecode cache of its own, which an untimed run fills. The checkouts take turns in every round.
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CASES = {"train": "train --holdout 0", "defaults": "train", "chat": "chat"}
POLL_S = 0.1  # the time is the event's own, so looking seldom costs no accuracy


@dataclass(frozen=True)
class Checkout:
    """One copy of the source, and the folder for all that its commands write."""

    source: Path
    scratch: Path
    training: tuple[str, ...]
    """The arguments that every `train` gets."""

    @contextmanager
    def running(self, *arguments: str) -> Iterator[subprocess.Popen[bytes]]:
        """Yield a running command, and kill it afterwards."""
        environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
        environment |= {"PYTHONPATH": str(self.source), "PYTHONUNBUFFERED": "1"}
        environment |= {"TRICKLETUNE_HOME": str(self.scratch / "home")}
        environment.setdefault("PYTHONPYCACHEPREFIX", str(self.scratch / "bytecode"))
        command = [sys.executable, "-P", "-m", "trickletune", *arguments]
        self.scratch.mkdir(parents=True, exist_ok=True)
        with (
            (self.scratch / "log.txt").open("wb") as log,
            subprocess.Popen(command, env=environment, stdout=subprocess.PIPE, stderr=log) as process,
        ):
            try:
                yield process
            finally:
                process.kill()

    def failure(self) -> RuntimeError:
        return RuntimeError(f"A command failed in {self.source}:\n{(self.scratch / 'log.txt').read_text('utf-8')}")

    def warm_up(self, cases: list[str]) -> None:
        """Fill the caches, and leave a run to chat with."""
        if not (run := self.scratch / "tuned").exists():
            with self.running(*self.training, "--holdout=0", "--steps=1", "--batch=1", f"--out={run}") as process:
                process.communicate()
                if process.returncode:
                    raise self.failure()
        for case in cases:
            self.seconds(case)

    def seconds(self, case: str) -> float:
        if case == "chat":
            return self._until_first_token()
        return self._until_first_update(*CASES[case].split()[1:])

    def _until_first_token(self) -> float:
        started = time.time()
        with self.running("chat", str(self.scratch / "tuned"), "--prompt=Name a colour.", "--max-new-tokens=1") as chat:
            if not (chat.stdout and chat.stdout.read(1)):
                raise self.failure()
            return time.time() - started

    def _until_first_update(self, *flags: str) -> float:
        run = self.scratch / "timed"
        shutil.rmtree(run, ignore_errors=True)
        started = time.time()
        with self.running(*self.training, *flags, f"--out={run}") as process:
            while (began := training_began(run)) is None:
                if process.poll() is not None:
                    raise self.failure()
                time.sleep(POLL_S)
        return began - started


def training_began(run: Path) -> float | None:
    """Return when the run's first update began, or None if it has not yet."""
    log = run / "events.jsonl"
    lines = log.read_text(encoding="utf-8").split("\n")[:-1] if log.exists() else []
    return next((event["time"] for event in map(json.loads, lines) if event.get("phase") == "train"), None)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path)
    parser.add_argument("--against", type=Path, metavar="CHECKOUT", help="another checkout, to compare with")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--folder", type=Path, help="keep the caches here, for the next time")
    arguments = parser.parse_args()
    training = ("train", f"--model={arguments.model}", f"--data={arguments.data.absolute()}", "--rank=16")
    sources = {"this": Path(__file__).resolve().parents[1], "other": arguments.against}
    with tempfile.TemporaryDirectory() as temporary:
        folder = (arguments.folder or Path(temporary)).absolute()
        checkouts = {name: Checkout(path.absolute(), folder / name, training) for name, path in sources.items() if path}
        for checkout in checkouts.values():
            checkout.warm_up(arguments.cases)
        for case in arguments.cases:
            rounds = [[checkout.seconds(case) for checkout in checkouts.values()] for _ in range(arguments.rounds)]
            medians = []
            for name, times in zip(checkouts, zip(*rounds, strict=True), strict=True):
                medians.append(statistics.median(times))
                print(f"{CASES[case]:<18} {name:<5} {medians[-1]:6.2f} s ({min(times):.2f} to {max(times):.2f})")
            if arguments.against:
                print(f"{CASES[case]:<18} ratio {medians[0] / medians[1]:6.2f}")


if __name__ == "__main__":
    main()
