"""Streams a sample of a Hugging Face data set into a JSON Lines file that is read like any other.

Data sets are often sorted, by label for one, so the sample is drawn at random from all that can be read in fair time.
"""

import heapq
import json
import os
import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hf
from huggingface_hub import errors
from trickletune.engine.cache import build_once, cache_folder
from trickletune.engine.errors import UserError
from trickletune.engine.settings import Source
from trickletune.engine.tasks import Progress, no_progress, run_task, run_with_progress
from trickletune.engine.units import MIB
from trickletune.engine.weights.hub import is_hub_id, require_usable_proxy

# Sampling reads so many bytes for each row that it keeps, spread over up to so many of the data set's files.
_BYTES_READ_PER_ROW, _LEAST_BYTES_READ = 100 * 1024, 64 * MIB
_FILES_READ = 16
_ROWS_BETWEEN_REPORTS = 500
_NOTE_FILE = "note.txt"
_OFFLINE = "Hugging Face could not be reached. Check the internet connection, or use a file on this computer."


@dataclass(frozen=True)
class Suggestion:
    """A data set that the Data tab offers."""

    id: str
    config: str | None
    about: str
    licence: str


SUGGESTIONS = (
    Suggestion("databricks/databricks-dolly-15k", None, "Dolly-15k: instructions and answers", "CC BY-SA 3.0"),
    Suggestion("openai/gsm8k", "main", "GSM8K: school maths, worked out", "MIT"),
    Suggestion("Salesforce/wikitext", "wikitext-2-raw-v1", "WikiText-2: Wikipedia articles", "CC BY-SA 3.0"),
    Suggestion("roneneldan/TinyStories", None, "TinyStories: model-written children's stories", "CDLA-Sharing 1.0"),
)


def search_datasets(words: str) -> list[str]:
    """Return the ids of the most downloaded data sets that match the words."""
    require_usable_proxy()
    try:
        return [found.id for found in hf.list_datasets(search=words, sort="downloads", limit=20)]
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise UserError(f"The search failed: {_OFFLINE}") from error


def list_parts(dataset: str, config: str | None) -> tuple[list[str], list[str]]:
    """Return a data set's configs, and the splits of the given config or else of the first."""
    return run_task(_list_parts_task, dataset, config)


@dataclass(frozen=True)
class Fetched:
    """The rows of a data set that are kept on this computer."""

    path: Path
    note: str
    """A sentence on how they were chosen, if some were left out."""
    other_splits: list[str]


def fetch_rows(source: Source, on_progress: Progress = no_progress, preview: bool = False) -> Fetched:
    """Fetch a source's rows once, so that later runs work offline. A `preview` has the first, which come at once."""
    request = [source.hub, source.config, source.split, source.max_rows, preview]

    def fetch(into: Path) -> None:
        path = into / f"{source.name.rpartition('/')[2][:30]} rows.jsonl"  # messages about a row name its file
        note, other_splits = run_with_progress(on_progress, _stream_rows_task, source, preview, path)
        (into / _NOTE_FILE).write_text("\n".join([note, *other_splits]), encoding="utf-8")

    folder = build_once(cache_folder("datasets", request), fetch)
    note, *other_splits = (folder / _NOTE_FILE).read_text(encoding="utf-8").split("\n")
    return Fetched(next(folder.glob("*rows.jsonl")), note, other_splits)


# The rest runs in a task's process, because importing `datasets` is slow and takes much memory.


def _list_parts_task(dataset: str, config: str | None) -> tuple[list[str], list[str]]:
    """Do the work of `list_parts`."""
    with _datasets(dataset) as datasets:
        configs = datasets.get_dataset_config_names(dataset)
        return configs, datasets.get_dataset_split_names(dataset, config if config in configs else configs[0])


def _stream_rows_task(progress: Progress, source: Source, preview: bool, path: Path) -> tuple[str, list[str]]:
    """Write a sample of a split to a JSON Lines file, without binary data. Return the note, and the other splits."""
    assert source.hub and source.max_rows
    dataset, config, split = source.hub, source.config, source.split
    with _datasets(dataset) as datasets:
        configs = datasets.get_dataset_config_names(dataset)
        if config is None and len(configs) > 1:
            config = datasets.get_dataset_default_config_name(dataset) or ""
        if config is not None and config not in configs:
            raise UserError(f"{dataset} comes in several parts. Choose one of its configs: {', '.join(configs[:30])}.")
        splits = datasets.load_dataset(dataset, config, streaming=True)
        split = split or ("train" if "train" in splits else next(iter(splits)))
        if split not in splits:
            raise UserError(f"{dataset} has no split called {split!r}. Choose one of: {', '.join(splits)}.")
        data, features = splits[split], splits[split].features or {}
        labels = {name: kind.names for name, kind in features.items() if isinstance(kind, datasets.ClassLabel)}
        data = data.decode(False) if features else data
        if preview:
            rows, note = list(islice(data, source.max_rows)), ""
        else:
            rows, note = _sample(data, source.max_rows, progress)
        with path.open("w", encoding="utf-8") as file:
            for row in rows:
                for name, names in labels.items():  # store a class by its name; unlabelled rows hold -1
                    row[name] = names[row[name]] if row[name] in range(len(names)) else None
                file.write(json.dumps(row, default=str) + "\n")
    return note, [name for name in splits if name != split]


