"""Downloads that are stopped, cut off, damaged, redirected or made twice at once."""

import contextlib
import random
import shutil
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import huggingface_hub as hf
import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.places import choose_home
from trickletune.engine.projects.storage import stored_things
from trickletune.engine.tasks import no_progress, run_with_progress
from trickletune.engine.weights.downloads import partial_files, repository_folder
from trickletune.engine.weights.hub import download, download_cache, downloaded_bytes

from tests.support.hub import COMMIT, TOKEN, Handler, etag, stub_hub
from tests.support.waiting import PATIENCE_S

MODEL = "org/gated"
WEIGHTS = random.Random(0).randbytes(2**20)
FILES = {"config.json": b"{}", "tokenizer.json": b"{ }", "model.safetensors": WEIGHTS}
SMALL = sum(map(len, FILES.values())) - len(WEIGHTS)
PART = 3 * 2**17


class Stopped(Exception):
    pass


class UnsteadyHub(Handler):
    """Records each request for the weights, and has the next of the server's `mishaps` answer it."""

    def send_file(self, content):
        if content != WEIGHTS or self.command != "GET":
            return super().send_file(content)
        self.server.ranges.append(self.headers.get("Range"))
        self.server.tokens.append(self.headers.get("Authorization"))
        return self.server.mishaps.pop(0)(self) if self.server.mishaps else super().send_file(content)


def cut_off(request):
    request.send_response(200)
    request.send_header("Content-Length", len(WEIGHTS))
    request.end_headers()
    request.wfile.write(WEIGHTS[:PART])


def stall(request):
    cut_off(request)
    request.server.released.wait(PATIENCE_S)
    with contextlib.suppress(OSError):  # the download may have been stopped meanwhile
        request.wfile.write(WEIGHTS[PART:])


@contextlib.contextmanager
def unsteady_hub(monkeypatch, cache):
    with stub_hub({MODEL: FILES}, monkeypatch, cache, UnsteadyHub) as server:
        server.ranges, server.tokens, server.mishaps, server.released = [], [], [], threading.Event()
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        try:
            yield server
        finally:
            server.released.set()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    choose_home(str(tmp_path))  # so that this process and its tasks agree on the cache
    with unsteady_hub(monkeypatch, tmp_path / "cache") as server:
        yield server


def repository():
    return repository_folder(download_cache(), MODEL)


def leave_behind(content, name="1a2b3c4d"):
    """Leave a partial file as the Hub's client does when it is killed."""
    (repository() / "blobs").mkdir(parents=True, exist_ok=True)
    (repository() / "blobs" / f"{etag(WEIGHTS)}.{name}.incomplete").write_bytes(content)


def assert_is_whole(folder):
    assert {path.name: path.read_bytes() for path in folder.iterdir()} == FILES
    assert partial_files(repository()) == {}


def stored():
    return {thing.name: thing for thing in stored_things() if MODEL in thing.name}


@pytest.mark.parametrize("without_symlinks", ["0", "1"])
def test_a_killed_download_carries_on_from_its_last_byte(hub, monkeypatch, without_symlinks):
    def stop_when_stalled(done, total):
        if sum(partial_files(repository(), etag(WEIGHTS)).values()) == PART:
            raise Stopped

    monkeypatch.setenv("HF_HUB_DISABLE_SYMLINKS", without_symlinks)
    hub.mishaps.append(stall)
    with pytest.raises(Stopped):
        run_with_progress(stop_when_stalled, download, MODEL)
    assert downloaded_bytes(MODEL) == stored()[f"Unfinished download of {MODEL}"].size == PART

    reports = []
    folder = run_with_progress(lambda *report: reports.append(report), download, MODEL)
    assert hub.ranges == [None, f"bytes={PART}-"]
    assert_is_whole(folder)
    reports = [report for report in reports if report != (0, 0)]
    assert (reports[0], reports[-1]) == ((SMALL + PART, SMALL + len(WEIGHTS)), (SMALL + len(WEIGHTS),) * 2)

    scan = hf.scan_cache_dir(download_cache())
    assert ([list(repo.refs) for repo in scan.repos], scan.warnings) == ([["main"]], [])
    assert folder == repository() / "snapshots" / COMMIT
    copies = [path for path in repository().rglob("*") if not path.is_symlink() and path.stat().st_size == len(WEIGHTS)]
    assert len(copies) == 1
    assert {name: thing.size for name, thing in stored().items()} == {f"Model {MODEL}": SMALL + len(WEIGHTS)}


