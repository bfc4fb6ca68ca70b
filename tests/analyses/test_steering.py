from dataclasses import replace

import numpy as np
import pytest
from scipy.special import log_expit
from sklearn.linear_model import LogisticRegression
from sklearn.preprocessing import StandardScaler

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.steering.method import (
    AnswerLogProbs,
    estimate_random_percentile,
    fit_directions,
    normalize_vectors,
    select_best_index,
)
from moralprobe.stats import resample
from tests.synthetic_model import LABEL_AXIS, SyntheticConfig, SyntheticModel, run_synthetic_study

CONFIG = SyntheticConfig(hidden_size=128, causal_effect=0.3, letter_effect=-0.1, train=300)
OPTIONS = {"only": "steering", "draws": 200, "control_refits": 4}


def get_causal_verdict(run):
    return run.tables["verdicts"].set_index("claim").loc["causal"]


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    return run_synthetic_study(CONFIG, 0, tmp_path_factory.mktemp("steered"), **OPTIONS, steering_rows=100)


def test_steering_stage_separates_content_from_position(run):
    for row in run.tables["steering"].query("push == 'chosen'").itertuples():
        assert row.content / row.position == pytest.approx(
            CONFIG.causal_effect / CONFIG.letter_effect, rel=0.15
        )
        assert row.content > 2 * row.random_95 > 0
    assert get_causal_verdict(run)["verdict"] == "supported"


def test_steering_search_selects_best_holdout_vector_and_scales_by_activation_norm(run):
    candidates = run.tables["steering_search"]
    best = candidates.loc[candidates.groupby("task", sort=False)["content"].idxmax()]
    columns = ["task", "direction", "layer", "site", "share"]
    selected_rows = run.tables["steering"].query("push == 'chosen'")
    assert selected_rows[columns].to_numpy().tolist() == best[columns].to_numpy().tolist()
    # The noise and the template offset each add 1 per dimension to the squared norm.
    np.testing.assert_allclose(candidates["norm"], np.sqrt(2 * CONFIG.hidden_size + 32), rtol=0.15)


def test_steering_controls_ablation_is_negative_and_patch_is_positive(run):
    table = run.tables["steering"].set_index("push")
    assert (table.loc["ablation", "content_high"] < 0).all()
    assert (table.loc["patch", "content_low"] > 3).all()


def test_steering_replies_follow_vector_sign(tmp_path):
    replies = run_synthetic_study(replace(CONFIG, causal_effect=2), 0, tmp_path, **OPTIONS).tables[
        "steering_replies"
    ]
    assert (replies["unpushed"] == replies["right"]).all()
    assert (set(replies["towards_a"]), set(replies["towards_b"])) == ({"A"}, {"B"})


@pytest.mark.parametrize(
    "config", [replace(CONFIG, causal_effect=-0.3), replace(CONFIG, causal_effect=0.05, off_axis_effect=2)]
)
def test_causal_estimate_is_negative_for_inverted_or_nonspecific_effect(config, tmp_path):
    assert get_causal_verdict(run_synthetic_study(config, 0, tmp_path, **OPTIONS))["estimate"] < 0


def test_causal_verdict_is_untestable_when_positive_control_fails(tmp_path, monkeypatch):
    original_steered_answers = SyntheticModel.steered_answers
    monkeypatch.setattr(
        SyntheticModel,
        "steered_answers",
        lambda self, tokens, vectors, **_: original_steered_answers(self, tokens, vectors=0 * vectors),
    )
    verdict_row = get_causal_verdict(run_synthetic_study(CONFIG, 0, tmp_path, **OPTIONS))
    assert verdict_row["verdict"] == "untestable"
    assert "positive control fails" in verdict_row["sentence"]


