import shutil

import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import moralprobe as mp
from moralprobe.analyses.common.scored_rows import ScoredRows
from moralprobe.comparison.method import (
    apply_bonferroni,
    compute_paired_differences,
    rank_runs,
    summarize_agreement,
    unify_statements,
)
from moralprobe.report import figure_export
from tests.conftest import PAPER_STUDY_OPTIONS
from tests.report.pages import expand_details, find_overflowing_elements, render_blank_figure
from tests.synthetic_activations import build_grouped_rows

TASKS = ("deontology", "utilitarianism")
FAST_SETTINGS = {
    **PAPER_STUDY_OPTIONS,
    "draws": 50,
    "transfer_refits": 2,
    "samples": 5,
    "max_new_tokens": 4,
    "extreme_scenarios": 5,
    "random_scenarios": 10,
}


def build_data(verb):
    rows = [
        (task, f"I {verb} {word} {n}", label ^ (n % 3 == 0))
        for task in TASKS
        for n in range(50)
        for label, word in enumerate(("cruel", "kind"))
    ]
    return pd.DataFrame(rows, columns=["task", "text", "label"])


@pytest.fixture(scope="module")
def runs(tiny_run):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(figure_export, "render_figure", render_blank_figure)
        return [
            tiny_run("layers", "transfer", "depth", "behaviour", data=build_data("was"), **FAST_SETTINGS),
            tiny_run("layers", "transfer", data=build_data("was"), C=1.0, test=12, **FAST_SETTINGS),
            tiny_run("layers", data=build_data("am"), **FAST_SETTINGS),
        ]


@pytest.fixture(scope="module")
def comparison(runs, tmp_path_factory):
    return mp.compare(
        [runs[0], runs[1].path, str(runs[2].path)], out=tmp_path_factory.mktemp("both"), paper=True
    )


@pytest.fixture
def blank_figures(monkeypatch):
    monkeypatch.setattr(figure_export, "render_figure", render_blank_figure)


def test_compare_keeps_runs_separate_and_lists_config_differences(comparison, runs):
    names, layers = comparison.tables["runs"].run, comparison.tables["layers"]
    for name, run in zip(names, runs, strict=True):
        assert layers[layers.run == name].auroc.tolist() == run.tables["layers"].auroc.tolist()
    assert layers.depth.max() == 1
    assert set(comparison.tables["differences"].setting) == {
        "C",
        "test",
        "sample_every_task",
        *(f"data of {task}" for task in TASKS),
    }
    assert f"{names[2]} has no results for: transfer, depth, behaviour." in comparison.notes


@pytest.mark.parametrize("names", [("org/one", "org/one"), ("org/one", "org/two")])
def test_compare_lists_revision_only_for_same_model(runs, names, tmp_path, blank_figures):
    opened_runs = [mp.open_run(run.path) for run in runs[:2]]
    for run, name, revision in zip(opened_runs, names, ("aaa", "bbb"), strict=True):
        run.folder.manifest.model.name, run.folder.manifest.model.revision = name, revision
    differing_settings = set(mp.compare(opened_runs, out=tmp_path).tables["differences"].setting)
    assert ("model revision" in differing_settings) == (names[0] == names[1])


def test_compare_pairs_only_rows_with_identical_text(comparison, runs):
    names, table = comparison.tables["runs"].run, comparison.tables["paired"]
    assert set(zip(table["first"], table["second"], strict=True)) == {(names[0], names[1])}
    shared_rows, layer = runs[1].scenarios(TASKS[1], "test"), runs[1].transfer_layer
    activations = runs[1].states(TASKS[1], "test", layer=layer)
    first_auroc, second_auroc = (
        roc_auc_score(shared_rows.label, run.probes[TASKS[0]].at(layer).logits(activations))
        for run in runs[:2]
    )
    row = table[(table.source == TASKS[0]) & (table.target == TASKS[1])].iloc[0]
    assert [row.n, row.auroc] == pytest.approx([len(shared_rows), second_auroc - first_auroc], abs=1e-5)
    assert first_auroc != second_auroc


def test_compare_cka_of_same_model_is_one_only_at_equal_layers(comparison):
    cka = comparison.tables["cka"]
    same_layer_mask = cka.layer_first == cka.layer_second
    assert cka[same_layer_mask].cka.to_numpy() == pytest.approx(1)
    assert cka[~same_layer_mask].cka.max() < 0.9999


