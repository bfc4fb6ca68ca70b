"""Figure labels with control characters, or in scripts that matplotlib's bundled font lacks."""

import re
import zlib
from xml.etree import ElementTree

import pandas as pd
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from moralprobe.comparison import figures as compare_figures
from moralprobe.report import Plot, figure_export, fonts, style
from moralprobe.report.document import render_blocks
from moralprobe.report.formatting import escape_control_characters


@pytest.fixture
def system_fonts(monkeypatch):
    """The mocked list of system font files. It starts empty, and is absent from matplotlib's font cache."""
    files, manager = [], font_manager.fontManager
    bundled_fonts = [font for font in manager.ttflist if "mpl-data" in font.fname]
    monkeypatch.setattr(manager, "ttflist", bundled_fonts)
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: files)
    fonts._find_installed_fonts.cache_clear()
    yield files
    fonts._find_installed_fonts.cache_clear()


def save_font(path, characters):
    pen = TTGlyphPen(None)
    pen.moveTo((0, 0))
    pen.lineTo((400, 700))
    pen.lineTo((800, 0))
    pen.closePath()
    glyphs = dict.fromkeys([".notdef", "triangle"], pen.glyph())
    builder = FontBuilder(1000)
    builder.setupGlyphOrder(list(glyphs))
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), "triangle"))
    builder.setupGlyf(glyphs)
    builder.setupHorizontalMetrics(dict.fromkeys(glyphs, (900, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable({"familyName": "Triangles", "styleName": "Regular", "psName": "Triangles"})
    builder.setupOS2()
    builder.setupPost()
    builder.save(path)
    return str(path)


def build_draw_function(name):
    """Return a function that plots a figure with `name` as a tick label, a legend entry and the title."""

    def draw_figure():
        rows = pd.DataFrame({"run": [name], "analysis": [name], "r": [0.1], "low": [0], "high": [0.2]})
        figure = compare_figures.plot_correlations(rows)
        figure.suptitle(name.replace("\t", " "))
        return figure

    return draw_figure


def test_use_subset_font_preserves_pdf_glyphs_and_positions(monkeypatch):
    def extract_page_stream(pdf):
        streams = re.findall(rb"stream\n(x.*?)\nendstream", pdf, re.DOTALL)
        return next(text for text in map(zlib.decompress, streams) if b"BT" in text and b" Tf" in text)

    draw = build_draw_function("AVATAR office, Ångström")
    subset_rendering = figure_export.render_figure(draw)
    monkeypatch.setattr(figure_export, "use_subset_font", lambda text: None)
    full_rendering = figure_export.render_figure(draw)
    assert subset_rendering.files["png"] == full_rendering.files["png"]
    font_reference = re.compile(rb"/F\d+")
    assert font_reference.sub(b"", extract_page_stream(subset_rendering.files["pdf"])) == font_reference.sub(
        b"", extract_page_stream(full_rendering.files["pdf"])
    )


def test_render_figure_caches_font_lookups(monkeypatch):
    figure_export.render_figure(build_draw_function("first"))
    searches, score_family = [], font_manager.fontManager.score_family
    monkeypatch.setattr(
        font_manager.fontManager, "score_family", lambda *args: searches.append(args) or score_family(*args)
    )
    figure_export.render_figure(build_draw_function("second"))
    assert not searches


def test_render_figure_escapes_control_characters_without_svg_fallback():
    assert style.shorten_label("a\x1bb") == "a\\x1bb"
    assert set(figure_export.render_figure(build_draw_function("a\x1bb")).files) == {"png", "pdf"}


def test_render_figure_writes_valid_svg_for_any_label(system_fonts):
    control_characters = "".join(map(chr, [*range(32), 0x7F, 0x9B, 0xD800, 0xFFFE, 0xFFFF]))
    ElementTree.fromstring(f"<a>{escape_control_characters(control_characters)}</a>")
    svg = ElementTree.fromstring(
        figure_export.render_figure(build_draw_function("正\x1b\x00\uffff<&")).files["svg"]
    )
    assert list(svg.itertext()).count("正\\x1b\\x00\\uffff<&") == 3


def test_render_figure_falls_back_to_installed_font(system_fonts, tmp_path):
    system_fonts.append(save_font(tmp_path / "new.ttf", "正義"))
    files = figure_export.render_figure(build_draw_function("正義")).files
    assert set(files) == {"png", "pdf"}
    assert b"Triangles" in files["pdf"]


def test_render_blocks_names_missing_fonts_in_caption(system_fonts, tmp_path):
    (plot,) = render_blocks([Plot("r", "Title", "Read it.", build_draw_function("正義 ธรรม é"))], tmp_path)
    assert "install Noto Sans Thai and Noto Sans CJK and" in plot["reading"]
    assert "é" not in plot["reading"]
