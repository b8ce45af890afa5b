"""A model's licence, as its model card states it."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx2
import huggingface_hub as hf
from yaml import YAMLError

CARD_FILE = "README.md"
_KEYS = ("license", "license_name", "license_link")
_TIMEOUT_S = 5


def find_licence(folder: Path | None, hub_id: str | None = None) -> dict[str, str]:
    """Return the licence from the model card in the folder, or else from the Hub if an id is given and it answers."""
    card: Any = None
    with suppress(OSError, ValueError, YAMLError):
        card = folder and hf.metadata_load(folder / CARD_FILE)
    if not card and hub_id:
        with suppress(OSError, ValueError, ImportError, httpx2.HTTPError):  # a SOCKS proxy is an ImportError
            card = hf.model_info(hub_id, timeout=_TIMEOUT_S).card_data
    return {key: value for key in _KEYS if card and isinstance(value := card.get(key), str)}
