"""Opens a text file in whatever encoding it was saved in, with every kind of line end read as a newline.

chardet names the encoding, unless the `encoding` setting does. Decoding is strict, so that text which does not fit the
encoding is refused, and is never patched up.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import TextIO

from trickletune.engine.data.ledger import Ledger
from trickletune.engine.errors import UserError
from trickletune.engine.files import Version, version_of
from trickletune.engine.units import MIB

WEB_SUFFIXES = (".html", ".htm", ".xhtml")

# What Windows, Excel and the Mac save. Among all its encodings, chardet takes a short file's euro sign for DOS Hebrew.
_SAVED_ENCODINGS = (
    *("ascii", "utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "utf-32-le", "utf-32-be"),
    *("cp1250", "cp1251", "cp1252", "cp1253", "cp1254", "cp1255", "cp1256", "cp1257", "cp874", "mac-roman"),
    *("cp932", "gb18030", "cp949", "big5hkscs"),
)
_BYTES_WEIGHED = 16 * MIB


@contextmanager
def open_text(path: Path, encoding: str | None, ledger: Ledger) -> Iterator[TextIO]:
    """Open a file in the given encoding or a detected one. A decoding error in the block becomes a `UserError`."""
    if not encoding:
        encoding = _detect(path, version_of(path))
        if not encoding.startswith("utf"):
            ledger.note(
                f"It is not UTF-8, and was read as {encoding}. If letters look wrong, save it again as UTF-8. For "
                "training data, you can name its encoding instead."
            )
    try:
        file = path.open(encoding=encoding)
    except LookupError:
        raise UserError(f"There is no encoding called {encoding!r}. Try utf-8, utf-16 or cp1252.") from None
    try:
        with file:
            head = file.read(8)
            file.seek(0)
            file.read(len(head) - len(head.lstrip("\ufeff")))  # skip a byte order mark that the codec leaves in
            yield file
    except UnicodeError as error:
        raise UserError(
            f"{path.name} is cut short, or is not {encoding} text throughout. Save it again as UTF-8, or name its "
            "encoding."
        ) from error


@lru_cache(maxsize=256)
def _detect(path: Path, version: Version) -> str:
    """Return the encoding that chardet finds. A web page may declare any, which chardet honours."""
    import chardet

    with path.open("rb") as file:
        head = file.read(_BYTES_WEIGHED)
    candidates = None if path.suffix.lower() in WEB_SUFFIXES else _SAVED_ENCODINGS
    found = chardet.detect(head, max_bytes=_BYTES_WEIGHED, include_encodings=candidates, compat_names=False)
    if found["encoding"] is None:
        raise UserError(
            f"{path.name} holds binary data, or control codes such as a terminal's colours. Export it as CSV, JSON or "
            "plain text, or name its encoding."
        )
    return "utf-8" if found["encoding"] == "ascii" else found["encoding"]