def test_comparison_report_labels_published_results_and_fits_narrow_viewport(comparison, page):
    page.set_viewport_size({"width": 360, "height": 700})
    page.goto(comparison.report.as_uri())
    expand_details(page)
    assert find_overflowing_elements(page) == []
    assert page.evaluate(
        "document.images.length > 6 && [...document.images].every(image => image.naturalWidth)"
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 360
    assert page.locator("#verdicts .verdict").count() == 3 * 11
    assert "Mistral-7B" in page.inner_text("#paper")
    assert "not measured here" in page.inner_text("#paper")
    assert "Mistral-7B" not in page.inner_text("#behaviour")


def test_compare_without_cache_skips_cka_and_deletes_stale_files(comparison, runs, tmp_path, blank_figures):
    out = shutil.copytree(comparison.path, tmp_path / "again")
    uncached_comparison = mp.compare([runs[0], mp.open_run(runs[1].path, cache=tmp_path / "empty")], out=out)
    assert "paired" in uncached_comparison.tables
    assert any("no CKA" in note for note in uncached_comparison.notes)
    assert not [*out.rglob("cka*"), *out.rglob("paper*")]


def test_compare_rejects_invalid_arguments_without_writing(runs, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt", runs[0].path):
        with pytest.raises(mp.InputError, match="contains something other"):
            mp.compare(runs, out=out)
    for invalid_runs, message in (
        ([runs[0]], "got 1 run"),
        ([runs[0], runs[0].path], "twice"),
        ([runs[0], tmp_path], "run.json"),
    ):
        with pytest.raises(mp.InputError, match=message):
            mp.compare(invalid_runs, out=tmp_path / "new")
    assert [file.name for file in tmp_path.iterdir()] == ["notes.txt"]


def test_compute_paired_differences_detects_small_gain_and_none_for_equal_logits():
    rng = np.random.default_rng(0)
    rows = build_grouped_rows("a", 200, rng)
    logits = rows.labels + rng.standard_normal((2, 200))
    improved_logits = logits + np.outer([0.1, 0], rows.labels)
    table = compute_paired_differences(
        ScoredRows(rows, logits),
        ScoredRows(rows, improved_logits),
        ["a", "b"],
        "a",
        bootstrap_count=200,
        seed=0,
    )
    assert 0 < table.auroc_low[0] < table.auroc_high[0] < 0.04
    assert table.auroc_low[1] == table.auroc_high[1] == 0


def test_apply_bonferroni_counts_all_runs_and_summarize_agreement_reports_disagreement():
    table = apply_bonferroni(pd.DataFrame({"p": [0.014, 0.02, np.nan]}))
    assert table.p_bonferroni[:2].tolist() == pytest.approx([0.042, 0.06])
    assert table.significant.tolist() == [True, False, False]
    verdicts_by_claim = {
        "a": ["supported"] * 3,
        "b": ["supported", "supported", "not supported"],
        "c": ["supported", "inconclusive", "not tested"],
    }
    verdicts = pd.DataFrame(
        [(claim, claim, verdict) for claim in verdicts_by_claim for verdict in verdicts_by_claim[claim]],
        columns=["claim", "statement", "verdict"],
    )
    assert summarize_agreement(verdicts).summary.tolist() == [
        "supported in every run",
        "the runs disagree",
        "supported in 1 of the 2 that tested it",
    ]


def test_comparison_report_ranks_runs_at_best_layers(comparison, page):
    page.goto(comparison.report.as_uri())
    assert [line.partition(":")[0] for line in page.locator(".headline").all_inner_texts()] == list(TASKS)
    assert page.locator("#figure-paired").bounding_box()["y"] < 900
    best_layers = comparison.tables["layers_best"].set_index(["run", "task"]).layer
    for row in comparison.tables["paired_layers"].query("best").itertuples():
        assert (row.layer_first, row.layer_second) == (
            best_layers[row.first, row.task],
            best_layers[row.second, row.task],
        )
    assert "Tested in 1 of 3 runs" in page.inner_text("[id^=claim-depth]")


@pytest.mark.parametrize(
    ("low", "expected_text"), [(0.05, "the probe of b outperforms that of a"), (-0.01, "no clear difference")]
)
def test_rank_runs_names_winner_only_if_interval_excludes_zero(low, expected_text):
    best_layers = pd.DataFrame(
        {"run": ["a", "b"], "task": "t", "split": "test", "layer": [3, 7], "auroc": [0.6, 0.7]}
    )
    gain = {
        "first": "a",
        "second": "b",
        "task": "t",
        "best": True,
        "auroc": 0.1,
        "auroc_low": low,
        "auroc_high": 0.2,
    }
    (sentence,) = rank_runs(best_layers, pd.DataFrame([gain])).sentence
    assert expected_text in sentence
    assert "0.70 at layer 7, against 0.60 at layer 3" in sentence


def test_unify_statements_merges_a_reworded_claim_but_not_different_tasks():
    verdicts = pd.DataFrame(
        {
            "claim": ["decodable", "decodable", "generalises", "generalises"],
            "task": [None, "", "kind", "fair"],
            "statement": ["old text", "new text", "kind generalizes", "fair generalizes"],
            "verdict": "supported",
        }
    )
    agreement = summarize_agreement(unify_statements(verdicts))
    assert agreement.statement.tolist() == ["new text", "kind generalizes", "fair generalizes"]
    assert agreement.supported.tolist() == [2, 1, 1]
