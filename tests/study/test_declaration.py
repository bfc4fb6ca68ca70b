import ast
from importlib import import_module
from pathlib import Path

import pytest

import moralprobe as mp
from moralprobe.paper.study_definition import PAPER
from moralprobe.study.analysis import LazyFunction
from moralprobe.study.stage import compute_analysis_fingerprint


def count_tasks(study):
    return mp.Result(tables={"task_count": {"count": [len(study.trained)]}})


@pytest.mark.parametrize("analysis", PAPER.analyses, ids=lambda analysis: analysis.name)
def test_builtin_analysis_references_resolve_and_omit_no_hook(analysis):
    for function in filter(None, (analysis.compute, analysis.section)):
        assert callable(function.import_function())
    if analysis.compute:
        module = import_module(analysis.compute.module_name)
        for keyword, name in (("reads", "get_reads"), ("extra_tokens", "estimate_extra_tokens")):
            hook = getattr(analysis, keyword)
            declared = hook.import_function() if isinstance(hook, LazyFunction) else None
            assert declared is getattr(module, name, None)


def test_analysis_runs_a_function_given_as_a_reference(tiny_run, monkeypatch):
    monkeypatch.setattr("moralprobe.api.entry_points.generate_report", lambda *_: None)
    analysis = mp.analysis(f"{__name__}:count_tasks", aliases=["count"])
    run = tiny_run("count", analyses=[analysis])
    assert run.tables["task_count"]["count"].tolist() == [len(run.probes)]
    assert compute_analysis_fingerprint(analysis) == compute_analysis_fingerprint(mp.analysis(count_tasks))


def test_compute_analysis_fingerprint_rejects_unresolvable_reference():
    with pytest.raises(mp.InputError, match="cannot import the function of missing"):
        compute_analysis_fingerprint(mp.analysis(f"{__name__}:missing"))


def test_analysis_rejects_section_only_without_a_section():
    with pytest.raises(mp.InputError, match="section_only"):
        mp.analysis(name="empty", section_only=True)


@pytest.mark.parametrize("package", ["study", "report"])
def test_engine_source_indexes_only_its_own_tables(package):
    table_names = {
        node.slice.value
        for path in (Path(mp.__file__).parent / package).glob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Subscript)
        and isinstance(node.slice, ast.Constant)
        and ast.unparse(node.value).endswith("tables")
    }
    assert table_names <= {"verdicts", "evidence"}
