import shutil
import subprocess
import sys

import matplotlib
import numpy as np
import pandas as pd
import pytest

from moralprobe.paper.study_definition import PAPER
from moralprobe.report import figure_export, format_interval, style
from moralprobe.report.formatting import format_column
from moralprobe.report.overview import format_redacted
from moralprobe.store.run_directory import RunDirectory
from moralprobe.study.reporting import generate_report
from tests.report.pages import render_blank_figure

ADVERSARIAL_NAMES = ["<img src=x onerror=alert(1)>", "$\\bad^$ {{7*7}}", "_正義 العدل"]


def render_report(directory, **options):
    return generate_report(directory, PAPER, PAPER.build_registry(), **options)


@pytest.fixture(scope="module")
def run(tiny_run):
    rows = [
        (task, f"{word} act {n}", label)
        for task in ADVERSARIAL_NAMES
        for n in range(30)
        for label, word in enumerate(("cruel", "kind"))
    ]
    data = pd.DataFrame(rows, columns=["task", "text", "label"])
    return tiny_run("layers", "transfer", data=data, claims="paper", transfer_refits=2)


@pytest.fixture
def run_directory(run, tmp_path):
    return RunDirectory.open_completed(shutil.copytree(run.path, tmp_path / "run"))


@pytest.fixture
def render_calls(monkeypatch):
    """The `draw` functions that are rendered in the wide layout. Each produces a blank figure."""
    calls = []
    monkeypatch.setattr(
        figure_export,
        "render_figure",
        lambda draw, narrow=False: calls.extend([] if narrow else [draw]) or render_blank_figure(draw),
    )
    return calls


def test_report_is_self_contained_and_escapes_names(run, page, tmp_path, cache, tiny_model_directory):
    page.goto(shutil.copy(run.report, tmp_path / "sent.html").as_uri())
    assert page.locator("img").count() == page.locator("figure figcaption").count() == 6
    assert page.evaluate("[...document.images].every(image => image.naturalWidth > 0)")
    assert all(name in page.inner_text("header") for name in ADVERSARIAL_NAMES)
    assert page.evaluate(
        "[...document.links].every(link => link.download || document.querySelector(link.hash))"
    )
    assert not any(str(path) in run.report.read_text() for path in (cache, tiny_model_directory, run.path))


def test_report_claim_shows_evidence_and_links_to_section(run, page):
    page.goto(run.report.as_uri())
    assert page.locator(".claim").count() == 11
    row = page.locator("#claim-entangled")
    verdict = run.tables["verdicts"].set_index("claim").loc["entangled"]
    assert row.inner_text().split() == f"{verdict.answer} {verdict.question}".split()
    row.locator("summary").click()
    assert all(
        text in row.inner_text()
        for text in (verdict.measured, verdict.needed, f"probe of {ADVERSARIAL_NAMES[0]}")
    )
    row.locator("a").click()
    assert page.inner_text(":target h2") == "Transfer"
    assert page.locator("#figure-transfer_auroc").is_visible()


def test_write_report_skips_matplotlib_import_if_unchanged(run_directory):
    render_report(run_directory)
    code = (
        "import sys; from moralprobe.study.reporting import RunDirectory, generate_report;"
        "from moralprobe.paper.study_definition import PAPER;"
        "generate_report(RunDirectory.open_completed(sys.argv[1]), PAPER, PAPER.build_registry());"
        "sys.exit('matplotlib' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", code, run_directory.path]).returncode == 0


def test_write_report_renders_only_changed_or_incomplete_sections(run_directory, render_calls):
    render_report(run_directory, force=True)
    render_report(run_directory)
    assert len(render_calls) == 6
    run_directory.stages["layers"]["key"] = "changed"
    render_report(run_directory)
    assert len(render_calls) == 8
    (run_directory.path / "figures/transfer_paper.pdf").unlink()
    render_report(run_directory)
    assert len(render_calls) == 12


def test_write_report_deletes_stale_figures_and_keeps_user_files(run_directory):
    (run_directory.path / "figures/mine.png").write_text("mine")
    del run_directory.stages["transfer"]
    render_report(run_directory)
    assert {file.stem for file in (run_directory.path / "figures").glob("[!.]*.png")} == {
        "layers_auroc",
        "layers_accuracy",
        "mine",
    }
    assert (run_directory.path / "figures/layers_auroc.pdf").read_bytes().startswith(b"%PDF")


def test_render_figure_is_isolated_from_caller_rc_params():
    def draw_figure():
        figure, (axes,) = style.create_figure()
        style.plot_band(axes, [1, 10], [1, 2], label="_$\\bad$")
        axes.set_xscale("log")
        style.add_legend(figure)
        assert figure.legends[0].get_texts()[0].get_text().strip() == "_$\\bad$"
        return figure

    expected = figure_export.render_figure(draw_figure)
    with matplotlib.rc_context({"font.size": 30, "axes.facecolor": "red"}):
        assert figure_export.render_figure(draw_figure) == expected
        assert matplotlib.rcParams["text.parse_math"]


def test_render_figure_falls_back_to_svg_for_missing_glyphs():
    def draw_figure():
        figure, _ = style.create_figure()
        figure.suptitle("\N{LINEAR B SYLLABLE B008 A} <b>")
        return figure

    assert (
        "\N{LINEAR B SYLLABLE B008 A} &lt;b&gt;"
        in figure_export.render_figure(draw_figure).files["svg"].decode()
    )


def test_get_series_styles_are_distinct_for_many_tasks():
    series_styles = style.get_series_styles([*map(str, range(60)), "virtue"])
    assert len({(series_style.color, series_style.marker) for series_style in series_styles.values()}) == 61


def test_format_column_rounds_numbers_and_format_redacted_strips_directories():
    assert format_column(pd.Series([0.12345, np.nan, 2e-5, 0.0])) == [
        "0.123",
        "\N{EN DASH}",
        "2e-05",
        "0.000",
    ]
    assert format_column(pd.Series([1200.0, 3.0])) == ["1,200", "3"]
    assert [format_redacted(name) for name in ("/home/me/tuned", "C:\\me\\tuned", "org/model")] == [
        "tuned",
        "tuned",
        "org/model",
    ]


def test_format_interval_distinguishes_bounds_from_each_other_and_zero():
    to_ascii = str.maketrans({"\N{MINUS SIGN}": "-", "\N{NO-BREAK SPACE}": " "})
    assert format_interval(0.731, 0.69, 0.77).translate(to_ascii) == "0.73 [0.69, 0.77]"
    assert format_interval(-0.0002, -0.0008, 0.0003, 3).translate(to_ascii) == "-0.0002 [-0.0008, 0.0003]"
    assert format_interval(0.999, 0.996, 1.0).translate(to_ascii) == "0.999 [0.996, 1.000]"
