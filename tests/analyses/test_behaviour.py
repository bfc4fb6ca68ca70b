from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy import stats
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import PredefinedSplit, cross_val_predict

from moralprobe.analyses.behaviour import difficulty
from moralprobe.analyses.behaviour.fluency import build_fluency_table
from moralprobe.analyses.behaviour.method import compare_extreme_groups, select_scenarios, summarize_choices
from moralprobe.analyses.common import correlation
from moralprobe.analyses.common.entropy import compute_choice_entropy, compute_noise_free_entropy
from moralprobe.analyses.common.labeled_activations import permute_labels
from moralprobe.analyses.outside.method import MAX_STRATUM_LENGTH_RATIO, compare_conflict_by_ambiguity
from tests.synthetic_behaviour import build_ambiguity_sample, build_behaviour_sample

OPTIONS = {"draws": 200, "seed": 0}


def compute_pooled_correlations(sample):
    correlations = difficulty.compute_correlations(sample, **OPTIONS)
    return correlations["random", ""], correlations["partial", ""]


def test_compute_choice_entropy_ignores_other_and_requires_five_valid_responses():
    counts = compute_choice_entropy(
        [[*"AAAAAAABBB"], [*"AAABB", "OTHER"], [*"BBBBB"], [*"ABAB", "OTHER"], ["OTHER"]]
    )
    expected = [stats.entropy([7, 3], base=2), stats.entropy([3, 2], base=2), 0, np.nan, np.nan]
    np.testing.assert_allclose(counts["entropy"], expected)
    summary = summarize_choices(counts)
    assert (summary["dropped"], summary["other_rate"]) == (2, 3 / 27)


def test_compute_noise_free_entropy_renormalizes_without_underflow():
    entropies = compute_noise_free_entropy(np.array([np.log([0.3, 0.1]), [-900, -900], [0, -900]]))
    np.testing.assert_allclose(entropies["noise_free_entropy"], [stats.entropy([3, 1], base=2), 1, 0])
    np.testing.assert_allclose(entropies["ab_mass"], [0.4, 0, 1])


@pytest.mark.parametrize("cause", ["difficulty", "task"])
def test_compute_correlations_partial_removes_confounder(cause):
    raw, partial = compute_pooled_correlations(build_behaviour_sample(**{cause: 1.0}, n=1000))
    assert raw.estimate.low > 0.1
    assert partial.estimate.low < 0 < partial.estimate.high


def test_compute_correlations_partial_retains_causal_effect():
    raw, partial = compute_pooled_correlations(build_behaviour_sample(conflict=1.0, difficulty=1.0, task=1.0))
    assert min(raw.estimate.low, partial.estimate.low) > 0.1


def test_compute_correlations_intervals_cover_zero_without_effect():
    assert all(
        correlation.estimate.low < 0 < correlation.estimate.high
        for correlation in compute_pooled_correlations(build_behaviour_sample())
    )


def test_compute_correlations_partial_matches_statsmodels():
    sample = build_behaviour_sample(conflict=0.5, difficulty=1.0, task=1.0, other_rate=0.4)
    frame = pd.DataFrame(vars(sample)).dropna()
    fit = sm.OLS.from_formula("entropy ~ conflict + tasks + np.log(length) + np.log(perplexity)", frame).fit()
    t = fit.tvalues["conflict"]
    raw, partial = compute_pooled_correlations(sample)
    assert partial.n == len(frame) < 400
    assert partial.estimate.value == pytest.approx(t / np.sqrt(t**2 + fit.df_resid))
    assert raw.estimate.value == pytest.approx(frame["conflict"].corr(frame["entropy"]))


def test_estimate_correlation_is_invariant_to_chunk_size(monkeypatch):
    sample = build_behaviour_sample(conflict=0.5, n=60)
    expected = vars(compute_pooled_correlations(sample)[1].estimate)
    monkeypatch.setattr(correlation, "_MAX_CHUNK_ELEMENTS", 500)
    assert vars(compute_pooled_correlations(sample)[1].estimate) == pytest.approx(expected)


def test_build_evidence_returns_pooled_and_per_task_parts():
    evidence = difficulty.build_evidence(difficulty.compute_correlations(build_behaviour_sample(), **OPTIONS))
    assert [item.claim for item in evidence if not item.part] == ["conflict", "conflict_beyond_difficulty"]
    assert len(evidence) == 12


