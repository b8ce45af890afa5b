"""A checkout whose set-up takes a second, because its environment has a scripted pip."""

import json
import shutil
import sys
import venv
from types import SimpleNamespace

import pytest
from trickletune.engine.hardware import install_checks

from scripts.installing import steps
from scripts.installing.environment import Environment
from scripts.installing.pip_runner import PipRunner
from tests.support.commands import ROOT

_PIP = """
import json, os, sys
script = os.environ["SCRIPTED_PIP"]
if sys.argv[1:3] == ["cache", "dir"]:
    print(os.path.join(script, "cache"))
if sys.argv[1] == "install":
    with open(os.path.join(script, "calls.jsonl"), "a") as calls:
        print(json.dumps({"words": " ".join(sys.argv), "variables": dict(os.environ)}), file=calls)
    print("Collecting chatter")
    with open(os.path.join(script, "failures.json")) as failures:
        for word, output in json.load(failures).items():
            if word in sys.argv and not os.environ.get("PIP_USE_FEATURE"):
                sys.exit(output)
"""


@pytest.fixture
def make_checkout(tmp_path):
    """Give a function that copies the few files that set-up reads into a new folder."""

    def make(name="checkout", pins=""):
        folder = tmp_path / name
        shutil.copytree(ROOT / "scripts", folder / "scripts")
        shutil.copy(ROOT / "pyproject.toml", folder)
        (folder / "constraints.txt").write_text(f"torch==2.13.0\n{pins}")
        return folder

    return make


@pytest.fixture
def setup(tmp_path, monkeypatch, make_checkout):
    """Give a computer with no GPU and a large disk, an `environment` on it, and the controls of its pip.

    `fail({word: output})` makes each `pip install` that has this argument fail, and `calls()` lists those made.
    """
    made = []

    def make_environment(runner):
        environment = runner._environment
        venv.create(environment.folder, clear=True, symlinks=sys.platform != "win32")
        (environment.packages / "pip.py").write_text(_PIP)
        made.append(environment.folder)

    def fail(failures):
        (tmp_path / "failures.json").write_text(json.dumps(failures))

    def calls():
        file = tmp_path / "calls.jsonl"
        return [SimpleNamespace(**json.loads(line)) for line in file.read_text().splitlines()] if file.exists() else []

    fail({})
    monkeypatch.setenv("SCRIPTED_PIP", str(tmp_path))
    monkeypatch.setenv("TRICKLETUNE_SETUP", str(tmp_path / "profile"))
    monkeypatch.setattr(PipRunner, "make_environment", make_environment)
    monkeypatch.setattr(steps, "nvidia_gpu", lambda: None)
    monkeypatch.setattr(steps, "has_amd_gpu", lambda: False)
    monkeypatch.setattr(steps, "runtime_problem", lambda: None)
    monkeypatch.setattr(install_checks, "paths_are_limited", lambda: False)
    monkeypatch.setattr(shutil, "disk_usage", lambda folder: SimpleNamespace(free=2**40))
    return SimpleNamespace(environment=Environment.of(make_checkout()), fail=fail, calls=calls, made=made)
