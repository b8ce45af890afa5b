"""Trickletune on rows of text, as a user runs it. The options are settings."""

from trickletune.engine.events import PhaseStarted, Step

from benchmarks.contenders.job import ALPHA, RANK, Job, Outcome, serve
from trickletune import Settings, TrainingJob


def train(job: Job) -> Outcome:
    """Time the run from the start of any reference pass to the end of its last update."""
    fixed = {"batch": job.batch, "rank": RANK, "alpha": ALPHA, "lr": job.lr, "epochs": 1, "holdout": 0, "out": "run"}
    settings = {"model": job.model, "data": job.examples, "device": job.device} | fixed | job.options
    log = TrainingJob(Settings.from_json(settings)).train(progress=False).event_log
    began, steps = next(each for each in log.of(PhaseStarted) if each.phase in ("reference", "train")), log.of(Step)
    return Outcome(seconds=steps[-1].time - began.time, peak_gib=max(step.peak_gib for step in steps))


if __name__ == "__main__":
    serve(train)
