"""The block types of a report section. All text is HTML-escaped, except in `Html`."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING

import pandas as pd

if TYPE_CHECKING:
    from matplotlib.figure import Figure


@dataclass(frozen=True)
class Text:
    """A paragraph in a report section.

    Args:
        text: Plain text. It is HTML-escaped.
    """

    text: str


@dataclass(frozen=True)
class Plot:
    """A figure in a report section.

    Args:
        name: File stem. The figure is saved as `figures/NAME.png` and `figures/NAME.pdf`.
        title: Heading above the figure.
        reading: Caption that explains how to interpret the figure.
        draw: Returns the matplotlib figure. It is called once for each layout and font set.
    """

    name: str
    title: str
    reading: str
    draw: Callable[[], "Figure"]


@dataclass(frozen=True)
class Table:
    """A small table in a report section.

    Args:
        title: Heading above the table.
        frame: The data, with column names for display. Numbers are rounded, and NaN is shown as a dash.
        reading: Caption that explains how to interpret the table.
        folded: Whether the table is initially collapsed. A table of more than six rows always is.
    """

    title: str
    frame: pd.DataFrame
    reading: str = ""
    folded: bool = False


@dataclass(frozen=True)
class Html:
    """HTML that is inserted verbatim. The caller must escape any untrusted text in `markup`."""

    markup: str


Block = Text | Plot | Table | Html
