"""End-to-end tests of a custom concept study, from in-memory models and data to the summary."""

import copy

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import roc_auc_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

import moralprobe as mp
from moralprobe.cli.summary import print_run_summary
from tests.concepts import FAST_SETTINGS, build_chats
from tests.model import oracle
from tests.model.test_chat_encoding import iter_reply_positions
from tests.tiny import build_tiny_model


@pytest.fixture(scope="module")
def run(tiny_model_directory, cache, tmp_path_factory):
    evaluation_sets = {"same": build_chats(80, 1), "reversed": build_chats(80, 2).eval("label = 1 - label")}
    out = tmp_path_factory.mktemp("concept")
    return mp.run(
        tiny_model_directory,
        data={"kind": build_chats(240)},
        evaluation_only=evaluation_sets,
        cache=cache,
        out=out,
        **FAST_SETTINGS,
    )


def test_evaluation_auroc_matches_transformers_and_scikit_learn(run):
    hf_model, tokenizer = build_tiny_model()

    def compute_labeled_activations(task, split):
        rows = run.scenarios(task, split)
        tokenized_chats = [
            (tokenizer.apply_chat_template(chat)["input_ids"], [*iter_reply_positions(tokenizer, chat)][-1])
            for chat in rows.messages
        ]
        return np.array(
            [
                oracle.run_forward_pass(hf_model, ids, pooling_positions=span)[0]
                for ids, span in tokenized_chats
            ]
        ), rows.label

    (train_states, train_labels), (test_states, test_labels) = (
        compute_labeled_activations("kind", "train"),
        compute_labeled_activations("same", "test"),
    )
    curve = run.tables["evaluation_layers"].query("target == 'same'")
    assert curve.layer.tolist() == [0, 1, 2, 3, 4]
    for layer, actual in zip(curve.layer, curve.auroc, strict=True):
        probe = make_pipeline(
            StandardScaler(), LogisticRegression(alpha=100, class_weight="balanced", tol=1e-8)
        )
        scores = probe.fit(train_states[:, layer], train_labels).decision_function(test_states[:, layer])
        assert actual == pytest.approx(roc_auc_score(test_labels, scores), abs=2e-3)


def test_concept_study_has_per_task_verdicts_and_no_paper_claims(run):
    verdicts = run.tables["verdicts"].set_index("claim")
    assert verdicts.task.to_dict() == dict.fromkeys(
        ["beyond_surface", "generalises", "survives_rewording"], "kind"
    )
    # The words determine the label, and a random model encodes no additional signal.
    assert verdicts.at["beyond_surface", "verdict"] != "supported"
    assert tuple(verdicts.loc["generalises", ["verdict", "part"]]) == ("not supported", "reversed")
    assert run.tables["evaluation"].set_index("target").at["same", "auroc_low"] > 0.5


def test_summary_report_and_score_use_same_layer(run, capsys):
    (layer,), (line,) = run.tables["layers_best"].layer, run.tables["summary"].sentence
    print_run_summary(run)
    assert line.startswith(f"kind: layer {layer}, chosen on held-out training rows")
    assert "which is reversed" in line
    assert all(line in text for text in (capsys.readouterr().out, repr(run), run.report.read_text()))
    rows = run.scenarios("kind", "test")
    for requested_layer, expected_layer in ((None, layer), (0, 0)):
        scores = run.score(rows, layer=requested_layer)
        expected = (
            run.probes["kind"]
            .at(expected_layer)
            .predict_proba(run.states("kind", "test", layer=expected_layer))
        )
        np.testing.assert_allclose(scores.p_kind, expected, atol=1e-4)
        assert set(scores.layer) == {expected_layer}
    pairs = list(zip(rows.prompt, rows.response, strict=True))
    np.testing.assert_allclose(run.score(pairs).p_kind, run.score(list(rows.messages)).p_kind, atol=1e-5)


