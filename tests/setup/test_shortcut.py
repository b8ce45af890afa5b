"""The desktop shortcut. test_start_bat_in_wine.py has Windows' own."""

import os
import plistlib
import shutil
import subprocess
import sys

import pytest
from PIL import Image
from trickletune.engine.places import own_folder

from scripts.installing import shortcut_offer, shortcuts
from scripts.installing.shortcut_offer import offer_shortcut
from tests.support.commands import ROOT
from tests.support.waiting import wait_until

AWKWARD = 'Zoë\'s "100%f" $HOME `id` \\ (1)'
posix = pytest.mark.skipif(sys.platform == "win32", reason="needs a POSIX shell and terminal")


def script(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{body}\n")
    path.chmod(0o755)


@pytest.fixture
def shortcut(tmp_path, monkeypatch):
    """Give the place of the shortcut on a desktop."""
    monkeypatch.setattr(shortcuts, "has_desktop", lambda: True)
    monkeypatch.setattr(shortcuts, "usual_places", lambda: [tmp_path / "trickletune.desktop"])
    return tmp_path / "trickletune.desktop"


def answer_with(monkeypatch, *answers):
    """Give these answers in turn, and return the list of those still unused. A further question fails the test."""
    unused = list(answers)
    monkeypatch.setattr(shortcut_offer, "can_ask", lambda: True)
    monkeypatch.setattr(shortcut_offer, "ask", lambda question, seconds: unused.pop(0))
    return unused


@pytest.mark.parametrize("answers", [[True], [False], [None, True], [None, None]])
def test_it_is_offered_until_answered_and_at_most_twice(shortcut, tmp_path, monkeypatch, answers):
    unused = answer_with(monkeypatch, *answers)
    for version in ("1", "1", "2"):
        offer_shortcut(tmp_path / version)
    assert (unused, shortcut.exists()) == ([], True in answers)


def test_it_follows_an_update_but_stays_deleted(shortcut, tmp_path, monkeypatch):
    answer_with(monkeypatch, True)
    for version in ("old-version", "new-version"):
        offer_shortcut(tmp_path / version)
    assert ("old-version" in shortcut.read_text(), "new-version" in shortcut.read_text()) == (False, True)
    shortcut.unlink()
    offer_shortcut(tmp_path / "third")
    assert not shortcut.exists()


def test_a_desktop_that_refuses_it_does_not_stop_the_start(shortcut, tmp_path, monkeypatch, capsys):
    answer_with(monkeypatch, True)
    shortcut.mkdir()
    for _ in range(2):
        offer_shortcut(tmp_path)
    assert capsys.readouterr().err.count("could not be made") == 1


def test_nothing_is_asked_or_recorded_without_a_terminal(shortcut, tmp_path, capsys):
    offer_shortcut(tmp_path)
    assert (capsys.readouterr().err, shortcut_offer.record_file().exists()) == ("", False)


def test_the_answer_is_kept_in_the_apps_folder(monkeypatch):
    assert shortcut_offer.record_file().parent.resolve() == own_folder()
    monkeypatch.delenv("TRICKLETUNE_HOME")
    assert shortcut_offer.record_file().parent == own_folder()


@posix
@pytest.mark.parametrize(("typed", "seconds", "answer"), [(b"\n", 60, True), (b"n\n", 60, False), (b"", 0.1, None)])
def test_a_real_terminal_is_asked_and_not_waited_on_for_ever(typed, seconds, answer):
    keyboard, terminal = os.openpty()
    os.write(keyboard, b"y\n")  # pressed while set-up was running
    assert os.read(keyboard, 100).startswith(b"y")
    code = f"from scripts.installing.console import *; print(can_ask(), ask('Shortcut?', {seconds}))"
    streams = {"stdin": terminal, "stderr": terminal, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", code], cwd=ROOT, text=True, **streams) as process:
        shown = b""
        while b"[Y/n]" not in shown:
            shown += os.read(keyboard, 100)
        os.write(keyboard, typed)
        assert process.stdout.read() == f"True {answer}\n"
    for descriptor in (keyboard, terminal):
        os.close(descriptor)


@pytest.mark.skipif(sys.platform != "linux" or not shutil.which("gio"), reason="needs GLib's launcher")
def test_linuxs_own_launcher_opens_an_awkward_path(tmp_path, monkeypatch):
    script(tmp_path / AWKWARD / "start.sh", 'printf %s "$0" > "$OPENED.part" && mv "$OPENED.part" "$OPENED"')
    for terminal in ("xdg-terminal-exec", "gnome-terminal"):  # GLib's first choice, in new and in old versions
        script(tmp_path / "bin" / terminal, 'case $1 in -*) shift;; esac; exec "$@"')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.environ['PATH']}")
    monkeypatch.setenv("OPENED", str(tmp_path / "opened"))
    shortcuts.write(tmp_path / "trickletune.desktop", tmp_path / AWKWARD)
    subprocess.run(["gio", "launch", tmp_path / "trickletune.desktop"], check=True)
    wait_until((tmp_path / "opened").exists, "the start script to run")
    assert (tmp_path / "opened").read_text() == str(tmp_path / AWKWARD / "start.sh")


@posix
def test_the_macs_bundle_opens_an_awkward_path_and_has_the_icon(tmp_path, make_checkout):
    checkout, contents = make_checkout(AWKWARD), tmp_path / "Trickletune.app" / "Contents"
    script(tmp_path / "bin" / "open", "printf '%s\\n' \"$@\"")
    shortcuts.write(contents.parent, checkout)
    properties = plistlib.loads((contents / "Info.plist").read_bytes())
    program = contents / "MacOS" / properties["CFBundleExecutable"]
    opened = subprocess.check_output([program], env={"PATH": str(tmp_path / "bin")}, text=True)
    assert opened.splitlines() == ["-a", "Terminal", str(checkout / "start.command")]
    with (
        Image.open(contents / "Resources" / properties["CFBundleIconFile"]) as icon,
        Image.open(ROOT / "assets" / "icon.png") as ours,
    ):
        assert icon.convert("RGBA").tobytes() == ours.convert("RGBA").tobytes()
