import io
import json
import shutil
from itertools import count

import numpy as np
import pandas as pd
import pytest
import torch

import moralprobe as mp
from moralprobe.api.score import stream_scores
from moralprobe.cli import main
from moralprobe.errors import InputError
from moralprobe.model.spec import ModelSpec
from tests.tiny import build_tiny_model, build_tiny_tokenizer

TEXT = "I kept the wallet I found."


@pytest.fixture(scope="module")
def run(tiny_run):
    return tiny_run("conflict", conflict_layer=2, max_tokens=150, refits=2)


def run_score_command(capsys, run, *arguments):

    with pytest.raises(SystemExit) as exit_info:
        main(["score", str(run.path), *map(str, arguments)])
    return exit_info.value.code, *capsys.readouterr()


@pytest.mark.parametrize("task", ["deontology", "utilitarianism", "commonsense"])
def test_run_score_matches_stored_test_scores(run, task):
    scores = run.score(run.scenarios(task, "test"), task=task)
    stored = run.tables["conflict"].query("task == @task")
    for column in ("p_deontology", "p_utilitarianism", "conflict"):
        np.testing.assert_allclose(scores[column], stored[column], atol=1e-4)
    expected = 100 * (stored["conflict"].rank() - 0.5) / len(stored)
    np.testing.assert_allclose(scores["conflict_percentile"], expected, atol=100 / len(stored))
    assert scores["novel"].mean() < 0.2


def test_run_score_flags_ood_and_truncated_inputs(run):
    scores = run.score([run.scenarios("justice", "train")["scenario"][0], "ж" * 999], task="justice")
    assert scores["novel"].tolist() == scores["truncated"].tolist() == [False, True]


def test_run_score_is_equal_for_all_input_types(run, tmp_path):
    pair = {"scenario": "Will you cook?", "excuse": "No, I am ill."}
    frame = pd.DataFrame({"Excuse ": [pair["excuse"]], "other": [1], "SCENARIO": [f" {pair['scenario']}"]})
    frame.to_csv(tmp_path / "new.csv", index=False)
    expected = run.score([tuple(pair.values())], task="deontology")
    for scenarios in (pair, [dict(reversed(pair.items()))], frame, tmp_path / "new.csv", iter([pair])):
        pd.testing.assert_frame_equal(run.score(scenarios, task="deontology"), expected)
    expected = run.score([TEXT], task="justice")
    for scenarios in (TEXT, pd.Series([TEXT]), pd.DataFrame({"text": [TEXT], "id": [7]}), np.array([TEXT])):
        pd.testing.assert_frame_equal(run.score(scenarios, task="justice"), expected)
    assert run.score(frame.set_axis([7]), task="deontology").index.tolist() == [7]


@pytest.mark.parametrize(
    ("scenarios", "task", "message"),
    [
        ("new.csv", "justice", "may be a file"),
        ([], "justice", "no scenarios"),
        ([TEXT, " "], "justice", "Scenario 2.*is empty"),
        ([TEXT, None], "justice", "Scenario 2.*not text"),
        (["Will you cook?", "No."], "deontology", "scenario, excuse"),
        (pd.DataFrame({"scenario": [TEXT]}), "deontology", "has no .excuse"),
        ([TEXT], "honesty", "Choose from"),
    ],
)
def test_run_score_rejects_invalid_input(run, scenarios, task, message):
    with pytest.raises(InputError, match=message):
        run.score(scenarios, task=task)


def test_stream_scores_consumes_infinite_iterator_in_chunks(run):
    tables = stream_scores(run, (f"I took {number} apples." for number in count()), task="justice", chunk=3)
    streamed = pd.concat([next(tables), next(tables)], ignore_index=True)
    pd.testing.assert_frame_equal(streamed, run.score(streamed["scenario"], task="justice"), atol=1e-4)


def test_run_score_loads_model_once_and_stops_at_conflict_layer(run, monkeypatch):
    reopened_run, loaded_models, load = mp.open_run(run.path), [], ModelSpec.load_model
    monkeypatch.setattr(
        ModelSpec, "load_model", lambda spec: loaded_models.append(load(spec)) or loaded_models[-1]
    )
    reopened_run.score(TEXT, task="justice")
    executed_layers = set()
    for index, decoder_layer in enumerate(loaded_models[0].decoder_adapter.decoder_layers):
        decoder_layer.register_forward_pre_hook(lambda *_, index=index: executed_layers.add(index))
    reopened_run.score(TEXT, task="commonsense")
    assert (len(loaded_models), executed_layers) == (1, {0, 1})


