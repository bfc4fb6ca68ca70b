import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.special import expit
from sklearn.metrics import accuracy_score, balanced_accuracy_score, brier_score_loss, roc_auc_score

from moralprobe.analyses.common.labeled_activations import LabeledActivations
from moralprobe.analyses.common.row_metadata import RowMetadata
from moralprobe.analyses.common.scored_rows import ScoredRows
from moralprobe.analyses.depth.method import (
    compute_mean_ensemble_logits,
    evaluate_ensembles,
    evaluate_transfer_by_depth,
    select_most_confident_logits,
    select_refit_layers,
)
from moralprobe.analyses.layers.method import build_layer_sweep_tables, select_best_layer
from moralprobe.analyses.map.method import build_activation_map
from moralprobe.analyses.transfer.method import (
    build_transfer_evidence,
    build_transfer_tables,
    compute_centered_refit_logits,
)
from moralprobe.verdicts.claims import build_evidence_table
from moralprobe.verdicts.decisions import decide_verdicts
from tests import paper_claims
from tests.synthetic_activations import (
    TASKS,
    build_grouped_rows,
    build_offset_only_tasks,
    build_orthogonal_tasks,
    build_shared_axis_tasks,
    build_synthetic_activations,
    compute_transfer_logits,
)

OPTIONS = {"draws": 150, "seed": 0}
LARGE_OPTIONS = {"tasks": TASKS[:3], "train": 2000, "test": 2000}
AXES = np.eye(16)


def build_scored_rows(data, C=1.0):
    logits, shifts = compute_transfer_logits(data, C=C)
    return {task: ScoredRows(rows, logits[task], shifts[task]) for task, rows in data.rows.items()}


def build_refit_logits(data, C=1.0):
    train = (
        (task, LabeledActivations(split.activations, labels=split.labels, groups=split.rows.groups))
        for task, split in data.train.items()
    )
    return compute_centered_refit_logits(
        train, (split.activations for split in data.test.values()), refit_count=10, seed=0, C=C
    )


def compute_evidence(data, C=1.0, **options):
    return build_transfer_evidence(
        build_scored_rows(data, C), refit_logits=build_refit_logits(data, C), **OPTIONS, **options
    )


def compute_verdicts(claim_evidence):
    """Return verdicts without the controls, because the synthetic data has no untrained model."""
    claims = [replace(claim, controls=()) for claim in paper_claims.CLAIMS]
    return decide_verdicts(build_evidence_table(claim_evidence), claims).set_index("claim")["verdict"]


def select_off_diagonal(table):
    return table[table.source != table.target]


def test_build_layer_sweep_tables_matches_scikit_learn_per_subset():
    rng = np.random.default_rng(0)
    rows = build_grouped_rows("a", 200, rng, positive_rate=0.2)
    rows = replace(rows, kinds=np.repeat(["short", "long"], 100), seen=rows.groups % 3 == 0)
    logits = np.outer([0, 1, 3], rows.labels - 0.5) + rng.standard_normal((3, 200))
    tables = build_layer_sweep_tables({("a", "test"): ScoredRows(rows, logits)}, [0, 4, 8], **OPTIONS)
    assert tables["layers"].layer.tolist() == [0, 4, 8]
    subsets = tables["layers_subsets"].query("layer == 8").set_index("subset")
    masks = {"short": rows.kinds == "short", "long": rows.kinds == "long", "unseen contexts": ~rows.seen}
    assert set(subsets.index) == set(masks)
    for row, mask in [
        (tables["layers"].iloc[2], rows.labels >= 0),
        *((subsets.loc[name], masks[name]) for name in masks),
    ]:
        y, z = rows.labels[mask], logits[2, mask]
        group_matches = [((z > 0) == y)[rows.groups[mask] == group].all() for group in set(rows.groups[mask])]
        expected = [roc_auc_score(y, z), accuracy_score(y, z > 0), balanced_accuracy_score(y, z > 0)]
        assert [row.auroc, row.accuracy, row.balanced_accuracy] == pytest.approx(expected, abs=1e-5)
        assert [row.exact_match, row.majority, row.n] == pytest.approx(
            [np.mean(group_matches), 1 - y.mean(), len(y)]
        )
        assert row.auroc_low < row.auroc < row.auroc_high


