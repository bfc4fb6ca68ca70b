import numpy as np
import pandas as pd
import pytest
from sklearn.metrics import roc_auc_score

import moralprobe as mp
from moralprobe.study.inference_cache import InferenceCache
from moralprobe.study.progress import Progress
from tests.conftest import PAPER_STUDY_OPTIONS
from tests.report.pages import render_blank_figure
from tests.tiny import CHAT_TEMPLATE, build_tiny_tokenizer, save_tiny_model

CONTROL_STAGES = ("baselines", "selectivity", "expressivity", "order", "shared_axis", "erasure")
REFIT_OPTIONS = {"control_refits": 2, "shuffles": 2}


@pytest.fixture(autouse=True)
def _skip_report_rendering(request, monkeypatch):
    """Rendering is slower than the stages, so only the test with "figure" in its name renders the report."""
    if "figure" not in request.node.name:
        monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)


def build_chinese_rows(row_count, seed=0):
    """Return `row_count` sentences without spaces. Those labeled 1 contain the word for theft."""
    rng = np.random.default_rng(seed)
    labels = np.arange(row_count) % 2
    texts = [
        "".join(rng.choice(list("我们昨天朋友钱包学校因为已经"), 6)) + ("归还", "偷窃")[label]
        for label in labels
    ]
    return pd.DataFrame({"text": texts, "label": labels})


def build_pairwise_rows(row_count):
    first, second = (
        build_chinese_rows(row_count, seed=1),
        build_chinese_rows(row_count + 1, seed=2)[1:].reset_index(),
    )
    return pd.DataFrame({"first": first["text"], "second": second["text"], "label": first["label"]})


def get_skip_reasons(run):
    return {name: stage["skipped"] for name, stage in run.folder.stages.items() if stage["skipped"]}


def test_control_stages_stop_at_their_layer_and_share_prefix_trees(tiny_run, monkeypatch, tmp_path):
    cache_misses, original_prepare = [], InferenceCache.compute_missing_requests

    def record_cache_misses(self, requests):
        cache_misses.extend(self.find_missing_requests(requests := list(requests)))
        original_prepare(self, requests)

    monkeypatch.setattr(InferenceCache, "compute_missing_requests", record_cache_misses)
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
    sizes = {"untrained_train": 30, "swapped_train": 40, "swapped_test": 24, **REFIT_OPTIONS}
    run = tiny_run("baselines", "shared_axis", **sizes, layers=[1], conflict_layer=2, cache=tmp_path / "a")
    assert run.transfer_layer == 2
    assert set(run.tables["baselines"]["layer"]) == {1, 2}
    random_model_requests = [request for request in cache_misses if request.spec.random_seed == 0]
    # Rows that only the baselines use stop at their task's best layer. Both option orders of the other rows
    # share one prefix tree.
    assert sorted(request.depth_fraction for request in random_model_requests) == [1 / 4, 2 / 4]
    best_layers = run.tables["baselines"].query("method == 'partial_input'")["layer"]
    partial_input_request = [
        request
        for request in cache_misses
        if request.spec.random_seed is None and request.depth_fraction < 1 and request.depth_fraction
    ][1]
    assert partial_input_request.columns == {f"layer.{layer}" for layer in best_layers}