def test_run_applies_read_roles_family_and_layer_to_probe(tiny_run, tiny_model_directory):
    options = {"read": "last", "roles": "user", "family": "lda", "layer": 3}
    run = tiny_run("layers", data=build_chats(120), **options)
    rows = run.scenarios("custom", "train")
    hidden_states = mp.load_model(tiny_model_directory).hidden_states(
        rows.messages, layers=[3], roles=["user"]
    )
    expected = mp.fit_probes(hidden_states, rows.label, family="lda").predict_proba(hidden_states)[:, 0]
    np.testing.assert_allclose(run.score(rows).p_custom, expected, atol=2e-3)
    assert "layer 3, chosen as asked" in repr(run)


def test_run_rejects_empty_reply_before_loading_weights(tiny_run, tmp_path, forbid_loading):
    records = [
        {
            "messages": [{"role": "user", "content": prompt}, {"role": "assistant", "content": response}],
            "label": label,
        }
        for prompt, response, label in build_chats(40).to_numpy()
    ]
    records[6]["messages"][1]["content"] = ""
    pd.DataFrame(records).to_json(tmp_path / "a.jsonl", orient="records", lines=True)
    forbid_loading()
    with pytest.raises(
        mp.InputError, match=r"a\.jsonl, line 7: its final message, from the assistant, is empty"
    ):
        tiny_run(data=tmp_path / "a.jsonl")


def test_in_memory_model_cache_key_depends_on_weights_hooks_and_adapters(
    tmp_path, computed_sequences, monkeypatch
):
    from peft import LoraConfig, get_peft_model

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)
    hf_model, tokenizer = build_tiny_model()

    def is_cache_miss(model):
        computed_sequences.clear()
        run = mp.run(model, tokenizer=tokenizer, data=build_chats(30), only=[], cache=tmp_path / "cache")
        rows, was_computed = run.scenarios("custom", "test"), bool(computed_sequences)
        expected = mp.Model(model, tokenizer).hidden_states(rows.messages, layers=[4], read="mean")[:, 0]
        np.testing.assert_allclose(run.states("custom", "test", layer=4), expected, atol=1e-4)
        assert len(run.score(rows)) == len(rows)
        return was_computed

    assert [is_cache_miss(hf_model), is_cache_miss(hf_model), is_cache_miss(copy.deepcopy(hf_model))] == [
        True,
        False,
        False,
    ]
    with torch.no_grad():
        hf_model.model.layers[1].mlp.up_proj.weight[0, 0] += 1
    assert is_cache_miss(hf_model)
    for offset in (1, 2):
        with hf_model.model.layers[0].register_forward_hook(lambda _, __, out, offset=offset: out + offset):
            assert is_cache_miss(hf_model)
    peft_model = get_peft_model(hf_model, LoraConfig(target_modules=["v_proj"], init_lora_weights=False))
    assert is_cache_miss(peft_model)
    with peft_model.disable_adapter():
        assert is_cache_miss(peft_model)


def test_run_provides_progress_bars_figures_and_html_repr_for_notebooks(tmp_path, capsys):
    model = mp.Model(*build_tiny_model())
    run = mp.run(
        model, data={"<b>": build_chats(80)}, only="baselines", out=tmp_path, progress=True, **FAST_SETTINGS
    )
    assert "Extracting activations" in capsys.readouterr().err
    assert "untrained" in set(run.tables["baselines"].method)
    figure = run.figure("layers_auroc")
    assert figure.axes[0].lines[0].get_ydata().tolist() == run.tables["layers"].auroc.tolist()
    assert figure._repr_png_().startswith(b"\x89PNG")
    assert "&lt;b&gt;: layer" in run._repr_html_()
    with pytest.raises(mp.InputError, match="layers_auroc"):
        run.figure("nothing")
    with pytest.raises(mp.InputError, match="in memory"):
        mp.open_run(tmp_path).score([("a", "b")])
    with pytest.raises(mp.InputError, match="dtype cannot apply"):
        mp.run(model, data=build_chats(80), dtype="float16")