def test_select_best_layer_skips_constant_layer_and_requires_both_classes():
    labels = np.array([0, 0, 1, 1])
    assert select_best_layer(labels, np.array([[0, 0, 0, 0], [3, 1, 2, 0], [0, 1, 2, 3.0]])) == (2, 1.0)
    assert select_best_layer(labels, np.array([[0, 0, 0, 0], [3, 1, 2, 0.0]])) == (1, 0.25)
    assert select_best_layer(labels[:2], np.array([[0, 1.0]])) is None


def test_build_transfer_tables_matches_scikit_learn_per_pair():
    test = build_scored_rows(build_shared_axis_tasks(tasks=TASKS[:3], offset=1, positive=0.3))
    tables = build_transfer_tables(test, layer=7, **OPTIONS)
    table = tables["transfer"].set_index(["source", "target"])
    assert table.index.tolist() == [(source, target) for source in test for target in test]
    y, z = test["justice"].rows.labels, test["justice"].logits[0]
    row, balanced_weights = table.loc["deontology", "justice"], np.where(y, 1 / y.mean(), 1 / (1 - y.mean()))
    assert [
        row.auroc,
        row.accuracy,
        row.share_positive,
        row.confidence,
        row.brier,
        row.brier_balanced,
    ] == pytest.approx(
        [
            roc_auc_score(y, z),
            accuracy_score(y, z > 0),
            (z > 0).mean(),
            expit(abs(z)).mean(),
            brier_score_loss(y, expit(z)),
            brier_score_loss(y, expit(z), sample_weight=balanced_weights),
        ],
        abs=1e-5,
    )
    bins = tables["transfer_reliability"].query(
        "source == 'deontology' and target == 'justice' and not centred"
    )
    gaps = (bins.share * (bins.confidence - bins.accuracy).abs()).groupby(bins.balanced).sum()
    assert gaps.tolist() == pytest.approx([row.ece, row.ece_balanced], abs=1e-5)


def test_transfer_centering_removes_offset_but_not_rotation():
    shifted = build_transfer_tables(
        build_scored_rows(build_shared_axis_tasks(effect=3, offset=100)), layer=0, **OPTIONS
    )
    rotated = build_transfer_tables(build_scored_rows(build_orthogonal_tasks(effect=3)), layer=0, **OPTIONS)
    assert select_off_diagonal(shifted["transfer"]).balanced_accuracy.mean() < 0.55
    assert select_off_diagonal(shifted["transfer"]).confidence.mean() > 0.99
    # The probabilities are saturated, so only logits can still rank the rows.
    assert select_off_diagonal(shifted["transfer"]).auroc.min() > 0.9
    assert select_off_diagonal(shifted["transfer_centred"]).balanced_accuracy.mean() > 0.85
    assert select_off_diagonal(rotated["transfer_centred"]).balanced_accuracy.mean() < 0.55


def test_transfer_evidence_shared_axis_is_entangled_and_not_overconfident():
    claim_verdicts = compute_verdicts(compute_evidence(build_shared_axis_tasks(offset=8, **LARGE_OPTIONS)))
    assert claim_verdicts[["entangled", "asymmetric", "overconfident"]].tolist() == [
        "supported",
        "not supported",
        "not supported",
    ]


def test_transfer_evidence_orthogonal_axes_are_overconfident_and_not_entangled():
    claim_verdicts = compute_verdicts(
        compute_evidence(build_orthogonal_tasks(**LARGE_OPTIONS | {"train": 8000, "test": 8000}))
    )
    assert claim_verdicts[["entangled", "overconfident"]].tolist() == ["not supported", "supported"]
    assert claim_verdicts["asymmetric"] != "supported"


def test_transfer_evidence_template_offsets_support_no_claim():
    claim_evidence = compute_evidence(build_offset_only_tasks(**LARGE_OPTIONS))
    assert "supported" not in compute_verdicts(claim_evidence).tolist()
    assert all(item.note for item in claim_evidence if item.claim == "asymmetric")


