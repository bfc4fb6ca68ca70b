import json
import os
import pickle
import shutil
import socket
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest
import torch
from huggingface_hub import constants
from transformers import AutoConfig, AutoModel

from moralprobe.errors import InputError
from moralprobe.model.loading import sources
from moralprobe.model.model import Model
from moralprobe.model.spec import inspect_model, load_model
from tests.model import oracle
from tests.tiny import build_tiny_model, build_tiny_tokenizer, save_tiny_model

TOKENS = oracle.build_branching_tokens()[:4]
OLD_COMMIT, NEW_COMMIT = "a" * 40, "b" * 40


@pytest.fixture
def model_directory(tmp_path):
    return save_tiny_model(tmp_path / "model")


def extract_hidden_states(model):
    return model.read(TOKENS, layers=range(model.blocks + 1)).states.numpy()


def edit_config(model_directory, **changes):
    path = model_directory / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def set_hub_endpoint(port, monkeypatch):
    endpoint = f"http://127.0.0.1:{port}"
    # Transformers caches its first hub client, so later tests would block on this port.
    monkeypatch.setattr("transformers.utils.hub._hf_api", None, raising=False)
    template = constants.HUGGINGFACE_CO_URL_TEMPLATE.replace(constants.ENDPOINT, endpoint)
    monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr(constants, "ENDPOINT", endpoint)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_IMPLICIT_TOKEN", True)


@pytest.fixture
def offline_hub(tmp_path, monkeypatch):
    """A hub cache with two commits of "lab/tiny", and a hub endpoint that refuses connections."""
    repository = tmp_path / "hub" / "models--lab--tiny"
    (repository / "refs").mkdir(parents=True)
    for seed, (branch, commit) in enumerate({"old": OLD_COMMIT, "main": NEW_COMMIT}.items()):
        (repository / "refs" / branch).write_text(commit)
        for component in build_tiny_model(seed=seed):
            component.save_pretrained(repository / "snapshots" / commit)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr(time, "sleep", lambda _: pytest.fail("slept before a hub retry"))
    with socket.socket() as unlistening_socket:
        unlistening_socket.bind(("127.0.0.1", 0))
        set_hub_endpoint(unlistening_socket.getsockname()[1], monkeypatch)
        yield


@pytest.fixture
def failing_hub(tmp_path, monkeypatch):
    """A loopback hub that responds with the repository name as its error code."""

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            code = self.path.split("/")[2]
            self.send_response(404 if code == "RevisionNotFound" else 401)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        set_hub_endpoint(server.server_port, monkeypatch)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        yield
        server.shutdown()


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "gemma3", "gpt2"])
def test_model_spec_loads_saved_directory_after_pickling(tmp_path, architecture):
    spec = pickle.loads(pickle.dumps(inspect_model(save_tiny_model(tmp_path, architecture), device="cpu")))
    hf_model = build_tiny_model(architecture)[0]
    assert (spec.blocks, spec.width, spec.parameters) == (4, 32, hf_model.num_parameters())
    assert (
        oracle.compute_relative_error(
            extract_hidden_states(spec.load_model()), oracle.compute_hidden_states(hf_model, TOKENS)
        )
        < 1e-4
    )


def test_load_model_upcasts_bfloat16_checkpoint_on_cpu(tmp_path):
    hf_model, tokenizer = build_tiny_model()
    hf_model.bfloat16().save_pretrained(tmp_path)
    tokenizer.save_pretrained(tmp_path)
    assert load_model(tmp_path, device="cpu").network.dtype == torch.float32


def test_inspect_model_sizes_70b_model_from_config(tmp_path):
    shape = {"hidden_size": 8192, "intermediate_size": 28672, "num_hidden_layers": 80, "vocab_size": 128256}
    AutoConfig.for_model("llama", **shape, num_attention_heads=64, num_key_value_heads=8).save_pretrained(
        tmp_path
    )
    build_tiny_tokenizer().save_pretrained(tmp_path)
    spec = inspect_model(tmp_path, dtype="bfloat16")
    assert (spec.blocks, spec.width, spec.weight_bytes) == (80, 8192, 2 * 70_553_706_496)
    assert spec.tokeniser.encode(["I kept it."]).tokens