def test_a_dropped_connection_is_taken_up_again_without_the_token_reaching_storage(hub, monkeypatch, tmp_path):
    with monkeypatch.context() as elsewhere, unsteady_hub(elsewhere, tmp_path / "cache") as storage:
        storage.repositories = {"signed/file": FILES}
        storage.mishaps.append(cut_off)
        location = f"http://127.0.0.1:{storage.server_port}/signed/file/resolve/main/model.safetensors"
        hub.mishaps += [lambda request: request.answer(302, Location=location)] * 2
        elsewhere.undo()
        assert_is_whole(run_with_progress(no_progress, download, MODEL))
    assert storage.ranges == [None, f"bytes={PART}-"]
    assert (hub.tokens, storage.tokens) == ([f"Bearer {TOKEN}"] * 2, [None] * 2)


def download_with_free_space(free):
    """Download in a new process, whose drive seems to have so many bytes free."""
    script = (
        "import shutil; from trickletune.engine.weights.hub import download; usage = shutil.disk_usage('.'); "
        f"shutil.disk_usage = lambda path: usage._replace(free={free}); download(lambda *report: None, {MODEL!r})"
    )
    return subprocess.run([sys.executable, "-P", "-c", script], capture_output=True, text=True, check=False)


def test_what_the_client_left_is_continued_and_needs_no_room_twice(hub):
    leave_behind(WEIGHTS[:PART])
    leave_behind(WEIGHTS[:10], name="5e6f7a8b")
    needed = SMALL + len(WEIGHTS) - PART
    assert "Free some space" in download_with_free_space(needed - 1).stderr
    assert download_with_free_space(needed).returncode == 0
    assert_is_whole(repository() / "snapshots" / COMMIT)
    assert hub.ranges == [f"bytes={PART}-"]


def test_a_damaged_part_is_fetched_again_and_a_damaged_download_is_never_used(hub):
    leave_behind(bytes(PART))
    hub.mishaps += [
        lambda request: Handler.send_file(request, WEIGHTS),
        lambda request: request.answer(200, WEIGHTS[::-1]),
    ]
    with pytest.raises(UserError, match=r"model\.safetensors arrived damaged"):
        run_with_progress(no_progress, download, MODEL)
    assert (hub.ranges, downloaded_bytes(MODEL)) == ([f"bytes={PART}-", None], 0)


def test_a_server_that_ignores_the_range_still_gives_the_right_file(hub):
    leave_behind(WEIGHTS[:PART])
    hub.mishaps.append(lambda request: request.answer(200, WEIGHTS))
    assert_is_whole(run_with_progress(no_progress, download, MODEL))
    assert hub.ranges == [f"bytes={PART}-"]


def test_two_downloads_at_once_fetch_the_file_once_and_storage_leaves_it_alone(hub):
    hub.mishaps.append(stall)
    stalled = [threading.Event(), threading.Event()]

    def start(event):
        return run_with_progress(lambda done, total: done == SMALL + PART and event.set(), download, MODEL)

    with ThreadPoolExecutor(2) as pool:
        folders = pool.map(start, stalled)
        try:
            assert all(event.wait(PATIENCE_S) for event in stalled)
            for name in (f"Model {MODEL}", f"Unfinished download of {MODEL}"):
                with pytest.raises(UserError, match="being downloaded right now"):
                    stored()[name].delete()
        finally:
            hub.released.set()
        for folder in list(folders):
            assert_is_whole(folder)
    assert hub.ranges == [None]


def test_storage_counts_and_deletes_partial_files_with_or_without_a_model(hub):
    unfinished = f"Unfinished download of {MODEL}"
    leave_behind(bytes(PART))
    assert {name: thing.size for name, thing in stored().items()} == {unfinished: PART}
    stored()[unfinished].delete()
    assert (stored(), partial_files(repository())) == ({}, {})

    folder = run_with_progress(no_progress, download, MODEL)
    leave_behind(bytes(PART))
    leave_behind(bytes(10), name="5e6f7a8b")
    assert stored()[unfinished].size == PART + 10
    stored()[unfinished].delete()
    assert_is_whole(folder)

    shutil.rmtree(folder.parent)  # as when a download is killed before it has linked anything
    leave_behind(bytes(PART))
    (repository() / "blobs" / etag(WEIGHTS)).write_bytes(WEIGHTS)
    stored()[f"Model {MODEL}"].delete()
    assert not repository().exists()
