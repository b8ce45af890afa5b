"""An OpenAI-compatible server on loopback that writes questions by rule, and misbehaves on request."""

import contextlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

_FACT = re.compile(r"Sentence: The (.+) of (.+) is (.+)\.$")
_NAMES = ["Alder", "Brisk", "Corin", "Dovel", "Elgar", "Fenna", "Garth", "Hosky", "Ivery", "Jorum", "Kesta", "Lumen"]


def facts_on(town, count=4):
    roles = ["mayor", "baker", "doctor", "river", "smith", "teacher"][:count]
    return [f"The {role} of {town} is {_NAMES[(len(town) + n) % 12]}{town.lower()}." for n, role in enumerate(roles)]


def notes_on(*towns):
    return "# Towns\n\n" + "".join(f"## {town}\n\n{' '.join(facts_on(town))}\n\n" for town in towns)


def by_rule(asked):
    """Reply as a good writer would to a sentence from `facts_on`. Of any other, ask what it does not say."""
    if not (found := _FACT.search(asked)):
        return json.dumps({"question": "Who built the tower?", "answer": "Quopple"})
    role, town, name = found.groups()
    forward = [f"Who is the {role} of {town}?", f"In {town}, name the {role}.", f"{town} has which {role} today?"]
    reverse = [f"What is {name}?", f"Explain the job that {name} has.", f"{name} holds which post?"]
    facts = [(forward, name), (reverse, f"The {role} of {town}")]
    return json.dumps(
        {"facts": [{"question": q, "answer": answer, "rewordings": more} for (q, *more), answer in facts]}
    )


def completion(text, ending="stop"):
    return 200, json.dumps({"choices": [{"message": {"role": "assistant", "content": text}, "finish_reason": ending}]})


class WriterServer(ThreadingHTTPServer):
    """`misbehave(body, number)` may return a status, a body and any headers, in place of the reply by rule."""

    def __init__(self, misbehave):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address = f"http://127.0.0.1:{self.server_port}/v1"
        self.misbehave, self.bodies, self.keys, self.lock = misbehave, [], set(), threading.Lock()
        self.closing = threading.Event()
        """A slow reply waits for this."""

    @property
    def asked(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    @property
    def flags(self):
        return "--server", self.address, "--server-model", "by-rule"

    @property
    def choice(self):
        return {"server": self.address, "server_model": "by-rule"}


class _Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body, server = json.loads(self.rfile.read(int(self.headers["Content-Length"]))), self.server
        with server.lock:
            server.bodies.append(body)
            server.keys.add(self.headers["Authorization"])
            number = len(server.bodies)
        status, text, *headers = server.misbehave(body, number) or completion(by_rule(body["messages"][-1]["content"]))
        with contextlib.suppress(OSError):  # the client has given up
            self.send_response(status if self.path == "/v1/chat/completions" else 404)
            for name, value in [("Content-Length", len(text.encode())), *headers]:
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(text.encode())

    def log_message(self, *arguments):
        pass


@contextlib.contextmanager
def writer_server(misbehave=lambda body, number: None):
    with WriterServer(misbehave) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server
        finally:
            server.closing.set()
            server.shutdown()
