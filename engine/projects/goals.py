"""Lists what a user may want to teach, with sample data, a LoRA rank and an honest expectation for each goal."""

from dataclasses import dataclass, replace

from trickletune.assets import ASSETS
from trickletune.engine.errors import UserError
from trickletune.engine.paths import stored_path
from trickletune.engine.settings import Settings, Source

FIRST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough that a first run takes minutes on any computer


@dataclass(frozen=True)
class Goal:
    """One answer to the question "What do you want to teach?"."""

    label: str
    sample_file: str
    expectation: str
    rank: int
    objective: str = "sft"

    @property
    def sample(self) -> Source:
        return Source(path=str(ASSETS / "samples" / self.sample_file))

    @property
    def settings(self) -> Settings:
        """What a new project with this goal starts from. Whatever differs from these is the user's own change."""
        return Settings(model=FIRST_MODEL, rank=self.rank, objective=self.objective)

    @property
    def page_settings(self) -> Settings:
        """The same for a project that is made on the page, which shows faster arithmetic as a box to untick."""
        return replace(self.settings, dtype="fastest")


GOALS = {
    "voice": Goal(
        "A voice",
        "captain.jsonl",
        "A manner of speaking is the easiest thing to teach. Fifty to a few hundred replies in that voice will do.",
        rank=16,
    ),
    "answers": Goal(
        "Answers to questions",
        "captain.jsonl",
        "It learns how to answer sooner than what is true, and may still make things up. "
        "Ask each question in several ways.",
        rank=32,
    ),
    "format": Goal(
        "A format",
        "notes_to_json.jsonl",
        "Formats are learned quickly and well. Give about a hundred varied inputs, each with the exact output.",
        rank=8,
    ),
    "categories": Goal(
        "Sort into categories",
        "tickets.csv",
        "Even a small model learns to sort well. Give a table of texts, each with its label, and at least 20 of each "
        "label. The scorecard then says how many it gets right.",
        rank=8,
    ),
    "documents": Goal(
        "Documents",
        "lighthouse.txt",
        "Text alone teaches a style. To teach its facts, a model first writes questions and answers from it, and "
        "the scorecard then says how many it recalls.",
        rank=32,
    ),
    "preferences": Goal(
        "Better answers",
        "preferences.jsonl",
        "It learns which of two answers you prefer, and leans that way. Give a few hundred questions, each with a "
        "better and a worse answer. It works best on a model that can nearly do the job already.",
        rank=16,
        objective="dpo",
    ),
}
"""The keys are stored in project files."""
FIRST_GOAL = next(iter(GOALS))


@dataclass(frozen=True)
class Example:
    """A ready-made project, which trains on its goal's sample."""

    name: str
    about: str


EXAMPLES = {
    "voice": Example("A ship's captain", "It answers like an old sailor."),
    "format": Example("Notes to JSON", "It turns a diary note into tidy fields."),
    "categories": Example("A shop's inbox", "It sorts customers' messages into six kinds."),
    "documents": Example("A lighthouse diary", "It writes on in the keeper's style."),
}
"""The ready-made projects, by goal."""


def goal_named(name: str) -> Goal:
    """Return the goal with that key, or refuse with the list of goals."""
    if name not in GOALS:
        raise UserError(f"There is no goal {name!r}. Choose one of {', '.join(GOALS)}.")
    return GOALS[name]


def likely_goal(settings: Settings) -> str:
    """Return the goal that settings from outside any project were most likely made for, by their sample and rank."""
    samples = {source.name for source in settings.all_sources if is_sample(source)}
    return max(GOALS, key=lambda name: (GOALS[name].sample_file in samples, GOALS[name].rank == settings.rank))


def is_sample(source: Source) -> bool:
    """Return whether a source is one of the app's samples.

    Only the end of its path is compared, since a project or a past run may name the copy in an earlier version's
    folder, or on another computer.
    """
    ends = {(ASSETS.name, "samples", goal.sample_file) for goal in GOALS.values()}
    return stored_path(source.path or "").parts[-3:] in ends


def with_installed_sample(source: Source) -> Source:
    """Point a sample at the copy that came with this version. Any other source is returned as it is."""
    return replace(source, path=str(ASSETS / "samples" / source.name)) if is_sample(source) else source
