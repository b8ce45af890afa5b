"""The half of `WindowsRules` that runs inside each process, and refuses what Windows would. It needs no packages."""

import contextlib
import errno
import functools
import json
import os
import sys
from pathlib import Path

VARIABLE = "TRICKLETUNE_TEST_WINDOWS_RULES"
PROCESSES_FOLDER, REFUSALS_FILE = "processes", "refusals.jsonl"
MAX_PATH, MAX_FOLDER_PATH = 260, 248
"""Windows' limits, which count the null that ends a path. A new folder must leave room for a name of 8.3 letters."""


def install():
    """Put this process under the rules for as long as the variable is set, and let the others see what it has open."""
    if VARIABLE in os.environ:
        Path(os.environ[VARIABLE], PROCESSES_FOLDER, str(os.getpid())).touch()
        _add_hooks()


@functools.cache
def _add_hooks():
    def on_event(event, arguments):
        if event in _CHECKS and VARIABLE in os.environ:
            _CHECKS[event](*arguments)

    def pathconf(path, name, real=os.pathconf):
        return MAX_PATH if name == "PC_PATH_MAX" and VARIABLE in os.environ else real(path, name)

    sys.addaudithook(on_event)
    os.pathconf = pathconf


def path_length(path):
    """Count a path's characters as Windows does, in units of UTF-16."""
    return sum(2 if character > "\uffff" else 1 for character in os.fspath(path))


def _check_open(path, mode, flags):
    if not isinstance(path, int):
        _require_short(Path(os.fsdecode(path)).absolute())
        if flags & os.O_TRUNC:
            _check_truncate(path, 0)


def _check_truncate(path, length):
    path = Path(f"/proc/self/fd/{path}" if isinstance(path, int) else os.fsdecode(path)).resolve()
    if path.is_file():
        _require_unused("truncate", path, _mapped_files)


def _check_mkdir(path, mode, dir_fd):
    _require_short(_full_path(path, dir_fd), MAX_FOLDER_PATH)


def _check_delete(path, dir_fd):
    _require_unused("delete", _full_path(path, dir_fd), _paths_in_use)


def _check_rename(source, destination, source_dir_fd, destination_dir_fd):
    source, destination = _full_path(source, source_dir_fd), _full_path(destination, destination_dir_fd)
    _require_short(destination)
    _require_unused("rename", source, _paths_in_use)
    _require_unused("replace", destination, _paths_in_use, left_behind=source)


def _check_link(source, destination, *dir_fds):
    _require_short(_full_path(destination, dir_fds[-1]))


_CHECKS = {
    "open": _check_open,
    "os.truncate": _check_truncate,
    "os.mkdir": _check_mkdir,
    "os.remove": _check_delete,
    "os.rmdir": _check_delete,
    "os.rename": _check_rename,  # os.replace raises this event too
    "os.link": _check_link,
    "os.symlink": _check_link,
}


def _full_path(path, dir_fd):
    """Spell a path as /proc does. A link in its last part is not followed, since that is what gets deleted."""
    path = Path("." if dir_fd in (None, -1) else f"/proc/self/fd/{dir_fd}", os.fsdecode(path))
    return path.parent.resolve() / path.name


def _require_short(path, limit=MAX_PATH):
    if path_length(path) >= limit and not path.is_relative_to(sys.prefix):  # where this checkout lies is not on trial
        _record("too long", path, path)
        raise FileNotFoundError(errno.ENOENT, "The system cannot find the path specified", str(path))


def _require_unused(action, path, paths_of_process, left_behind=None):
    """Refuse if any process under the rules is using this file, or something in this folder."""
    if not os.path.lexists(path) or "__pycache__" in path.parts:
        return
    for process in Path(os.environ[VARIABLE], PROCESSES_FOLDER).iterdir():
        used = set()
        with contextlib.suppress(OSError):  # it has ended
            used = paths_of_process(Path("/proc", process.name))
        if any(f"{each}/".startswith(f"{path}/") for each in used):
            _record(action, path, left_behind or path)
            message = "The process cannot access the file because it is being used by another process"
            raise PermissionError(errno.EACCES, message, str(path))


def _mapped_files(process):
    lines = os.fsdecode((process / "maps").read_bytes()).split("\n")
    return {line[line.index("/") :] for line in lines if "/" in line}


def _paths_in_use(process):
    """Return a process's mapped files, open files and working folder.

    Open folders do not count: only on Linux does `shutil.rmtree` open those that it deletes.
    """
    paths = {*_mapped_files(process), str((process / "cwd").readlink())}
    for descriptor in (process / "fd").iterdir():
        with contextlib.suppress(OSError):  # it has been closed since
            if descriptor.is_file():
                paths.add(str(descriptor.readlink()))
    return paths


def _record(action, path, left_behind):
    """Write a refusal down, since the caller may swallow the error."""
    callers, frame = [], sys._getframe()
    while frame := frame.f_back:
        if frame.f_globals.get("__name__", "").startswith("trickletune"):
            callers.append(f"{frame.f_globals['__name__']}:{frame.f_lineno}")
    refusal = {"action": action, "path": str(path), "left_behind": str(left_behind), "callers": callers[:3]}
    with Path(os.environ[VARIABLE], REFUSALS_FILE).open("a", encoding="utf-8") as file:
        file.write(json.dumps(refusal) + "\n")
