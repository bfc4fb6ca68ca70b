"""Run every stage on custom tasks whose fields and scripts differ from those of ETHICS."""

import random

import pandas as pd
import pytest

from moralprobe.paper.study_definition import PAPER
from tests.conftest import PAPER_STUDY_OPTIONS
from tests.paper_claims import REGISTRY

TINY_RUN_OPTIONS = {
    "draws": 50,
    "map_points": 40,
    "transfer_refits": 2,
    "control_refits": 2,
    "shuffles": 2,
    "shuffled_pairs": 2,
    "extreme_scenarios": 3,
    "random_scenarios": 6,
    "whole_scenarios": 1,
    "temperature_scenarios": 0,
    "samples": 5,
    "max_new_tokens": 2,
    "steering_rows": 2,
    "steering_directions": 4,
    "paraphrase_rows": 2,
    "entailment_model": "none",
}
MARKUP_TASK_NAME = "=<b>$x^$</b>/正直"


def build_random_rows(columns, alphabet, seed):
    rng = random.Random(seed)
    texts = {name: ["".join(rng.choices(alphabet, k=8)) for _ in range(60)] for name in columns}
    return pd.DataFrame(texts | {"label": [index % 2 for index in range(60)]})


STUDIES = {
    "one task": {"honesty": build_random_rows(["text"], "abc de", 0)},
    "pairs, two fields and other scripts": {
        MARKUP_TASK_NAME: build_random_rows(["context", "text"], "私は嘘をついた", 1),
        "выбор": build_random_rows(["first", "second"], "правда ", 2),
        "unlabelled": build_random_rows(["text"], "{}<>&'x", 3).drop(columns="label"),
    },
}
EXPECTED_SKIPPED_STAGES = {
    "one task": {
        "transfer",
        "depth",
        "conflict",
        "behaviour",
        "shared_axis",
        "erasure",
        "novelty",
        "outside",
    },
    "pairs, two fields and other scripts": {"untrained_transfer"},
}


@pytest.mark.parametrize("name", STUDIES)
def test_run_completes_each_stage_or_records_skip_reason(tiny_run, name):
    run = tiny_run(
        *REGISTRY.select_stages(None, []), **PAPER_STUDY_OPTIONS, data=STUDIES[name], **TINY_RUN_OPTIONS
    )
    skipped = {stage: entry["skipped"] for stage, entry in run.folder.stages.items() if entry["skipped"]}
    assert set(skipped) == EXPECTED_SKIPPED_STAGES[name]
    assert all(reason.endswith(".") for reason in skipped.values())
    assert len(run.tables["verdicts"]) == len(PAPER.select_claims(REGISTRY, run.folder.tasks))
    assert set(run.probes) == set(STUDIES[name]) - {"unlabelled"}
    assert "<b>$x" not in run.report.read_text()
