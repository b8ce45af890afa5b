"""Defines the events that a run reports, with one class for each kind.

A worker appends them to the run's `events.jsonl`, as `kind` plus the fields. Kinds and field names are stored, so they
keep their spelling. A number that is not finite is stored as null, which is why losses and norms may be None. A field
that some stored logs lack has a default, and so must any field that is added later.
"""

import time
from dataclasses import dataclass, field
from typing import Any, ClassVar


def _now() -> float:
    return round(time.time(), 3)


@dataclass(frozen=True, kw_only=True)
class Event:
    """Something that happened in a run."""

    kind: ClassVar[str]
    time: float = field(default_factory=_now, compare=False)


@dataclass(frozen=True, kw_only=True)
class PhaseStarted(Event):
    """The worker began a part of its work, such as downloading, training or evaluating."""

    kind = "phase"
    phase: str
    message: str


@dataclass(frozen=True, kw_only=True)
class PhaseProgress(Event):
    """The current phase has done so much of its work. `total` is 0 when it is not known."""

    kind = "progress"
    done: float
    total: float


@dataclass(frozen=True, kw_only=True)
class Note(Event):
    """A sentence for the user."""

    kind = "note"
    message: str


@dataclass(frozen=True, kw_only=True)
class SelfCheckPassed(Event):
    """The engine's gradients matched those of transformers + PEFT, with this worst relative error."""

    kind = "self_check"
    error: float | None


@dataclass(frozen=True, kw_only=True)
class Planned(Event):
    """The worker settled on a plan. The fields are those of `Plan`, and the memory limit that the user had set."""

    kind = "plan"
    fits: bool
    verdict: str
    peak_gib: float
    budget_gib: float
    parts: dict[str, float]
    phases: dict[str, float] = field(default_factory=dict)
    tokens_per_s: float | None
    seconds: tuple[float, float] | None = None
    speed_source: str | None = None
    ram_gib: float | None = None
    remedies: list[dict[str, Any]] = field(default_factory=list)
    scratch_gib: float
    device: str
    notes: list[str]
    layout: dict[str, Any]
    memory_limit: float | None = None


@dataclass(frozen=True, kw_only=True)
class TrainingStarted(Event):
    """The loop is about to run, with `done` of `steps` updates behind it."""

    kind = "start"
    steps: int
    done: int
    blocks: int
    resident: list[int]
    """The decoder blocks whose weights stay in memory. The others are read from disk as they are needed."""


@dataclass(frozen=True, kw_only=True)
class StageStarted(Event):
    """After update `step`, the blocks in `trained` are the ones whose base weights are trained."""

    kind = "ride"  # the name that run folders have for a stage
    step: int
    trained: list[int]
    sweep: int
    sweeps: int
    resident: list[int]


def _if_measured() -> Any:
    """Declare a field that is stored only by a run whose objective measures it."""
    return field(default=None, metadata={"optional": True})


@dataclass(frozen=True, kw_only=True)
class Judged(Event):
    """What an update or an evaluation reports beside its loss, if its objective learns from feedback."""

    accuracy: float | None = _if_measured()
    """The share of the pairs or the verdicts that the model ranks as the data does."""
    reward: float | None = _if_measured()
    """The mean reward of the generated replies."""
    reply_tokens: float | None = _if_measured()
    """Their mean length."""
    equal_groups: float | None = _if_measured()
    """The share of the prompts whose replies all got the same reward, and so taught nothing."""


@dataclass(frozen=True, kw_only=True)
class Step(Judged):
    """An update was made. `loss` is from before it, and `steps` is the expected total."""

    kind = "step"
    step: int
    loss: float | None
    tokens: int
    seconds: float
    peak_gib: float
    lr: float
    grad_norm: float | None
    reading_s: float
    """The part of `seconds` that was spent waiting for weights."""
    optimizer_s: float
    flop: int = 0
    """The floating-point operations in the linear layers and the output head."""
    steps: int


@dataclass(frozen=True, kw_only=True)
class Evaluated(Judged):
    """The held-out examples were evaluated after update `step`. A run on rewards has a reward, and no loss."""

    kind = "eval"
    step: int
    loss: float | None
    perplexity: float | None
    seconds: float
    parts: list[float] = field(default_factory=list)
    """What each family of held-out examples adds to `score`, in the same order at every evaluation of a run."""
    examples: int | None = _if_measured()

    @property
    def score(self) -> float | None:
        """The figure by which checkpoints are compared, of which less is better: the loss, or minus the reward."""
        return self.loss if self.reward is None else -self.reward