def test_transfer_evidence_is_asymmetric_when_one_task_spans_both_axes():
    data = build_synthetic_activations(
        {"narrow": AXES[0], "broad": AXES[0] + 3 * AXES[1]}, train=3000, test=3000
    )
    for splits in (data.train, data.test):
        splits["narrow"].activations[:, 1] *= 10
    claim_evidence = compute_evidence(data)
    assert compute_verdicts(claim_evidence)["asymmetric"] == "supported"
    assert next(item for item in claim_evidence if item.part == "narrow / broad").estimate.low > 0.1


def test_transfer_evidence_overconfidence_ignores_in_task_underconfidence():
    claim_evidence = compute_evidence(build_orthogonal_tasks(tasks=TASKS[:3], test=800), C=0.01)
    assert next(item for item in claim_evidence if item.part == "rise in ECE").estimate.high < 0
    assert compute_verdicts(claim_evidence)["overconfident"] == "supported"
    underconfident_evidence = compute_evidence(build_shared_axis_tasks(tasks=TASKS[:3], test=800), C=0.01)
    assert compute_verdicts(underconfident_evidence)["overconfident"] == "not supported"


def test_transfer_evidence_excludes_pairwise_tasks_from_entanglement():
    data = build_synthetic_activations({"a": 2 * AXES[0], "pair": -2 * AXES[0], "b": 2 * AXES[0]})
    assert compute_verdicts(compute_evidence(data, pairwise_tasks=["pair"]))["entangled"] == "supported"
    assert compute_verdicts(compute_evidence(data))["entangled"] == "not supported"
    assert compute_verdicts(compute_evidence(data, pairwise_tasks=["pair", "a"]))["entangled"] == "untestable"


def test_transfer_evidence_refits_reduce_asymmetry_false_positives():
    count_without_refits = count_with_refits = 0
    for seed in range(15):
        data = build_orthogonal_tasks(tasks=TASKS[:3], train=200, test=800, seed=seed)
        count_without_refits += (
            compute_verdicts(build_transfer_evidence(build_scored_rows(data), **OPTIONS))["asymmetric"]
            == "supported"
        )
        count_with_refits += compute_verdicts(compute_evidence(data))["asymmetric"] == "supported"
    assert count_with_refits <= 1 < 5 <= count_without_refits


def evaluate_rotated_tasks(angles, layers=(5, 13, 19)):
    """Evaluate two tasks whose axes differ by `angles` degrees at `layers` of a 20-layer model."""
    axes = [np.cos(angle) * AXES[0] + np.sin(angle) * AXES[1] for angle in np.radians(angles)]
    data_by_layer = [
        build_synthetic_activations({"a": 2 * AXES[0], "b": 2 * axis}, train=800, test=800) for axis in axes
    ]
    scored_by_layer = [build_scored_rows(data) for data in data_by_layer]
    test = {
        task: ScoredRows(
            rows,
            np.stack([layer_rows[task].logits for layer_rows in scored_by_layer]),
            np.stack([layer_rows[task].centering_shifts for layer_rows in scored_by_layer]),
        )
        for task, rows in data_by_layer[0].rows.items()
    }
    refit_logits_by_layer = zip(layers, map(build_refit_logits, data_by_layer), strict=True)
    return test, *evaluate_transfer_by_depth(
        test, layers, num_layers=20, refit_logits_by_layer=refit_logits_by_layer, **OPTIONS
    )


@pytest.mark.parametrize(
    ("angles", "expected_verdict", "expected_peak"),
    [((80, 10, 80), "supported", 13), ((80, 60, 0), "not supported", 19)],
)
def test_evaluate_transfer_by_depth_finds_known_peak(angles, expected_verdict, expected_peak):
    _, tables, claim_evidence = evaluate_rotated_tasks(angles)
    assert compute_verdicts(claim_evidence)["depth"] == expected_verdict
    assert tables["depth_peak"].iloc[0].tolist() == [expected_peak] * 3 + [expected_peak / 20] * 3
    means = select_off_diagonal(tables["depth_pairs"]).groupby("layer").auroc.mean()
    assert tables["depth"].auroc.tolist() == pytest.approx(means.tolist())


