"""The names that the Export tab gives: free where the export goes, and in the user's own letters where that is safe."""

import pytest
from trickletune.engine.export.destination import require_free
from trickletune.engine.export.request import folder_name, plain_name
from trickletune.engine.runs.folder import Run
from trickletune.engine.weights.hub import is_hub_id
from trickletune.ui.export.choices import Choices

CAPTAIN = "\u041a\u0430\u043f\u0438\u0442\u0430\u043d"
HINDI = "\u0939\u093f\u0902\u0926\u0940"


@pytest.mark.parametrize(
    ("typed", "format", "name"),
    [
        (f"{CAPTAIN} 2", "gguf", "kapitan-2"),
        (f"{CAPTAIN} 2", "merged", f"{CAPTAIN.lower()}-2"),
        (HINDI, "adapter", HINDI),
        ("A ship's captain", "gguf", "a-ships-captain"),
        ("../Cafe\u0301:\\x.zip", "adapter", "caf\u00e9-x-zip"),
        ("COM1", "merged", "com1-model"),
    ],
)
def test_only_a_gguf_loses_the_users_letters(tmp_path, typed, format, name):
    assert Choices(format, name=typed).request(Run(tmp_path)).out == tmp_path / "home" / "exports" / name


@pytest.mark.parametrize("format", ["gguf", "merged"])
@pytest.mark.parametrize("typed", ["captain", "x" * 57 + " yz" * 9, "\u0449" * 40, "\U00020000" * 200])
def test_a_name_is_never_one_that_would_be_refused(tmp_path, typed, format):
    (folder := tmp_path / "out").mkdir()
    choices, in_ollama = Choices(format, name=typed, save_in=str(folder)), set()
    for _ in range(11):
        out = choices.request(Run(tmp_path)).out
        require_free(out, is_file=False)
        assert (folder_name(out.name), is_hub_id(plain_name(out.name))) == (out.name, True)
        (out / "taken").mkdir(parents=True)
        in_ollama.add(choices.ollama_name(in_ollama))
    assert len({plain_name(name) for name in in_ollama}) == 11
