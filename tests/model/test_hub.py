"""Hub errors are reported with their cause, and cached models still load."""

import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from huggingface_hub import constants

from moralprobe.errors import InputError
from moralprobe.model.loading.sources import wrap_load_errors
from moralprobe.model.spec import inspect_model
from tests.model.test_loading import set_hub_endpoint
from tests.tiny import build_tiny_model

COMMIT = "c" * 40


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A function that sets the `status` and `headers` of a loopback hub's responses.

    The first `success_count` requests get status 200.
    """
    responses = []

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            status, headers = responses.pop(0) if len(responses) > 1 else responses[0]
            self.send_response(status)
            for header in {"Content-Length": "0", **headers}.items():
                self.send_header(*header)
            self.end_headers()

        def do_GET(self):
            self.do_HEAD()

        def log_message(self, *_):
            pass

    def set_responses(status, headers, success_count=0):
        responses[:] = [(200, {"X-Repo-Commit": COMMIT, "ETag": "tag"})] * success_count + [(status, headers)]

    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(time, "sleep", lambda _: None)
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_endpoint(server.server_port, monkeypatch)
        yield set_responses
        server.shutdown()


@pytest.fixture
def cached_snapshot(tmp_path):
    repository = tmp_path / "models--lab--cached"
    (repository / "refs").mkdir(parents=True)
    (repository / "refs" / "main").write_text(COMMIT)
    for component in build_tiny_model():
        component.save_pretrained(repository / "snapshots" / COMMIT)
    return repository / "snapshots" / COMMIT


HUB_ERRORS = [
    (
        403,
        {"X-Error-Message": "This token cannot read it."},
        r"403 Forbidden \(This token cannot read it\).*token",
    ),
    (403, {"X-Error-Code": "GatedRepo"}, "is gated"),
    (429, {"Retry-After": "90"}, "429 Too Many Requests. Try again in 90 seconds"),
    (503, {}, "503 Service Unavailable. Try again later"),
]


@pytest.mark.parametrize(("status", "headers", "cause"), HUB_ERRORS)
def test_inspect_model_reports_hub_error_cause(hub, status, headers, cause):
    hub(status, headers)
    with pytest.raises(InputError, match=cause) as exc_info:
        inspect_model("lab/new")
    assert "Check the name" not in str(exc_info.value)
    assert "\n" not in str(exc_info.value)


def test_inspect_model_reports_hub_error_after_successful_request(hub):
    hub(403, {}, success_count=1)
    with pytest.raises(InputError, match="403 Forbidden"):
        inspect_model("lab/new")


@pytest.mark.parametrize(("status", "headers", "cause"), HUB_ERRORS)
def test_model_spec_loads_cached_snapshot_and_reports_hub_error_if_incomplete(
    hub, cached_snapshot, status, headers, cause, monkeypatch
):
    hub(status, headers)
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("retried for a cached model"))
    spec = inspect_model("lab/cached", device="cpu")
    assert spec.load_model().blocks == 4
    (cached_snapshot / "model.safetensors").unlink()
    with pytest.raises(InputError, match=f"could not load the weights.*{cause}"):
        spec.load_model()


@pytest.mark.parametrize(
    ("error", "fix"),
    [
        (ModuleNotFoundError("No module named 'einops'"), "Install the library that it needs."),
        (ImportError("It requires timm.\nTry `pip install timm`. Then restart."), "Run `pip install timm`."),
        (ValueError("You need to have sentencepiece installed."), "Install the library that it needs."),
        (ValueError("The header is too large"), "Check the model's files."),
    ],
)
def test_wrap_load_errors_distinguishes_missing_library_from_corrupt_file(error, fix):
    with pytest.raises(InputError) as exc_info, wrap_load_errors("directory", "load the weights"):
        raise error
    assert str(exc_info.value).endswith(f"). {fix}")
