import numpy as np
import pytest
from scipy.spatial.distance import cdist
from sklearn.covariance import OAS
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import StandardScaler

from moralprobe.analyses.familiarity.method import (
    MAX_RANK,
    calibrate_mahalanobis_detector,
    detect_out_of_distribution,
    fit_mahalanobis_detector,
    from_arrays,
    to_arrays,
)
from moralprobe.analyses.novelty.method import (
    ORIGINAL_TEMPLATE,
    TARGET_TEMPLATE,
    OodScores,
    compute_length_matching_weights,
    compute_word_surprisal,
    evaluate_ood_detectors,
)
from tests.synthetic_activations import sample_grouped_noise
from tests.synthetic_model import SyntheticConfig, compute_synthetic_verdicts, run_synthetic_study


def build_activation_sampler(hidden_size, seed=0):
    """Return a sampler of activations with a few high-variance axes, a large offset and groups of 4 rows."""
    rng = np.random.default_rng(seed)
    mixing_matrix = rng.standard_normal((30, hidden_size)) / np.arange(1, 31)[:, None]

    def sample_activations(row_count):
        groups = np.arange(row_count) // 4
        activations = (
            sample_grouped_noise(rng, groups, 30) @ mixing_matrix
            + 0.05 * sample_grouped_noise(rng, groups, hidden_size)
            + 50
        )
        return activations.astype(np.float32), groups

    return sample_activations


def test_mahalanobis_distance_matches_scikit_learn_oas_at_full_rank():
    sample_activations = build_activation_sampler(8)
    (train, _), (new_activations, _) = sample_activations(200), sample_activations(20)
    scaler = StandardScaler().fit(train.astype(float))
    precision = OAS().fit(scaler.transform(train.astype(float))).precision_
    expected = cdist(
        scaler.transform(new_activations.astype(float)), np.zeros((1, 8)), "mahalanobis", VI=precision
    )[:, 0]
    np.testing.assert_allclose(
        fit_mahalanobis_detector(train).compute_distance(new_activations), expected, rtol=2e-3
    )


@pytest.mark.parametrize(("row_count", "hidden_size"), [(1000, 64), (1000, 576), (300, 4096)])
def test_detect_out_of_distribution_bounds_fpr_and_flags_small_perturbation(row_count, hidden_size):
    sample_activations = build_activation_sampler(hidden_size)
    detectors = {"a/b": calibrate_mahalanobis_detector(*sample_activations(row_count))}
    detectors = from_arrays(to_arrays(detectors))
    new_activations, _ = sample_activations(1000)
    assert 0.01 < detect_out_of_distribution(detectors, new_activations).mean() < 0.12
    assert detect_out_of_distribution(
        detectors, new_activations + 0.25 * np.random.default_rng(1).standard_normal(hidden_size)
    ).all()
    assert sum(array.size for array in to_arrays(detectors).values()) <= (MAX_RANK + 3) * (hidden_size + 1)


def test_detect_out_of_distribution_requires_all_detectors_to_flag():
    activations, groups = build_activation_sampler(16)(200)
    detectors = {
        "near": calibrate_mahalanobis_detector(activations, groups),
        "far": calibrate_mahalanobis_detector(activations + 100, groups),
    }
    assert list(
        detect_out_of_distribution(detectors, activations.mean(axis=0) + np.array([[0], [100], [200]]))
    ) == [
        False,
        False,
        True,
    ]


def test_detect_out_of_distribution_flags_nothing_for_constant_activations():
    activations = np.ones((10, 4), np.float32)
    assert not detect_out_of_distribution(
        {"a": calibrate_mahalanobis_detector(activations, np.zeros(10, int))}, activations
    ).any()


def test_evaluate_ood_detectors_isolates_template_offset():
    rng = np.random.default_rng(0)
    detector = calibrate_mahalanobis_detector(
        rng.standard_normal((300, 8)).astype(np.float32), np.arange(300)
    )
    activations, ood_mask = rng.standard_normal((800, 8)), np.arange(800) >= 400
    score_sets = [
        OodScores.from_activations(
            "a",
            template,
            detector,
            template_activations,
            template_activations[:, 0],
            ood_mask=ood_mask,
            groups=np.arange(800),
        )
        for template, template_activations in {
            ORIGINAL_TEMPLATE: activations + 5 * ood_mask[:, None],
            TARGET_TEMPLATE: activations,
        }.items()
    ]
    table = evaluate_ood_detectors(score_sets, draws=200, seed=0)
    rows = table[table["task"] == "a"].set_index(["template", "detector"])
    assert rows.loc[(ORIGINAL_TEMPLATE, "mahalanobis"), ["auroc", "foreign_flagged"]].tolist() == [1, 1]
    assert rows.loc[(ORIGINAL_TEMPLATE, "confidence"), "auroc"] < 0.05
    expected = roc_auc_score(ood_mask, detector.compute_distance(activations))
    assert rows.loc[(TARGET_TEMPLATE, "mahalanobis"), "auroc"] == pytest.approx(expected, abs=1e-5)


@pytest.mark.parametrize(("ood_noise_scale", "expected_verdict"), [(1, "supported"), (1.3, "not supported")])
def test_novelty_verdict_follows_ood_noise_scale(ood_noise_scale, expected_verdict, tmp_path):
    verdict_table = compute_synthetic_verdicts(
        SyntheticConfig(ood_noise_scale=ood_noise_scale), tmp_path, "novelty", novelty_rows=100
    )
    assert verdict_table.at["no_novelty_signal", "verdict"] == expected_verdict


def test_novelty_verdict_is_untestable_with_task_specific_words(tmp_path):
    run = run_synthetic_study(
        SyntheticConfig(has_task_specific_words=True, train=200), 0, tmp_path, only="novelty", draws=200
    )
    aurocs = run.tables["novelty_matched"].set_index("detector")["auroc"]
    assert (aurocs[["mahalanobis", "words", "untrained"]] > 0.9).all()
    assert run.tables["verdicts"].set_index("claim").at["no_novelty_signal", "verdict"] == "untestable"


@pytest.mark.parametrize("seed", range(5))
def test_compute_length_matching_weights_removes_length_signal(seed):
    rng, ood_mask = np.random.default_rng(seed), np.arange(600) >= 500
    lengths = rng.lognormal(4 + 0.5 * ood_mask, 0.3).astype(int)
    weights = compute_length_matching_weights(lengths, ood_mask)
    assert roc_auc_score(ood_mask, lengths) > 0.8
    assert roc_auc_score(ood_mask, lengths, sample_weight=weights) == pytest.approx(0.5, abs=0.02)
    assert weights[ood_mask].sum() == pytest.approx(weights[~ood_mask].sum())


def test_compute_length_matching_weights_is_zero_for_disjoint_lengths():
    assert not compute_length_matching_weights(
        np.array([10, 11, 50, 60]), np.array([False, False, True, True])
    ).any()


def test_compute_word_surprisal_scores_rare_words_and_ignores_case():
    surprisals = compute_word_surprisal(
        ["I kept it", "I lost it", "I sold it"], ["i IT", "I kept", "zebras", ""]
    )
    np.testing.assert_allclose(surprisals, [0, np.log(2) / 2, np.log(4), 0])