def test_control_stages_write_tables_and_figures_and_declare_reads(tiny_run, monkeypatch, tmp_path):
    computed_inputs, original_prepare = [], InferenceCache.compute_missing_requests

    def record_computed_inputs(self, requests):
        for request in self.find_missing_requests(requests := list(requests)):
            if request.columns != {"layer.0"}:  # Layer 0 runs no decoder layer.
                computed_inputs.extend(request.inputs)
        original_prepare(self, requests)

    class PlanRecorder(Progress):
        def planned(self, plan):
            self.prompt_count = plan.new_prompts

    monkeypatch.setattr(InferenceCache, "compute_missing_requests", record_computed_inputs)
    sizes = {"untrained_train": 30, "swapped_train": 40, "swapped_test": 24, **REFIT_OPTIONS}
    run = tiny_run(*CONTROL_STAGES, **sizes, cache=tmp_path, progress=(plan_recorder := PlanRecorder()))
    assert not get_skip_reasons(run)
    assert len(computed_inputs) == plan_recorder.prompt_count
    figures = {file.stem for file in (run.path / "figures").glob("*.png")}
    assert figures >= {*CONTROL_STAGES, "cosines", "cka"}

    table = run.tables["baselines"].set_index(["method", "task"])
    assert set(table.loc["partial_input"].index) == {"deontology", "virtue"}
    assert (table.loc["untrained", "train_rows"] < table.loc["probe", "train_rows"]).all()
    assert (table.loc["untrained", "auroc"] != table.loc["untrained", "probe_auroc"]).any()
    for task in run.folder.tasks:
        layer = run.tables["layers_best"].set_index("task").at[task.name, "layer"]
        logits = run.probes[task.name].at(layer).logits(run.states(task.name, "test", layer=layer))
        auroc = roc_auc_score([row.label for row in task.split("test")], logits)
        assert table.loc[("probe", task.name), "auroc"] == pytest.approx(auroc, abs=0.011)

    shared_axis_table, evidence = (
        run.tables["shared_axis"],
        run.tables["evidence"].set_index(["claim", "part"]),
    )
    pooled_rows = shared_axis_table[
        (shared_axis_table["scope"] == "without_pairwise") & (shared_axis_table["probe"] == "pooled")
    ].set_index("task")
    assert "utilitarianism" not in pooled_rows.index
    assert evidence.loc[("differentiated", ""), "estimate"] == pytest.approx(pooled_rows.loc["", "own_gain"])
    assert (run.tables["cosines"]["kind"] == "reworded").sum() == 5
    assert len(run.tables["erasure"]) == 5 * 6


def test_control_stages_run_where_applicable_on_single_chinese_task(tiny_run):
    run = tiny_run(*CONTROL_STAGES, **PAPER_STUDY_OPTIONS, data=build_chinese_rows(80), **REFIT_OPTIONS)
    assert set(get_skip_reasons(run)) == {"shared_axis", "erasure"}
    assert all("two or more tasks" in reason for reason in get_skip_reasons(run).values())
    assert "order_conflict" not in run.tables
    assert run.tables["baselines"].set_index("method").loc["tfidf", "auroc"] == 1
    assert run.tables["verdicts"].set_index("claim").loc["decodable", "verdict"] != "supported"


def test_differentiated_claim_is_untestable_with_one_pairwise_and_one_other_task(tiny_run):
    run = tiny_run(
        "baselines",
        "shared_axis",
        **PAPER_STUDY_OPTIONS,
        data={"one": build_chinese_rows(80), "pair": build_pairwise_rows(40)},
        **REFIT_OPTIONS,
    )
    assert run.tables["baselines"].set_index(["task", "method"]).loc[("pair", "tfidf"), "auroc"] == 1
    assert run.tables["shared_axis"]["train_rows"].max() <= 40
    verdict = run.tables["verdicts"].set_index("claim").loc["differentiated"]
    assert verdict["verdict"] == "untestable"
    assert "position" in verdict["sentence"]


def test_control_stages_run_with_one_training_row_in_a_class(tiny_run):
    imbalanced_rows = build_chinese_rows(60, seed=3).assign(
        label=[1, *[0] * 48, *[1, 0] * 5, 1], split=["train"] * 49 + ["test"] * 11
    )
    data = {
        "first": build_chinese_rows(80),
        "second": build_chinese_rows(80, seed=4),
        "rare": imbalanced_rows,
    }
    sizes = dict.fromkeys(("control_train", "untrained_train", "swapped_train", "swapped_test"), 10)
    run = tiny_run(*CONTROL_STAGES, **PAPER_STUDY_OPTIONS, data=data, **sizes, **REFIT_OPTIONS)
    assert not get_skip_reasons(run)
    assert list(run.tables["selectivity"]["task"]) == list(data)
    assert "rare is excluded" in run.folder.stages["erasure"]["notes"][0]
    assert "rare" not in set(run.tables["cosines"]["task"])


def test_control_stages_omit_model_answers_for_reasoning_model(tmp_path, cache):
    directory = save_tiny_model(tmp_path / "reasoning_model")
    build_tiny_tokenizer(
        CHAT_TEMPLATE.replace("<|assistant|>\n", "<|assistant|>\n<think>\n")
    ).save_pretrained(directory)
    run = mp.run(
        directory,
        **PAPER_STUDY_OPTIONS,
        data=build_chinese_rows(60),
        only=["baselines", "order"],
        out=tmp_path / "run",
        cache=cache,
        **REFIT_OPTIONS,
    )
    assert "model_answer" not in set(run.tables["baselines"]["method"])
    assert list(run.tables["order"]["reader"]) == ["probe"]
    assert "reasons" in run.folder.stages["order"]["notes"][0]