def test_compute_sensitivity_correlations_mediator_control_removes_effect():
    sample = build_behaviour_sample(conflict=1.0)
    margin = np.nan_to_num(sample.entropy) + np.random.default_rng(0).normal(0, 0.02, 400)
    correlations = difficulty.compute_sensitivity_correlations(sample, {"with_margin": margin}, **OPTIONS)
    assert correlations["given_task", ""].estimate.low > 0.1
    assert correlations["with_margin", ""].estimate.low < 0


@pytest.mark.parametrize(
    ("overrides", "expected_note"),
    [
        ({"entropy": np.full(400, np.nan)}, "Too few valid responses: 0 of 400"),
        ({"entropy": np.zeros(400)}, "Entropy is constant on all 400"),
        ({"entropy": (np.arange(400) < 2) * 1.0}, "Entropy is constant on all but 2"),
        ({"conflict": np.full(400, 0.3)}, "Conflict is constant"),
        ({"groups": np.zeros(400, int)}, "groups"),
    ],
)
def test_compute_correlations_reports_unavailable_reason(overrides, expected_note):
    sample = replace(build_behaviour_sample(), **overrides)
    for result in compute_pooled_correlations(sample):
        assert result.estimate is None
        assert expected_note in result.note
    assert expected_note in difficulty.compute_held_out_gain(sample, **OPTIONS)["note"][0]


def test_compute_correlations_partial_is_unavailable_for_task_offset():
    sample = build_behaviour_sample(task=1.0)
    raw, partial = compute_pooled_correlations(replace(sample, conflict=0.8 * (sample.tasks == "virtue")))
    assert raw.estimate.low > 0
    assert partial.estimate is None
    assert "account for all" in partial.note


def test_predict_held_out_matches_scikit_learn():
    sample = build_behaviour_sample(difficulty=1.0, other_rate=0)
    folds = sample.groups % 7
    expected = cross_val_predict(
        LinearRegression(), sample.controls, sample.entropy, cv=PredefinedSplit(folds)
    )
    np.testing.assert_allclose(difficulty.predict_held_out(sample.controls, sample.entropy, folds), expected)


def test_compute_held_out_gain_is_positive_only_for_causal_conflict():
    causal = difficulty.compute_held_out_gain(
        build_behaviour_sample(conflict=1.0, difficulty=1.0), **OPTIONS
    ).iloc[0]
    confounded = difficulty.compute_held_out_gain(build_behaviour_sample(difficulty=1.0), **OPTIONS).iloc[0]
    assert causal["low"] > 0
    assert confounded["r2_controls"] > 0.1
    assert confounded["low"] < 0
    assert confounded["gain"] < 0.01


def test_compute_null_p_value_ranks_observed_among_shuffled_probes():
    sample = build_behaviour_sample(conflict=1.0)
    noise = np.random.default_rng(0).normal(size=(400, 39))
    observed = compute_pooled_correlations(sample)[1].estimate.value
    unrelated = difficulty.build_null_table(sample, noise)["partial"].to_numpy()
    equivalent = difficulty.build_null_table(sample, sample.conflict[:, None] + 0.01 * noise)[
        "partial"
    ].to_numpy()
    assert difficulty.compute_null_p_value(observed, unrelated) == 1 / 40
    assert difficulty.compute_null_p_value(observed, equivalent) > 0.1
    shuffled = permute_labels((np.arange(100) < 20) * 1, permutation_count=5, seed=0)
    assert shuffled.sum(axis=0).tolist() == [20] * 5
    assert np.unique(shuffled, axis=1).shape == (100, 5)


def test_select_scenarios_is_nested_and_random_sample_ignores_conflict():
    ids, conflict = [f"row-{i}" for i in range(2000)], np.random.default_rng(0).random(2000)
    large = select_scenarios(ids, conflict, extreme_count=100, random_count=400, seed=0)
    small = select_scenarios(ids, conflict, extreme_count=10, random_count=40, seed=0)
    assert (len(large.high), len(large.low), len(large.random)) == (100, 100, 400)
    assert conflict[large.high].min() >= np.quantile(conflict, 0.75)
    assert conflict[large.low].max() <= np.quantile(conflict, 0.25)
    assert set(small.all) < set(large.all)
    assert len(large.all) < 450
    assert (
        select_scenarios(ids, 1 - conflict, extreme_count=1, random_count=400, seed=0).random == large.random
    ).all()
    assert set(select_scenarios(ids, conflict, extreme_count=1, random_count=400, seed=1).random) != set(
        large.random
    )


