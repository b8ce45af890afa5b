"""The test mode itself refuses what Windows refuses, and allows what it allows."""

import contextlib
import mmap
import os
import shutil
import subprocess
import sys

import pytest

from tests.support.windows_rules import enforced

HOLDER = """
import ctypes, mmap, os, sys
descriptor = os.open(sys.argv[1], os.O_RDONLY)
if sys.argv[2] == "mapped":  # as native code maps a file, keeping no descriptor
    ctypes.CDLL(None).mmap(None, ctypes.c_size_t(4), mmap.PROT_READ, mmap.MAP_SHARED, descriptor, ctypes.c_long(0))
    os.close(descriptor)
print("ready", flush=True)
sys.stdin.read()
"""
CHANGES = {
    "delete": lambda file: file.unlink(),
    "rename": lambda file: file.rename(file.with_name("renamed")),
    "replace": lambda file: file.with_name("other").replace(file),
    "rename its folder": lambda file: file.parent.rename(file.parent.with_name("renamed")),
    "delete its folder": lambda file: shutil.rmtree(file.parent),
}


@pytest.fixture
def file(tmp_path):
    (tmp_path / "folder é").mkdir()
    for name in ("other", "file"):
        (tmp_path / "folder é" / name).write_text(name)
    return tmp_path / "folder é" / "file"


@contextlib.contextmanager
def held(file, how):
    if how == "open here":
        with file.open():
            yield
        return
    command, pipe = [sys.executable, "-c", HOLDER, file, how], subprocess.PIPE
    with subprocess.Popen(command, stdin=pipe, stdout=pipe) as holder:
        assert holder.stdout.readline() == b"ready\n"
        yield


@pytest.mark.parametrize("how", ["open here", "open", "mapped"])
@pytest.mark.parametrize("change", CHANGES)
def test_a_file_in_use_stays_where_it_is_until_it_is_closed(windows_rules, file, how, change):
    with held(file, how), pytest.raises(PermissionError):
        CHANGES[change](file)
    assert file.read_text() == "file"
    CHANGES[change](file)


@pytest.mark.parametrize("truncate", [lambda file: file.write_text(""), lambda file: os.truncate(file, 0)])
def test_a_mapped_file_cannot_be_truncated_but_an_open_one_can(windows_rules, file, truncate):
    with held(file, "mapped"), pytest.raises(PermissionError):
        truncate(file)
    assert [refusal["action"] for refusal in windows_rules.take_refusals()] == ["truncate"]
    with held(file, "open"):
        truncate(file)
    assert file.read_text() == ""


def test_a_process_that_the_test_starts_is_refused_too(windows_rules, file):
    command = [sys.executable, "-c", "import os, sys; os.remove(sys.argv[1])", file]
    with file.open("rb") as opened, mmap.mmap(opened.fileno(), 0, access=mmap.ACCESS_READ):
        assert b"PermissionError" in subprocess.run(command, capture_output=True, check=False).stderr
    subprocess.run(command, check=True)


def test_paths_end_at_259_characters_and_folders_at_247(windows_rules):
    folder = windows_rules.folder_of_length(240)
    (folder / ("d" * 6)).mkdir()
    (longest := folder / ("f" * 18)).write_text("")
    too_long = folder / ("f" * 19)
    for make in ((folder / ("d" * 7)).mkdir, too_long.touch, lambda: longest.rename(too_long)):
        with pytest.raises(FileNotFoundError):
            make()
    assert [refusal["action"] for refusal in windows_rules.take_refusals()] == ["too long"] * 3


def test_a_swallowed_error_that_leaves_litter_fails_the_test(file, tmp_path, tmp_path_factory):
    rules = enforced(tmp_path_factory.mktemp("rules"), tmp_path)
    with pytest.raises(AssertionError, match=r"delete.*folder é/file"), rules, file.open():
        shutil.rmtree(file.parent, ignore_errors=True)
    with file.open():
        file.unlink()  # the rules have ended


def test_a_long_path_that_native_code_wrote_fails_the_test(tmp_path, tmp_path_factory):
    rules = enforced(tmp_path_factory.mktemp("rules"), tmp_path)
    with pytest.raises(AssertionError, match="f" * 250), rules:
        subprocess.run(["touch", tmp_path / ("f" * 250)], check=True)
