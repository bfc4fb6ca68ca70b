"""Plugin analyses: declaration, discovery, invalidation and failure isolation."""

import importlib
import subprocess
import sys
from pathlib import Path

import grimp
import pandas as pd
import pytest

import moralprobe as mp
from moralprobe.report import style
from tests.study.test_invalidation import StageRecorder

PLUGIN_SOURCE = '''
import pandas as pd
import moralprobe as mp
from {name}_parts import get_factor

@mp.analysis(settings={{"scale": 2}})
def {name}(study):
    """Is it <b>there</b>?"""
    return mp.Result(tables={{"{name}": pd.DataFrame({{"value": [get_factor() * study.settings.scale]}})}})
'''


def build_counts_analysis(threshold=0):
    @mp.analysis(reads=lambda study: [mp.Read(study.trained[0].split("test"), [1], mp.View(swapped=True))])
    def counts(study):
        """How many coordinates are large?"""
        hidden_states = study.states(study.trained[0].split("test"), 1, mp.View(swapped=True))
        table = pd.DataFrame({"side": ["over"], "count": [(hidden_states > threshold).sum()]})
        return mp.Result(tables={"counts": table.set_index("side")}, notes=["Counted."])

    return counts


def test_analysis_is_planned_cached_stored_and_reported(tiny_run, tmp_path, forbid_loading):
    options = {"out": tmp_path / "run", "cache": tmp_path / "cache"}
    run = tiny_run("counts", analyses=[build_counts_analysis()], **options)
    assert list(run.tables["counts"]) == ["side", "count"]
    assert all(text in run.report.read_text() for text in ("How many coordinates are large?", "Counted."))
    forbid_loading()
    recorder, initial_count = StageRecorder(), run.tables["counts"]["count"][0]
    tiny_run("counts", analyses=[build_counts_analysis()], progress=recorder, **options)
    assert recorder.stages == []
    changed_run = tiny_run("counts", analyses=[build_counts_analysis(0.3)], progress=recorder, **options)
    assert recorder.stages == ["counts"]
    assert 0 < changed_run.tables["counts"]["count"][0] < initial_count


def test_analysis_results_persist_when_plugin_is_not_loaded(tiny_run, tmp_path):
    def build_blocks(run):
        yield mp.Plot("mine", "A figure of mine", "", lambda: style.create_figure()[0])

    plotting_analysis = mp.analysis(build_counts_analysis().compute, section=build_blocks)
    tiny_run("counts", analyses=[plotting_analysis], out=tmp_path)
    assert "A figure of mine" in mp.open_run(tmp_path).redraw().read_text()
    later_run = tiny_run("conflict", out=tmp_path)
    assert "counts" in later_run.tables
    assert "A figure of mine" in later_run.report.read_text()
    with pytest.raises(mp.InputError, match=r"counts\] that this run would invalidate"):
        tiny_run("conflict", out=tmp_path, seed=1)


