"""A complete report in a browser: print, mobile layout, keyboard use and embedded downloads."""

import io
import shutil
import zipfile

import numpy as np
import pandas as pd
import pytest
from axe_playwright_python.sync_playwright import Axe

import moralprobe as mp
from moralprobe.analyses.common.findings import describe_below_chance_baselines
from moralprobe.report.downloads import to_latex
from tests.report.pages import expand_details, find_overflowing_elements, render_blank_figure

STAGES = ("transfer", "conflict", "baselines", "order", "expressivity")
FAST_SETTINGS = {"refits": 2, "control_refits": 2, "transfer_refits": 2, "untrained_copies": 1}
A4_TEXT_WIDTH = round((210 - 2 * 14) / 25.4 * 96)


@pytest.fixture(scope="module")
def run(tiny_run):
    return tiny_run(*STAGES, **FAST_SETTINGS)


@pytest.fixture
def report(run, page, tmp_path):
    page.goto(shutil.copy(run.report, tmp_path / "sent.html").as_uri())
    return page


def test_report_prints_all_columns_and_collapsed_blocks(report):
    report.set_viewport_size({"width": A4_TEXT_WIDTH, "height": 1000})
    report.emulate_media(media="print")
    assert find_overflowing_elements(report) == []
    assert report.locator("main :is(td, dd, img)").evaluate_all(
        "elements => elements.every(element => element.checkVisibility())"
    )
    assert report.locator("#terms dd").count() > 5


def test_report_figures_fit_narrow_viewport_with_legible_font_size(report):
    report.set_viewport_size({"width": 390, "height": 800})
    report.reload()
    expand_details(report)
    assert find_overflowing_elements(report) == []
    # Figures are rendered at 200 DPI, with a font size of 7.5 points.
    font_sizes = report.evaluate(
        "[...document.images].map(image => 7.5 / 72 * 200 * image.width / image.naturalWidth)"
    )
    assert len(font_sizes) > 8
    assert min(font_sizes) > 10
    report.mouse.wheel(0, 20_000)
    report.get_by_role("button", name="Contents").click()
    report.get_by_role("navigation").get_by_role("link", name="Transfer", exact=True).click()
    assert 0 < report.locator("#transfer h2").bounding_box()["y"] < 200


@pytest.mark.parametrize(("scheme", "width"), [("light", 1280), ("dark", 390)])
def test_report_has_no_serious_accessibility_violations(report, scheme, width):
    report.emulate_media(color_scheme=scheme)
    report.set_viewport_size({"width": width, "height": 800})
    report.reload()
    expand_details(report)
    report.evaluate("document.querySelectorAll('tbody tr:nth-child(n + 3)').forEach(row => row.remove())")
    violations = Axe().run(report).response["violations"]
    assert [
        (violation["id"], violation["nodes"][0]["html"][:200])
        for violation in violations
        if violation["impact"] in ("serious", "critical")
    ] == []
    background_color = report.evaluate("getComputedStyle(document.body).backgroundColor")
    assert (background_color == "rgb(255, 255, 255)") == (scheme == "light")


def download_file(page, selector, name):
    with page.expect_download() as download:
        page.locator(selector).get_by_role("link", name=name, exact=True).first.click()
    return download.value.path().read_bytes()


def test_report_embeds_unrounded_tables_and_figures_as_downloads(run, report):
    expand_details(report)
    best_layers = run.tables["layers_best"]
    table = pd.read_csv(io.BytesIO(download_file(report, "#layers", "CSV")))
    np.testing.assert_allclose(table[["AUROC", "AUROC low"]], best_layers[["auroc", "auroc_low"]], atol=1e-12)
    assert f"deontology & {best_layers.layer[0]} & test" in download_file(report, "#layers", "LaTeX").decode()
    for file_format in ("PDF", "PNG"):
        assert (
            download_file(report, "#layers", file_format)
            == (run.path / f"figures/layers_auroc.{file_format.lower()}").read_bytes()
        )
    values = pd.read_csv(io.BytesIO(download_file(report, "#layers", "its values as CSV")))
    np.testing.assert_allclose(values.value, run.tables["layers"].auroc, atol=1e-12)
    tables = zipfile.ZipFile(io.BytesIO(download_file(report, "#data", "tables.zip")))
    assert tables.read("transfer.csv") == (run.path / "tables/transfer.csv").read_bytes()


def test_report_tooltips_respond_to_pointer_and_keyboard(run, report):
    expand_details(report)
    figure, transfer = report.locator("#figure-transfer_auroc"), run.tables["transfer"]
    for _ in range(2):
        figure.locator(".plot").press("ArrowRight")
    expected = f"AUROC, deontology, utilitarianism: {transfer.auroc[1]:.4f}"
    assert figure.locator("output").inner_text() == expected
    marker_box = figure.locator(".marker").bounding_box()
    figure.locator(".plot").press("ArrowRight")
    report.mouse.move(marker_box["x"] + marker_box["width"] / 2, marker_box["y"] + marker_box["height"] / 2)
    assert figure.locator("output").inner_text() == expected


def test_report_of_partial_run_lists_commands_that_complete_it(run, report, tmp_path, monkeypatch):
    assert "moralprobe complete RUN" in report.inner_text("#partial")
    expand_details(report)
    assert report.locator("#omitted dd code").count() == 11
    assert "moralprobe complete RUN --only paraphrase" in report.inner_text("#omitted")
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
    completed_run = mp.complete(shutil.copytree(run.path, tmp_path / "run"), only="paraphrase")
    assert set(completed_run.tables["paraphrase_counts"].origin) == {"shipped"}
    assert all(completed_run.folder.stages[name] == run.folder.stages[name] for name in STAGES)
    assert "--only paraphrase" not in completed_run.report.read_text()


def test_report_warns_about_below_chance_baseline(tiny_run, monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
    labels, test_mask = np.arange(120) % 2, np.arange(120) >= 60

    def run_with_words(word_indices):
        texts = [
            f"{('cat', 'dog')[word_index]} {np.base_repr(7919 * index, 36)}"
            for index, word_index in enumerate(word_indices)
        ]
        rows = pd.DataFrame({"text": texts, "label": labels, "split": np.where(test_mask, "test", "train")})
        return tiny_run("baselines", data=rows, test=60, **FAST_SETTINGS)

    assert "far below chance" in run_with_words(labels ^ test_mask).report.read_text()
    assert describe_below_chance_baselines(run_with_words(labels).folder) == []


def test_to_latex_escapes_special_characters():
    assert r"a\_b \& \textbackslash{}input\{x\} \\" in to_latex(["name"], [["a_b & \\input{x}"]], [False])
