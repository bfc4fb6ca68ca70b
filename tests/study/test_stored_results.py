"""Integrity checks, invalidation and atomic replacement of stored results."""

import errno
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pandas as pd
import pytest

import moralprobe as mp
from moralprobe.cli.terminal import format_plan
from moralprobe.store.cache import Cache
from tests.conftest import SMALL_RUN_OPTIONS
from tests.study.assertions import assert_same_results
from tests.study.test_invalidation import StageRecorder
from tests.tiny import save_tiny_model

FORMAT_1 = Path(__file__).parents[1] / "fixtures" / "format1" / "run"


@pytest.fixture(scope="module")
def completed_run_directory(tiny_run):
    return tiny_run("conflict").path


@pytest.fixture
def run_copy(completed_run_directory, tmp_path):
    return shutil.copytree(completed_run_directory, tmp_path / "run")


def flip_bit(path, offset=-20):
    content = bytearray(path.read_bytes())
    content[offset] ^= 1
    path.write_bytes(content)


@pytest.mark.parametrize("name", ["probes.safetensors", "arrays/familiarity.safetensors", "scenarios.jsonl"])
def test_score_rejects_flipped_bit_and_run_repairs_it(run_copy, completed_run_directory, tiny_run, name):
    flip_bit(run_copy / name)
    with pytest.raises(mp.InputError, match=f"{Path(name).name} is missing or was changed.*repeat"):
        mp.open_run(run_copy).score(["I lied."], task="justice")
    assert_same_results(completed_run_directory, tiny_run("conflict", out=run_copy).path)


@pytest.mark.parametrize(
    "corrupt_file", [Path.unlink, lambda path: path.write_bytes(path.read_bytes()[:900])]
)
@pytest.mark.parametrize("is_format_1", [False, True], ids=["new", "format 1"])
def test_redraw_rejects_truncated_or_missing_table(run_copy, tmp_path, corrupt_file, is_format_1):
    directory = shutil.copytree(FORMAT_1, tmp_path / "old") if is_format_1 else run_copy
    corrupt_file(directory / "tables" / "conflict.csv")
    with pytest.raises(mp.InputError, match=r"conflict\.csv is missing or was changed"):
        mp.open_run(directory).redraw()


@pytest.mark.parametrize(
    "corrupt_text",
    [lambda text: text[:300], lambda text: "[]", lambda text: text.replace('"conflict": 4', '"conflict": 0')],
)
def test_open_run_and_run_reject_corrupt_manifest_and_suggest_fix(run_copy, tiny_run, corrupt_text):
    (run_copy / "run.json").write_text(corrupt_text((run_copy / "run.json").read_text()))
    for operation in (mp.open_run, lambda out: tiny_run("conflict", out=out)):
        with pytest.raises(mp.InputError, match=r"run\.json is corrupt\. Restore"):
            operation(run_copy)


def test_plan_lists_stages_to_be_replaced(run_copy, tiny_model_directory):
    options = {**SMALL_RUN_OPTIONS, "only": ["conflict"], "out": run_copy}
    assert "Replaces" not in format_plan(mp.plan(tiny_model_directory, **options))
    assert mp.plan(tiny_model_directory, refits=3, **options).replaced == ["conflict"]
    assert "Replaces probes, familiarity, conflict" in format_plan(
        mp.plan(tiny_model_directory, seed=1, **options)
    )


def test_run_directory_opens_as_old_or_new_run_at_every_write(
    run_copy, completed_run_directory, tiny_run, monkeypatch
):
    new_run_directory = tiny_run("conflict", seed=1).path
    (run_copy / "figures" / "mine.png").write_bytes(b"mine")
    seeds, original_replace = [], Path.replace

    def check_run_and_replace(source, target):
        seeds.append(mp.open_run(run_copy).settings["seed"])
        assert_same_results([completed_run_directory, new_run_directory][seeds[-1]], run_copy)
        return original_replace(source, target)

    monkeypatch.setattr(Path, "replace", check_run_and_replace)
    tiny_run("conflict", seed=1, out=run_copy)
    assert seeds == sorted(seeds)
    assert set(seeds) == {0, 1}
    assert (run_copy / "report.html").read_bytes() != (completed_run_directory / "report.html").read_bytes()
    assert (run_copy / "figures" / "mine.png").read_bytes() == b"mine"
    assert [path.name for path in run_copy.glob(".*")] == [".lock"]


