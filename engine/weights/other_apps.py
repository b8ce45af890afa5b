"""Works out where Ollama and LM Studio keep their models, from their own settings. Nothing of theirs is written."""

import os
import sqlite3
from collections.abc import Iterable
from contextlib import closing, suppress
from pathlib import Path

from trickletune.engine.app_files import read_cache_file
from trickletune.engine.errors import UserError
from trickletune.engine.files import read_json_object, write_json
from trickletune.engine.places import own_folder

_SERVICE_STORES = ("/usr/share/ollama/.ollama/models", "/var/lib/ollama/.ollama/models", "/var/lib/ollama")
"""Where Linux keeps the store when Ollama runs as a service, under an account of its own."""
_LM_STUDIO_PORT = 1234
_LAST_STORE_FILE = "ollama-store.json"


def _other_user_folder() -> Path | None:
    return _named_folder(os.environ.get("TRICKLETUNE_USER_FOLDER"))


def user_folder() -> Path:
    """Return the user's own folder, or the one that TRICKLETUNE_USER_FOLDER names, such as Windows' under WSL."""
    return _other_user_folder() or Path.home()


def _named_folder(text: object) -> Path | None:
    name = text.strip().strip("\"'") if isinstance(text, str) else ""
    return Path(os.path.expanduser(name)) if name else None  # noqa: PTH111 (pathlib raises for an unknown ~user)


def _existing(folders: Iterable[Path | None], holding: str = "") -> list[Path]:
    """Return those of the folders that are there, each once, even if one is a link to another."""
    found: dict[Path, Path] = {}
    for folder in filter(None, folders):
        if os.path.isdir(folder / holding):  # noqa: PTH112 (pathlib raises for a folder that is closed)
            found.setdefault(folder.resolve(), folder)
    return list(found.values())


def ollama_stores() -> list[Path]:
    """Return the folders in which Ollama keeps models on this computer, the likeliest first."""
    named = _named_folder(os.environ.get("OLLAMA_MODELS"))
    usual = [user_folder() / ".ollama" / "models", *([] if _other_user_folder() else map(Path, _SERVICE_STORES))]
    return _existing([_store_in_settings(), named, _last_store(), *([] if named else usual)], holding="manifests")


def _store_in_settings() -> Path | None:
    """Return the "Model location" of Ollama's desktop app, which overrides OLLAMA_MODELS."""
    local = None if _other_user_folder() else _named_folder(os.environ.get("LOCALAPPDATA"))
    for folder in (local or user_folder() / "AppData" / "Local", user_folder() / "Library" / "Application Support"):
        # Opened in any other way, SQLite would take a lock and make files beside the database.
        address = f"{(folder / 'Ollama' / 'db.sqlite').absolute().as_uri()}?mode=ro&immutable=1"
        with suppress(sqlite3.Error), closing(sqlite3.connect(address, uri=True)) as database:
            for (store,) in database.execute("SELECT models FROM settings"):
                return _named_folder(store)
    return None


def _last_store() -> Path | None:
    return _named_folder(read_cache_file(own_folder() / _LAST_STORE_FILE, str))


def remember_ollama_store(store: Path) -> None:
    """Note where a running Ollama keeps its models, so that a run still finds its model once Ollama is closed."""
    if store != _last_store():
        with suppress(OSError):
            own_folder().mkdir(parents=True, exist_ok=True)
            write_json(own_folder() / _LAST_STORE_FILE, str(store))


def _lm_studio_homes() -> list[Path]:
    user = user_folder()
    homes = [user / ".lmstudio", user / ".cache" / "lm-studio"]
    with suppress(OSError, ValueError):
        homes.insert(0, _named_folder((user / ".lmstudio-home-pointer").read_text(encoding="utf-8-sig")) or homes[0])
    return homes


def lm_studio_port() -> int | None:
    """Return the port of LM Studio's server, which need not be running, or None if LM Studio is not installed."""
    for home in _existing(_lm_studio_homes()):
        with suppress(UserError):
            if isinstance(port := read_json_object(home / ".internal" / "http-server-config.json").get("port"), int):
                return port
        return _LM_STUDIO_PORT
    return None


def lm_studio_folders() -> list[Path]:
    """Return LM Studio's folders of models: the one in its settings, and its present and its older default."""
    homes, chosen = _lm_studio_homes(), []
    for home in homes:
        with suppress(UserError):
            chosen.append(_named_folder(read_json_object(home / "settings.json").get("downloadsFolder")))
    return _existing([*chosen, *(home / "models" for home in homes)])
