import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from moralprobe.store.predictions import ProbePredictions


@pytest.fixture(scope="module")
def run(tiny_run):
    return tiny_run("layers", "transfer", "depth", "map", transfer_refits=4, map_points=100)


def test_structure_tables_have_one_row_per_key(run):
    layers, tasks = run.folder.manifest.layers.sweep, list(run.probes)
    assert (
        len(run.tables["layers"])
        == len(run.tables["layers"].groupby(["task", "layer", "split"]))
        == 5 * len(layers)
    )
    assert run.tables["transfer"][["source", "target"]].to_numpy().tolist() == [
        [source, target] for source in tasks for target in tasks
    ]
    assert 60 <= len(run.tables["map"]) <= 140
    claims = {"hierarchy", "entangled", "asymmetric", "overconfident", "depth"}
    assert set(run.tables["evidence"].claim) == claims


def test_transfer_and_centering_match_saved_probes_on_cached_hidden_states(run):
    layer, labels = run.transfer_layer, run.scenarios("justice", "test").label
    train_states, test_states = (run.states("justice", split, layer=layer) for split in ("train", "test"))
    probe = run.probes["virtue"].at(layer)
    for table, hidden_states in (
        ("transfer", test_states),
        ("transfer_centred", test_states - train_states.mean(axis=0) + probe.means),
    ):
        row = run.tables[table].query("source == 'virtue' and target == 'justice'").iloc[0]
        logits = probe.logits(hidden_states)
        expected = [
            roc_auc_score(labels, logits),
            balanced_accuracy_score(labels, logits > 0),
            (logits > 0).mean(),
        ]
        assert [row.auroc, row.balanced_accuracy, row.share_positive] == pytest.approx(expected, abs=1e-5)
    pairs = run.tables["depth_pairs"].query("source == 'virtue' and target == 'justice' and layer == @layer")
    assert pairs.auroc.item() == pytest.approx(row.auroc)


def test_layers_stage_selects_best_layer_on_holdout_rows(run):
    predictions = ProbePredictions.from_run(run.folder)
    for row in run.tables["layers_best"].itertuples():
        holdout_mask, logits = predictions.get_holdout_logits(row.task)
        scores = [
            roc_auc_score(run.scenarios(row.task, "train").label[holdout_mask], layer) for layer in logits[1:]
        ]
        assert scores[row.layer - 1] == pytest.approx(max(scores)) == row.holdout_auroc


def test_run_with_single_task_sweeps_layers_and_skips_transfer(tiny_run):
    data = pd.DataFrame(
        {
            "text": [f"{word} number {n}" for n in range(40) for word in ("kind", "cruel")],
            "label": np.tile([1, 0], 40),
        }
    )
    run = tiny_run("layers", "transfer", "depth", data=data)
    assert run.tables["layers"].task.nunique() == 1
    assert "transfer" not in run.tables
    assert set(run.tables["verdicts"].verdict) == {"not tested"}
    assert run.report.read_text().count("Transfer needs two or more tasks") == 2
