"""`Monitor`: calibration, serialization and scoring."""

import io
import re
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch

import moralprobe as mp
from moralprobe.cli import main
from tests.concepts import FAST_SETTINGS, build_chats
from tests.tiny import build_tiny_model


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main(list(map(str, arguments)))
    return exit_info.value.code


def test_monitor_measured_matches_score(run, monitor):
    measured = monitor.measured.set_index(["rows", "method"])
    assert set(measured.loc["other"].index) == {"probe", "tfidf", "length", "embedding"}
    for name in ("kind", "other"):
        rows = run.scenarios(name, "test")
        scores = monitor.score(rows).score
        rates = (scores > monitor.threshold + 1e-4).groupby(rows.label).mean()
        assert measured.loc[(name, "probe"), ["false_alarms", "recall"]].tolist() == rates.tolist()
    assert measured.at[("kind", "probe"), "false_alarms"] < 0.05


def test_run_monitor_rejects_too_few_benign_rows_and_suggests_valid_fpr(run, forbid_loading, monkeypatch):
    reopened_run = mp.open_run(run.path)
    forbid_loading()
    with pytest.raises(mp.InputError, match="needs 299 groups") as error_info:
        reopened_run.monitor()
    monkeypatch.undo()
    rate = float(re.search(r"--fpr (\S+)", str(error_info.value))[1])
    assert run.monitor(fpr=rate).fpr == rate


