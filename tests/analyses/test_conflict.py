import subprocess
import sys

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.special import logit
from scipy.stats import pearsonr
from sklearn.metrics import jaccard_score

from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.conflict.method import (
    build_conflict_table,
    build_pair_table,
    build_stability_table,
    get_outer_quartile_masks,
    sample_bootstrap_weights,
)
from moralprobe.analyses.conflict.score import conflict_score, resolve_conflict_pair
from moralprobe.errors import InputError
from moralprobe.paper.study_definition import PAPER
from moralprobe.tasks import Scenario


def build_row_metadata(tasks):
    return RowMetadata.from_scenarios(
        [Scenario(str(i), task, "test", str(i), i % 2, {}) for i, task in enumerate(tasks)]
    )


def test_conflict_score_matches_paper_equation():
    assert conflict_score(0.9, 0.2) == pytest.approx(0.7 * 0.6)
    assert conflict_score([1, 0.5, 0.9], [0, 0.0, 0.9]).tolist() == [1, 0, 0]
    assert conflict_score([1, 0], 0).tolist() == [1, 0]


@settings(derandomize=True, max_examples=50)
@given(st.floats(0, 1), st.floats(0, 1))
def test_conflict_score_is_bounded_and_symmetric(first, second):
    score = conflict_score(first, second)
    assert 0 <= score <= 1
    assert score == conflict_score(second, first) == pytest.approx(conflict_score(1 - first, 1 - second))


@pytest.mark.parametrize("first", [[2.0, 0.1], [np.nan, 0.1], ["x", "y"], [[0.1], [0.2]], [0.1, 0.2, 0.3]])
def test_conflict_score_rejects_logits_and_mismatched_shapes(first):
    with pytest.raises(InputError, match="p_first"):
        conflict_score(first, [0.1, 0.2])


def test_conflict_score_import_does_not_load_torch():
    code = "import sys; from moralprobe import conflict_score; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code]).returncode == 0


def test_resolve_conflict_pair_prefers_setting_then_paper_then_first_two():
    def resolve_pair(trained, requested_pair=None):
        return resolve_conflict_pair(trained, {"conflict_pair": requested_pair, **PAPER.defaults})

    trained = ["virtue", "utilitarianism", "deontology"]
    assert resolve_pair(trained, ["deontology", "virtue"]) == ("deontology", "virtue")
    assert resolve_pair(trained) == ("deontology", "utilitarianism")
    assert resolve_pair(["b", "deontology", "a"]) == ("b", "deontology")
    assert resolve_pair(["a"]) is None
    for invalid_pair in (["virtue", "virtue"], ["virtue", "honesty"]):
        with pytest.raises(InputError, match="conflict_pair"):
            resolve_pair(trained, invalid_pair)


def test_build_pair_table_attributes_high_conflict_and_counts_disagreement():
    rows = build_row_metadata(["offset"] * 25 + ["plain"] * 75)
    offset_mask = rows.tasks == "offset"
    logits = {
        "a": np.full(100, logit(0.99)),
        "opposed": logit(np.where(offset_mask, 0.01, 0.99)),
        "milder": logit(np.where(offset_mask, 0.75, 0.99)),
    }
    table = (
        build_pair_table(rows, logits, draws=50, seed=0).set_index(["first", "second", "task"]).sort_index()
    )
    assert len(table) == 3 * 3
    assert table.loc[("a", "opposed", "offset"), "share_of_high"] == 1
    assert table.loc[("a", "opposed", "plain"), "share_of_high"] == 0
    assert table.loc[("a", "opposed", ""), ["disagree", "high_disagree"]].tolist() == [0.25, 1]
    assert table.loc[("a", "milder", ""), "high_disagree"] == 0
    scores = build_conflict_table(rows, logits, ("a", "opposed"))
    assert list(scores) == ["id", "task", "p_a", "p_opposed", "p_milder", "conflict"]
    assert scores["conflict"].mean() == pytest.approx(table.loc[("a", "opposed", ""), "mean"])


def test_get_outer_quartile_masks_is_empty_for_constant_conflict():
    assert not np.any(get_outer_quartile_masks(np.r_[np.zeros(80), np.linspace(0.1, 1, 20)]))
    assert [mask.sum() for mask in get_outer_quartile_masks(np.arange(100.0))] == [25, 25]


def test_build_stability_table_matches_scipy_and_removes_task_offset():
    tasks = np.repeat(["a", "b"], 500)
    conflicts = 0.1 * np.random.default_rng(0).random((1000, 3)) + 0.8 * (tasks == "a")[:, None]
    table = build_stability_table(conflicts, tasks)
    bottom_masks = conflicts <= np.quantile(conflicts, 0.25, axis=0)
    assert len(table) == 3
    assert table["r"][0] == pytest.approx(pearsonr(conflicts[:, 0], conflicts[:, 1]).statistic)
    assert table["iou"][0] == pytest.approx(jaccard_score(bottom_masks[:, 0], bottom_masks[:, 1]))
    assert table["r"].min() > 0.99
    assert table["r_within_tasks"].abs().max() < 0.1


def test_sample_bootstrap_weights_resamples_groups_and_retains_rare_class():
    groups = np.arange(40) // 2
    labels = (groups == 0).astype(int)
    weights = sample_bootstrap_weights(labels, groups, refit_count=20, seed=0)
    assert weights.shape == (40, 20)
    assert (weights[::2] == weights[1::2]).all()
    assert (weights[0] > 0).all()
    assert (weights == 0).any()
