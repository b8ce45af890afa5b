"""Keeps, in a token store, what turns generated tokens into text. So a worker needs no chat format or transformers."""

from dataclasses import asdict, dataclass
from pathlib import Path
from typing import TYPE_CHECKING

from trickletune.engine.files import read_json_object, write_json

if TYPE_CHECKING:
    from trickletune.engine.data.chat_format import ChatFormat

_FOLDER, _VOCABULARY_FILE, _STOPS_FILE = "decoding", "tokenizer.json", "stops.json"


@dataclass(frozen=True)
class _Stops:
    ids: list[int]
    texts: list[str]


def write_decoder(store: Path, chat_format: "ChatFormat") -> None:
    (store / _FOLDER).mkdir()
    chat_format.encoder.tokenizer.backend_tokenizer.save(str(store / _FOLDER / _VOCABULARY_FILE), pretty=False)
    stops = _Stops(sorted(chat_format.stop_ids), chat_format.encoder.stop_texts)
    write_json(store / _FOLDER / _STOPS_FILE, asdict(stops))


class ReplyDecoder:
    """Knows where a reply ends, and what it says."""

    def __init__(self, store: Path) -> None:
        from tokenizers import Tokenizer

        self._tokenizer = Tokenizer.from_file(str(store / _FOLDER / _VOCABULARY_FILE))
        self._stops = _Stops(**read_json_object(store / _FOLDER / _STOPS_FILE))
        self.stop_ids = frozenset(self._stops.ids)

    def text(self, ids: list[int]) -> str:
        """Return a reply without special tokens, as TRL gives it to a reward function, and without any stop text."""
        text: str = self._tokenizer.decode(ids, skip_special_tokens=True)
        return text[: min((text.index(stop) for stop in self._stops.texts if stop in text), default=None)]

    def meets_a_stop_text(self, ids: list[int]) -> bool:
        """Return whether a reply has one of the texts at which a model from Ollama stops."""
        return any(stop in self._tokenizer.decode(ids, skip_special_tokens=False) for stop in self._stops.texts)