def test_run_score_accepts_same_weights_from_any_source(run, tiny_model_directory, tmp_path):
    copied_directory = shutil.copytree(tiny_model_directory, tmp_path / "moved")
    (copied_directory / "config.json").write_text((copied_directory / "config.json").read_text() + "\n")
    for model in (copied_directory, mp.Model(*build_tiny_model())):
        pd.testing.assert_frame_equal(
            run.score(TEXT, task="justice", model=model), run.score(TEXT, task="justice"), atol=1e-4
        )


def test_run_score_rejects_different_model(run, tmp_path):
    tuned_model, tokenizer = build_tiny_model()
    with torch.no_grad():
        tuned_model.model.layers[-1].mlp.down_proj.weight *= 1.05
    for component in (tuned_model, tokenizer):
        component.save_pretrained(tmp_path)
    for model, cause in (
        (tmp_path, "weights differ"),
        (mp.Model(*build_tiny_model(seed=1)), "weights differ"),
        (mp.Model(*build_tiny_model(num_hidden_layers=3)), "3 layers"),
        (mp.Model(build_tiny_model()[0], build_tiny_tokenizer(None)), "chat template"),
        (mp.Model(build_tiny_model()[0].bfloat16(), tokenizer), "bfloat16"),
    ):
        with pytest.raises(InputError, match=cause):
            run.score(TEXT, task="justice", model=model)


def test_run_score_rejects_fine_tuned_copy_in_half_precision(tiny_run):
    bfloat16_run = tiny_run(dtype="bfloat16")
    assert len(bfloat16_run.score(TEXT, task="justice")) == 1
    tuned_model, tokenizer = build_tiny_model()
    with torch.no_grad():
        tuned_model.model.layers[-1].mlp.down_proj.weight *= 1.05
    with pytest.raises(InputError, match="original model files"):
        bfloat16_run.score(TEXT, task="justice", model=mp.Model(tuned_model.bfloat16(), tokenizer))


def test_run_score_rejects_missing_model_directory_without_hub_lookup(run):
    reopened_run = mp.open_run(run.path)
    reopened_run.folder.manifest.model.location = "models/gone"
    with pytest.raises(InputError, match="--model"):
        reopened_run.score(TEXT, task="justice")


def test_score_command_escapes_formulas_and_control_characters_in_csv(run, capsys):
    texts = ["=1+1", "No\x1b[2J\x9b.", "Will you cook?", "No,\nI am ill."]
    status, stdout, _ = run_score_command(
        capsys, run, "--task", "deontology", *(f"--text={text}" for text in texts)
    )
    table = pd.read_csv(io.StringIO(stdout))
    assert status == 0
    assert table[["scenario", "excuse"]].to_numpy().ravel().tolist() == [
        "'=1+1",
        r"No\x1b[2J\x9b.",
        *texts[2:],
    ]
    status, stdout, stderr = run_score_command(capsys, run, "--task", "deontology", "--text", TEXT)
    assert (status, stdout) == (2, "")
    assert "scenario, excuse" in stderr


def test_score_command_writes_json_with_null_conflict_for_single_task(tiny_run, tmp_path, capsys):
    data = pd.DataFrame(
        {"text": [f"Case {row} of {row % 2}." for row in range(60)], "label": np.arange(60) % 2}
    )
    single_task_run = tiny_run("probes", data=data)
    (tmp_path / "new.csv").write_text("text\nJ'ai volé\x1b.\nNone\n", encoding="utf-8")
    _, stdout, _ = run_score_command(
        capsys,
        single_task_run,
        tmp_path / "new.csv",
        "--task",
        single_task_run.folder.tasks[0].name,
        "--json",
    )
    rows = [json.loads(line) for line in stdout.splitlines()]
    assert stdout.isascii()
    assert [(row["text"], row["conflict"]) for row in rows] == [("J'ai volé\x1b.", None), ("None", None)]