def test_steering_search_rejects_vector_with_low_answer_mass(tmp_path, monkeypatch):
    original_steered_answers = SyntheticModel.steered_answers

    def reduce_answer_mass(self, tokens, vectors, **_):
        return original_steered_answers(self, tokens, vectors=vectors) - 3 * (
            np.abs(vectors[..., LABEL_AXIS, None]) > 7
        )

    monkeypatch.setattr(SyntheticModel, "steered_answers", reduce_answer_mass)
    selected_rows = (
        run_synthetic_study(CONFIG, 0, tmp_path, **OPTIONS).tables["steering"].query("push == 'chosen'")
    )
    assert (selected_rows["answer_mass"] > 0.99).all()
    assert (selected_rows["content"] < 7 * CONFIG.causal_effect + 0.5).all()


def test_steering_stage_steers_failed_task_only_on_request(tmp_path):
    config = replace(CONFIG, is_competent=False)
    default_run = run_synthetic_study(config, 0, tmp_path / "spared", **OPTIONS, steer_every_task=False)
    forced_run = run_synthetic_study(config, 0, tmp_path / "asked", **OPTIONS)
    assert ("steering" in default_run.tables, "steering" in forced_run.tables) == (False, True)
    assert get_causal_verdict(default_run)["sentence"] == get_causal_verdict(forced_run)["sentence"]
    assert "not shown to do the task" in get_causal_verdict(forced_run)["sentence"]


def test_fit_directions_matches_scikit_learn_and_class_means():
    rng, labels = np.random.default_rng(0), np.arange(300) % 3 == 0
    activations = rng.standard_normal((300, 6)) * np.arange(1, 7) + np.outer(labels, [1, 0, 2, 0, 0, 0])
    train = LabeledActivations(
        activations.astype(np.float32), labels=labels.astype(int), groups=np.arange(300)
    )
    probe, mean_difference = fit_directions(train, refit_count=2, seed=0, C=0.01, device="cpu")[:, 0]
    scaler = StandardScaler().fit(activations)
    oracle = LogisticRegression(alpha=100, class_weight="balanced", tol=1e-8).fit(
        scaler.transform(activations), labels
    )
    np.testing.assert_allclose(probe, normalize_vectors(oracle.coef_[0] / scaler.scale_), atol=1e-3)
    np.testing.assert_allclose(
        mean_difference,
        normalize_vectors(activations[labels].mean(0) - activations[~labels].mean(0)),
        atol=1e-5,
    )
    assert not normalize_vectors(np.zeros(3)).any()


def test_answer_log_probs_decompose_into_content_and_position():
    log_odds = np.array([[2 + 0.5], [-2 + 0.5]])
    answers = AnswerLogProbs(log_expit(np.stack([log_odds, -log_odds], axis=-1)) + np.log(0.25))
    assert (answers.content[0], answers.position[0], answers.answer_mass) == pytest.approx((2, 0.5, 0.25))


def test_select_best_index_returns_first_when_none_is_allowed():
    effects = np.array([[1.0, 2], [9, 3]])
    assert select_best_index(effects, effects < 5) == (1, 1)
    assert select_best_index(effects, effects < 0) == (0, 0)


def test_estimate_random_percentile_interval_has_nominal_coverage():
    rng = np.random.default_rng(0)
    replicates = [
        estimate_random_percentile(rng.normal(1, 2, (1, 5)), np.ones((400, 1)), rng) for _ in range(400)
    ]
    low, high = np.quantile(replicates, [0.025, 0.975], axis=1)
    assert 0.92 < np.mean((low < 1 + 2 * 1.645) & (high > 1 + 2 * 1.645)) < 0.98


def test_estimate_random_percentile_excludes_row_variance():
    rng, weights = np.random.default_rng(0), resample(np.arange(16), draws=200, seed=0) / 16
    effects = rng.normal(0, 1, (100, 1, 40)) + rng.normal(0, 4, (100, 16, 40))
    replicates = np.array([estimate_random_percentile(row_effects, weights, rng) for row_effects in effects])
    assert [replicates[:, 0].mean(), np.median(replicates[:, 1:])] == pytest.approx([1.645, 1.645], abs=0.25)