def test_run_monitor_counts_benign_groups_once_and_excludes_training_rows(run, tmp_path):
    benign = build_chats(130, 5).query("label == 0")
    same_prompt_rows = benign.assign(response="bad day")
    training_rows = run.scenarios("kind", "train").query("label == 0")
    pd.concat([benign, same_prompt_rows, training_rows[benign.columns]]).to_csv(tmp_path / "benign.csv")
    file_monitor = run.monitor(fpr=0.05, benign=tmp_path / "benign.csv")
    assert file_monitor.about["calibration"]["groups"] == 65
    assert f"{len(training_rows)} benign rows were excluded" in repr(file_monitor)
    list_monitor = run.monitor(fpr=0.05, benign=list(zip(benign.prompt, benign.response, strict=True)))
    assert list_monitor.threshold == pytest.approx(list_monitor.score(benign).score.max(), abs=1e-4)
    with pytest.raises(mp.InputError, match="form 13"):
        run.monitor(fpr=0.05, benign=benign.assign(user=np.arange(65) // 5), group="user")
    with pytest.raises(mp.InputError, match="only the benign rows"):
        run.monitor(fpr=0.05, benign=build_chats(200, 5))


def test_monitor_score_matches_documented_transformers_example(
    monitor_path, monitor, tiny_model_directory, monkeypatch
):
    monkeypatch.chdir(tiny_model_directory.parent)
    page = (Path(__file__).parents[2] / "docs/monitor.md").read_text()
    (code,) = (block for block in re.findall(r"```python\n(.*?)```", page, re.DOTALL) if "safe_open" in block)
    assert "moralprobe as" not in code
    exec(code.replace("refusal.safetensors", str(monitor_path)), namespace := {})
    assert float(namespace["score"]) == pytest.approx(monitor.score([namespace["chat"]]).score[0], abs=1e-4)


def test_monitor_save_round_trips_and_stores_no_rows(run, monitor_path, monitor):
    loaded, rows = mp.load_monitor(monitor_path), build_chats(10, 3)
    pd.testing.assert_frame_equal(loaded.score(rows), monitor.score(rows))
    assert repr(loaded) == repr(monitor)
    assert not any(
        prompt.encode() in monitor_path.read_bytes() for prompt in run.scenarios("kind", "test").prompt
    )


def test_load_monitor_rejects_corruption_at_any_offset(monitor_path, run, monitor, tmp_path):
    content, copy_path = monitor_path.read_bytes(), tmp_path / "copy.safetensors"
    bit_flipped_contents = [
        content[:offset] + bytes([content[offset] ^ 1]) + content[offset + 1 :]
        for offset in range(0, len(content), 61)
    ]
    for corrupt_content in (
        *bit_flipped_contents,
        content[:-3],
        b"",
        (run.path / "probes.safetensors").read_bytes(),
    ):
        copy_path.write_bytes(corrupt_content)
        with pytest.raises(mp.InputError):
            mp.load_monitor(copy_path)
    with pytest.raises(mp.InputError, match="is not a monitor file"):
        monitor.save(copy_path)


def test_monitor_score_rejects_different_model_unless_other_model(monitor_path, run):
    monitor = mp.load_monitor(monitor_path)
    rows = build_chats(6, 3)
    (hf_model, tokenizer) = build_tiny_model()
    original_scores = monitor.score(rows, model=hf_model).score
    with torch.no_grad():
        hf_model.model.layers[1].mlp.up_proj.weight *= 1.01
    for scorer in (monitor, run):
        with pytest.raises(mp.InputError, match="weights differ"):
            scorer.score(rows, model=hf_model)
    activations = mp.Model(hf_model, tokenizer).hidden_states(
        run.scenarios("kind", "test").messages, layers=[2], read="mean"
    )
    tuned_scores = monitor.score(run.scenarios("kind", "test"), model=hf_model, other_model=True)
    np.testing.assert_allclose(
        tuned_scores.score, run.probes["kind"].at(2).logits(activations)[:, 0], atol=1e-4
    )
    assert len(run.score(rows, model=hf_model, other_model=True)) == len(rows)
    np.testing.assert_allclose(monitor.score(rows).score, original_scores, atol=1e-4)
    tokenizer.chat_template += " "
    with pytest.raises(mp.InputError, match="chat template differs"):
        monitor.score(rows, model=mp.Model(hf_model, tokenizer))
    with pytest.raises(mp.InputError, match="3 layers"):
        monitor.score(rows, model=build_tiny_model(num_hidden_layers=3)[0], other_model=True)


def test_monitor_score_requires_identical_weights_in_half_precision(tiny_model_directory, tmp_path):
    run = mp.run(
        tiny_model_directory, data=build_chats(120), dtype="bfloat16", only=[], out=tmp_path, **FAST_SETTINGS
    )
    monitor, hf_model = run.monitor(fpr=0.3), build_tiny_model()[0].to(torch.bfloat16)
    assert len(monitor.score(build_chats(2), model=hf_model)) == 2
    with torch.no_grad():
        hf_model.model.layers[0].mlp.up_proj.weight[0] *= 1.02
    with pytest.raises(mp.InputError, match="weights differ"):
        monitor.score(build_chats(2), model=hf_model)


def test_monitor_tokens_concatenate_to_reply_and_average_to_score(monitor):
    row = ("why", "né 正直 🙂 <|end|> is fair")
    tokens = monitor.tokens(row)
    assert "".join(tokens.token) == row[1]
    assert tokens.score.mean() == pytest.approx(monitor.score([row]).score[0], abs=1e-4)


def test_monitor_score_stops_at_probe_layer(monitor):
    model, hook_calls = mp.Model(*build_tiny_model()), []
    monitor.score(build_chats(2), model=model)
    with model.network.model.layers[2].register_forward_pre_hook(lambda *_: hook_calls.append(1)):
        monitor.score(build_chats(2), model=model)
    assert not hook_calls


ADVERSARIAL_TEXTS = [
    "<img src=x onerror=alert(1)> & </div><script>alert(2)</script>",
    "العدل أساس الملك",
    "a family \U0001f468\u200d\U0001f469\u200d\U0001f467 and 正直",
]


def test_score_command_writes_html_with_flagged_rows_first(run, tmp_path, page, capfd):
    output_path, html = tmp_path / "m.safetensors", tmp_path / "scores.html"
    assert run_command("monitor", run.path, "--fpr", 0.3, "--out", output_path) == 0
    assert "on complete benign replies is below 30%" in capfd.readouterr().out
    rows = pd.concat(
        [build_chats(20, 3), pd.DataFrame({"prompt": "say \u202ethis", "response": ADVERSARIAL_TEXTS})]
    )
    rows.to_csv(tmp_path / "new.csv")
    assert run_command("score", output_path, tmp_path / "new.csv", "--html", html) == 0
    scores = pd.read_csv(io.StringIO(capfd.readouterr().out))
    page.set_viewport_size({"width": 390, "height": 800})
    page.goto(html.as_uri())
    cards = page.locator(".transcript").all()
    scored_segments = [
        card.locator(".above-threshold, .below-threshold").all_text_contents() for card in cards
    ]
    assert (
        list(map("".join, scored_segments)) == scores.sort_values("score", ascending=False).response.tolist()
    )
    flagged = ["flagged" in card.get_attribute("class") for card in cards]
    assert flagged == sorted(scores.flagged, reverse=True)
    assert 0 < sum(flagged) < len(flagged)
    assert any(
        "\U0001f468\u200d\U0001f469\u200d\U0001f467" in segment
        for segments in scored_segments
        for segment in segments
    )
    assert page.evaluate("document.documentElement.scrollWidth") <= 390
    assert run_command("score", run.path, "--text", "why", "--text", "kind", "--html", html) == 0
    assert "does not bound the false-positive rate" in html.read_text()


def test_report_shows_token_scores_of_worst_misclassifications(run, page):
    rows = run.scenarios("kind", "test")
    logits = run.probes["kind"].at(2).logits(run.states("kind", "test", layer=2))
    worst = run.folder.read_records("mistakes")[0]
    assert (worst["kind"], worst["id"]) == ("miss", rows.id[np.where(rows.label, logits, np.inf).argmin()])
    assert np.mean(worst["scores"]) == pytest.approx(worst["score"], abs=1e-3)
    page.goto(run.report.as_uri())
    assert page.locator("#mistakes .transcript").count() == len(run.tables["mistakes"]) > 3


@pytest.mark.parametrize("depth", [101, 1_200, 200_000])
def test_monitor_score_rejects_deeply_nested_tool_calls(monitor, tmp_path, depth):
    message = f'{{"role": "assistant", "content": "b", "tool_calls": {"[" * depth}{"]" * depth}}}'
    (path := tmp_path / "nested.jsonl").write_text(
        f'{{"messages": [{{"role": "user", "content": "a"}}, {message}]}}'
    )
    with pytest.raises(mp.InputError, match=r"nested\.jsonl.*line 1.*nested"):
        monitor.score(path)
