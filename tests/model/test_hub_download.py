"""A first download from a loopback hub that fails the requests at `failing_indices`."""

import hashlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from moralprobe.errors import InputError
from moralprobe.model.spec import inspect_model
from tests.model.test_loading import set_hub_endpoint
from tests.tiny import build_tiny_model

COMMIT = "d" * 40
DISCONNECT = 0
"""Sentinel status: close the connection without a response."""


class HubHandler(BaseHTTPRequestHandler):
    def do_GET(self):
        server, path = self.server, self.path.partition("?")[0]
        request_index = len(server.requests)
        server.requests.append(f"{self.command} {path}")
        if request_index in server.failing_indices:
            if server.failure_status != DISCONNECT:
                self.send_body(server.failure_status, b"")
        elif "/resolve/" in path and (file_name := path.rpartition("/")[2]) in server.files:
            body = server.files[file_name]
            self.send_body(200, body, {"ETag": hashlib.sha256(body).hexdigest()})
        elif path.endswith(("/tree/main", f"/tree/{COMMIT}")):
            entries = [
                {"type": "file", "path": name, "size": len(body), "oid": hashlib.sha1(body).hexdigest()}
                for name, body in server.files.items()
            ]
            self.send_body(200, json.dumps(entries).encode())
        elif path.startswith("/api/models/") and "/tree/" not in path:
            siblings = [{"rfilename": name} for name in server.files]
            self.send_body(200, json.dumps({"id": "lab", "sha": COMMIT, "siblings": siblings}).encode())
        else:
            self.send_body(404, b"", {"X-Error-Code": "EntryNotFound"})

    do_HEAD = do_GET

    def send_body(self, status, body, headers=None):
        self.send_response(status)
        for header in {"Content-Length": len(body), "X-Repo-Commit": COMMIT, **(headers or {})}.items():
            self.send_header(*header)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def server(tmp_path, monkeypatch):
    for component in build_tiny_model():
        component.save_pretrained(tmp_path / "model")
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_TELEMETRY", True)
    with ThreadingHTTPServer(("127.0.0.1", 0), HubHandler) as server:
        server.files = {path.name: path.read_bytes() for path in (tmp_path / "model").iterdir()}
        server.delays = []
        monkeypatch.setattr(time, "sleep", server.delays.append)
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_endpoint(server.server_port, monkeypatch)
        yield server
        server.shutdown()


def download_model(server, name, *, status=503, failing_indices=()):
    server.requests, server.failure_status, server.failing_indices = [], status, failing_indices
    return inspect_model(name, device="cpu").load_model()


def list_requests(server):
    download_model(server, "lab/reference")
    assert any(request.endswith("model.safetensors") for request in server.requests)
    return server.requests


def test_download_succeeds_with_a_very_long_etag_timeout(server, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_ETAG_TIMEOUT", 1_500_000_000)
    assert download_model(server, "lab/timeout").blocks == 4


@pytest.mark.parametrize(("status", "request_count"), [(429, None), (503, 4), (DISCONNECT, 4)])
def test_download_recovers_from_one_failed_request(server, status, request_count):
    for index, request in enumerate(list_requests(server)[:request_count]):
        options = {"name": f"lab/once{index}", "status": status, "failing_indices": [index]}
        if status == 503 and request.startswith("GET /lab/"):
            # The hub client retries a 503 for a file's metadata, but not for its content.
            with pytest.raises(InputError, match="503 Service Unavailable"):
                download_model(server, **options)
        else:
            assert download_model(server, **options).blocks == 4, request


def test_download_error_names_status_for_outage_at_any_request(server):
    requests = list_requests(server)
    last_index = max(index for index, request in enumerate(requests) if request.endswith(".safetensors"))
    for index in range(last_index + 1):
        with pytest.raises(InputError, match="503 Service Unavailable") as exc_info:
            download_model(server, f"lab/outage{index}", failing_indices=range(index, 10_000))
        assert "install" not in str(exc_info.value).lower()


def test_download_retries_only_for_uncached_weights(server):
    download_model(server, "lab/cached")
    assert download_model(server, "lab/cached", failing_indices=range(10_000)).blocks == 4
    assert not server.delays

    server.failing_indices = ()
    inspect_model("lab/partial", device="cpu")
    with pytest.raises(InputError, match="503 Service Unavailable"):
        download_model(server, "lab/partial", failing_indices=range(10_000))
    assert len(server.delays) == 5
    assert download_model(server, "lab/partial", failing_indices=[0]).blocks == 4
