"""Storage, rendering and retention of plugin analysis results."""

import pandas as pd
import pytest

import moralprobe as mp
from moralprobe.stats import Estimate
from tests.concepts import build_chats
from tests.report.pages import render_blank_figure

CONCEPT_OPTIONS = {"data": {"kind": build_chats(120)}, "layers": [0, 2]}


@pytest.fixture(autouse=True)
def _stub_figure_rendering(monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)


@pytest.mark.parametrize("reads_setting", [False, True])
def test_complete_keeps_verdict_of_plugin_that_is_not_loaded(tiny_run, reads_setting):
    claim = mp.Claim("mine", "{task} holds.", "it holds", "the effect", 0.01, per_task=True)

    @mp.analysis(name="plugin", claims=[claim], settings={"effect": 0.3})
    def estimate_effect(study):
        estimate = Estimate(study.settings.effect if reads_setting else 0.4, 0.2, 0.5, 0.05)
        return mp.Result(evidence=[mp.Evidence("mine", estimate=estimate, task="kind")])

    run = tiny_run("plugin", analyses=[estimate_effect], effect=0.4, **CONCEPT_OPTIONS)
    expected = run.tables["verdicts"].set_index("claim").loc["mine"]
    assert (expected["verdict"], expected["estimate"]) == ("supported", 0.4)
    for _ in range(2):
        completed = mp.complete(run.path, only="layers")
        pd.testing.assert_series_equal(completed.tables["verdicts"].set_index("claim").loc["mine"], expected)
    assert completed.settings.get("effect") == (0.4 if reads_setting else None)


@pytest.mark.parametrize(
    ("table", "expected"),
    [
        (pd.DataFrame(), {}),
        (pd.DataFrame(columns=["a"]), {"a": []}),
        (pd.DataFrame(["007", "x"]), {"0": ["007", "x"]}),
        (pd.DataFrame({"a": ["=1+1", 2]}), {"a": ["=1+1", "2"]}),
    ],
    ids=["empty", "no_rows", "integer_name", "mixed"],
)
def test_plugin_table_is_stored_and_rendered(tiny_run, table, expected):
    plugin = mp.analysis(lambda study: mp.Result(tables={"mine": table}), name="plugin")
    run = mp.open_run(tiny_run("plugin", analyses=[plugin], **CONCEPT_OPTIONS).path)
    assert run.tables["mine"].to_dict("list") == expected
    assert "could not be drawn" not in run.redraw().read_text()
    assert "\n=" not in (run.path / "tables/mine.csv").read_text()


def test_plugin_table_with_duplicate_columns_fails_only_its_stage(tiny_run):
    table = pd.DataFrame([[1, 2]], columns=[0, "0"])
    plugin = mp.analysis(lambda study: mp.Result(tables={"mine": table}), name="plugin")
    with pytest.warns(UserWarning, match="duplicate column names"):
        assert "mine" not in tiny_run("plugin", analyses=[plugin], **CONCEPT_OPTIONS).tables


def test_layer_of_returns_selected_layer_or_raises(tiny_run):
    def record_selected_layer(study):
        return mp.Result(tables={"selected": pd.DataFrame({"layer": [study.layer_of("kind")]})})

    undeclared = mp.analysis(record_selected_layer, name="plugin")
    with pytest.warns(UserWarning, match=r'needs=\["probes", "layers"\]'):
        assert "selected" not in tiny_run("plugin", analyses=[undeclared], **CONCEPT_OPTIONS).tables
    assert (
        tiny_run("plugin", analyses=[undeclared], layer=3, **CONCEPT_OPTIONS).tables["selected"]["layer"][0]
        == 3
    )
    run = tiny_run(
        "plugin",
        analyses=[mp.analysis(record_selected_layer, name="plugin", needs=["layers"])],
        **CONCEPT_OPTIONS,
    )
    assert run.tables["selected"]["layer"][0] == run.layer_of("kind") > 0


def test_complete_accepts_a_run_whose_plugin_failed(tiny_run):
    plugin = mp.analysis(lambda study: 1 / 0, name="plugin")
    with pytest.warns(UserWarning, match="ZeroDivisionError"):
        run = tiny_run("plugin", analyses=[plugin], **CONCEPT_OPTIONS)
    assert "layers" in mp.complete(run.path, only="layers").tables
