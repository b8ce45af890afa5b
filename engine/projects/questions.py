"""Keeps the questions that were written from a project's documents, as one source of its data.

As with corrections, each change writes a new version of the file, so a past run keeps the version that it had.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

from trickletune.engine.data.written import PairsFile, first_pair
from trickletune.engine.errors import UserError
from trickletune.engine.projects.added_data import delete_unless_used, new_entry
from trickletune.engine.projects.goals import GOALS, is_sample
from trickletune.engine.projects.project import Project, projects_locked
from trickletune.engine.settings import Source

_FILE_NAME = "questions.jsonl"


def questions_source(sources: Sequence[Source]) -> Source | None:
    """Return the first source that is a file of written pairs, and is learned."""
    return next((each for each in sources if each.path and not each.held_out and first_pair(Path(each.path))), None)


def questions_file(sources: Sequence[Source]) -> Path | None:
    source = questions_source(sources)
    return Path(source.path) if source and source.path else None


def comes_with_the_app(source: Source) -> bool:
    """Return whether a source is a sample or holds questions on one, so that the user's own data replaces it."""
    pair = first_pair(Path(source.path)) if source.path and source.name == _FILE_NAME else None
    return is_sample(source) or (pair is not None and pair.origin.passage in _text_of_the_sample())


def _text_of_the_sample() -> str:
    return Path(GOALS["documents"].sample.path or "").read_text(encoding="utf-8")


def with_questions(sources: Sequence[Source], content: PairsFile) -> list[Source]:
    """Write a new version of the file, and return the sources with that in place of the old one."""
    content.write(path := _new_version(sources))
    return _with_version(sources, path)


@contextmanager
def next_questions_file(project: Project) -> Iterator[Path]:
    """Yield where to write a project's questions. However the block ends, what is there joins the project's data."""
    path = _new_version(project.settings.sources)
    try:
        yield path
    finally:
        with projects_locked():
            if path.exists():
                settings = project.settings
                project.choose(replace(settings, sources=_with_version(settings.sources, path)))
            with suppress(UserError, OSError):  # Storage then lists it as data that no project uses
                delete_unless_used([path.parent])


def _new_version(sources: Sequence[Source]) -> Path:
    (entry := new_entry()).mkdir(parents=True)
    old = questions_source(sources)
    return entry / (old.name if old else _FILE_NAME)


def _with_version(sources: Sequence[Source], path: Path) -> list[Source]:
    if old := questions_source(sources):
        return [replace(each, path=str(path)) if each is old else each for each in sources]
    learned = [each for each in sources if each.is_mixed_by_share]
    if all(each.share for each in learned):  # which would leave the questions no share
        sources = [replace(each, share=None) for each in sources]
    return [*sources, Source(path=str(path))]