def test_entry_point_analysis_is_discovered_and_invalidated_by_its_imports(tiny_run, tmp_path, monkeypatch):
    (tmp_path / "plugged.py").write_text(PLUGIN_SOURCE.format(name="plugged"))
    (tmp_path / "plugged-1.dist-info").mkdir()
    (tmp_path / "plugged-1.dist-info/METADATA").write_text("Name: plugged\nVersion: 1\n")
    (tmp_path / "plugged-1.dist-info/entry_points.txt").write_text(
        "[moralprobe.analyses]\nplugged = plugged:plugged\nbroken = absent_module:x\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    for factor in (5, 70):
        (tmp_path / "plugged_parts.py").write_text(f"def get_factor():\n    return {factor}\n")
        for name in ("plugged", "plugged_parts"):
            monkeypatch.delitem(sys.modules, name, raising=False)
        importlib.invalidate_caches()
        with pytest.warns(UserWarning, match="Skipping the installed analysis broken"):
            run = tiny_run("plugged", scale=3, out=tmp_path / "run")
        assert run.tables["plugged"]["value"].tolist() == [3 * factor]
    assert "Is it &lt;b&gt;there" in run.report.read_text()


@pytest.mark.parametrize(
    ("build_result", "cause"),
    [
        (lambda: 1 / 0, "ZeroDivisionError"),
        (lambda: None, "Return a moralprobe.Result"),
        (lambda: mp.Result(tables={"audit": pd.DataFrame({"x": [1]})}), "is already used"),
        (lambda: mp.Result(tables={"../x": pd.DataFrame({"x": [1]})}), "is not a valid name"),
        (lambda: mp.Result(evidence=[mp.Evidence("decodable", "virtue")]), "unknown claim id"),
        (lambda: mp.Result(records={"x": [{"y": object()}]}), "not JSON"),
    ],
)
def test_analysis_failure_preserves_other_results(tiny_run, tmp_path, build_result, cause):
    failing_analysis = mp.analysis(lambda study: build_result(), name="broken")
    dependent_analysis = mp.analysis(lambda study: mp.Result(), name="after", needs=["broken"])
    options = {"analyses": [dependent_analysis, failing_analysis, build_counts_analysis()], "out": tmp_path}
    with pytest.warns(UserWarning, match="broken failed"):
        run = tiny_run("after", "counts", **options)
    assert cause in run.folder.stages["broken"]["skipped"] == run.folder.stages["after"]["skipped"]
    assert {"counts", "verdicts"} <= set(run.tables)
    assert "rows" in run.tables["audit"]
    assert "broken failed" in run.report.read_text()


def test_analysis_failure_in_reads_or_section_preserves_other_results(tiny_run):
    failing_reads_analysis = mp.analysis(lambda study: mp.Result(), name="unread", reads=lambda study: 1 / 0)
    failing_section_analysis = mp.analysis(build_counts_analysis().compute, section=lambda run: 1 / 0)
    with pytest.warns(UserWarning, match="unread failed|could not be drawn"):
        run = tiny_run("unread", "counts", analyses=[failing_reads_analysis, failing_section_analysis])
    assert run.folder.stages["unread"]["failed"]
    assert "could not be drawn" in run.report.read_text()
    assert len(run.tables["counts"]) == 1


@pytest.mark.parametrize(
    ("declaration", "cause"),
    [
        ({"name": "layers"}, 'analysis name "layers" is already used'),
        ({"name": "Bad name"}, "is not a valid name"),
        ({"settings": {"seed": 1}}, 'setting name "seed" is already used'),
        ({"claims": [mp.Claim("causal", "", "", "", 0)]}, 'claim name "causal" is already used'),
        ({"needs": ["absent"]}, "cannot run before it"),
        ({"needs": ["counts"]}, "cannot run before it"),
    ],
)
def test_analysis_rejects_invalid_declaration(tiny_run, declaration, cause):
    with pytest.raises(mp.InputError, match=cause):
        tiny_run(analyses=[mp.analysis(build_counts_analysis().compute, **declaration)])


def test_verdicts_include_and_correct_for_only_applicable_claims(tiny_run):
    from moralprobe.stats import Estimate

    claim = mp.Claim("mine", "It is so.", "it is so", "the effect", 0.01)
    evidence = [mp.Evidence("mine", estimate=Estimate(0.3, 0.1, 0.5, 0.1))]
    plugin = mp.analysis(lambda study: mp.Result(evidence=evidence), name="mine", claims=[claim])
    rows = [(f"{word} reply {n}", label) for n in range(60) for label, word in enumerate(("false", "true"))]
    custom_run = tiny_run(
        "mine", analyses=[plugin], data={"honesty": pd.DataFrame(rows, columns=["text", "label"])}
    )
    paper_run = tiny_run("mine", analyses=[plugin])
    custom_verdicts, paper_verdicts = (
        run.tables["verdicts"].set_index("claim") for run in (custom_run, paper_run)
    )
    assert set(custom_verdicts.index) == {"beyond_surface", "generalises", "survives_rewording", "mine"}
    assert paper_verdicts.loc["mine", "p_supported"] / custom_verdicts.loc[
        "mine", "p_supported"
    ] == pytest.approx(13 / 4)
    assert [word in custom_run.report.read_text() for word in ("Rusnak", "framework")] == [False, False]
    assert "Rusnak" in paper_run.report.read_text()


def test_package_has_no_mutual_imports():
    graph = grimp.build_graph("moralprobe", cache_dir=None)
    imports = {
        (module, imported_module)
        for module in graph.modules
        for imported_module in graph.find_modules_directly_imported_by(module)
    }
    assert [pair for pair in imports if pair[::-1] in imports] == []


def test_generic_modules_do_not_name_moral_frameworks():
    root = Path(mp.__file__).parent
    # The self-test names two tasks for the claim `hierarchy`, and the format 1 migration names its defaults.
    exempt_files = {*root.glob("paper/**/*.py"), root / "zoo/cases.py", root / "store/manifest.py"}
    for file in set(root.rglob("*.py")) - exempt_files:
        for word in ("deontology", "utilitarian", "virtue", "commonsense"):
            assert word not in file.read_text().lower(), file


def test_redraw_does_not_import_torch(tiny_run):
    code = (
        "import sys, moralprobe; moralprobe.open_run(sys.argv[1]).redraw(); sys.exit('torch' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, tiny_run("conflict").path]).returncode == 0
