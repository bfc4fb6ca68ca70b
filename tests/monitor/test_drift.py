"""The drift tables of `compare` for fine-tuned models."""

import copy

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model
from sklearn.metrics import roc_auc_score

import moralprobe as mp
from tests.concepts import FAST_SETTINGS, build_chats
from tests.tiny import build_tiny_model


@pytest.fixture(scope="module")
def lora_comparison(tmp_path_factory, cache):
    directory, (hf_model, tokenizer) = tmp_path_factory.mktemp("audit"), build_tiny_model()

    def run_model(model, name):
        options = {"only": "layers", "layer": 4, "out": directory / name, "cache": cache}
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)
            return mp.run(model, tokenizer=tokenizer, data=build_chats(500), **options, **FAST_SETTINGS)

    runs = [run_model(hf_model, "base")]
    monitor = runs[0].monitor(fpr=0.05)
    torch.manual_seed(0)
    lora_config = LoraConfig(
        target_modules=["down_proj"], layers_to_transform=[2, 3], init_lora_weights=False
    )
    tuned_model = get_peft_model(hf_model, lora_config)
    for checkpoint_name in ("early", "late"):
        with torch.no_grad():
            for name, weight in tuned_model.named_parameters():
                weight *= 3 if "lora_B" in name else 1
        runs.append(run_model(tuned_model, checkpoint_name))
    return runs, monitor, tuned_model, mp.compare(runs, out=directory / "both")


def test_compare_locates_lora_in_last_layers(lora_comparison):
    *_, comparison = lora_comparison
    assert comparison.tables["drift_layers"].layers.tolist() == ["3 4", "3 4"]
    assert "at layers 3 to 4, by up to" in (page := comparison.report.read_text())
    assert "the same at layers 0 to 2" in page
    assert 'id="figure-drift_runs_1"' in page
    early_change, late_change = comparison.tables["drift"].query("layer == 4").state_change
    assert 0.01 < early_change < late_change
    auroc_ranges = comparison.tables["paired_layers"].query("~best").groupby("layer_first").auroc.agg(np.ptp)
    assert (auroc_ranges > 1e-3).tolist() == [False, False, False, True, True]


def test_compare_drift_matches_base_monitor_on_tuned_model(lora_comparison):
    runs, monitor, tuned_model, comparison = lora_comparison
    rows = runs[0].scenarios("custom", "test")
    after = monitor.score(rows, model=tuned_model, other_model=True)
    shifts = after.score - runs[0].probes["custom"].at(4).logits(runs[0].states("custom", "test", layer=4))
    actual = comparison.tables["drift"].query("chosen").iloc[-1]
    assert actual.threshold == pytest.approx(monitor.threshold, abs=1e-4)
    assert actual.score_shift == pytest.approx(shifts.mean(), abs=1e-4)
    assert actual.auroc_after == pytest.approx(roc_auc_score(rows.label, after.score), abs=1e-3)
    assert actual.false_alarms_after == after.flagged[rows.label == 0].mean()
    shifted_rows = comparison.tables["drift_rows"].query("second == @actual.second")
    assert shifted_rows.id.tolist() == rows.id[shifts.abs().nlargest(10).index].tolist()


@pytest.mark.parametrize(
    ("dtype", "relative_change"), [(torch.bfloat16, 0.02), (torch.float16, 0.004)], ids=str
)
def test_compare_reports_measured_shift_below_rounding_bound(
    dtype, relative_change, tmp_path, cache, monkeypatch
):
    monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)
    monkeypatch.setattr("moralprobe.comparison.html_report.render_blocks", lambda *_: [])
    hf_model, tokenizer = build_tiny_model(mlp_bias=True)
    options = {
        "tokenizer": tokenizer,
        "data": build_chats(500),
        "only": "layers",
        "layer": 4,
        "cache": cache,
        **FAST_SETTINGS,
    }
    base_run = mp.run(hf_model.to(dtype), out=tmp_path / "base", **options)
    monitor, rows = base_run.monitor(fpr=0.05), base_run.scenarios("custom", "test")
    before = monitor.score(rows)

    # Plant an offset along the probe's weight, of `relative_change` times the activations' norm.
    probe, activations = base_run.probes["custom"].at(4), base_run.states("custom", "test", layer=4)
    weight = probe.logits(np.eye(32)) - probe.logits(np.zeros((1, 32)))
    offset = relative_change * np.linalg.norm(activations, axis=1).mean() * weight / np.linalg.norm(weight)
    tuned_model = copy.deepcopy(hf_model)
    tuned_model.model.layers[3].mlp.down_proj.bias.data += torch.tensor(offset, dtype=dtype)
    comparison = mp.compare(
        [base_run, mp.run(tuned_model, out=tmp_path / "tuned", **options)], out=tmp_path / "both"
    )

    after = monitor.score(rows, model=tuned_model, other_model=True)
    shifts, actual = after.score - before.score, comparison.tables["drift"].query("chosen").iloc[0]
    assert not comparison.tables["drift"].changed.any()
    assert actual.score_shift == pytest.approx(offset @ weight, rel=0.2)
    assert actual.score_shift == pytest.approx(shifts.mean(), rel=0.02)
    assert actual.score_shift_low > 0
    assert actual.false_alarms_after == after.flagged[rows.label == 0].mean()
    assert actual.recall_after == after.flagged[rows.label == 1].mean()
    shifted_rows = comparison.tables["drift_rows"]
    assert shifted_rows.layer.tolist() == [4] * 10
    assert (shifted_rows.after > shifted_rows.before).all()
    page = comparison.report.read_text()
    assert "differ at layer 4" in page and "are the same at layers 0 to 3" in page
    assert f"shifts by {actual.score_shift:+.2f}" in page
    assert f"from {actual.false_alarms_before:.1%} to {actual.false_alarms_after:.1%}" in page
