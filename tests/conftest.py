import functools

import pytest

from engine.hardware.process import refuse_hub_kernels

refuse_hub_kernels()  # as in a worker


@pytest.fixture(autouse=True)
def own_home(tmp_path, monkeypatch):
    monkeypatch.setenv("TRICKLETUNE_HOME", str(tmp_path / "home"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """The folder of a family's tiny random model. Shared, so never change it."""
    from tests.support.models import save_random_model

    @functools.cache
    def folder(family, **options):
        return save_random_model(tmp_path_factory.mktemp(family), family, **options)

    return folder
