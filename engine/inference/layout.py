"""Takes a new file to be laid out like a run's own data, so that its rows make the prompts that training made."""

from dataclasses import replace
from itertools import islice
from pathlib import Path

from trickletune.engine.data.formats.opening import read_records
from trickletune.engine.data.ledger import Ledger
from trickletune.engine.data.mapping import placeholders
from trickletune.engine.data.names import normalised_name
from trickletune.engine.data.summary import Summary
from trickletune.engine.runs.folder import Run
from trickletune.engine.settings import Source

_COLUMN_CHOICES = ("prompt_column", "context_column", "prompt_template", "response_column", "text_column")
_OTHER_CHOICES = ("speaker", "reasoning", "mask_private", "use")
_RECORDS_INSPECTED = 200


def laid_out_like_training(run: Run, path: Path, needs_answers: bool = True) -> Source:
    """Return a source for the file, with the columns that the run's data was read by, if the file has them."""
    learned = [source for source in run.settings.all_sources if not source.held_out]
    plain = Source(path=str(path), **{name: getattr(source, name) for source in learned[:1] for name in _OTHER_CHOICES})
    with_columns = [source for source in learned if any(getattr(source, name) for name in _COLUMN_CHOICES)]
    if guessed := Summary.open(run.data_folder).report.chosen_columns:
        with_columns.append(replace(plain, **guessed))
    if not (with_columns and path.is_file()):
        return plain
    for source in with_columns:
        alike = replace(plain, **{name: getattr(source, name) for name in (*_COLUMN_CHOICES, *_OTHER_CHOICES)})
        records = islice(read_records(path, alike, Ledger()), _RECORDS_INSPECTED)
        present = {normalised_name(name) for record in records for name in record.fields}
        needed = {*source.columns, *placeholders(source.prompt_template or "")}
        if set(map(normalised_name, needed if needs_answers else needed - {source.response_column})) <= present:
            return alike
    return plain