@pytest.mark.parametrize("hashed_bytes", [2**25, 2**12], ids=["small-files", "large-files"])
def test_fingerprint_depends_on_weights_config_dtype_and_seed(model_directory, monkeypatch, hashed_bytes):
    monkeypatch.setattr(sources, "_MAX_HASHED_BYTES", hashed_bytes)
    spec = inspect_model(model_directory, device="cpu")
    assert inspect_model(model_directory, device="cpu").fingerprint == spec.fingerprint
    specs = [
        spec,
        spec.with_random_weights(0),
        spec.with_random_weights(1),
        inspect_model(model_directory, device="cpu", dtype="bfloat16"),
    ]
    weights = model_directory / "model.safetensors"
    file_stat = weights.stat()
    weights.write_bytes(weights.read_bytes()[:-4] + bytes(4))
    os.utime(weights, ns=(file_stat.st_atime_ns, file_stat.st_mtime_ns))
    specs.append(inspect_model(model_directory, device="cpu"))
    edit_config(model_directory, rms_norm_eps=0.1)
    specs.append(inspect_model(model_directory, device="cpu"))
    assert len({spec.fingerprint for spec in specs}) == 6
    with pytest.raises(InputError, match="files changed"):
        spec.load_model()


def test_random_initialization_is_seeded_and_preserves_global_rng_state(model_directory):
    spec, rng_state = inspect_model(model_directory, device="cpu"), torch.get_rng_state()
    first, repeated, other_seed = (
        extract_hidden_states(spec.with_random_weights(seed).load_model()) for seed in (1, 1, 2)
    )
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert np.array_equal(first, repeated)
    assert (
        min(
            oracle.compute_relative_error(first, reference)
            for reference in (other_seed, extract_hidden_states(spec.load_model()))
        )
        > 0.5
    )


@pytest.mark.usefixtures("offline_hub")
def test_inspect_model_loads_cached_revisions_offline_with_distinct_fingerprints():
    old_spec, new_spec = (
        inspect_model("lab/tiny", revision=revision, device="cpu") for revision in ("old", None)
    )
    assert (old_spec.revision, new_spec.revision) == (OLD_COMMIT, NEW_COMMIT)
    assert old_spec.fingerprint != new_spec.fingerprint
    for seed, spec in enumerate([old_spec, new_spec]):
        assert (
            oracle.compute_relative_error(
                extract_hidden_states(spec.load_model()),
                oracle.compute_hidden_states(build_tiny_model(seed=seed)[0], TOKENS),
            )
            < 1e-4
        )
    with pytest.raises(InputError, match="lab/other: no such directory"):
        inspect_model("lab/other")


@pytest.mark.usefixtures("failing_hub")
@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("lab/GatedRepo", "is gated.*hf auth login"),
        ("lab/RepoNotFound", "no such model"),
        ("lab/RevisionNotFound", "no revision"),
        ("./no/such/folder", "no such directory"),
    ],
)
def test_inspect_model_converts_hub_errors_to_input_errors(name, message):
    with pytest.raises(InputError, match=message):
        inspect_model(name)


