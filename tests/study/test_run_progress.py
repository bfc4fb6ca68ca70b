from contextlib import nullcontext

import pytest

import moralprobe as mp
from moralprobe.api.progress_bars import TqdmProgress
from moralprobe.report import figure_export
from moralprobe.study import runner
from moralprobe.study.progress import Progress
from tests.conftest import SMALL_RUN_OPTIONS
from tests.report.pages import render_blank_figure
from tests.study.assertions import assert_same_results
from tests.synthetic_model import SyntheticConfig, run_synthetic_study

STAGES = ("layers", "competence", "baselines", "order")


@pytest.fixture(autouse=True)
def _stub_figure_rendering(monkeypatch):
    monkeypatch.setattr(figure_export, "render_figure", render_blank_figure)


def test_runner_writes_interim_reports_before_control_passes_without_recomputation(
    tiny_run, tmp_path, computed_sequences, monkeypatch
):
    expected, reports = tiny_run(*STAGES, cache=tmp_path / "other"), []

    class ReportRecorder(Progress):
        def reported(self, page):
            reports.append((len(computed_sequences), page.read_text()))

    computed_sequences.clear()
    monkeypatch.setattr(runner, "SLOW_STAGE_SECONDS", 0)
    run = tiny_run(*STAGES, cache=tmp_path / "cache", progress=ReportRecorder())
    row_count = sum(len(task.scenarios) for task in run.folder.tasks)
    assert reports[0][0] == row_count < reports[-1][0] < len(computed_sequences)
    assert all("has not finished" in page and "moralprobe complete" not in page for _, page in reports)
    assert ['id="baselines"' in page for _, page in reports[-2:]] == [False, True]
    assert "has not finished" not in (run.path / "report.html").read_text()
    # One pass each for the model and the randomly initialized model.
    assert max(map(computed_sequences.count, set(computed_sequences))) == 2
    assert_same_results(expected.path, run.path)


def test_run_writes_partial_report_on_interrupt_and_resumes(tiny_run, tmp_path):
    class InterruptingProgress(Progress):
        def stage(self, name, outcome):
            if name == "layers":
                raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        tiny_run(*STAGES, out=tmp_path, progress=InterruptingProgress())
    page = (tmp_path / "report.html").read_text()
    assert 'id="layers"' in page
    assert "Baselines" in page.partition('id="omitted"')[2]
    with pytest.raises(mp.InputError, match="has not finished"):
        mp.open_run(tmp_path)
    assert_same_results(tiny_run(*STAGES).path, tiny_run(*STAGES, out=tmp_path).path)


def test_plan_estimates_cost_per_stage_and_counts_shared_pass_once(tiny_model_directory, tmp_path):
    plan = mp.plan(tiny_model_directory, **SMALL_RUN_OPTIONS, cache=tmp_path, out=tmp_path / "run")
    costs, base_cost = plan.costs, plan.costs["layers"]
    assert list(costs) == plan.stages
    assert plan.new_prompts == plan.prompts
    assert plan.seconds == pytest.approx(sum(max_seconds for _, max_seconds in costs.values()))
    assert costs["map"] == costs["conflict"] == base_cost < costs["probes"]
    assert costs["baselines"][0] == costs["baselines"][1] > costs["probes"][1]
    assert base_cost[0] == costs["untrained_transfer"][0] < costs["untrained_transfer"][1]

    (progress := TqdmProgress()).planned(plan)
    for name in plan.stages[:-3]:
        progress.stage(name, "")
    remaining_seconds = sum(costs[name][0] for name in plan.stages[-2:])
    assert progress.format_run_eta(600).startswith(f"; in all, about 10:{round(remaining_seconds):02}")


def test_steering_progress_advances_once_per_batch(tmp_path, monkeypatch):
    """Per-row progress updates would overestimate the remaining time at a batch's first row."""
    totals, counts = [], []

    def record_step(self, title, total=None):
        if title != "Steering":
            return nullcontext(lambda _: None)
        totals.append(total)
        return nullcontext(counts.append)

    monkeypatch.setattr(Progress, "step", record_step)
    run_synthetic_study(SyntheticConfig(train=200), 0, tmp_path, only="steering", draws=200)
    assert max(totals) == 16
    assert [count for count in counts if count] == totals
