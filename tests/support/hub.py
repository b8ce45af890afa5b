"""A stub of the Hugging Face Hub on loopback, which answers the requests that huggingface_hub makes."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

COMMIT = "c" * 40
TOKEN = "hf_standInToken"
_LARGE_FILE_BYTES = 100_000
_API = re.compile(
    r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info|auth-check)(?:/([^/]+)(?:/(.*))?)?)?"
)
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

    @property
    def signed_in(self):
        return self.headers.get("Authorization") == f"Bearer {TOKEN}"

    def answer(self, status, body=b"", **headers):
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        self.send_response(status)
        for name, value in {"Content_Length": len(body), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command != "HEAD":
            self.wfile.write(body)

    def do_GET(self):
        path = unquote(urlsplit(self.path).path)
        self.server.requests.append((self.command, path))
        if path == "/api/datasets":
            words = parse_qs(urlsplit(self.path).query)["search"][0]
            return self.answer(200, [{"id": name} for name in self.server.repositories if words in name])
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        files = self.server.repositories.get(found[1]) if found else None
        if files is None:
            return self.answer(401, X_Error_Code="RepoNotFound")
        needs_access = found.re is _FILE or found[2] == "auth-check"  # a gated repository's listing is public
        if "gated" in found[1] and needs_access and not self.signed_in:
            return self.answer(401, X_Error_Code="GatedRepo")
        if found.re is _FILE:
            return self.send_file(files.get(found[2]))
        if found[2] == "paths-info":
            asked = parse_qs(self.rfile.read(int(self.headers["Content-Length"])).decode())["paths"]
            return self.answer(200, [entry for entry in _entries(files) if entry["path"] in asked])
        if found[2] == "tree":
            inside = f"{found[4]}/" if found[4] else ""
            deep = parse_qs(urlsplit(self.path).query).get("recursive", [""])[0].lower() == "true"
            entries = [entry for entry in _entries(files) if entry["path"].startswith(inside)]
            if not entries:
                return self.answer(404, X_Error_Code="EntryNotFound")
            return self.answer(200, [e for e in entries if deep or "/" not in e["path"].removeprefix(inside)])
        return self.answer(200, {"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_POST = do_GET

    def send_file(self, content):
        if content is None:
            return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
        headers = {"X_Repo_Commit": COMMIT, "ETag": f'"{etag(content)}"'}
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            first, last = int(wanted[1]), min(int(wanted[2] or len(content)), len(content) - 1)
            return self.answer(
                206, content[first : last + 1], Content_Range=f"bytes {first}-{last}/{len(content)}", **headers
            )
        return self.answer(200, content, **headers)


def _entries(files):
    folders = {name.rpartition("/")[0] for name in files} - {""}
    return [{"type": "directory", "path": name, "oid": COMMIT} for name in sorted(folders)] + [
        {"type": "file", "path": name, "size": len(content), "oid": _oid(content)} for name, content in files.items()
    ]


def _oid(content):
    return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest()


def etag(content):
    """Return the Hub's checksum of a file: git's object id, or the SHA-256 of a file that is too large for git."""
    return hashlib.sha256(content).hexdigest() if len(content) >= _LARGE_FILE_BYTES else _oid(content)


@contextlib.contextmanager
def stub_hub(repositories, monkeypatch, cache, handler=Handler):
    """Serve `repositories`, a map of id to {file name: bytes}, to the processes that start inside the block."""
    with ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        server.repositories, server.requests = repositories, []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(cache))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()
