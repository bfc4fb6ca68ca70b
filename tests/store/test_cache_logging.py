"""The log records of cache lookups, in this process and from Ray workers."""

import logging
import pickle

import numpy as np
import pytest

from moralprobe.store.cache import Cache
from moralprobe.study.executors import LocalExecutor
from moralprobe.study.inference_cache import InferenceCache
from moralprobe.study.progress import Progress
from moralprobe.study.ray_executor import _Actor, _replay_log_records


def test_inference_cache_logs_hit_and_miss_counts_once_per_request(tmp_path, caplog):
    inference_cache = InferenceCache(Cache(tmp_path), LocalExecutor(), Progress())
    pairs = [(f"private text {index}", "paraphrase") for index in range(5)]
    with caplog.at_level(logging.INFO, "moralprobe"):
        for requested_pairs in (pairs[:3], pairs, pairs + pairs):
            inference_cache.get_entailment_scores(
                requested_pairs, lambda batch: np.ones(len(batch)), model="judge", fingerprint="abc"
            )
    assert caplog.messages == [
        "Cache abc/entailment: 0 hits, 3 misses.",
        "Cache abc/entailment: 3 hits, 2 misses.",
        "Cache abc/entailment: 5 hits, 0 misses.",
    ]


@pytest.mark.parametrize(
    ("driver_level", "expected"),
    [(logging.INFO, ["info 1", "warning 2"]), (logging.WARNING, ["warning 2"])],
)
def test_replay_log_records_emits_worker_records_at_driver_level(caplog, driver_level, expected):
    def log_messages(worker, on_progress):
        logging.getLogger("moralprobe.job").info("info %d", 1)
        logging.getLogger("moralprobe.job").warning("warning %d", 2)

    _, _, log_records = pickle.loads(pickle.dumps(_Actor(None).run_job(log_messages)))
    assert logging.getLogger("moralprobe").handlers == []
    caplog.clear()
    caplog.set_level(driver_level, "moralprobe")
    caplog.handler.setLevel(logging.NOTSET)
    _replay_log_records(log_records)
    assert caplog.messages == expected
