"""Changes the written questions. Each function is an edit of the sources, as `data/edits.py` describes."""

from dataclasses import replace
from pathlib import Path

from trickletune.engine.data.rows import row_id
from trickletune.engine.data.written import Pair, PairsFile
from trickletune.engine.errors import UserError
from trickletune.engine.projects.questions import questions_source, with_questions
from trickletune.engine.settings import Source
from trickletune.ui.data.edits import Edited

EDIT, DROP, PUT_BACK, DROP_DOCUMENT = "edit-pair", "drop-pair", "put-pair-back", "drop-document"


def id_of(pair: Pair) -> str:
    """Return the id by which a source's `leave_out` knows a pair."""
    return row_id(pair.to_json())


def after_click(sources: list[Source], index: int, action: str, key: str) -> Edited:
    """Drop a pair or all those on a document, or put one back. A dropped pair stays in the file, and is left out."""
    if not (source := questions_source(sources)) or action not in (DROP, PUT_BACK, DROP_DOCUMENT):
        return Edited(sources, index)
    ids = (
        [id_of(pair) for pair in _read(source).pairs if pair.origin.document == key]
        if action == DROP_DOCUMENT
        else [key]
    )
    others = [each for each in source.leave_out or () if each not in ids]
    changed = replace(source, leave_out=others if action == PUT_BACK else [*others, *ids])
    return Edited([changed if each is source else each for each in sources], index)


def with_edited_pair(sources: list[Source], index: int, key: str, question: str, answer: str) -> Edited:
    """Change one pair. Its rewordings get the new answer too, since they would otherwise teach the old one."""
    question, answer = (text.strip().encode(errors="replace").decode() for text in (question, answer))
    if not (question and answer):
        raise UserError("A question and its answer cannot be empty. To be rid of the pair, click Drop.")
    source = questions_source(sources)
    content = _read(source) if source else PairsFile([], [])
    if not source or not (old := next((pair for pair in content.pairs if id_of(pair) == key), None)):
        raise UserError("The questions have changed since. Choose that one again.")
    if (question, answer) == (old.question, old.answer):
        return Edited(sources, index)
    pairs, left_out = [], list(source.leave_out or ())
    for pair in content.pairs:
        is_a_rewording = (pair.origin.request, pair.origin.fact) == (old.origin.request, old.origin.fact)
        if pair is old or (is_a_rewording and pair.answer == old.answer != answer):
            pairs.append(Pair(question if pair is old else pair.question, answer, replace(pair.origin, edited=True)))
            left_out += [id_of(pairs[-1])] * (id_of(pair) in left_out)
        else:
            pairs.append(pair)
    sources = [replace(each, leave_out=left_out) if each is source else each for each in sources]
    return Edited(with_questions(sources, replace(content, pairs=pairs)), index)


def _read(source: Source) -> PairsFile:
    return PairsFile.read(Path(source.path or ""))
