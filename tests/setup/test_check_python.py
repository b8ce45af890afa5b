"""Which Pythons the start scripts pass over."""

import ast
import platform
import struct
import sys
import sysconfig

import pytest

from scripts import check_python
from tests.support.commands import ROOT

WINDOWS = {"system": "win32", "built_for": "win-amd64", "machine": "AMD64"}


def objection(system, machine, built_for="", version=(3, 12), pointer=8, prefix="/python", free_threaded=0):
    with pytest.MonkeyPatch.context() as python:
        python.setattr(sys, "platform", system)
        python.setattr(sys, "version_info", version)
        python.setattr(sys, "base_prefix", prefix)
        python.setattr(platform, "machine", lambda: machine)
        python.setattr(struct, "calcsize", lambda kind: pointer)
        python.setattr(sysconfig, "get_platform", lambda: built_for)
        python.setattr(sysconfig, "get_config_var", lambda name: free_threaded)
        return check_python.objection()


@pytest.mark.parametrize(
    ("python", "reason"),
    [
        (WINDOWS, None),
        (WINDOWS | {"machine": "ARM64"}, None),  # an x86-64 Python that Windows on ARM emulates
        (WINDOWS | {"machine": "ARM64", "built_for": "win-arm64"}, "built for win-arm64"),
        (WINDOWS | {"built_for": "win32", "pointer": 4}, "32-bit"),
        (WINDOWS | {"prefix": r"C:\Program Files\WindowsApps\PythonSoftwareFoundation.Python.3.12_x64"}, "Store"),
        (WINDOWS | {"version": (3, 10)}, "too old"),
        (WINDOWS | {"version": (3, 15)}, "too new"),
        (WINDOWS | {"free_threaded": 1}, "free-threaded"),
        ({"system": "darwin", "machine": "arm64"}, None),
        ({"system": "darwin", "machine": "x86_64"}, "Intel"),
        ({"system": "linux", "machine": "aarch64"}, None),
    ],
)
def test_a_python_that_cannot_install_torch_is_passed_over_with_its_reason(python, reason):
    assert check_python.objection() is None  # this also imports what the check needs, before the system is disguised
    found = objection(**python)
    assert found is None if reason is None else reason in found


def test_an_old_python_can_read_the_check():
    assert ast.parse((ROOT / "scripts" / "check_python.py").read_text(), feature_version=(3, 7)).body