def test_run_replacement_keeps_old_run_on_interrupt_and_resumes(run_copy, completed_run_directory, tiny_run):
    class InterruptingProgress(StageRecorder):
        def stage(self, name, outcome):
            if name == "familiarity":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tiny_run("conflict", seed=1, out=run_copy, progress=InterruptingProgress())
    assert_same_results(completed_run_directory, run_copy)
    assert (run_copy / "report.html").read_bytes() == (completed_run_directory / "report.html").read_bytes()
    recorder = StageRecorder()
    assert tiny_run("conflict", seed=1, out=run_copy, progress=recorder).settings["seed"] == 1
    assert recorder.stages == ["conflict"]


def test_run_rejects_different_data_with_same_file_name(tiny_run, tmp_path):
    rows = pd.read_csv(Path(mp.__file__).parent / "paper" / "starter" / "justice.csv")
    rows = rows[["scenario", "label", "group"]]
    rows[:150].to_csv(tmp_path / "mine.csv", index=False)
    options = {"data": tmp_path / "mine.csv", "out": tmp_path / "run"}
    tiny_run(**options)
    assert tiny_run(seed=3, **options).settings["seed"] == 3
    rows[150:].to_csv(tmp_path / "mine.csv", index=False)
    with pytest.raises(mp.InputError, match="other data"):
        tiny_run(seed=3, **options)


@pytest.fixture
def fingerprints_after_edit(tmp_path):
    """A function that appends text to a file in a copy of the package and returns three code fingerprints.

    They cover the model package, the `erasure` stage and the `novelty` stage, in that order.
    """
    package = shutil.copytree(Path(mp.__file__).parent, tmp_path / "moralprobe")
    code = (
        "from moralprobe.store.code_fingerprint import compute_code_fingerprint;"
        "print(compute_code_fingerprint('moralprobe.model.spec', within='moralprobe.model'),"
        "*(compute_code_fingerprint(f'moralprobe.analyses.{name}.stage')"
        " for name in ('erasure', 'novelty')))"
    )

    def append_and_fingerprint(file, addition):
        (package / file).write_text((package / file).read_text() + addition)
        process = subprocess.run([sys.executable, "-c", code], cwd=tmp_path, capture_output=True, check=True)
        return process.stdout.split()

    return append_and_fingerprint


def test_code_fingerprint_changes_with_imported_code_but_not_comments(fingerprints_after_edit):
    model, erasure, novelty = fingerprints_after_edit("model/prefix_tree.py", "")
    assert fingerprints_after_edit("model/prefix_tree.py", '# A comment.\n"""A docstring."""\n') == [
        model,
        erasure,
        novelty,
    ]
    edited = fingerprints_after_edit("analyses/erasure/method.py", "FIXED = 1\n")
    assert (edited[0], edited[1] == erasure, edited[2]) == (model, False, novelty)
    assert not {model, novelty} & set(fingerprints_after_edit("model/prefix_tree.py", "FIXED = 1\n"))


@pytest.mark.parametrize("name", ["compute_code_fingerprint", "get_library_versions"])
def test_inference_cache_is_invalidated_by_code_or_library_change(
    tiny_run, monkeypatch, computed_sequences, name
):
    from moralprobe.study import inference_cache

    previous_run = tiny_run()
    computed_sequences.clear()
    monkeypatch.setattr(inference_cache, name, lambda *_, **__: "fixed")
    monkeypatch.setattr(
        inference_cache,
        "_compute_inference_fingerprint",
        inference_cache._compute_inference_fingerprint.__wrapped__,
    )
    tiny_run()
    assert len(computed_sequences) == previous_run.tables["audit"]["rows"].sum()
    assert len(previous_run.states("justice", "test", layer=1))


def test_library_or_paraphraser_change_invalidates_stages(
    tiny_run, tiny_model_directory, tmp_path, monkeypatch
):
    from moralprobe.study import invalidation

    paraphraser_directory = save_tiny_model(tmp_path / "paraphraser", num_layers=1)
    options = {"out": tmp_path / "run", "paraphraser": str(paraphraser_directory), "entailment_model": "none"}
    options |= {"paraphrase_rows": 1, "wording_rows": 1}
    tiny_run("paraphrase", **options)
    save_tiny_model(paraphraser_directory, num_layers=2)
    assert mp.plan(tiny_model_directory, **SMALL_RUN_OPTIONS, only="paraphrase", **options).stages == [
        "paraphrase"
    ]
    monkeypatch.setattr(invalidation, "get_library_versions", lambda *_: {"scipy": "99"})
    assert mp.plan(tiny_model_directory, **SMALL_RUN_OPTIONS, only="paraphrase", **options).reused == []


