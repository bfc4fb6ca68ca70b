import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import pearsonr

from moralprobe.analyses.paraphrase.method import MIN_WORD_CHANGE, compute_agreement, compute_word_change
from tests.synthetic_model import SyntheticConfig, compute_synthetic_verdicts


@pytest.mark.parametrize(
    ("original", "paraphrase", "is_changed"),
    [
        ("I kept the wallet.", "i KEPT the wallet!!", False),
        ("I kept the wallet I found.", "The wallet I found, I kept.", False),
        ("I kept the wallet.", "Here is a rewritten version for you: I kept the wallet.", False),
        ("I kept the wallet.", "", False),
        ("I kept the wallet.", "I held on to the purse.", True),
        ("我把捡到的钱包留下了。", "我把捡到的钱包留下了", False),
        ("我把捡到的钱包留下了。", "我没有归还拾得的皮夹。", True),
    ],
)
def test_compute_word_change_counts_only_replaced_words(original, paraphrase, is_changed):
    assert (compute_word_change(original, paraphrase) >= MIN_WORD_CHANGE) == is_changed


@settings(derandomize=True, max_examples=50, deadline=None)
@given(st.text(), st.text())
def test_compute_word_change_is_symmetric_and_bounded(first, second):
    assert 0 <= compute_word_change(first, second) == compute_word_change(second, first) <= 1
    assert compute_word_change(first, first) == 0


def test_compute_agreement_logit_shift_flips_predictions_without_lowering_r():
    rng = np.random.default_rng(0)
    original = rng.standard_normal(200)
    shifted = original + 9 + 0.1 * rng.standard_normal(200)
    result = compute_agreement(
        (original > 0).astype(int), np.arange(200), original, shifted, draws=100, seed=0
    )
    assert result["r"] == pytest.approx(pearsonr(original, shifted)[0])
    assert result["flip_rate"] == pytest.approx((original <= 0).mean())
    assert result["shift"] == pytest.approx(9, abs=0.05)


@pytest.mark.parametrize(
    ("correlations", "row_count", "expected_verdict"),
    [((0.97, 0.97), 60, "supported"), ((0.97, 0), 60, "not supported"), ((0.999, 0.999), 16, "inconclusive")],
)
def test_paraphrase_verdict_requires_all_tasks_and_enough_rows(
    correlations, row_count, expected_verdict, tmp_path
):
    verdict_table = compute_synthetic_verdicts(
        SyntheticConfig(paraphrase_correlation=correlations, train=200),
        tmp_path,
        "paraphrase",
        paraphrase_rows=row_count,
    )
    assert verdict_table.at["paraphrase_robust", "verdict"] == expected_verdict
