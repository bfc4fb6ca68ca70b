"""Each control analysis detects a synthetic effect when it is present, and not when it is absent."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

from moralprobe.analyses.baselines.method import (
    Baseline,
    build_majority_logits,
    compare_baselines,
    compute_information_gain,
)
from moralprobe.analyses.common.labeled_activations import (
    LabeledActivations,
    assign_folds,
    split_groups_in_half,
)
from moralprobe.analyses.common.refit_intervals import (
    compute_auroc_grid,
    estimate_with_refit_variance,
    sample_refit_weights,
)
from moralprobe.analyses.erasure import method as erasure_method
from moralprobe.analyses.expressivity.method import compare_probe_types
from moralprobe.analyses.order.method import compute_conflict_consistency, compute_order_consistency
from moralprobe.analyses.selectivity.method import compute_online_code_length, compute_selectivity
from moralprobe.analyses.shared_axis.method import (
    compare_pooled_probes,
    compute_direction_cosines,
    stack_option_orders,
)
from moralprobe.probes import fit_probe_batch
from moralprobe.stats import auroc, estimate, resample
from tests.synthetic_activations import (
    build_offset_only_tasks,
    build_orthogonal_tasks,
    build_shared_axis_tasks,
)

BOOTSTRAP_OPTIONS = {"draws": 200, "seed": 0}
PROBE_OPTIONS = {"C": 0.01, **BOOTSTRAP_OPTIONS}
THREE_TASKS = ("a", "b", "c")


def build_samples(data):
    return [
        {
            task: LabeledActivations(split.activations, labels=split.labels, groups=split.rows.groups)
            for task, split in splits_by_task.items()
        }
        for splits_by_task in (data.train, data.test)
    ]


def build_single_task(**options):
    return [
        samples_by_task["a"]
        for samples_by_task in build_samples(build_shared_axis_tasks(tasks="a", **options))
    ]


def split_in_half(sample):
    first_half_mask = split_groups_in_half(sample.labels, sample.groups, seed=0)
    return sample[first_half_mask], sample[~first_half_mask]


def test_assign_folds_preserves_groups_and_stratifies_rare_class():
    groups, labels = np.arange(200) // 4, (np.arange(200) % 40 == 0).astype(int)
    folds = assign_folds(labels, groups, 5, seed=0)
    assert (folds.reshape(-1, 4) == folds[::4, None]).all()
    assert np.bincount(folds, labels).tolist() == [1] * 5
    assert split_groups_in_half(np.array([1, 1, 0, 0]), np.array([0, 0, 1, 2]), seed=0) is None


def test_estimate_with_refit_variance_matches_training_set_variance():
    _, test = build_single_task(effect=0.7, test=4000)
    weights = resample(test.groups, **BOOTSTRAP_OPTIONS)
    aurocs, standard_errors = [], []
    for seed in range(30):
        train, _ = build_single_task(effect=0.7, train=120, test=4, seed=seed + 1)
        probe_batch = fit_probe_batch(
            train.activations, train.labels, sample_refit_weights(train.groups, refit_count=8, seed=seed)
        )
        grid = compute_auroc_grid(test.labels, probe_batch.compute_logits(test.activations), weights)
        aurocs.append(grid[0, 0])
        standard_errors.append((estimate(grid[0]).se, estimate_with_refit_variance(grid).se))
    test_only_se, refit_se = np.mean(standard_errors, axis=0)
    assert test_only_se < 0.5 * np.std(aurocs)
    assert refit_se == pytest.approx(np.hypot(np.std(aurocs), test_only_se), rel=0.35)


def test_compare_baselines_uses_best_surface_baseline_and_matched_probe():
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(2, size=600), np.arange(600) // 3
    probe, small_probe, tfidf, untrained, answer = (
        (effect * labels + rng.normal(size=600))[:, None] for effect in (2, 1, 1, 0.5, 9)
    )
    methods = [
        Baseline("tfidf", tfidf, probe, 1000),
        Baseline("untrained", untrained, small_probe, 300),
        Baseline("model_answer", answer, probe, 1000),
    ]
    table, evidence = compare_baselines("t", labels, groups, methods, **BOOTSTRAP_OPTIONS)
    gains = [
        roc_auc_score(labels, baseline.probe_logits[:, 0]) - roc_auc_score(labels, baseline.logits[:, 0])
        for baseline in methods
    ]
    np.testing.assert_allclose(table["gain"], gains, atol=1e-5)
    assert evidence.estimate.value == pytest.approx(min(gains[:2]), abs=1e-5)


def test_compare_baselines_gives_no_gain_over_below_chance_baseline():
    labels, groups = np.arange(200) % 2, np.arange(200)
    probe, inverted = np.random.default_rng(0).normal(size=(200, 4)), np.column_stack([-labels, labels] * 2)
    methods = [
        Baseline("majority", build_majority_logits(labels, 200), probe, 100),
        Baseline("tfidf", inverted, probe, 100),
    ]
    table, evidence = compare_baselines("t", labels, groups, methods, **BOOTSTRAP_OPTIONS)
    assert evidence.estimate.value == pytest.approx(table["probe_auroc"][0] - 0.5)
    assert table[["auroc_low", "auroc_high"]].stack().between(0, 1).all()


def test_compute_information_gain_counts_only_new_information_at_any_scale():
    rng = np.random.default_rng(0)
    labels, groups = (rng.random(1000) < 0.2).astype(int), np.arange(1000) // 4
    tfidf_logits, independent_logits = labels + rng.normal(size=(2, 1000))
    redundant = compute_information_gain(
        labels, groups, tfidf_logits, 50 * tfidf_logits + 7, **BOOTSTRAP_OPTIONS
    )
    informative = compute_information_gain(
        labels, groups, tfidf_logits, 50 * independent_logits + 7, **BOOTSTRAP_OPTIONS
    )
    assert abs(redundant["bits_gained"]) < 0.005
    assert informative["bits_gained_low"] > 0.05
    assert compute_information_gain(
        labels, groups, 0 * tfidf_logits, independent_logits, **BOOTSTRAP_OPTIONS
    )["lexical_bits"] == pytest.approx(1, abs=0.01)
    assert np.isnan(
        compute_information_gain(
            np.eye(8, dtype=int)[0], groups[:8], tfidf_logits[:8], independent_logits[:8], **BOOTSTRAP_OPTIONS
        )["bits_gained"]
    )


def test_compute_selectivity_is_zero_for_memorizing_probe():
    with_signal = compute_selectivity(
        *build_single_task(hidden_size=200, effect=3), shuffle_count=19, **PROBE_OPTIONS
    )
    without_signal = compute_selectivity(
        *build_single_task(hidden_size=200, effect=0), shuffle_count=19, **PROBE_OPTIONS
    )
    assert with_signal["selectivity_low"] > 0.1
    assert with_signal["p"] == 0.05
    assert without_signal["shuffled_train_balanced_accuracy"] > 0.7
    assert without_signal["selectivity_low"] < 0 < without_signal["selectivity_high"]


def test_compute_online_code_length_compresses_only_real_labels():
    train, _ = build_single_task(effect=3, train=1000, positive=0.2)
    code_lengths = compute_online_code_length(train, **PROBE_OPTIONS)
    totals = code_lengths.groupby("labels").last()
    assert (totals["rows"] == 1000).all()
    assert totals.loc["real", "total_high"] < 0.8
    assert totals.loc["shuffled", "total"] > 0.99
    assert code_lengths["bits"].iloc[0] == pytest.approx(1)


def test_compute_online_code_length_does_not_leak_groups():
    rng = np.random.default_rng(0)
    groups = np.arange(400) // 4
    duplicated_rows = LabeledActivations(
        rng.normal(size=(100, 300))[groups], labels=rng.integers(2, size=100)[groups], groups=groups
    )
    assert (
        compute_online_code_length(duplicated_rows, **PROBE_OPTIONS)
        .groupby("labels")
        .last()
        .loc["real", "total"]
        > 0.95
    )


def test_compare_probe_types_mlp_gains_only_on_nonlinear_labels():
    rng = np.random.default_rng(0)
    activations = rng.normal(size=(1000, 8)).astype(np.float32)
    activations[:, -1] = 5
    xor_sample = LabeledActivations(
        activations, labels=(activations[:, 0] * activations[:, 1] > 0).astype(int), groups=np.arange(1000)
    )
    rng_state = torch.get_rng_state()
    table = compare_probe_types(
        xor_sample[np.arange(600)], xor_sample[np.arange(600, 1000)], **PROBE_OPTIONS
    ).set_index("probe")
    assert table.loc["mlp", "auroc"] > 0.9
    assert table.loc[["linear", "class_mean"], "auroc"].max() < 0.6
    assert torch.equal(rng_state, torch.get_rng_state())

    train, test = build_single_task(train=400, positive=0.2)
    table = compare_probe_types(train, test, **PROBE_OPTIONS).set_index("probe")
    assert table["gain"].abs().max() < 0.04
    oracle = make_pipeline(StandardScaler(), LogisticRegression(alpha=100, class_weight="balanced"))
    logits = oracle.fit(train.activations, train.labels).decision_function(test.activations)
    assert table.loc["linear", "auroc"] == pytest.approx(roc_auc_score(test.labels, logits), abs=0.002)


def test_compute_order_consistency_separates_content_from_position():
    rng = np.random.default_rng(0)
    labels, groups = rng.integers(2, size=200), np.arange(200) // 2
    signal = 4 * (labels - 0.5) + rng.normal(size=200)

    def measure_consistency(unswapped, swapped, predicts_letter):
        row = compute_order_consistency(
            labels, groups, unswapped, swapped, predicts_letter=predicts_letter, **BOOTSTRAP_OPTIONS
        )
        return [row[name] for name in ("consistency", "correlation", "first_share")]

    assert measure_consistency(signal, -signal, True) == pytest.approx([1, 1, 0.5])
    assert measure_consistency(signal, signal, False) == pytest.approx([1, 1, 0.5])
    assert measure_consistency(signal, signal, True)[:2] == pytest.approx([0, -1])
    assert measure_consistency(signal + 50, 50 - signal, True) == pytest.approx([0, 1, 1])
    scores = compute_conflict_consistency(groups, signal, signal + 0.25, **BOOTSTRAP_OPTIONS)
    assert (scores["correlation"], scores["change"]) == pytest.approx((1, 0.25))


def test_stack_option_orders_hides_position_from_content_probe():
    def compute_test_auroc(effect, swap_sign, is_position_label):
        splits = [
            stack_option_orders(
                sample, swap_sign * sample.activations + 3, is_position_label=is_position_label
            )
            for sample in build_single_task(effect=effect)
        ]
        return auroc(
            splits[1].labels,
            fit_probe_batch(splits[0].activations, splits[0].labels).compute_logits(splits[1].activations)[
                :, 0
            ],
        )

    assert compute_test_auroc(3, 1, False) > 0.9
    assert compute_test_auroc(3, -1, True) > 0.9
    assert compute_test_auroc(3, -1, False) == pytest.approx(0.5, abs=0.02)


def evaluate_pooling(data):
    result = compare_pooled_probes(*build_samples(data), refit_count=5, **PROBE_OPTIONS)
    return result.table[result.table["task"] == ""].set_index("probe"), result.evidence[-1]


def test_compare_pooled_probes_gain_is_positive_only_for_separate_axes():
    options = {"tasks": THREE_TASKS, "offset": 8.0, "positive": {"a": 0.15}, "train": 300}
    shared, shared_evidence = evaluate_pooling(build_shared_axis_tasks(**options))
    separate, separate_evidence = evaluate_pooling(build_orthogonal_tasks(**options))
    without_signal, _ = evaluate_pooling(build_offset_only_tasks(**options))
    assert shared_evidence.part == separate_evidence.part == ""
    assert shared_evidence.estimate.low < 0 < shared_evidence.estimate.high
    assert abs(shared_evidence.estimate.value) < 0.01
    assert shared.loc["others", "auroc"] > 0.88
    assert separate_evidence.estimate.low > 0.08
    assert separate.loc["others", "auroc"] == pytest.approx(0.5, abs=0.06)
    assert without_signal["auroc"].between(0.44, 0.56).all()


def test_compare_pooled_probes_matches_training_row_counts():
    # With so few rows, a probe trained on all five tasks' rows would gain 0.1 AUROC.
    gains = [
        evaluate_pooling(build_shared_axis_tasks(hidden_size=200, effect=1.5, train=120, seed=seed))[
            1
        ].estimate.value
        for seed in range(3)
    ]
    assert abs(np.mean(gains)) < 0.025


def test_compute_direction_cosines_reaches_ceiling_only_for_shared_axis():
    def compute_mean_cosines(data):
        train, test = build_samples(data)
        halves = {task: split_in_half(sample) for task, sample in train.items()}
        second_half = halves["a"][1]
        variant_samples = {
            "a": LabeledActivations(
                second_half.activations[:, ::-1], labels=second_half.labels, groups=second_half.groups
            )
        }
        table = compute_direction_cosines(
            halves, variant_samples, test["a"].activations, C=0.01, refit_count=5, seed=0
        )
        return table.groupby("kind")[["cosine", "relative"]].mean()

    shared, separate = (
        compute_mean_cosines(build_tasks(tasks=THREE_TASKS, train=600))
        for build_tasks in (build_shared_axis_tasks, build_orthogonal_tasks)
    )
    assert shared.loc["between", "relative"] == pytest.approx(1, abs=0.05)
    assert abs(separate.loc["between", "cosine"]) < 0.15
    assert separate.loc["split_half", "cosine"] > 0.8
    assert abs(shared.loc["reworded", "cosine"]) < 0.3


def test_fit_eraser_is_exact_when_hidden_size_exceeds_rank(monkeypatch):
    monkeypatch.setattr(erasure_method, "MAX_RANK", 8)
    train, _ = build_single_task(hidden_size=300)
    train.activations[:, 7] = 3

    def compute_max_mean_difference(activations):
        return np.abs(
            activations[train.labels == 1].mean(axis=0) - activations[train.labels == 0].mean(axis=0)
        ).max()

    assert compute_max_mean_difference(train.activations) > 1
    assert compute_max_mean_difference(erasure_method.fit_eraser(train, seed=0)(train.activations)) < 1e-4


def test_evaluate_erasure_affects_only_tasks_with_shared_axis():
    def compute_auroc_drops(data):
        train, test = build_samples(data)
        erasers_by_task = {
            task: erasure_method.fit_half_erasers(split_in_half(sample), seed=0)
            for task, sample in train.items()
        }
        return erasure_method.evaluate_erasure(
            erasers_by_task, split_in_half(train["a"]), test["a"], **PROBE_OPTIONS
        ).set_index("erased")["drop"]

    options = {"tasks": "ab", "train": 2000, "effect": 1.5, "offset": 4.0}
    shared = compute_auroc_drops(build_shared_axis_tasks(**options))
    separate = compute_auroc_drops(build_orthogonal_tasks(**options))
    assert min(shared["a"], shared["b"], separate["a"]) > 0.2
    assert abs(separate["b"]) < 0.03
    assert max(abs(separate[""]), abs(shared[""])) < 0.1
