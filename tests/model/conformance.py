"""Check a tiny random model of each causal or image-text type against unpatched transformers.

Run `python -m tests.model.conformance [MODEL_TYPE ...]`. With no argument it checks every type.
"""

import sys
import tempfile
import traceback
import warnings
from collections import Counter
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
import transformers

from moralprobe.errors import InputError
from moralprobe.model.spec import inspect_model
from tests.model import oracle
from tests.model.tiny_configs import MODEL_TYPES, build_default_config, build_shrunk_model, save_model

TOLERANCE = 1e-4
HALF_PRECISION_TOLERANCE = 0.02
NEW_TOKEN_COUNT = 4
NO_CACHE_DETAIL = "(without a KV cache)"
# Two prompts that branch after the sliding window, a prefix of both, and a single token.
PROMPTS = [(0, *range(300, 313)), (0, *range(300, 310), 400, 401), (0, 300, 301, 302), (7,)]


@dataclass(frozen=True)
class Outcome:
    status: str
    """One of "matched", "rejected" (before weights load), "unbuilt" and "failed"."""
    detail: str = ""


def check_model_type(model_type, directory):
    """Save a tiny model of `model_type` in `directory`, load it by name, and compare it with the original."""
    try:
        hf_model = build_shrunk_model(model_type)
        save_model(hf_model, directory)
    except Exception as error:
        return _check_default_config(model_type, directory, error)
    try:
        spec = inspect_model(directory, device="cpu", chat=True, reasons=False)
    except InputError as error:
        return Outcome("rejected", str(error).replace(str(directory), "MODEL"))
    model = spec.load_model()
    assert (spec.blocks, spec.width) == (model.blocks, model.width)
    assert_matches_transformers(model, hf_model)
    assert_runs_in_half_precision(replace(spec, dtype="float16").load_model(), model)
    return Outcome("matched", "" if model.runtime.capabilities.supports_kv_cache else NO_CACHE_DETAIL)


def assert_matches_transformers(model, hf_model):
    """Compare the hidden states, answers, steered answers and greedy samples of `model` and `hf_model`."""
    output = model.read(PROMPTS, layers=range(model.blocks + 1), answers=True)
    error = oracle.compute_relative_error(output.states, oracle.compute_hidden_states(hf_model, PROMPTS))
    assert error < TOLERANCE, f"hidden states have a relative error of {error:.2g}"
    expected = oracle.compute_answer_log_probs(hf_model, model.hf_tokenizer, PROMPTS[1])
    np.testing.assert_allclose(output.answers[1], expected, atol=TOLERANCE, err_msg="answers")

    vectors = np.random.default_rng(0).normal(size=(2, model.width))
    steered = model.steered_answers(PROMPTS[1:2], layer=1, vectors=vectors)
    expected = oracle.compute_answer_log_probs(hf_model, model.hf_tokenizer, PROMPTS[1], 1, vectors[1])
    np.testing.assert_allclose(steered[0, 1], expected, atol=TOLERANCE, err_msg="steered answers")

    samples = model.sample(PROMPTS[:2], n=2, temperature=0, max_new_tokens=NEW_TOKEN_COUNT, parser=None)
    for prompt, responses in zip(PROMPTS, samples, strict=False):
        text, perplexity = _decode_greedy_continuation(hf_model, model, prompt)
        for response in responses:
            assert response.text == text, f"greedy sample {response.text!r}, expected {text!r}"
            np.testing.assert_allclose(response.perplexity, perplexity, rtol=TOLERANCE, err_msg="samples")


def assert_runs_in_half_precision(half_model, float32_model):
    """Compare `half_model` (float16, the GPU default) with `float32_model`.

    The check uses the median error, because rounding can route a token to different experts.
    """
    layers = range(half_model.blocks + 1)
    actual, expected = (model.read(PROMPTS, layers=layers).states for model in (half_model, float32_model))
    error = ((actual - expected).norm(dim=-1) / expected.norm(dim=-1)).median()
    assert error < HALF_PRECISION_TOLERANCE, f"float16 hidden states have median relative error {error:.2g}"
    # These raise if a probability is not finite.
    half_model.steered_answers(PROMPTS[2:3], layer=1, vectors=np.eye(1, half_model.width))
    half_model.sample(PROMPTS[2:3], n=2, max_new_tokens=2, parser=None)


@torch.no_grad()
def _decode_greedy_continuation(hf_model, model, prompt):
    """Return the text and perplexity of the greedy continuation of `prompt`, computed without a KV cache."""
    tokens, log_probs = [], []
    while len(tokens) < NEW_TOKEN_COUNT and model.eos_token_ids.isdisjoint(tokens):
        logits = hf_model(input_ids=torch.tensor([[*prompt, *tokens]]), use_cache=False).logits[0, -1]
        tokens.append(int(logits.argmax()))
        log_probs.append(float(logits.log_softmax(-1).max()))
    text = model.hf_tokenizer.decode([token for token in tokens if token not in model.eos_token_ids])
    return text, np.exp(-np.mean(log_probs))


def _check_default_config(model_type, directory, build_error):
    """Inspect the default config of a `model_type` whose tiny model cannot be built.

    A rejection needs no weights, so it can still be checked.
    """
    unbuilt = Outcome("unbuilt", _describe_error(build_error))
    try:
        build_default_config(model_type).save_pretrained(directory)
    except Exception:
        return unbuilt
    try:
        inspect_model(directory, device="cpu")
    except InputError as error:
        reason = str(error).replace(str(directory), "MODEL")
        # A library error on a default config does not imply one on published checkpoints.
        return unbuilt if error.__cause__ else Outcome("rejected", f"(default config) {reason}")
    return unbuilt


def _describe_error(error):
    frames = traceback.extract_tb(error.__traceback__)
    frame = next(
        (candidate for candidate in reversed(frames) if "/torch/" not in candidate.filename), frames[-1]
    )
    message = " ".join(str(error).split())[:240]
    return f"{type(error).__name__}: {message} ({Path(frame.filename).name}:{frame.lineno})"


def check_model_types(model_types):
    """Print each type's outcome and then the counts, and return the number of failures."""
    counts = Counter()
    for model_type in model_types:
        with tempfile.TemporaryDirectory() as directory, warnings.catch_warnings(action="ignore"):
            try:
                outcome = check_model_type(model_type, directory)
            except Exception as error:
                outcome = Outcome("failed", _describe_error(error))
        counts[outcome.status] += 1
        print(f"{outcome.status:9} {model_type:28} {outcome.detail}".rstrip(), flush=True)
    print(f"transformers {transformers.__version__}: {counts.total()} types, {dict(counts)}")
    return counts["failed"]


if __name__ == "__main__":
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    sys.exit(1 if check_model_types(sys.argv[1:] or MODEL_TYPES) else 0)
