import shutil

import pytest

from tests.support.release import copy_release


@pytest.fixture
def release(tmp_path, monkeypatch):
    """Put a copy of version 0.1.0's app folder in use, with every stored run in it, and return the copy's root."""
    release = copy_release(tmp_path.resolve() / "stored")
    shutil.copytree(release / "runs", release / "app" / "runs")
    monkeypatch.setenv("TRICKLETUNE_HOME", str(release / "app"))
    return release
