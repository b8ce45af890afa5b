import pytest
from trickletune.engine.hardware import heap


@pytest.fixture(autouse=True)
def as_the_process_was(no_bf16_probe, monkeypatch):
    """A notebook's model sets up its process's allocator, which the tests after these share."""
    monkeypatch.setattr("trickletune.engine.notebook.fast_language_model.prepare_for_torch", lambda: None)
    monkeypatch.setattr(heap, "reuse_freed", lambda reuse: None)
