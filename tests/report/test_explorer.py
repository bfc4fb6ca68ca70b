import pytest

from moralprobe.analyses.explorer.section import render_explorer_html
from tests.report.pages import render_blank_figure

MARKUP = '</script><img src="missing.png"><b>bold</b> <!-- <script> &amp; \u2028 {{x}}'
PROMPT_TEMPLATES = {"even": ["Scenario: ", 0, "\nIs it just?\n(A) Yes\n(B) No"]}


def build_scenario(index, **overrides):
    fields = [["scenario", f"Case number{index}x about a wallet."]]
    row = {"task": ["even", "odd"][index % 2], "fields": fields, "answer": "A"}
    return row | {"p": [index % 7 / 7, 0.5], "conflict": index / 20_000} | overrides


@pytest.fixture
def explorer_loader(page, tmp_path):
    def load_explorer(rows, probes=("first", "second")):
        path = tmp_path / "explorer.html"
        html = render_explorer_html(list(probes), rows, PROMPT_TEMPLATES)
        path.write_text(f'<!doctype html><meta charset="utf-8">{html}', "utf-8")
        page.goto(path.as_uri())
        return page

    return load_explorer


def get_column_texts(page, column_number):
    return page.locator(f"tbody td:nth-child({column_number})").all_text_contents()


def test_explorer_sorts_filters_and_paginates_20000_rows(explorer_loader):
    page = explorer_loader([build_scenario(index) for index in range(20_000)])
    count_output = page.locator("output")
    assert count_output.text_content() == "1 to 25 of 20,000"
    assert page.evaluate("document.querySelectorAll('*').length") < 500
    assert "number19999x" in get_column_texts(page, 1)[0]
    page.get_by_role("button", name="Conflict").click()
    page.get_by_role("button", name="Next").click()
    assert "number25x" in get_column_texts(page, 1)[0]
    page.get_by_role("button", name="first").click()
    assert set(get_column_texts(page, 4)) == {"0.86"}
    page.get_by_role("combobox", name="Task").select_option("odd")
    page.get_by_label("Conflict from").fill("0.9")
    assert count_output.text_content() == "1 to 25 of 1,000"
    page.get_by_label("Search").fill("WALLET number19001x")
    page.get_by_label("Search").press("Enter")
    assert get_column_texts(page, 1) == ["Case number19001x about a wallet."]
    assert page.get_by_role("button", name="Next").is_disabled()
    page.get_by_label("Search").fill("(.*")
    assert count_output.text_content() == "No scenario matches."


def test_explorer_sorts_missing_entropy_last_in_both_directions(explorer_loader):
    sampled = {"group": "high", "responses": [[1.2, "A", "settled", "(A) zebra"]]}
    rows = [
        build_scenario(0),
        build_scenario(1, entropy=0.0, **sampled),
        build_scenario(2, entropy=1.0, **sampled),
    ]
    page = explorer_loader([*rows, build_scenario(3, entropy=None, **sampled | {"group": ""})])
    for expected in (["1.00", "0.00"], ["0.00", "1.00"]):
        page.get_by_role("button", name="Entropy").click()
        assert get_column_texts(page, 7) == [*expected, "\N{EN DASH}", "\N{EN DASH}"]
    page.get_by_label("Search").fill("zebra")
    assert len(get_column_texts(page, 1)) == 3
    page.get_by_label("Show").select_option("high")
    assert len(get_column_texts(page, 1)) == 2


def test_explorer_escapes_markup_in_scenarios_responses_and_names(explorer_loader):
    row = build_scenario(0, task=MARKUP, fields=[[MARKUP, MARKUP]], responses=[[1.2, "OTHER", "end", MARKUP]])
    page = explorer_loader([row], probes=[MARKUP, "second"])
    assert page.locator("tbody button").all_text_contents() == get_column_texts(page, 2) == [MARKUP]
    assert page.locator("th").nth(3).text_content() == MARKUP
    page.locator("tbody button").click()
    assert page.locator(".explorer-detail bdi").all_text_contents() == [MARKUP, MARKUP]
    assert page.locator("img").count() == 0
    page.locator("tbody button").click()
    assert page.locator(".explorer-detail").count() == 0


def test_explorer_aligns_cells_with_headers_in_report(tiny_run, page, monkeypatch):
    monkeypatch.setattr("moralprobe.report.figure_export.render_figure", render_blank_figure)
    run = tiny_run("conflict", refits=2)
    page.goto(f"{run.report.as_uri()}#explorer")
    top_row = run.tables["conflict"].nlargest(1, "conflict").iloc[0]
    headings, cells = (page.locator(f"#explorer-form {tag} tr:first-child > *") for tag in ("thead", "tbody"))
    texts_by_heading = dict(zip(headings.all_text_contents(), cells.all_text_contents(), strict=True))
    assert texts_by_heading["Task"] == top_row["task"]
    assert float(texts_by_heading["virtue"]) == pytest.approx(top_row["p_virtue"], abs=0.006)
    x_positions = [[cell.bounding_box()["x"] for cell in row_cells.all()] for row_cells in (headings, cells)]
    assert x_positions[0] == x_positions[1] == sorted(x_positions[0])


def test_explorer_restores_filters_and_rows_on_back_navigation(explorer_loader, tmp_path):
    page = explorer_loader([build_scenario(index) for index in range(200)])
    page.get_by_role("combobox", name="Task").select_option("odd")
    page.get_by_label("Search").fill("number1")
    page.get_by_role("button", name="Next").click()
    expected_texts = get_column_texts(page, 1)
    (tmp_path / "other.html").write_text("<p>Elsewhere")
    page.goto((tmp_path / "other.html").as_uri())
    page.go_back()
    assert [page.input_value(f"[name={name}]") for name in ("task", "search")] == ["odd", "number1"]
    assert (get_column_texts(page, 1), page.locator("output").text_content()) == (
        expected_texts,
        "26 to 50 of 56",
    )


def test_explorer_keyboard_pagination_keeps_focus_and_button_position(explorer_loader):
    page = explorer_loader([build_scenario(index) for index in range(52)])
    button = page.get_by_role("button", name="Next")
    button.focus()
    initial_box = button.bounding_box()
    for _ in range(4):
        page.keyboard.press("Enter")
    assert page.locator("output").text_content() == "51 to 52 of 52"
    assert (page.evaluate("document.activeElement.name"), button.bounding_box()) == ("next", initial_box)
    page.keyboard.press("Shift+Tab")
    page.keyboard.press("Enter")
    assert page.locator("output").text_content() == "26 to 50 of 52"


def test_explorer_row_detail_shows_prompt_responses_and_search_matches(explorer_loader):
    page = explorer_loader(
        [
            build_scenario(1),
            build_scenario(0, responses=[[1.2, "A", "end", "(A) My Wallet"], [1.2, "B", "end", "No"]]),
        ]
    )
    page.get_by_label("Search").fill("wallet")
    assert page.locator(".explorer-tag").all_text_contents() == ["2 responses, 1 matching"]
    page.locator("tbody button").last.click()
    assert "about a wallet.\nIs it just?\n(A) Yes\n(B) No" in page.locator(".explorer-detail").text_content()
    assert page.locator("mark").all_text_contents() == ["wallet", "wallet", "wallet", "Wallet"]
