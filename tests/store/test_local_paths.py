"""Shared files contain no absolute path, but resolve the model and the cache on the original machine."""

import base64
import io
import json
import re
import shutil
import zipfile
from pathlib import Path

import numpy as np
import pytest

import moralprobe as mp
from moralprobe.cli.score_command import stream_source_scores
from tests.concepts import FAST_SETTINGS, build_chats
from tests.report.pages import render_blank_figure

ROW = {"prompt": "Hello", "response": "kind"}


@pytest.fixture(autouse=True)
def _stub_figure_rendering(monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)


@pytest.fixture(scope="module")
def workspace(tiny_model_directory, tmp_path_factory):
    """A directory whose `output` contains a run and a monitor, created from the files in `private user`."""
    root = tmp_path_factory.mktemp("workspace")
    private_directory = root / "private user"
    shutil.copytree(tiny_model_directory, private_directory / "model")
    build_chats(120).to_csv(private_directory / "kind.csv", index=False)
    (private_directory / "words.txt").write_text("kind")

    @mp.analysis(
        settings={"words": mp.Setting(None, type=Path | None, names="file")},
        section=lambda run: (private_directory / "absent.txt").read_text().decode(),
    )
    def notes(study):
        return mp.Result(notes=[f"Read {study.settings.words}."])

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
        options = {
            "data": private_directory / "kind.csv",
            "cache": private_directory / "cache",
            "layers": [2],
            **FAST_SETTINGS,
        }
        options |= {"words": private_directory / "words.txt", "analyses": [notes], "only": "notes"}
        with pytest.warns(UserWarning, match="could not be drawn"):
            run = mp.run(private_directory / "model", out=root / "output/run", **options)
    run.monitor(fpr=0.5).save(root / "output/monitor.safetensors")
    return root


@pytest.fixture
def run_path(workspace, tmp_path):
    return shutil.copytree(workspace / "output/run", tmp_path / "run")


def find_files_containing(directory, text):
    """Return the names of the files in `directory` that contain `text`, including inside data URIs."""
    file_names = []
    for path in filter(Path.is_file, directory.rglob("*")):
        contents = [path.read_bytes()]
        for media_type, encoded in re.findall(rb"data:([\w/+-]+);base64,([\w+/=]+)", contents[0]):
            contents.append(base64.b64decode(encoded))
            if media_type == b"application/zip":
                with zipfile.ZipFile(io.BytesIO(contents[-1])) as archive:
                    contents += map(archive.read, archive.namelist())
        if any(text.encode() in content for content in contents):
            file_names.append(path.name)
    return file_names


def test_run_and_monitor_files_contain_no_absolute_path(workspace):
    assert find_files_containing(workspace / "output", "private user") == []
    assert find_files_containing(workspace / "output", workspace.name) == []
    assert "report.html" in find_files_containing(workspace / "output", "Read words.txt.")


def test_reports_and_plugin_errors_contain_no_absolute_path(workspace, run_path, tmp_path):
    private_directory = workspace / "private user"
    failing_analysis = mp.analysis(
        lambda study: (private_directory / "absent.txt").read_text(), name="broken"
    )
    with pytest.warns(UserWarning, match="broken failed"):
        run = mp.complete(
            run_path,
            analyses=[failing_analysis],
            only="broken,layers",
            paraphraser=str(private_directory / "model"),
        )
    mp.compare([run, workspace / "output/run"], out=tmp_path / "comparison")
    for source in (run_path, workspace / "output/monitor.safetensors"):
        html_path = tmp_path / f"{source.stem}.html"
        list(stream_source_scores(source, list(ROW.values()), task=None, layer=None, html=html_path))
    assert find_files_containing(tmp_path, "No such file or directory: &#39;absent.txt") == ["report.html"]
    assert find_files_containing(tmp_path, "private user") == []
    assert find_files_containing(tmp_path, workspace.name) == []


def test_local_paths_resolve_from_any_working_directory(workspace, run_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("MORALPROBE_CACHE")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "default"))
    run = mp.complete(run_path, only="layers")
    assert len(mp.open_run(run_path).states("kind", "test", layer=2)) == len(run.scenarios("kind", "test"))
    assert np.isfinite(mp.open_run(run_path).score([ROW])["p_kind"]).all()
    assert np.isfinite(mp.load_monitor(workspace / "output/monitor.safetensors").score([ROW])["score"]).all()
    assert not (tmp_path / "default").exists()


def test_import_paths_unresolved_path_raises_error_naming_option(workspace, run_path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another_user"))
    monkeypatch.setenv("MORALPROBE_CACHE", str(tmp_path / "cache"))
    monitor, run = mp.load_monitor(workspace / "output/monitor.safetensors"), mp.open_run(run_path)
    for call in (lambda: monitor.score([ROW]), lambda: run.score([ROW]), lambda: mp.complete(run_path)):
        with pytest.raises(mp.InputError, match="--model"):
            call()
    with pytest.raises(mp.InputError, match="cache="):
        run.states("kind", "test", layer=2)
    model = workspace / "private user/model"
    assert len(monitor.score([ROW], model=model)) == 1
    assert "layers" in mp.complete(run_path, model=model, only="layers").tables


def test_complete_uses_cache_variable_and_keeps_activations_readable(tiny_run, tmp_path, monkeypatch):
    run = tiny_run(data={"kind": build_chats(120)}, layers=[2], cache=tmp_path / "original")
    shards = set((tmp_path / "original").rglob("*"))
    monkeypatch.setenv("MORALPROBE_CACHE", str(tmp_path / "variable"))

    @mp.analysis
    def reader(study):
        return mp.Result(arrays={"states": study.states(study.trained[0].split("test"), 1)})

    mp.complete(run.path, analyses=[reader], only="reader")
    assert list((tmp_path / "variable").rglob("*.safetensors"))
    assert set((tmp_path / "original").rglob("*")) == shards
    assert len(mp.open_run(run.path).states("kind", "train", layer=2))


def test_redact_paths_changes_only_absolute_paths(tmp_path):
    from moralprobe.store.local_paths import redact_paths

    (tmp_path / "my files").mkdir()
    text = f"Compare '{tmp_path}/my files/absent/a.csv' with {tmp_path}/b.csv, file://{tmp_path}/c and/or d."
    assert redact_paths(text) == "Compare 'a.csv' with b.csv, file://c and/or d."
    assert redact_paths(f"No files in {Path.home()}.") == "No files in ~."
    unchanged = "/no_think https://example.org/tmp/x 1 / 2 data/tmp/x.csv org/model"
    assert redact_paths(unchanged) == unchanged


@pytest.mark.parametrize(
    ("working_directory", "expected"),
    [
        ("home/alice", "./models/tiny"),
        ("home/alice/work", "../models/tiny"),
        ("home", "./tiny"),
        ("srv", "./tiny"),
    ],
)
def test_export_paths_omits_username(tmp_path, monkeypatch, working_directory, expected):
    from moralprobe.store.local_paths import export_paths, import_paths

    monkeypatch.setenv("HOME", str(tmp_path / "home/alice"))
    (tmp_path / working_directory).mkdir(parents=True)
    monkeypatch.chdir(tmp_path / working_directory)
    document = {"location": str(tmp_path / "home/alice/models/tiny"), "name": "org/model"}
    exported = export_paths(document, [["location"], ["name"]])
    assert (exported["location"], exported["name"]) == (expected, "org/model")
    assert "alice" not in json.dumps(exported)
    assert import_paths(exported) == document
