"""Export of a `Plot` as PNG, PDF and SVG."""

import io
import re
import textwrap
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import matplotlib.style
from matplotlib import ticker
from matplotlib.figure import Figure
from matplotlib.rcsetup import cycler
from matplotlib.text import Text

from moralprobe.report.fonts import BUNDLED_FONT, find_fallback_fonts, use_subset_font
from moralprobe.report.formatting import escape_control_characters
from moralprobe.report.style import PALETTE, TEXT_COLOR, use_narrow_layout
from moralprobe.report.tooltips import TooltipPoint, collect_tooltips

DPI = 200
_MISSING_GLYPH = re.compile(r"Glyph (\d+) .* missing")
RC_PARAMS: dict[str, Any] = {
    "text.parse_math": False,
    "text.color": TEXT_COLOR,
    "font.size": 8,
    "axes.titlesize": 8.5,
    "axes.prop_cycle": cycler(color=PALETTE),
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.linewidth": 0.6,
    "xtick.labelsize": 7.5,
    "ytick.labelsize": 7.5,
    "xtick.major.width": 0.6,
    "ytick.major.width": 0.6,
    "figure.labelsize": 8,
    "figure.titlesize": 9,
    "lines.linewidth": 1.3,
    "lines.markersize": 4,
    "legend.frameon": False,
    "legend.fontsize": 7.5,
    "legend.columnspacing": 1.2,
    # Embed TrueType fonts, because publishers reject the default Type 3 fonts.
    "pdf.fonttype": 42,
    "svg.fonttype": "none",
    "svg.hashsalt": "moralprobe",
}


@dataclass(frozen=True)
class RenderedFigure:
    """A figure's file contents by extension, its (width, height), and its tooltip points."""

    files: dict[str, bytes]
    size_inches: tuple[float, float]
    points: list[TooltipPoint] = field(default_factory=list, compare=False)

    @property
    def point_positions(self) -> list[list[float]]:
        """The [x, y] of each point, as fractions of the figure size from its top left corner."""
        return [[round(point.x, 4), round(point.y, 4)] for point in self.points]


def render_figure(draw: Callable[[], Figure], *, narrow: bool = False) -> RenderedFigure:
    """Render the figure of `draw` as PNG and PDF, and also as SVG if no installed font has all its glyphs.

    The SVG stores text as text, so the browser selects the font. `narrow` selects the mobile layout, which
    has no PDF. The caller's rcParams are neither used nor modified.
    """
    rendered, missing_glyphs = _render_with_fonts([], draw, narrow)
    if missing_glyphs and (families := find_fallback_fonts(missing_glyphs)[0]):
        rendered, _ = _render_with_fonts(families, draw, narrow)
    return rendered


def build_styled_figure(draw: Callable[[], Figure]) -> Figure:
    """Return the figure of `draw` in the report's style, for the caller to display, modify or save."""
    with matplotlib.style.context(["default", RC_PARAMS]):
        figure = draw()
        _sanitize_text(figure)
        # Ticks are created lazily from the current rcParams, so create them inside the style context.
        figure.draw_without_rendering()
    # Jupyter registers its figure formatter only after pyplot has been used.
    vars(figure)["_repr_png_"] = partial(_encode_figure, figure, "png")
    return figure


def _sanitize_text(figure: Figure) -> None:
    for text in figure.findobj(Text):
        text.set_text(escape_control_characters(text.get_text()))
    _disable_mathtext_ticks(figure)


def _render_with_fonts(
    families: list[str], draw: Callable[[], Figure], narrow: bool
) -> tuple[RenderedFigure, set[str]]:
    """Render with `families` as fallback fonts. Return the result and the glyphs that no font has."""
    with (
        matplotlib.style.context(
            ["default", RC_PARAMS, {"font.family": [BUNDLED_FONT, *families, "sans-serif"]}]
        ),
        warnings.catch_warnings(record=True) as caught_warnings,
        use_narrow_layout(narrow),
    ):
        warnings.filterwarnings("always", "Glyph .* missing|Matplotlib currently does not support")
        figure = draw()
        _sanitize_text(figure)
        if narrow:
            _wrap_labels(figure)
        # Run the layout engine once. `savefig` would rerun it, with an extra draw, for each format.
        figure.set_dpi(DPI)
        if engine := figure.get_layout_engine():
            engine.execute(figure)
        figure.set_layout_engine(None)
        files = {"png": _encode_figure(figure, "png")}
        points = list(collect_tooltips(figure))
        if not narrow:
            for text in figure.findobj(Text):
                use_subset_font(text)
            files["pdf"] = _encode_figure(figure, "pdf", {"CreationDate": None})
        missing_glyphs = {
            chr(int(match[1]))
            for warning in caught_warnings
            if (match := _MISSING_GLYPH.match(str(warning.message)))
        }
        if missing_glyphs:
            files["svg"] = _encode_figure(figure, "svg", {"Date": None})
    for warning in caught_warnings:
        if not _is_font_warning(warning):
            warnings.warn(warning.message, stacklevel=3)
    return RenderedFigure(files, (figure.get_figwidth(), figure.get_figheight()), points), missing_glyphs


def _wrap_labels(figure: Figure) -> None:
    for axes in figure.axes:
        for text in (axes.title, axes.xaxis.label):
            text.set_text("\n".join(textwrap.fill(line, 36) for line in text.get_text().splitlines()))


def _encode_figure(figure: Figure, file_format: str, metadata: dict[str, None] | None = None) -> bytes:
    buffer = io.BytesIO()
    figure.savefig(buffer, format=file_format, dpi=DPI, metadata=metadata)
    return buffer.getvalue()


def _is_font_warning(warning: warnings.WarningMessage) -> bool:
    return str(warning.message).startswith(("Glyph ", "Matplotlib currently does not support"))


def _disable_mathtext_ticks(figure: Figure) -> None:
    """Format log-scale ticks as plain numbers. Their default formatter needs mathtext, which is disabled."""
    for axes in figure.axes:
        for axis in (axes.xaxis, axes.yaxis):
            if isinstance(axis.get_major_formatter(), ticker.LogFormatterMathtext):
                axis.set_major_formatter(ticker.StrMethodFormatter("{x:g}"))
            if isinstance(axis.get_minor_formatter(), ticker.LogFormatterMathtext):
                axis.set_minor_formatter(ticker.NullFormatter())
