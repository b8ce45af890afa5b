"""Says where a model's 4-bit and int8 copies are kept. It needs no torch, so that an estimate can look for them."""

from pathlib import Path

from trickletune.engine.cache import cache_folder
from trickletune.engine.settings import Settings
from trickletune.engine.weights import int8_format
from trickletune.engine.weights.finding import fetch_model, is_on_disk
from trickletune.engine.weights.source import ModelSource, Nf4Source, open_source


def _version(source: ModelSource) -> list[object]:
    paths = sorted({span.path for span in source.tensors().values()})
    files = [(str(path.resolve()), path.stat().st_size, path.stat().st_mtime_ns) for path in paths]
    return [files, source.config()]


def nf4_folder(source: ModelSource, head: bool) -> Path:
    """Return the folder for the copy of this version of the model's files. It may not exist yet."""
    return cache_folder("nf4", [*_version(source), head])


def int8_folder(source: ModelSource, settings: Settings, float_dtype: str) -> Path:
    """Do as `nf4_folder` does for the int8 copy. That is calibrated in `float_dtype`, and for QLoRA made of NF4."""
    original = source.original if isinstance(source, Nf4Source) else source
    four_bit = [settings.quantize_head] if settings.training_method.quantises_base else []
    return cache_folder("int8", [*_version(original), four_bit, float_dtype, int8_format.VERSION])


def has_int8_copy(settings: Settings, float_dtype: str) -> bool:
    model = settings.model
    return is_on_disk(model) and int8_folder(open_source(fetch_model(model)), settings, float_dtype).exists()


def has_nf4_copy(settings: Settings) -> bool:
    model = settings.model
    return is_on_disk(model) and nf4_folder(open_source(fetch_model(model)), settings.quantize_head).exists()
