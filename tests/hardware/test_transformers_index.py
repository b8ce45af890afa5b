"""The cached index of transformers' models is the one that transformers itself would build."""

from pathlib import Path
from types import SimpleNamespace

from transformers.utils import import_utils
from trickletune.engine.hardware.transformers_index import cache_index
from trickletune.engine.places import home


def as_on_import(file, scan):
    """Return the function that a new process's transformers would call."""
    module = SimpleNamespace(__file__=str(file), define_import_structure=scan)
    cache_index(module)
    return module.define_import_structure


def test_the_cache_gives_what_a_scan_gives():
    scan, models = import_utils.define_import_structure, Path(import_utils.__file__).parents[1] / "models"
    as_on_import(import_utils.__file__, scan)(models)
    cached = as_on_import(import_utils.__file__, lambda *arguments: {})
    index = scan(str(models / "__init__.py"))
    assert cached(str(models / "__init__.py")) == index
    prefixed = cached(models, prefix="models")
    assert prefixed == {needs: {f"models.{name}": each for name, each in index[needs].items()} for needs in index}
    assert "LlamaForCausalLM" in prefixed[frozenset({"torch"})]["models.llama.modeling_llama"]


def test_it_is_built_again_if_a_model_changes_or_it_is_damaged(tmp_path):
    scanner, source = tmp_path / "utils" / "import_utils.py", tmp_path / "models" / "llama" / "modeling_llama.py"
    for path in (scanner, source):
        path.parent.mkdir(parents=True)
        path.write_text("Old")
    scans = []

    def names():
        def scan(folder):
            scans.append(folder)
            return {frozenset(): {"llama": {source.read_text()}}}

        return as_on_import(scanner, scan)(tmp_path / "models")[frozenset()]["llama"]

    assert (names(), names(), len(scans)) == ({"Old"}, {"Old"}, 1)
    [file] = home().glob("imports/*/*")
    file.write_text(file.read_text().replace("Old", "Odd"))
    assert (names(), names(), len(scans)) == ({"Old"}, {"Old"}, 2)
    source.write_text("Newer")
    assert names() == {"Newer"}
