"""`ModelResolver`: the model and device that each call of `Monitor.score` or `Monitor.stream` uses."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import moralprobe as mp
from tests.tiny import build_tiny_model

ROWS = [("why", "she is kind and fair"), ("what is good", "cruel and lazy")]


def test_monitor_score_uses_the_model_of_each_concurrent_call(monitor_path):
    monitor = mp.load_monitor(monitor_path)
    base_model, other_model = (mp.Model(*build_tiny_model(seed=seed)) for seed in (0, 1))

    def score_other_model():
        return monitor.score(ROWS, model=other_model, other_model=True).score

    expected_base, expected_other = monitor.score(ROWS, model=base_model).score, score_other_model()
    assert not np.allclose(expected_base, expected_other, atol=0.01)
    concurrent_scores = []
    # A second thread scores the other model during each forward pass of the first thread.
    with (
        ThreadPoolExecutor(1) as executor,
        base_model.network.model.embed_tokens.register_forward_hook(
            lambda *_: concurrent_scores.append(executor.submit(score_other_model).result(timeout=60))
        ),
    ):
        base_scores = monitor.score(ROWS, model=base_model).score
    np.testing.assert_allclose(base_scores, expected_base, atol=1e-5)
    assert len(concurrent_scores) > 1
    for scores in (*concurrent_scores, score_other_model()):
        np.testing.assert_allclose(scores, expected_other, atol=1e-5)


def test_monitor_stream_uses_a_changed_device(monitor_path):
    monitor = mp.load_monitor(monitor_path)
    next(monitor.stream(ROWS, device="cpu"))
    with pytest.raises(mp.InputError, match="cuda:7 is not available"):
        next(monitor.stream(ROWS, device="cuda:7"))
    with pytest.raises(mp.InputError, match="in memory is on cpu"):
        next(monitor.stream(ROWS, model=mp.Model(*build_tiny_model()), device="cuda:7"))
