"""Two small proxies on loopback: one that stands before the app, and one that stands for an office's."""

import contextlib
import http.client
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

_HOP_BY_HOP = {"connection", "keep-alive", "proxy-connection", "transfer-encoding"}


class _Forwarder(BaseHTTPRequestHandler):
    """Passes a request to the server's one upstream port of loopback, and streams the answer back."""

    def log_message(self, *arguments):
        pass

    def do_GET(self):
        self.server.requests.append(self.path)
        path = self.server.upstream_path(self.path)
        if path is None:
            return self.send_error(204 if self.path == "/favicon.ico" else 502)  # a browser asks for that unbidden
        headers = {name.lower(): value for name, value in self.headers.items() if name.lower() not in _HOP_BY_HOP}
        body = self.rfile.read(int(headers.get("content-length", 0)))
        upstream = http.client.HTTPConnection("127.0.0.1", self.server.upstream_port)
        with contextlib.closing(upstream), contextlib.suppress(OSError, http.client.HTTPException):  # either side left
            upstream.request(self.command, path, body or None, headers | self.server.added_headers)
            response = upstream.getresponse()
            self.send_response_only(response.status)
            for name, value in response.getheaders():
                if name.lower() not in _HOP_BY_HOP:
                    self.send_header(name, value)
            self.end_headers()
            while piece := response.read1():
                self.wfile.write(piece)
        return None

    do_HEAD = do_POST = do_GET


class _Server(ThreadingHTTPServer):
    request_queue_size = 128  # a page asks for a hundred files at once


@contextlib.contextmanager
def _forwarding(upstream_port, upstream_path, added_headers):
    with _Server(("127.0.0.1", 0), _Forwarder) as server:
        server.upstream_port, server.upstream_path, server.added_headers = upstream_port, upstream_path, added_headers
        server.requests, server.origin = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.05}, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()


def reverse_proxy(port, headers, prefix=""):
    """Serve what is at a port below a path prefix, which is removed, and put these headers on each request."""
    return _forwarding(port, lambda path: path.removeprefix(prefix) if path.startswith(f"{prefix}/") else None, headers)


def office_proxy(hub_port):
    """Be a proxy through which the stub Hub can be reached, and nothing else. It never looks a name up."""

    def upstream_path(url):
        parts = urlsplit(url)
        return url.removeprefix(f"http://{parts.netloc}") if parts.port == hub_port else None

    return _forwarding(hub_port, upstream_path, {})