@dataclass(frozen=True, kw_only=True)
class Recalled(Event):
    """After update `step`, the model gave back `recalled` of `asked` replies that it was taught, word for word."""

    kind = "recall"
    step: int
    asked: int
    recalled: int
    token_share: float
    """The share of those replies' tokens that it would have chosen itself."""

    @property
    def sentence(self) -> str:
        return (
            f"Asked {self.asked:,} of the questions that it was taught, it gives {self.recalled:,} of the replies word "
            f"for word, and {self.token_share:.0%} of their word pieces."
        )


@dataclass(frozen=True, kw_only=True)
class Saving(Event):
    """A checkpoint is about to be written."""

    kind = "saving"
    step: int


@dataclass(frozen=True, kw_only=True)
class Saved(Event):
    """A checkpoint is safely on the disk."""

    kind = "saved"
    step: int
    seconds: float


@dataclass(frozen=True, kw_only=True)
class LayoutTuned(Event):
    """The autotuner changed how memory is spent."""

    kind = "tuned"
    message: str
    resident: list[int]
    layout: dict[str, Any]


@dataclass(frozen=True, kw_only=True)
class SearchEvent(Event):
    """Something that happened in the search for a learning rate, which had taken `spent_s` by then."""

    spent_s: float = 0


@dataclass(frozen=True, kw_only=True)
class SearchPlanned(SearchEvent):
    """These rates are to be compared after each of the updates in `rounds`, for a run of `steps` updates."""

    kind = "search"
    rates: tuple[float, ...]
    """The first is the one that the run would have had without a search."""
    rounds: tuple[int, ...]
    steps: int
    held_out: int
    """The number of examples that they are compared on."""
    untrained_loss: float | None
    update_s: float
    evaluation_s: float


@dataclass(frozen=True, kw_only=True)
class TrialAdvanced(SearchEvent):
    """The trial of a rate has made an update."""

    kind = "trial_step"
    lr: float
    step: int


@dataclass(frozen=True, kw_only=True)
class TrialTested(SearchEvent):
    """The trial of a rate had this held-out loss after update `step`."""

    kind = "trial_eval"
    lr: float
    step: int
    loss: float | None


@dataclass(frozen=True, kw_only=True)
class TrialDropped(SearchEvent):
    """A rate is out after update `step`, because it `diverged` or else because others did better."""

    kind = "trial_dropped"
    lr: float
    step: int
    diverged: bool


@dataclass(frozen=True, kw_only=True)
class RateChosen(SearchEvent):
    """The search has ended. The run goes on with this rate and, if trials were scheduled for it, this length."""

    kind = "rate_chosen"
    lr: float
    steps: int | None
    message: str


@dataclass(frozen=True, kw_only=True)
class BlockEntered(Event):
    """A decoder block is taking a micro-batch. This happens too often to be appended to the log."""

    kind = "block"
    block: int
    backward: bool


@dataclass(frozen=True, kw_only=True)
class RepliesCompared(Event):
    """The best and the worst of an update's replies to one prompt. Only the latest is kept, in a file of its own."""

    kind = "replies"
    step: int = 0
    prompt: str
    best: str
    best_reward: float
    worst: str
    worst_reward: float


@dataclass(frozen=True, kw_only=True)
class Ending(Event):
    """The last event of a worker that was not killed."""

    earlier_result: int | None = None
    """The update whose checkpoint is the run's result, if that is not the last one."""


@dataclass(frozen=True, kw_only=True)
class RunFinished(Ending):
    """The run reached its end."""

    kind = "finished"


@dataclass(frozen=True, kw_only=True)
class RunStopped(Ending):
    """The user stopped the run, and what it had learned is its result."""

    kind = "stopped"


@dataclass(frozen=True, kw_only=True)
class RunPaused(Ending):
    """The user paused the run, and means to resume it."""

    kind = "paused"


@dataclass(frozen=True, kw_only=True)
class RunFailed(Ending):
    """An error ended the run. It is `expected` if the user can put it right, and otherwise a fault of ours."""

    kind = "failed"
    message: str
    expected: bool = False
    resumable: bool = True
    overflowed: bool = False
    """True if the numbers outgrew fp16, so that a resume must go on in fp32."""


STORED_KINDS: dict[str, type[Event]] = {
    event.kind: event
    for event in (
        PhaseStarted,
        PhaseProgress,
        Note,
        SelfCheckPassed,
        Planned,
        TrainingStarted,
        StageStarted,
        Step,
        Evaluated,
        Recalled,
        Saving,
        Saved,
        LayoutTuned,
        SearchPlanned,
        TrialAdvanced,
        TrialTested,
        TrialDropped,
        RateChosen,
        RunFinished,
        RunStopped,
        RunPaused,
        RunFailed,
    )
}
"""The class of each kind of event that a log may hold."""