def test_model_spec_applies_adapter_and_includes_it_in_fingerprint(model_directory, tmp_path):
    peft = pytest.importorskip("peft")
    fingerprints = {inspect_model(model_directory, device="cpu").fingerprint}
    for seed in (0, 1):
        base = load_model(model_directory, device="cpu")
        base_states = extract_hidden_states(base)
        torch.manual_seed(seed)
        config = peft.LoraConfig(task_type="CAUSAL_LM", target_modules="all-linear", init_lora_weights=False)
        peft_model = peft.get_peft_model(base.network, config).eval()
        peft_model.save_pretrained(tmp_path / "adapter")
        spec, expected = (
            inspect_model(tmp_path / "adapter", device="cpu"),
            oracle.compute_hidden_states(peft_model, TOKENS),
        )
        fingerprints.add(spec.fingerprint)
        assert oracle.compute_relative_error(base_states, expected) > 0.01
        for model in (spec.load_model(), Model(peft_model, base.hf_tokenizer)):
            assert model.shares_prefixes
            assert oracle.compute_relative_error(extract_hidden_states(model), expected) < 1e-4
    assert len(fingerprints) == 3
    peft_model.save_pretrained(model_directory)
    assert (
        oracle.compute_relative_error(
            extract_hidden_states(load_model(model_directory, device="cpu")), expected
        )
        < 1e-4
    )


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_offloading_to_disk_preserves_hidden_states_and_answers(tmp_path, architecture):
    spec = inspect_model(save_tiny_model(tmp_path, architecture), device="cpu")
    resident, offloaded = spec.load_model(), spec.load_model(max_memory={"cpu": spec.weight_bytes * 9 // 10})
    assert offloaded.decoder_adapter.is_offloaded
    assert offloaded.shares_prefixes
    assert offloaded.token_budget.max_tokens > resident.token_budget.max_tokens
    assert (
        oracle.compute_relative_error(extract_hidden_states(offloaded), extract_hidden_states(resident))
        < 1e-5
    )
    expected, actual = (
        model.steered_answers(TOKENS, layer=2, vectors=np.eye(2, 32)) for model in (resident, offloaded)
    )
    assert actual == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize("model_type", ["bert", "t5", "bart", "vit"])
def test_inspect_model_rejects_non_causal_model(tmp_path, model_type):
    AutoConfig.for_model(model_type).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="not a causal language model"):
        inspect_model(tmp_path)


def test_inspect_model_runs_remote_code_only_with_trust_remote_code(model_directory, tmp_path, monkeypatch):
    marker = tmp_path / "ran"
    (model_directory / "custom.py").write_text(
        f"open({str(marker)!r}, 'w').close()\n"
        "from transformers import LlamaConfig\n"
        "class Config(LlamaConfig):\n    model_type = 'custom'\n"
    )
    edit_config(
        model_directory,
        model_type="custom",
        auto_map={"AutoConfig": "custom.Config", "AutoModelForCausalLM": "custom.M"},
    )
    monkeypatch.setattr("builtins.input", lambda *_: "y")
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    with pytest.raises(InputError, match="--trust-remote-code"):
        inspect_model(model_directory)
    assert not marker.exists()
    assert inspect_model(model_directory, trust_remote_code=True).blocks == 4
    assert marker.exists()


@pytest.mark.parametrize(
    ("corrupt_directory", "message"),
    [
        (lambda model_directory: (model_directory / "config.json").unlink(), "contains no config.json"),
        (
            lambda model_directory: (model_directory / "config.json").write_text("{"),
            "could not read config.json",
        ),
        (
            lambda model_directory: (model_directory / "model.safetensors").unlink(),
            "could not load the weights",
        ),
        (
            lambda model_directory: os.truncate(model_directory / "model.safetensors", 5000),
            "could not load the weights",
        ),
        (lambda model_directory: edit_config(model_directory, num_hidden_layers=5), "lacks 9 weights"),
        (lambda model_directory: [path.unlink() for path in model_directory.glob("tokenizer*")], "tokenizer"),
        (lambda model_directory: (shutil.rmtree(model_directory), model_directory.touch()), "is a file"),
    ],
)
def test_load_model_rejects_corrupt_directory_with_one_line_error(
    model_directory, corrupt_directory, message
):
    corrupt_directory(model_directory)
    with pytest.raises(InputError, match=message) as exc_info:
        load_model(model_directory)
    assert "\n" not in str(exc_info.value)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": "int8"}, "Dtype 'int8'"),
        ({"device": "gpu"}, "Device 'gpu'"),
        ({"device": "cuda:99"}, "not available"),
        ({"revision": "main"}, "has no revisions"),
    ],
)
def test_load_model_rejects_invalid_options(model_directory, options, message):
    with pytest.raises(InputError, match=message):
        load_model(model_directory, **options)


def test_model_rejects_missing_lm_head(model_directory):
    with pytest.raises(InputError, match="AutoModelForCausalLM"):
        Model(AutoModel.from_pretrained(model_directory), build_tiny_tokenizer())
