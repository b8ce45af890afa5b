import pytest
from trickletune.engine.errors import UserError
from trickletune.engine.export import upload as uploading
from trickletune.engine.tasks import no_progress, run_with_progress

from tests.support.hub import TOKEN
from tests.support.hub_uploads import ACCOUNT, writable_hub

FILES = {"README.md": b"---\ntags: [lora]\n---\n# A card\n", "adapter_model.safetensors": bytes(range(256)) * 99}


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with writable_hub(monkeypatch, tmp_path / "cache") as server:
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield server


@pytest.fixture
def upload(tmp_path):
    (folder := tmp_path / "export").mkdir()
    for name, content in (FILES | {".DS_Store": b"not ours"}).items():
        (folder / name).write_bytes(content)

    def send(name, private=True, on_progress=no_progress):
        return run_with_progress(on_progress, uploading.upload, folder, name, private)

    return send


def test_it_arrives_whole_and_private_and_is_never_overwritten(hub, upload):
    assert upload("captain") == f"{ACCOUNT}/captain"
    assert hub.repositories == {f"{ACCOUNT}/captain": {".gitattributes": b""} | FILES}
    assert upload("club/captain", private=False) == "club/captain"
    assert hub.private == {f"{ACCOUNT}/captain"}
    with pytest.raises(UserError, match="already holds files"):
        upload("captain")


def test_the_progress_is_what_has_been_sent(hub, upload, tmp_path):
    weights, shares = bytes(range(256)) * 2**18, []  # far more than the sockets' buffers hold
    (tmp_path / "export" / "adapter_model.safetensors").write_bytes(weights)
    hub.accepting.clear()

    def watch(done, total):
        shares.append(done / total if total else 0)
        if shares[-1] and shares[-2:] == [shares[-1]] * 2 and not hub.accepting.is_set():  # it has stalled
            assert shares[-1] < 0.5
            hub.accepting.set()
        assert hub.accepting.is_set() or len(shares) < 600, "no progress was reported"

    upload("captain", on_progress=watch)
    assert (shares == sorted(shares), shares[-1]) == (True, 1)
    assert {int(10 * share) for share in shares} == set(range(11))
    assert hub.repositories[f"{ACCOUNT}/captain"]["adapter_model.safetensors"] == weights


def test_a_broken_upload_commits_nothing_and_can_be_repeated(hub, upload):
    hub.broken = True
    with pytest.raises(UserError, match="broke off"):
        upload("captain")
    assert list(hub.repositories[f"{ACCOUNT}/captain"]) == [".gitattributes"]
    hub.broken = False
    assert upload("captain") == f"{ACCOUNT}/captain"


def test_a_private_upload_never_goes_into_a_public_repository(hub, upload):
    hub.repositories[f"{ACCOUNT}/captain"] = {}
    with pytest.raises(UserError, match="is public"):
        upload("captain")
    assert not hub.blobs


@pytest.mark.parametrize(
    ("token", "name", "message"),
    [
        ("", "captain", "needs an access token"),
        ("hf_old", "captain", "HTTP 401.*write access"),
        (TOKEN, "../x", "cannot name"),
    ],
)
def test_a_mistake_is_explained(hub, upload, monkeypatch, token, name, message):
    monkeypatch.setenv("HF_TOKEN", token)
    with pytest.raises(UserError, match=message):
        upload(name)
    assert not hub.repositories