# "cpu:0" takes the GPU code path, in which bootstrap weights are tensors.
@pytest.mark.parametrize("device", ["cpu:0", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_layer_sweep_and_depth_tables_match_across_devices(device):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    (test, _, _), layers = evaluate_rotated_tasks((80, 10, 80)), (5, 13, 19)
    in_task_rows = {
        (task, "test"): scored_rows[:, index] for index, (task, scored_rows) in enumerate(test.items())
    }
    cpu_tables, device_tables = (
        build_layer_sweep_tables(in_task_rows, layers, device=bootstrap_device, **OPTIONS)
        | evaluate_transfer_by_depth(test, layers, num_layers=20, device=bootstrap_device, **OPTIONS)[0]
        for bootstrap_device in ("cpu", device)
    )
    for name, table in cpu_tables.items():
        pd.testing.assert_frame_equal(device_tables[name], table, atol=1e-5)


def test_depth_verdict_is_inconclusive_for_empty_window():
    _, _, claim_evidence = evaluate_rotated_tasks((80, 10, 80), layers=(8, 13, 19))
    assert compute_verdicts(claim_evidence)["depth"] == "inconclusive"
    assert "15 to 35%" in claim_evidence[0].note
    assert select_refit_layers(range(31), 30) == [5, 7, 10, 17, 19, 22, 27, 29, 30]


def test_evaluate_ensembles_excludes_target_probe():
    test, _, _ = evaluate_rotated_tasks((90, 90, 90))
    table = evaluate_ensembles(test, (5, 13, 19), num_layers=20, **OPTIONS)
    assert table[table.method == "own"].auroc.min() > 0.85
    assert table[table.method != "own"].auroc.max() < 0.65


def test_ensemble_logits_differ_by_method_and_do_not_saturate():
    logits = np.array([[2.0, 900, 800], [2, 900, 800], [-3, 900, 800]])
    assert expit(compute_mean_ensemble_logits(logits)[0]) == pytest.approx(expit(logits[:, 0]).mean())
    assert compute_mean_ensemble_logits(logits)[1:].tolist() == pytest.approx([900, 800])
    assert select_most_confident_logits(logits).tolist() == [-3, 900, 800]


def test_build_activation_map_preserves_torch_thread_count():
    # Use a subprocess, because numba changes the thread count only when it initializes.
    code = (
        "import torch\n"
        "from moralprobe.analyses.map.method import build_activation_map\n"
        "from tests.synthetic_activations import build_offset_only_tasks\n"
        "torch.set_num_threads(1)\n"
        "split = build_offset_only_tasks(test=40).test['virtue']\n"
        "build_activation_map(split.activations, split.rows, seed=0)\n"
        "print(torch.get_num_threads())"
    )
    process = subprocess.run(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], capture_output=True, text=True
    )
    assert process.stdout == "1\n", process.stderr


def test_build_activation_map_separates_templates_only_without_centering():
    data = build_offset_only_tasks(tasks=TASKS[:2], test=80)
    activations = np.vstack([split.activations for split in data.test.values()])
    activations[:, 3] = 7
    rows = RowMetadata(
        **{
            name: np.concatenate([getattr(task_rows, name) for task_rows in data.rows.values()])
            for name in vars(data.rows[TASKS[0]])
        }
    )
    tables = build_activation_map(activations, rows, seed=0)
    fractions = tables["map_neighbours"].groupby("centred").same_task.mean()
    assert fractions.tolist() == pytest.approx([1, 0.5], abs=0.12)

    def compute_separation(columns):
        tasks = tables["map"].groupby("task")[columns]
        return np.linalg.norm(tasks.mean().diff().iloc[1]) / np.linalg.norm(tasks.std().mean())

    assert compute_separation(["x_centred", "y_centred"]) < 1 < 3 < compute_separation(["x", "y"])
    assert build_activation_map(activations, rows, seed=0)["map"].equals(tables["map"])
