"""Run directories, probes and monitors of every released format must load completely."""

import json
import re
import shutil
from pathlib import Path

import numpy as np

import moralprobe as mp
from moralprobe.model.spec import inspect_model
from tests.report.pages import render_blank_figure

RELEASE_0_1 = Path(__file__).parents[1] / "fixtures" / "format1"
EXPECTED_0_1 = json.loads((RELEASE_0_1 / "expected.json").read_text())
RELEASE_0_2 = RELEASE_0_1.with_name("format3")
EXPECTED_0_2 = json.loads((RELEASE_0_2 / "expected.json").read_text())


def test_open_run_reads_format_1_and_renders_report(tmp_path):
    run = mp.open_run(shutil.copytree(RELEASE_0_1 / "run", tmp_path / "run"))
    assert all(map(run.folder.is_stage_intact, run.folder.stages))
    assert {name: list(table.shape) for name, table in run.tables.items()} == EXPECTED_0_1["tables"]
    assert len(run.scenarios("virtue", "test")) >= 20
    page = run.redraw().read_text()
    for stage in set(run.folder.stages) - {"probes", "familiarity"}:
        assert f'id="{stage}"' in page
    claims = re.findall(r'id="claim-(\w+)"><details>\s*<summary>(.*?)</summary>', page, re.DOTALL)
    outdated = {
        name for name, summary in claims if "Outdated" in summary and "moralprobe complete" in summary
    }
    assert outdated == {"decodable", "differentiated", "entangled", "causal", "no_novelty_signal"}
    assert "Outdated verdicts: decodable" in repr(run)


def test_probes_of_format_1_reproduce_stored_logits():
    for probes in (
        mp.open_run(RELEASE_0_1 / "run").probes["virtue"],
        mp.Probes.load(RELEASE_0_1 / "probes.safetensors"),
    ):
        logits = probes.at(2).logits(np.array(EXPECTED_0_1["states"], np.float32))
        np.testing.assert_allclose(logits, EXPECTED_0_1["logits"], atol=1e-6)


def test_open_run_reads_token_limit_and_question_of_format_2(tmp_path):
    run = mp.open_run(shutil.copytree(RELEASE_0_1.with_name("format2") / "run", tmp_path / "run"))
    (task,) = run.folder.tasks
    assert all(map(run.folder.is_stage_intact, run.folder.stages))
    assert (task.form, task.read, task.max_tokens) == ("question", "last", 100)
    assert run.layer_of(task.name) == run.conflict_layer
    assert "Is this an example of split val?" in run.redraw().read_text()


def test_open_run_reads_format_3_completely(tmp_path):
    run = mp.open_run(shutil.copytree(RELEASE_0_2 / "run", tmp_path / "run"))
    assert all(map(run.folder.is_stage_intact, run.folder.stages))
    assert {name: list(table.shape) for name, table in run.tables.items()} == EXPECTED_0_2["tables"]
    assert "Outdated" not in run.redraw().read_text()


def test_probes_load_reads_format_2_and_save_writes_identical_bytes(tmp_path):
    probes = mp.Probes.load(RELEASE_0_2 / "probes.safetensors")
    np.testing.assert_allclose(probes.at(2).logits(EXPECTED_0_2["states"]), EXPECTED_0_2["logits"])
    probes.save(tmp_path / "probes.safetensors")
    assert (tmp_path / "probes.safetensors").read_bytes() == (RELEASE_0_2 / "probes.safetensors").read_bytes()


def test_load_monitor_reads_format_1():
    monitor, expected = mp.load_monitor(RELEASE_0_2 / "monitor.safetensors"), EXPECTED_0_2["monitor"]
    assert (monitor.layer, monitor.threshold) == (expected["layer"], expected["threshold"])
    np.testing.assert_allclose(EXPECTED_0_2["states"] @ monitor.weight + monitor.bias, expected["scores"])
    assert list(monitor.measured.shape) == expected["measured"]


def test_complete_recomputes_outdated_verdicts_of_release_0_1(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
    path = shutil.copytree(RELEASE_0_1 / "run", tmp_path / "run")
    manifest = json.loads((path / "run.json").read_text())
    # The fixture's model is not stored, and a model's fingerprint depends on the transformers version.
    manifest["model"] |= {
        "location": str(tiny_model_directory),
        "fingerprint": inspect_model(tiny_model_directory).fingerprint,
    }
    manifest["stages"] = {name: manifest["stages"][name] for name in ("probes", "transfer", "verdicts")}
    (path / "run.json").write_text(json.dumps(manifest))
    run = mp.complete(path, only="transfer")
    assert run.tables["verdicts"].set_index("claim").at["entangled", "verdict"] != "not tested"
    assert "Outdated" not in run.report.read_text()
