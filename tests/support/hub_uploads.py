"""The stub Hub's routes for writing, as huggingface_hub uses them without Xet."""

import base64
import contextlib
import hashlib
import json
import re
import threading

from tests.support.hub import COMMIT, Handler, stub_hub

ACCOUNT = "ada"


class UploadHandler(Handler):
    """Accepts uploads. Its server lists private repositories in `private`, and refuses large files when `broken`.

    It reads a large file only while the event `accepting` is set.
    """

    def do_GET(self):
        found = re.fullmatch(r"/api/models/([^/]+/[^/]+)", self.path)
        if self.path == "/api/whoami-v2":
            return self.answer(200, {"name": ACCOUNT}) if self.signed_in else self.answer(401)
        if found and found[1] in self.server.repositories:
            siblings = [{"rfilename": name} for name in self.server.repositories[found[1]]]
            return self.answer(200, {"id": found[1], "private": found[1] in self.server.private, "siblings": siblings})
        return super().do_GET()

    def body(self):
        return self.rfile.read(int(self.headers["Content-Length"]))

    def do_PUT(self):
        self.server.accepting.wait()
        content = self.body()
        if self.server.broken:
            return self.answer(413)
        self.server.blobs[hashlib.sha256(content).hexdigest()] = content
        return self.answer(200)

    def do_POST(self):
        body, address = self.body(), f"http://127.0.0.1:{self.server.server_port}"
        if not self.signed_in:
            return self.answer(401)
        if commit := re.fullmatch(r"/api/models/(.+)/commit/main", self.path):
            for line in map(json.loads, body.splitlines()[1:]):
                file = line["value"]
                content = base64.b64decode(file["content"]) if line["key"] == "file" else self.server.blobs[file["oid"]]
                self.server.repositories[commit[1]][file["path"]] = content
            return self.answer(200, {"commitUrl": f"{address}/{commit[1]}/commit/{COMMIT}", "commitOid": COMMIT})
        asked = json.loads(body)
        if self.path == "/api/repos/create":
            name = f"{asked['organization']}/{asked['name']}"
            if name in self.server.repositories:
                return self.answer(409, {"url": f"{address}/{name}", "error": "You already created this model repo"})
            self.server.repositories[name] = {".gitattributes": b""}
            if asked.get("private") or asked.get("visibility") == "private":
                self.server.private.add(name)
            return self.answer(200, {"url": f"{address}/{name}"})
        if self.path.endswith("/preupload/main"):
            modes = {file["path"]: "lfs" if file["path"].endswith("tensors") else "regular" for file in asked["files"]}
            files = [{"path": path, "uploadMode": mode, "shouldIgnore": False} for path, mode in modes.items()]
            return self.answer(200, {"files": files})
        if self.path.endswith("/objects/batch"):
            actions = {"actions": {"upload": {"href": f"{address}/blob"}}}
            return self.answer(200, {"objects": [each | actions for each in asked["objects"]]})
        return self.answer(200 if self.path == "/api/validate-yaml" else 404, {})


@contextlib.contextmanager
def writable_hub(monkeypatch, cache):
    with stub_hub({}, monkeypatch, cache, UploadHandler) as server:
        server.private, server.blobs, server.broken = set(), {}, False
        server.accepting = threading.Event()
        server.accepting.set()
        try:
            yield server
        finally:
            server.accepting.set()