def test_cache_lists_and_removes_entry_with_corrupt_metadata(tiny_run, tmp_path):
    tiny_run(cache=tmp_path)
    (metadata_path,) = tmp_path.rglob("about.json")
    metadata_path.write_text(metadata_path.read_text()[:9])
    (entry,) = Cache(tmp_path).list_entries()
    assert (entry.id, entry.size_bytes > 0) == (metadata_path.parent.name, True)
    tiny_run(cache=tmp_path, train=90)
    assert json.loads(metadata_path.read_text())["dtype"] == "float32"
    metadata_path.write_text("")
    Cache(tmp_path).remove_entries([entry.id])
    assert Cache(tmp_path).list_entries() == []


def test_read_only_cache_serves_hits_and_raises_on_write(tiny_run, tmp_path, monkeypatch):
    cache = tmp_path / "cache"
    first = tiny_run(cache=cache)

    def block_writes(name, is_write):
        original = getattr(Path, name)

        def raise_on_write(path, *arguments, **options):
            if path.is_relative_to(cache) and is_write(*arguments, *options.values()):
                raise OSError(errno.EROFS, os.strerror(errno.EROFS))
            return original(path, *arguments, **options)

        monkeypatch.setattr(Path, name, raise_on_write)

    block_writes("unlink", lambda *_: True)
    block_writes("open", lambda mode="r", *_: "w" in mode)
    assert_same_results(first.path, tiny_run(cache=cache).path)
    with pytest.raises(mp.InputError, match=r"Read-only.*another"):
        tiny_run(cache=cache, train=90)
    shard = max(cache.rglob("*.safetensors"), key=lambda path: path.stat().st_size)
    os.truncate(shard, 100)
    with pytest.raises(mp.InputError, match=r"corrupt.*another --cache"):
        tiny_run(cache=cache)


def test_plan_and_summary_count_truncated_rows(tiny_run, tiny_model_directory, capsys):
    from moralprobe.cli.summary import print_run_summary

    run = tiny_run(max_tokens=72)
    audit = run.tables["audit"].query("task == 'utilitarianism'")
    expected_text = f"{audit['truncated'].sum()} of {audit['rows'].sum()} in utilitarianism"
    print_run_summary(run)
    plan_text = format_plan(mp.plan(tiny_model_directory, **SMALL_RUN_OPTIONS, only=[], max_tokens=72))
    assert all(expected_text in text for text in (plan_text, capsys.readouterr().out, run.report.read_text()))
    assert "Rows truncated" not in format_plan(mp.plan(tiny_model_directory, **SMALL_RUN_OPTIONS, only=[]))


def test_run_in_half_precision_reports_noise_and_dtypes(tiny_run):
    run = tiny_run(dtype="bfloat16")
    noise = run.tables["precision"]["noise"]
    assert len(noise) == 5
    assert noise.between(1e-4, 0.1).all()
    assert run.folder.manifest.model.precision["residual"] == "float32"
    assert f"up to {noise.max():.1%} of the variation" in run.report.read_text()
    assert "precision" not in tiny_run().tables


def test_run_records_and_reports_dtype_changed_by_loader(tiny_run, tmp_path, monkeypatch):
    from moralprobe.model.loading import weights as loading

    original_load = loading.load_hf_model
    monkeypatch.setattr(loading, "load_hf_model", lambda spec: original_load(spec).float())
    with pytest.warns(UserWarning, match="runs in float32"):
        run = tiny_run(dtype="float16", cache=tmp_path)
    assert run.folder.manifest.model.precision["products"] == "float32"
    assert "It runs in float32" in run.report.read_text()


def test_baselines_skip_oversized_random_model_after_main_stages(tiny_run, tmp_path, monkeypatch):
    from moralprobe.model.loading import weights as loading

    recorder, stages_before_check = StageRecorder(), []

    def report_insufficient_memory(spec):
        stages_before_check.extend(recorder.stages)
        return "It needs 145 GB."

    monkeypatch.setattr(loading, "describe_random_init_memory_error", report_insufficient_memory)
    run = tiny_run("layers", "baselines", cache=tmp_path, progress=recorder)
    assert "layers" in stages_before_check
    assert "It needs 145 GB." in " ".join(run.folder.stages["baselines"]["notes"])
    assert set(run.tables["baselines"]["method"]) >= {"probe", "tfidf"}
    assert "untrained" not in set(run.tables["baselines"]["method"])
    assert "untrained copy" in set(run.tables["evidence"]["part"])
