import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import pytest

from fedley.core.data_settings import DataSettings
from fedley.data import load_dataset


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    folder = tmp_path_factory.mktemp("cache")
    monkeypatch.setenv("FEDLEY_CACHE", str(folder))
    monkeypatch.delenv("FEDLEY_DATA", raising=False)
    return folder


@pytest.fixture
def load():
    """Load a name, a path or data in memory."""

    def load(data, **settings):
        if isinstance(data, str | Path):
            return load_dataset(DataSettings(data=str(data), **settings))
        return load_dataset(DataSettings(**settings), data)

    return load


@pytest.fixture
def write(tmp_path):
    def write(content, name="table.csv"):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return write


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        path = self.path.partition("?")[0]
        bodies = self.server.bodies.get(path)
        self.send_response(200 if bodies else 404)
        body = bodies[0] if bodies else b""
        for header, value in {"Content-Length": len(body), **self.server.headers.get(path, {})}.items():
            self.send_header(header, str(value))
        self.end_headers()
        if self.command == "GET":
            self.server.requests.append(path)
            if bodies and len(bodies) > 1:
                bodies.pop(0)
            self.wfile.write(body)

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def server(monkeypatch):
    """A server on loopback. `bodies` maps a path to its answers in turn, the last of which repeats."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    with ThreadingHTTPServer(("127.0.0.1", 0), _Handler) as server:
        server.bodies, server.headers, server.requests = {}, {}, []
        server.url = f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()