def _sample(data: Any, wanted: int, progress: Progress) -> tuple[list[dict[str, Any]], str]:
    """Return rows that are drawn at random from a streamed split, in its own order, and a sentence on the draw.

    Each row gets a random key, and those with the highest keys so far are kept (reservoir sampling).
    """
    files = min(_FILES_READ, data.num_shards)
    bytes_left, is_whole = max(_LEAST_BYTES_READ, wanted * _BYTES_READ_PER_ROW), True
    chance, read = random.Random(0), 0
    kept: list[tuple[float, int, dict[str, Any]]] = []
    for number in range(files):
        stop_at = bytes_left - bytes_left // (files - number)
        # This part is a run of files, of which a large data set has time for only the first.
        for row in data.shard(files, number, contiguous=True):
            if bytes_left < stop_at and read >= wanted * (number + 1) / files:
                is_whole = False
                break
            read, bytes_left = read + 1, bytes_left - sum(map(_cell_bytes, row.values()))
            keep = heapq.heappush if len(kept) < wanted else heapq.heappushpop
            keep(kept, (chance.random(), read, _without_binary(row)))
            if read % _ROWS_BETWEEN_REPORTS == 0:
                progress(read, 0)
    rows = [row for _, _, row in sorted(kept, key=lambda entry: entry[1])]
    if is_whole:
        return rows, f"{wanted:,} of its {read:,} rows are drawn at random." if read > wanted else ""
    return rows, (
        f"It is too large to read whole, so {len(rows):,} rows are drawn at random from {read:,}, which come from the "
        f"start of {files} of its {data.num_shards:,} files. Ask for more rows to have more of it read."
    )


def _cell_bytes(cell: Any) -> int:
    if isinstance(cell, dict | list):
        return sum(map(_cell_bytes, cell.values() if isinstance(cell, dict) else cell))
    return len(cell) if isinstance(cell, str | bytes) else 8


def _without_binary(cell: Any) -> Any:
    if isinstance(cell, dict):
        return {name: _without_binary(value) for name, value in cell.items()}
    if isinstance(cell, list):
        return list(map(_without_binary, cell))
    return None if isinstance(cell, bytes) else cell


@contextmanager
def _datasets(dataset: str) -> Iterator[Any]:
    """Yield the `datasets` library once the Hub has confirmed the data set, and word its failures for the user.

    The Hub is asked first because the library's own errors do not tell a missing, gated or unreachable data set apart.
    """
    if not is_hub_id(dataset) or "/" not in dataset:
        raise UserError(f"{dataset!r} is not a data set's id. An id looks like openai/gsm8k.")
    require_usable_proxy()
    try:
        names = hf.list_repo_files(dataset, repo_type="dataset")
        if f"{dataset.partition('/')[2]}.py" in names:
            raise UserError(
                f"{dataset} is loaded by a script of its own, and downloaded code is never run. Search for a copy "
                "of it in Parquet, or download its files and add those."
            )
        hf.auth_check(dataset, repo_type="dataset")
    except errors.GatedRepoError as error:
        raise UserError(
            f"{dataset} is gated: its makers ask you to accept their terms first. Accept them at "
            f"https://huggingface.co/datasets/{dataset}, then download its files there and add those."
        ) from error
    except errors.RepositoryNotFoundError as error:
        raise UserError(
            f"There is no public data set called {dataset}. Check the spelling, or search. If it is a file or a "
            "folder, give its whole path."
        ) from error
    except (httpx2.HTTPError, errors.OfflineModeIsEnabled) as error:
        raise UserError(f"{dataset} could not be fetched: {_OFFLINE}") from error

    os.environ.update(USE_TORCH="0", HF_UPDATE_DOWNLOAD_COUNTS="0")
    os.chdir(Path(__file__).parent)  # the library would prefer a folder of the same name in the user's own
    import datasets

    datasets.config.USE_PARQUET_EXPORT = False  # asks a second service for details that streaming does not need
    try:
        yield datasets
    except UserError:
        raise
    except Exception as error:  # any of a dozen formats' readers, or the network
        detail = str(error.__cause__ or error).partition("\n")[0][:200]
        raise UserError(f"{dataset} could not be read ({detail}). Try again, or choose another data set.") from error
