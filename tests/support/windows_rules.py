"""Enforces on Linux the rules that Windows has for files, and that Wine does not keep.

- A file that any process has open or mapped cannot be deleted, renamed or replaced, and nor can a folder that holds it.
- A mapped file cannot be truncated.
- A path has fewer than 260 characters, and a new folder's fewer than 248. `os.pathconf` reports that limit.

The product knows nothing of this: the errors come from a Python audit hook in gate/file_rules.py. The hook does not see
`file.truncate()`, or what a library does in native code. Paths that are too long are therefore also looked for at the
end.
"""

import contextlib
import json
import os
import sys

import pytest

from tests.support.gate import file_rules
from tests.support.gates import STARTUP_FOLDER


class WindowsRules:
    """The record of what has been refused. `folder` is where the test keeps its files."""

    def __init__(self, records, folder):
        self._refusals_file, self._folders = records / file_rules.REFUSALS_FILE, [folder]

    def folder_of_length(self, length, parent=None):
        """Make a folder whose full path has exactly so many characters, wherever this system keeps the tests' files."""
        parent = parent or self._folders[0]
        room = length - file_rules.path_length(parent) - 1
        assert room > 0, f"{parent} is too long already. Give pytest a shorter --basetemp."
        folder = parent / "Zoë's files".ljust(room, "_")[:room]
        folder.mkdir()
        self._folders.append(folder)
        return folder

    def take_refusals(self):
        """Return the refusals so far, and forget them. A test that provokes one on purpose ends with this."""
        lines = self._refusals_file.read_text(encoding="utf-8").splitlines()
        self._refusals_file.write_bytes(b"")
        return list(map(json.loads, lines))

    def faults(self):
        """Return each refusal that did harm, even if its error was swallowed, and each path that is too long.

        A refusal to delete or move a file did no harm if the file has gone since: another process may read it just as
        the product replaces it, and the product then tries again.
        """
        harmful = [
            refusal
            for refusal in self.take_refusals()
            if refusal["action"] in ("too long", "truncate") or os.path.lexists(refusal["left_behind"])
        ]
        paths = {path for folder in self._folders for path in folder.rglob("*")}
        return [*harmful, *(path for path in paths if file_rules.path_length(path) >= file_rules.MAX_PATH)]


@contextlib.contextmanager
def enforced(records, folder):
    """Apply the rules to this process and to those that it starts. At the end, fail if there are any `faults`."""
    if sys.platform != "linux":
        pytest.skip("Windows' rules for files are enforced through Linux's /proc")
    (records / file_rules.PROCESSES_FOLDER).mkdir()
    (records / file_rules.REFUSALS_FILE).touch()
    rules = WindowsRules(records, folder)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(file_rules.VARIABLE, str(records))
        patch.setenv("PYTHONPATH", str(STARTUP_FOLDER), prepend=os.pathsep)
        file_rules.install()
        yield rules
    faults = rules.faults()
    assert not faults, "Windows would not allow this:\n" + "\n".join(map(str, faults))
