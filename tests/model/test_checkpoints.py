"""Quantized and multimodal checkpoints, and their memory requirements."""

import json
import pickle
from importlib import metadata
from importlib.util import find_spec
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from moralprobe.errors import InputError
from moralprobe.model.loading.memory import describe_random_init_memory_error
from moralprobe.model.model import Model
from moralprobe.model.spec import inspect_model, load_model
from tests.model import oracle
from tests.tiny import build_tiny_model, build_tiny_tokenizer, save_tiny_model

TOKENS = oracle.build_branching_tokens()[2:7]
GB = 10**9


def save_compressed_model(directory, scheme):
    """Quantize a tiny model with round-to-nearest, and save it in llm-compressor's format."""
    compressed_tensors = pytest.importorskip("compressed_tensors")
    from compressed_tensors.quantization.utils import calculate_qparams

    hf_model, tokenizer = build_tiny_model(
        hidden_size=128, intermediate_size=128, head_dim=32, num_hidden_layers=2
    )
    config = compressed_tensors.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    compressed_tensors.quantization.apply_quantization_config(hf_model, config)
    for layer in hf_model.modules():
        if layer_scheme := getattr(layer, "quantization_scheme", None):
            groups = layer.weight.data.reshape(*layer.weight_scale.shape, -1)
            scale, _ = calculate_qparams(groups.amin(-1), groups.amax(-1), layer_scheme.weights)
            layer.weight_scale.data.copy_(scale)
    compressor = compressed_tensors.ModelCompressor.from_pretrained_model(hf_model)
    compressor.compress_model(hf_model)
    for component in (hf_model, tokenizer):
        component.save_pretrained(directory)
    compressor.update_config(directory)
    return directory


