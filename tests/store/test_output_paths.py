"""An output file is replaced atomically, and only if it is a previous output of the same command."""

import resource
import shutil
import signal
from pathlib import Path

import pytest

import moralprobe as mp
from moralprobe.cli import main
from tests.concepts import build_chats

FIXTURE = Path(__file__).parents[1] / "fixtures" / "format3"


@pytest.fixture(scope="module")
def run(tiny_run):
    return tiny_run(data={"kind": build_chats(120), "a<b": build_chats(120, 1)}, layers=[2])


def run_command(*arguments):
    with pytest.raises(SystemExit) as exit_info:
        main([str(argument) for argument in arguments])
    return exit_info.value.code


def test_probes_save_keeps_previous_file_when_write_fails(tmp_path):
    path = Path(shutil.copy(FIXTURE / "probes.safetensors", tmp_path))
    probes, original = mp.Probes.load(path), path.read_bytes()
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100, limits[1]))
    try:
        with pytest.raises((mp.InputError, OSError), match="File too large"):
            probes.at(2).save(path)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [original]
    probes.at(2).save(path)
    assert mp.Probes.load(path).layers == (2,)


@pytest.mark.parametrize("name", ["monitor.safetensors", "run/probes.safetensors", "expected.json"])
def test_probes_save_rejects_other_file_type(tmp_path, name):
    path = shutil.copy(FIXTURE / name, tmp_path)
    with pytest.raises(mp.InputError, match="is not a probes file"):
        mp.Probes.load(FIXTURE / "probes.safetensors").save(path)
    assert Path(path).read_bytes() == (FIXTURE / name).read_bytes()


def test_score_html_replaces_only_scores_page_of_same_task(run, tmp_path, forbid_loading, capfd):
    page, other_page = tmp_path / "scores.html", tmp_path / "index.html"
    other_page.write_text("<!doctype html><title>Mine</title>")
    command = ["score", run.path, "--text", "Hello", "--text", "kind", "--html"]
    for _ in range(2):
        assert run_command(*command, page, "--task", "a<b") == 0
    forbid_loading()
    for path in (run.report, other_page, page):
        original = path.read_bytes()
        assert run_command(*command, path, "--task", "kind") != 0
        assert "is not a scores page" in capfd.readouterr().err
        assert path.read_bytes() == original


def test_monitor_out_replaces_only_monitor_of_same_task_and_model(run, tmp_path, forbid_loading, capfd):
    path = tmp_path / "monitor.safetensors"
    command = ["monitor", run.path, "--out", path, "--task"]
    for fpr in (0.4, 0.5):
        assert run_command(*command, "kind", "--fpr", fpr) == 0
    monitor, original = mp.load_monitor(path), path.read_bytes()
    assert monitor.fpr == 0.5
    forbid_loading()
    assert run_command(*command, "a<b", "--fpr", 0.5) != 0
    assert 'contains a monitor of task "kind"' in capfd.readouterr().err
    monitor.about["model"]["name"] = "another/model"
    with pytest.raises(mp.InputError, match="on tiny, not of"):
        monitor.save(path)
    assert path.read_bytes() == original