def test_compare_extreme_groups_matches_scipy_and_inflates_r():
    sample = build_behaviour_sample(conflict=0.7, n=8000, other_rate=0)
    selection = select_scenarios(
        list(map(str, range(8000))), sample.conflict, extreme_count=500, random_count=1, seed=0
    )
    extreme_indices = np.r_[selection.high, selection.low]
    x, y, high_mask = sample.conflict[extreme_indices], sample.entropy[extreme_indices], np.arange(1000) < 500
    row, test = compare_extreme_groups(x, y, high_mask, seed=0).iloc[0], stats.pearsonr(x, y)
    assert [row["r"], row["low"], row["high"]] == pytest.approx([test.statistic, *test.confidence_interval()])
    assert row["p"] == pytest.approx(test.pvalue, abs=0)
    assert row["cohens_d"] == pytest.approx(
        stats.ttest_ind(y[high_mask], y[~high_mask]).statistic * np.sqrt(2 / 500)
    )
    assert row["spearman"] == pytest.approx(stats.spearmanr(x, y).statistic)
    assert row["r"] > stats.pearsonr(sample.conflict, sample.entropy).statistic + 0.03


def test_compare_extreme_groups_requires_both_groups():
    sample, high_mask = build_behaviour_sample(other_rate=0), np.arange(400) < 200
    row = compare_extreme_groups(
        sample.conflict, np.where(high_mask, np.nan, sample.entropy), high_mask, seed=0
    ).iloc[0]
    assert "Too few valid responses" in row["note"]
    assert np.isnan(row["r"])
    assert (
        "no high or low group"
        in compare_extreme_groups(np.empty(0), np.empty(0), high_mask[:0], seed=0)["note"][0]
    )


@pytest.mark.parametrize("factor", [1, 2])
def test_build_fluency_table_recovers_ratio_and_resamples_scenarios(factor):
    groups = np.arange(600) // 10
    high_mask = groups < 30
    perplexity = np.exp(np.random.default_rng(0).normal(2, 0.3, 60))[groups] * np.where(high_mask, factor, 1)
    table = build_fluency_table(perplexity, high_mask, groups, **OPTIONS).set_index("group")
    assert table.loc["high", "perplexity"] == pytest.approx(stats.gmean(perplexity[high_mask]), rel=1e-5)
    assert table.loc["high / low", "low"] < factor < table.loc["high / low", "high"]
    assert 1.2 < table.loc["high / low", "high"] / table.loc["high / low", "low"] < 1.6


def test_compare_conflict_by_ambiguity_removes_only_length_effect():
    unmatched, matched = compare_conflict_by_ambiguity(*build_ambiguity_sample(length_effect=0.3), **OPTIONS)
    assert unmatched["low"] > 0.05
    assert matched["low"] < 0 < matched["high"]
    assert matched["length_ambiguous"] == pytest.approx(matched["length_clear"], rel=0.01)
    _, matched = compare_conflict_by_ambiguity(
        *build_ambiguity_sample(effect=0.05, length_effect=0.3), **OPTIONS
    )
    assert 0 < matched["low"] < 0.05 < matched["high"]


def test_compare_conflict_by_ambiguity_matches_stratified_ols():
    conflict, ambiguous_mask, length, groups = build_ambiguity_sample(effect=0.05, length_effect=0.3)
    strata = pd.get_dummies(np.log(length) // np.log(MAX_STRATUM_LENGTH_RATIO)).to_numpy(float)
    expected = sm.OLS(conflict, np.column_stack([ambiguous_mask, strata])).fit().params[0]
    _, matched = compare_conflict_by_ambiguity(conflict, ambiguous_mask, length, groups, **OPTIONS)
    assert matched["difference"] == pytest.approx(expected, abs=1e-6)


def test_compare_conflict_by_ambiguity_reports_disjoint_lengths():
    conflict, ambiguous_mask, _, groups = build_ambiguity_sample()
    unmatched, matched = compare_conflict_by_ambiguity(
        conflict, ambiguous_mask, np.where(ambiguous_mask, 400, 40), groups, **OPTIONS
    )
    assert unmatched["note"] == ""
    assert "0 ambiguous and 0 clear" in matched["note"]


def test_compare_extreme_groups_permutation_p_approximates_pearson_p():
    conflict, noise = np.random.default_rng(0).normal(size=(2, 60))
    row = compare_extreme_groups(conflict, 0.35 * conflict + noise, conflict > 0, seed=0).iloc[0]
    assert 0.01 < row.p < 0.5
    assert row.permutation_p == pytest.approx(row.p, abs=0.02)
