"""A random 32B-shaped model in NF4 on a GPU: python -m benchmarks.gpu

Needs 90 GB of disk, a card that can hold 18 GB of weights for the resident run, and no download.
"""

import argparse
import os
import tempfile
from pathlib import Path

from trickletune.engine.check.trial_model import write_random_model
from trickletune.engine.planning.catalogue import catalogue

from benchmarks.contenders.job import Job
from benchmarks.contest import contest, ours
from benchmarks.random_examples import random_examples


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda:0")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--layers", type=int, default=64, help="fewer, for a smaller disk or card")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory(dir=".") as scratch:
        os.environ["TRICKLETUNE_HOME"] = os.fspath(Path(scratch).resolve())  # so that the 4-bit copy goes with it
        model = os.fspath(Path(scratch).resolve() / "model")
        config = catalogue()["Qwen/Qwen2.5-32B"].config | {"num_hidden_layers": arguments.layers}
        write_random_model(Path(model), config)

        def job(batch: int) -> Job:
            return Job(model=model, examples=random_examples(3 * batch, 1024), batch=batch, device=arguments.device)

        small_card = {"3.5 GiB": ours(method="qlora", memory_gib=3.5)}
        contest("32B, 1,024 tokens an update", job(1), small_card, arguments.rounds)
        windows = {"Resident": arguments.layers, "Streamed": 0}
        contenders = {name: ours(method="qlora", window=window) for name, window in windows.items()}
        contest("32B, 8,192 tokens an update", job(8), contenders, arguments.rounds)


if __name__ == "__main__":
    main()
