"""Adds, replaces and removes sources, without ever losing one that the user may want back.

A source with the name of an earlier one is a corrected version of it, and not more data. It is read before it takes the
earlier one's place, and inherits the choices that were made for that.
"""

import codecs
from dataclasses import replace
from pathlib import Path

from trickletune.engine.data.preview import preview
from trickletune.engine.projects.labels import listed
from trickletune.engine.projects.questions import comes_with_the_app
from trickletune.engine.settings import Source
from trickletune.ui.data.edits import Edited, Undo, without_lost_columns

_BYTES_INSPECTED = 1_000_000
_CHOICES_THAT_LAPSE = {
    "encoding": "encoding",
    "sheet": "sheets",
    "speaker": "speaker",
    "columns": "columns",
    "prompt_template": "template",
}
"""The fields of a source that may not fit a new version of its file, and what the page calls each."""


def added(sources: list[Source], index: int, new: list[Source]) -> Edited:
    """Add some sources, which replace the sample and their own earlier versions."""
    if not new:
        return Edited(sources, index)
    result = [source for source in sources if not comes_with_the_app(source)]
    own = {identity(source): source for source in result}
    gone, remarks, refusals, shown = [], [], [], []
    for source in new:
        old = own.pop(identity(source), None)  # two files that are dropped together never replace each other
        if old is None:
            shown.append(len(result))
            result.append(source)
            continue
        version = _with_choices_of(old, source)
        if not (seen := preview(version)).is_readable and preview(old).is_readable:
            refusals.append(f"The new {old.name} cannot be used, so the earlier one is kept. {seen.problem}")
            continue
        shown.append(result.index(old))
        result[shown[-1]] = version
        if version != old:
            gone.append(old)
        if lapsed := [
            word for name, word in _CHOICES_THAT_LAPSE.items() if getattr(old, name) != getattr(version, name)
        ]:
            remarks.append(f"These choices do not fit the new {old.name}, and are worked out anew: {listed(lapsed)}.")
    done = f"Replaced the earlier {_names(gone)}. To use both versions, rename one."
    undo = Undo(done, sources, gone) if gone else None
    return Edited(result, shown[0] if shown else index, undo, " ".join(remarks), " ".join(refusals))


def removed(sources: list[Source], index: int) -> Edited:
    """Remove the selected source."""
    gone = sources[index : index + 1]
    undo = Undo(f"Removed {_names(gone)}.", sources, gone) if gone else None
    return Edited([*sources[:index], *sources[index + 1 :]], 0, undo)


def kept_alone(sources: list[Source], index: int) -> Edited:
    """Remove every source but the selected one."""
    gone = [*sources[:index], *sources[index + 1 :]]
    if not gone:
        return Edited(sources, index)
    return Edited([replace(sources[index], held_out=None)], 0, Undo(f"Removed {_names(gone)}.", sources, gone))


def undone(sources: list[Source], undo: Undo) -> Edited:
    """Bring back what went, with the shares as they were. Other choices that were made since then stay."""
    now, restored = list(sources), []
    for old in undo.before:
        went = old in undo.gone
        stayed = [source for source in undo.before if source not in undo.gone and identity(source) == identity(old)]
        current = next((source for source in now if identity(source) == identity(old)), None)
        if current and not (went and stayed):
            now.remove(current)
        if went:
            restored.append(old)
        elif current:
            restored.append(replace(current, share=old.share, held_out=old.held_out))
    return Edited([*restored, *now], restored.index(undo.gone[0]))


def identity(source: Source) -> tuple[str, str | None, str | None, bool]:
    """Return what two versions of one source have in common."""
    return source.name, source.config, source.split, bool(source.corrections)


def _names(sources: list[Source]) -> str:
    return listed([source.name for source in sources])


def _with_choices_of(old: Source, new: Source) -> Source:
    """Return the new version of a source, with those of the old one's choices that still apply."""
    if new.hub:
        return replace(old, max_rows=new.max_rows)
    source = replace(old, path=new.path)
    if source.encoding and source.path != old.path and _is_utf8(Path(source.path or "")):
        source = replace(source, encoding=source.encoding if _is_utf8(Path(old.path or "")) else None)
    if source.sheet:
        sheets = preview(replace(source, sheet=None)).sheets
        source = replace(source, sheet=[name for name in source.sheet if name in sheets])
    if source.speaker and source.speaker not in preview(replace(source, speaker=None)).speakers:
        source = replace(source, speaker=None)
    return without_lost_columns(source)


def _is_utf8(path: Path) -> bool:
    """Return whether a file starts as UTF-8 does. An editor often saves in that, whatever the file was in before."""
    try:
        with path.open("rb") as file:
            codecs.getincrementaldecoder("utf-8")().decode(file.read(_BYTES_INSPECTED))
    except (OSError, UnicodeDecodeError):
        return False
    return True