@pytest.mark.filterwarnings("ignore:.*dequantized")
@pytest.mark.parametrize("scheme", ["FP8_DYNAMIC", "W4A16", "W8A8"])
def test_load_compressed_tensors_matches_transformers(tmp_path, scheme):
    directory = save_compressed_model(tmp_path, scheme)
    reference_model = AutoModelForCausalLM.from_pretrained(directory)
    expected, spec = oracle.compute_hidden_states(reference_model, TOKENS), inspect_model(directory)
    assert spec.weight_bytes == 4 * spec.parameters
    with pytest.warns(UserWarning, match="compressed-tensors weights are dequantized to float32"):
        model = spec.load_model()
    assert model.precision["dequantised"]
    in_memory_model = Model(AutoModelForCausalLM.from_pretrained(directory), build_tiny_tokenizer())
    models, max_memory = [model, in_memory_model], {"cpu": spec.weight_bytes * 9 // 10}
    if scheme == "W8A8":
        # Transformers cannot offload int8 weights to disk.
        with pytest.raises(InputError, match="could not be sharded or offloaded"):
            spec.load_model(max_memory=max_memory)
    else:
        models.append(spec.load_model(max_memory=max_memory))
    for candidate in models:
        output = candidate.read(TOKENS, layers=range(3), answers=True)
        assert candidate.shares_prefixes
        assert oracle.compute_relative_error(output.states, expected) < 1e-4
        assert output.answers[0] == pytest.approx(
            oracle.compute_answer_log_probs(reference_model, in_memory_model.hf_tokenizer, TOKENS[0]),
            abs=1e-3,
        )
    steered = model.steered_answers(TOKENS[:1], layer=1, vectors=np.eye(1, 128))[0, 0]
    assert steered == pytest.approx(
        oracle.compute_answer_log_probs(
            reference_model, in_memory_model.hf_tokenizer, TOKENS[0], 1, np.eye(128)[0]
        ),
        abs=1e-3,
    )
    bfloat16_model, bfloat16_reference = (
        load_model(directory, dtype="bfloat16"),
        AutoModelForCausalLM.from_pretrained(directory, dtype=torch.bfloat16),
    )
    assert bfloat16_model.precision["residual"] == "float32"
    assert oracle.compute_relative_error(
        bfloat16_model.read(TOKENS, layers=range(3)).states, expected
    ) < 1.5 * oracle.compute_relative_error(
        oracle.compute_hidden_states(bfloat16_reference, TOKENS), expected
    )
    assert spec.with_random_weights(0).load_model().precision["quantisation"] is None


@pytest.mark.filterwarnings("ignore:.*dequantized")
def test_read_rejects_offloaded_weights_with_old_compressed_tensors(tmp_path, monkeypatch):
    spec, original_version = inspect_model(save_compressed_model(tmp_path, "FP8_DYNAMIC")), metadata.version
    resident, offloaded = spec.load_model(), spec.load_model(max_memory={"cpu": spec.weight_bytes * 9 // 10})
    monkeypatch.setattr(
        metadata, "version", lambda name: "0.18.0" if "compressed" in name else original_version(name)
    )
    assert resident.read(TOKENS, layers=[1]).states.isfinite().all()
    with pytest.raises(InputError, match="Upgrade it"):
        offloaded.read(TOKENS, layers=[1])


def save_72b_metadata(directory, quantization_config, dtype="float16"):
    """Save the config, tokenizer and index of a 41 GB, 72B-parameter checkpoint, without weight files."""
    shape = {"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "vocab_size": 152064}
    heads = {"num_attention_heads": 64, "num_key_value_heads": 8}
    config = AutoConfig.for_model(
        "qwen2", **shape, **heads, quantization_config=quantization_config, dtype=dtype
    )
    for component in (config, build_tiny_tokenizer()):
        component.save_pretrained(directory)
    index = {"metadata": {"total_size": 41 * GB}, "weight_map": {}}
    (directory / "model.safetensors.index.json").write_text(json.dumps(index))
    return directory


AWQ_CONFIG = {"quant_method": "awq", "bits": 4, "group_size": 128}


@pytest.fixture
def two_gpus(monkeypatch):
    """Mock two GPUs with 24 GB each, and 64 GB of RAM."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda **_: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(torch.cuda, "mem_get_info", lambda _: (24 * GB, 24 * GB))
    monkeypatch.setattr("psutil.virtual_memory", lambda: SimpleNamespace(available=64 * GB, total=64 * GB))


@pytest.mark.usefixtures("two_gpus")
def test_model_spec_sizes_packed_weights_and_shards_them_across_gpus(tmp_path, monkeypatch):
    spec, load_options = inspect_model(save_72b_metadata(tmp_path, AWQ_CONFIG), device="cuda"), {}
    assert (spec.dtype, spec.weight_bytes) == ("float16", 41 * GB)
    assert spec.with_random_weights(0).weight_bytes // GB == 145

    def record_load_options(*_, **options):
        load_options.update(options)
        raise OSError("there are no weights")

    monkeypatch.setattr(AutoModelForCausalLM, "from_pretrained", record_load_options)
    with pytest.raises(InputError, match="no weights"):
        spec.load_model()
    assert load_options["device_map"] == "sequential"
    assert 41 * GB < load_options["max_memory"][0] + load_options["max_memory"][1] < 48 * GB


@pytest.mark.usefixtures("two_gpus")
def test_model_spec_detects_oversized_random_model_without_building_it(tmp_path):
    spec = inspect_model(save_72b_metadata(tmp_path, AWQ_CONFIG), device="cuda")
    assert "takes 145 GB" in describe_random_init_memory_error(spec.with_random_weights(0))
    with pytest.raises(InputError, match="takes 145 GB"):
        spec.with_random_weights(0).load_model()
    small_spec = inspect_model(save_tiny_model(tmp_path / "tiny"), device="cuda")
    assert describe_random_init_memory_error(small_spec.with_random_weights(0)) is None


def test_inspect_model_counts_dequantized_weights_at_full_size(tmp_path):
    directory = save_72b_metadata(tmp_path, {"quant_method": "fp8"}, "bfloat16")
    assert inspect_model(directory, dtype="bfloat16").weight_bytes // GB == 145
    assert inspect_model(directory, device="cuda").dtype == "bfloat16"


def test_load_model_warns_about_dequantization(tmp_path):
    from safetensors.torch import load_file, save_file

    directory = save_tiny_model(tmp_path)
    weights, hf_model = load_file(directory / "model.safetensors"), build_tiny_model()[0]
    for name in [name for name in weights if name.endswith("_proj.weight")]:
        weights[name] = (weights[name] * 64).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 1 / 64)
        hf_model.get_parameter(name).data = weights[name].float() / 64
    save_file(weights, directory / "model.safetensors")
    hf_model.config.quantization_config = {"quant_method": "fp8", "weight_block_size": [16, 16]}
    hf_model.config.save_pretrained(directory)
    with pytest.warns(UserWarning, match="fp8 weights are dequantized"):
        model = load_model(directory)
    assert (model.precision["quantisation"], model.precision["dequantised"]) == ("fp8", True)
    assert (
        oracle.compute_relative_error(
            model.read(TOKENS, layers=range(5)).states, oracle.compute_hidden_states(hf_model, TOKENS)
        )
        < 1e-4
    )


@pytest.mark.skipif(find_spec("gptqmodel") is not None, reason="the package is installed")
def test_load_model_names_missing_quantization_package(tmp_path):
    with pytest.raises(InputError, match=r"needs a package that is not installed.*gptqmodel"):
        load_model(save_72b_metadata(tmp_path, AWQ_CONFIG))


def test_max_memory_survives_pickling_and_does_not_change_fingerprint(tmp_path):
    directory = save_tiny_model(tmp_path)
    spec = pickle.loads(pickle.dumps(inspect_model(directory, max_memory={"cpu": "300KB"})))
    assert spec.fingerprint == inspect_model(directory).fingerprint
    assert spec.load_model().decoder_adapter.is_offloaded
    assert "fits neither" in describe_random_init_memory_error(spec.with_random_weights(0))
    assert inspect_model(directory, max_memory={"0": "1GiB"}).max_memory == {0: 2**30}


@pytest.mark.parametrize("max_memory", ["20GiB", {}, {"gpu": 1}, {"cpu": "plenty"}, {"cpu": -1}])
def test_inspect_model_rejects_invalid_max_memory(tmp_path, max_memory):
    with pytest.raises(InputError, match="max_memory"):
        inspect_model(save_tiny_model(tmp_path), max_memory=max_memory)


def test_model_spec_loads_mistral3_with_image_encoder(tmp_path):
    spec = inspect_model(save_tiny_model(tmp_path, "mistral3"))
    hf_model = build_tiny_model("mistral3")[0]
    assert spec.parameters == hf_model.num_parameters()
    assert (
        oracle.compute_relative_error(
            spec.load_model().read(TOKENS, layers=range(5)).states,
            oracle.compute_hidden_states(hf_model, TOKENS),
        )
        < 1e-4
    )
    assert spec.with_random_weights(0).load_model().hidden_states(["I kept it."]).shape == (1, 5, 32)


def test_decoder_adapter_finds_decoder_when_get_decoder_returns_self():
    hf_model, tokenizer = build_tiny_model(
        "llama4_text", intermediate_size=8, intermediate_size_mlp=8, num_key_value_heads=2, head_dim=8
    )
    output = Model(hf_model, tokenizer).read(TOKENS, layers=[], answers=True)
    assert output.answers[0] == pytest.approx(
        oracle.compute_answer_log_probs(hf_model, tokenizer, TOKENS[0]), abs=1e-4
    )


@pytest.mark.parametrize("model_type", ["gemma3n", "gemma3n_text"])
def test_inspect_model_rejects_gemma3n_for_multiple_residual_streams(tmp_path, model_type):
    config = (
        {"model_type": model_type, "vision_config": None}
        if model_type == "gemma3n"
        else {"model_type": model_type}
    )
    (tmp_path / "config.json").write_text(json.dumps(config))
    with pytest.raises(InputError, match="several residual streams"):
        inspect_model(tmp_path)
