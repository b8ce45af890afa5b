"""A stand-in for the Hub on loopback, answering the requests that huggingface_hub makes."""

import contextlib
import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote, urlsplit

COMMIT = "c" * 40
_API = re.compile(r"/api/(?:models|datasets)/([^/]+/[^/]+)(?:/(revision|tree|paths-info)/([^/]+)(?:/(.*))?)?")
_FILE = re.compile(r"(?:/datasets)?/([^/]+/[^/]+)/resolve/[^/]+/(.+)")


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *arguments):
        pass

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
        found = _API.fullmatch(path) or _FILE.fullmatch(path)
        files = self.server.repositories.get(found[1]) if found else None
        if files is None:
            return self.answer(401, X_Error_Code="RepoNotFound")
        if found.re is _FILE:
            if "gated" in found[1]:
                return self.answer(401, X_Error_Code="GatedRepo")
            if found[2] not in files:
                return self.answer(404, X_Error_Code="EntryNotFound", X_Repo_Commit=COMMIT)
            return self.answer(200, files[found[2]], X_Repo_Commit=COMMIT, ETag=f'"{_oid(files[found[2]])}"')
        if found[2] == "tree":
            entries = [{"type": "file", "path": name, "size": len(b), "oid": _oid(b)} for name, b in files.items()]
            return self.answer(200, entries)
        return self.answer(200, {"id": found[1], "sha": COMMIT, "siblings": [{"rfilename": name} for name in files]})

    do_HEAD = do_GET


def _oid(content):
    return hashlib.sha1(content).hexdigest()


@contextlib.contextmanager
def stand_in_hub(repositories, monkeypatch, cache):
    """`repositories` maps an id to {file name: bytes}. Processes started inside the block use it, with a new cache."""
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.repositories, server.requests = repositories, []
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        monkeypatch.setenv("HF_ENDPOINT", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("HF_HOME", str(cache))
        for name in ("HF_HUB_CACHE", "HF_HUB_OFFLINE", "HF_TOKEN"):
            monkeypatch.delenv(name, raising=False)
        yield server
        server.shutdown()
