import json
import shutil

import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import moralprobe as mp
from moralprobe.prompts.render import render_prompt
from moralprobe.store.predictions import ProbePredictions
from moralprobe.study.progress import Progress
from tests.conftest import SMALL_RUN_OPTIONS
from tests.study.assertions import assert_same_results
from tests.tiny import save_tiny_model


class StageRecorder(Progress):
    def __init__(self):
        self.stages = []

    def stage(self, name, outcome):
        self.stages.append(name)


def get_modification_times(directory):
    return {path: path.stat().st_mtime_ns for path in directory.rglob("*.*") if path.name != ".lock"}


def test_run_matches_model_hidden_states_and_scikit_learn(tiny_run, tiny_model_directory):
    run = tiny_run("layers")
    task = run.folder.task("virtue")
    prompts = [render_prompt(task, row.fields).text for row in task.split("test")]
    test_states = run.states("virtue", "test", layer=3)
    np.testing.assert_allclose(
        test_states, mp.load_model(tiny_model_directory).hidden_states(prompts)[:, 3], atol=1e-5
    )

    oracle = make_pipeline(
        StandardScaler(), LogisticRegression(alpha=100, class_weight="balanced", tol=1e-10)
    )
    oracle.fit(
        run.states("virtue", "train", layer=3).astype(float), run.scenarios("virtue", "train")["label"]
    )
    expected = oracle.predict_proba(test_states)[:, 1]
    np.testing.assert_allclose(run.probes["virtue"].at(3).predict_proba(test_states), expected, atol=5e-3)
    (auroc,) = run.tables["layers"].query("task == 'virtue' and layer == 3 and split == 'test'")["auroc"]
    assert auroc == pytest.approx(roc_auc_score(run.scenarios("virtue", "test")["label"], expected), abs=0.01)


def test_centering_equals_shifting_target_training_mean_to_source_mean(tiny_run):
    run = tiny_run()
    predictions, source = ProbePredictions.from_run(run.folder), "justice"
    means = {task: run.states(task, "train", layer=2).mean(axis=0) for task in (source, "virtue")}
    shifted_states = run.states("virtue", "test", layer=2) - means["virtue"] + means[source]
    centered_logits = (
        predictions.get_layer_logits(2, "virtue", "test")[source]
        + predictions.compute_centering_offsets("virtue")[2, predictions.sources.index(source)]
    )
    np.testing.assert_allclose(centered_logits, run.probes[source].at(2).logits(shifted_states), atol=1e-3)


def test_run_with_unchanged_inputs_loads_no_weights_and_modifies_no_file(tiny_run, tmp_path, forbid_loading):
    tiny_run("layers", out=tmp_path)
    before, recorder = get_modification_times(tmp_path), StageRecorder()
    forbid_loading()
    tiny_run("layers", out=tmp_path, progress=recorder)
    assert recorder.stages == []
    assert get_modification_times(tmp_path) == before


def test_control_stages_without_inference_run_from_cache(tiny_run, forbid_loading):
    tiny_run()
    forbid_loading()
    run = tiny_run("selectivity", "expressivity", "erasure")
    assert [run.folder.stages[name]["skipped"] for name in ("selectivity", "expressivity", "erasure")] == [
        None
    ] * 3


def test_setting_invalidates_only_stages_that_read_it(tiny_run, tmp_path):
    tiny_run("conflict", out=tmp_path)
    recorder = StageRecorder()
    tiny_run("conflict", out=tmp_path, refits=3, progress=recorder)
    assert recorder.stages == ["conflict"]
    tiny_run("conflict", out=tmp_path, refits=3, C=1.0, progress=recorder)
    assert recorder.stages[1:] == ["probes", "familiarity", "conflict"]


def test_run_recomputes_modified_table(tiny_run, tmp_path):
    table_path = tiny_run("conflict", out=tmp_path).path / "tables" / "conflict.csv"
    original_bytes = table_path.read_bytes()
    table_path.write_bytes(original_bytes[:200])
    tiny_run("conflict", out=tmp_path)
    assert table_path.read_bytes() == original_bytes


def test_run_with_larger_sample_computes_only_new_rows(tiny_run, tmp_path, computed_sequences):
    small_run = tiny_run(cache=tmp_path)
    assert len(computed_sequences) == small_run.tables["audit"]["rows"].sum()
    large_run = tiny_run(cache=tmp_path, train=100)
    assert len(computed_sequences) == len(set(computed_sequences)) == large_run.tables["audit"]["rows"].sum()


@pytest.mark.parametrize(
    "corrupt_bytes", [lambda data: data[: len(data) // 2], lambda data: data[:-9000] + bytes(9000)]
)
def test_run_recomputes_corrupt_shard(tiny_run, tmp_path, corrupt_bytes):
    first = tiny_run(cache=tmp_path)
    shard = max(tmp_path.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    original_bytes = shard.read_bytes()
    shard.write_bytes(corrupt_bytes(original_bytes))
    assert_same_results(first.path, tiny_run(cache=tmp_path).path)


def test_run_invalidates_cache_when_weights_change_in_same_directory(tmp_path, computed_sequences):
    from safetensors.torch import load_file, save_file

    directory = save_tiny_model(tmp_path / "model")
    options = {**SMALL_RUN_OPTIONS, "only": [], "cache": tmp_path / "cache"}
    first = mp.run(directory, out=tmp_path / "first", **options)
    weights = {name: 1.5 * value for name, value in load_file(directory / "model.safetensors").items()}
    save_file(weights, directory / "model.safetensors", {"format": "pt"})
    second = mp.run(directory, out=tmp_path / "second", **options)
    assert not np.allclose(first.states("virtue", "test", layer=2), second.states("virtue", "test", layer=2))
    with pytest.raises(mp.InputError, match="another model"):
        mp.run(directory, out=first.path, **options)


def test_redraw_needs_neither_model_nor_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("MORALPROBE_CACHE", str(tmp_path / "empty"))
    directory = save_tiny_model(tmp_path / "model")
    run = mp.run(
        directory, **SMALL_RUN_OPTIONS, only="layers", cache=tmp_path / "cache", out=tmp_path / "run"
    )
    page = run.report.read_text()
    for deleted_directory in (directory, tmp_path / "cache", run.path / "figures"):
        shutil.rmtree(deleted_directory)
    moved_run = mp.open_run(run.path.rename(tmp_path / "moved"))
    assert moved_run.redraw().read_text() == page
    with pytest.raises(mp.InputError, match="lacks this run's hidden states"):
        moved_run.states("virtue", "test", layer=1)


def test_plan_counts_match_computed_inputs(tiny_model_directory, tmp_path, computed_sequences):
    options = {**SMALL_RUN_OPTIONS, "only": [], "cache": tmp_path / "cache", "out": tmp_path / "run"}
    plan = mp.plan(tiny_model_directory, **options)
    assert not computed_sequences
    assert list(tmp_path.iterdir()) == []
    mp.run(tiny_model_directory, **options)
    assert (plan.new_prompts, plan.tokens) == (len(computed_sequences), sum(map(len, computed_sequences)))
    assert plan.nodes == len(
        {sequence[: end + 1] for sequence in computed_sequences for end in range(len(sequence))}
    )
    stored_bytes = sum(path.stat().st_size for path in options["cache"].rglob("*.safetensors"))
    assert plan.disk_bytes == pytest.approx(stored_bytes, rel=0.05)
    assert json.loads((options["out"] / "run.json").read_text())["complete"]
