import json
from pathlib import Path

import pytest

import moralprobe as mp
from moralprobe.store.manifest import read_manifest, write_manifest
from moralprobe.study.stage_outputs import read_selected_layers
from tests.concepts import build_chats
from tests.report.pages import render_blank_figure

FIXTURES = Path(__file__).parents[1] / "fixtures"


def is_subset(stored, loaded):
    if isinstance(stored, dict):
        return all(key in loaded and is_subset(value, loaded[key]) for key, value in stored.items())
    return stored == loaded


@pytest.mark.parametrize("version", [1, 2, 3])
def test_read_manifest_keeps_every_stored_value(version):
    directory = FIXTURES / f"format{version}" / "run"
    stored = json.loads((directory / "run.json").read_text())
    stored.pop("checksum", None)
    assert is_subset(stored, read_manifest(directory).model_dump())


def test_read_manifest_rejects_value_of_wrong_type(tmp_path):
    stored = json.loads((FIXTURES / "format3/run/run.json").read_text())
    stored["model"]["blocks"] = "four"
    (tmp_path / "run.json").write_text(json.dumps(stored))
    with pytest.raises(mp.InputError, match=r"run\.json is corrupt"):
        read_manifest(tmp_path)


def test_complete_keeps_unknown_manifest_keys(tiny_run, monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
    run = tiny_run(data={"kind": build_chats(120)}, layers=[2])
    manifest = run.folder.manifest
    manifest.owner = manifest.model.owner = manifest.tasks["kind"].owner = "lab"
    manifest.stages["probes"]["owner"] = "lab"
    write_manifest(run.path, manifest)
    stored = json.loads((mp.complete(run.path, only="layers").path / "run.json").read_text())
    records = stored, stored["model"], stored["tasks"]["kind"], stored["stages"]["probes"]
    assert [record["owner"] for record in records] == ["lab"] * 4
    assert "layers" in stored["stages"]


@pytest.mark.parametrize("version", [1, 2, 3])
def test_read_selected_layers_reads_released_formats(version):
    run = mp.open_run(FIXTURES / f"format{version}" / "run")
    expected = dict(run.tables["layers_best"][["task", "layer"]].to_numpy())
    assert expected
    assert read_selected_layers(run.folder) == expected
