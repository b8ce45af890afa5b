"""Windows' environment, which lies in the user's profile and serves every copy with the same pins."""

import os
import shutil
import subprocess

import pytest

from scripts.installing import leftovers
from scripts.installing.environment import Environment
from scripts.installing.steps import ensure_installed


def start(checkout):
    environment = Environment.of(checkout, "win32")
    ensure_installed(environment, tests=False)
    return environment


def test_a_second_copy_installs_nothing_and_runs_its_own_code(setup, make_checkout):
    environments = [start(make_checkout(name)) for name in ("first", "Zoë's 100%; (2)")]
    assert (len(setup.made), len(setup.calls())) == (1, 2)
    for number, environment in enumerate(environments):
        (environment.checkout / "which.py").write_text(f"print({number})")
        variables = os.environ | environment.variables()
        assert int(subprocess.check_output([environment.python, "-P", "-m", "which"], env=variables)) == number


@pytest.mark.parametrize("fate", ["kept", "deleted", "updated", "forgotten", "deleted while running"])
def test_an_old_versions_libraries_go_once_nothing_needs_them(setup, make_checkout, monkeypatch, fate):
    old = start(make_checkout("old", pins="numpy==1"))
    strangers = old.setup_folder / "env-20260101"
    strangers.mkdir()
    monkeypatch.setattr(leftovers, "is_running", lambda folder: fate == "deleted while running")
    if fate.startswith("deleted"):
        shutil.rmtree(old.checkout)
    elif fate == "updated":
        (old.checkout / "constraints.txt").write_text("numpy==3")
    elif fate == "forgotten":
        os.utime(old.folder.with_suffix(".copies"), (1e9, 1e9))
    new = start(make_checkout("new", pins="numpy==2"))
    assert old.folder.exists() == (fate in ("kept", "deleted while running"))
    assert new.is_ready(tests=False) and strangers.exists()


def test_an_environment_whose_python_was_uninstalled_is_not_ready(setup, tmp_path):
    environment = start(setup.environment.checkout)
    (environment.folder / "pyvenv.cfg").write_text(f"home = {tmp_path / 'uninstalled'}\n")
    assert not environment.is_ready(tests=False)
