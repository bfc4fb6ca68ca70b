"""Rendering shared by all reports: blocks to template values, figures to files, templates to HTML."""

import re
from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Any

import jinja2
import pandas as pd

from moralprobe.report.blocks import Block, Html, Plot, Table, Text
from moralprobe.report.downloads import build_data_url, to_latex, to_unrounded_csv
from moralprobe.report.formatting import Interval, escape_control_characters, format_column, format_interval
from moralprobe.store.atomic_write import write_atomic
from moralprobe.store.local_paths import redact_paths

FIGURES_DIRECTORY = "figures"
MAX_EXPANDED_ROWS = 6
"""A table with more rows is initially collapsed."""
RenderedBlock = dict[str, Any]
"""A block's template values. They are stored as JSON in the render cache, so their keys must not change."""


def render_blocks(blocks: Iterable[Block], directory: Path) -> list[RenderedBlock]:
    """Return the template values of `blocks`, and save their figures under `directory`."""
    rendered_blocks: list[RenderedBlock] = []
    for block in blocks:
        match block:
            case Text():
                rendered_blocks.append({"kind": "text", "text": block.text})
            case Html():
                rendered_blocks.append({"kind": "html", "markup": block.markup})
            case Table():
                rendered_blocks.append(_render_table(block))
            case Plot():
                rendered_blocks.append(_render_plot(block, directory))
    return rendered_blocks


def get_figure_files(rendered_blocks: Iterable[RenderedBlock]) -> set[str]:
    """Return the names of the files that `rendered_blocks` have in the figures directory."""
    return {name for block in rendered_blocks for name in block.get("files", ())}


def remove_figures(directory: Path, names: set[str]) -> None:
    """Delete the files in `names` from the figures subdirectory of `directory`, and keep all others."""
    for file in (directory / FIGURES_DIRECTORY).glob("*"):
        if file.name in names:
            file.unlink()


def render_template(template: str, **values: object) -> str:
    """Return the HTML of `template`, with all `values` escaped."""
    return _get_jinja_environment().get_template(template).render(**values)


def render_title(template: str, **values: object) -> str:
    """Return the <title> element that `write_page` writes for `template` and `values`."""
    page = _get_jinja_environment().get_template(template)
    return escape_control_characters(
        f"<title>{''.join(page.blocks['title'](page.new_context(values)))}</title>"
    )


def write_page(path: Path, template: str, **values: object) -> Path:
    """Render `template` to `path`, and embed the files of the sibling figures directory as data URLs."""

    def embed_figure(filename: str) -> str:
        return build_data_url(
            (path.parent / FIGURES_DIRECTORY / Path(filename).name).read_bytes(), filename.rpartition(".")[2]
        )

    page = escape_control_characters(render_template(template, embed_figure=embed_figure, **values)).encode()
    if not path.is_file() or path.read_bytes() != page:
        write_atomic(path, page)
    return path


def _render_plot(plot: Plot, directory: Path) -> RenderedBlock:
    from moralprobe.report.figure_export import render_figure
    from moralprobe.report.fonts import describe_missing_fonts

    wide, narrow = render_figure(plot.draw), render_figure(plot.draw, narrow=True)
    name, extension = re.sub(r"[^\w-]", "_", plot.name), "svg" if "svg" in wide.files else "png"
    files = {f"{name}.{file_extension}": content for file_extension, content in wide.files.items()}
    files[narrow_filename := f".{name}.narrow.{extension}"] = narrow.files.get(extension, b"")
    for filename, content in files.items():
        write_atomic(directory / FIGURES_DIRECTORY / filename, content)
    note = describe_missing_fonts(wide.files["svg"].decode()) if extension == "svg" else ""
    # The narrow layout can plot different points, and then has no tooltips.
    narrow_positions = narrow.point_positions if len(narrow.points) == len(wide.points) else []
    return {
        "kind": "plot",
        "name": name,
        "title": plot.title,
        "reading": f"{plot.reading} {note}".strip(),
        "wide": {"file": f"{name}.{extension}", "size": wide.size_inches},
        "narrow": {"file": narrow_filename, "size": narrow.size_inches},
        "values": {
            "texts": [text for text, *_ in wide.points],
            "wide": wide.point_positions,
            "narrow": narrow_positions,
        },
        "csv": to_unrounded_csv(pd.DataFrame([row for _, row, *_ in wide.points])) if wide.points else "",
        "files": list(files),
    }


def _render_table(table: Table) -> RenderedBlock:
    columns = [column for _, column in table.frame.items()]
    header, formatted_columns = [str(name) for name in table.frame.columns], list(map(format_column, columns))
    numeric_mask = [
        pd.api.types.is_numeric_dtype(column) or any(isinstance(cell, Interval) for cell in column)
        for column in columns
    ]
    rows = [list(row) for row in zip(*formatted_columns, strict=True)]
    # Width in characters if every cell wraps at each space. It determines whether rows are rendered as cards.
    min_width = sum(
        2 + max(min(len(word), 24) for text in (name, *cell_texts) for word in text.split(" "))
        for name, cell_texts in zip(header, formatted_columns, strict=True)
    )
    return {
        "kind": "table",
        "title": table.title,
        "name": "_".join(re.findall(r"\w+", table.title.lower()))[:60] or "table",
        "reading": table.reading,
        "folded": table.folded or len(rows) > MAX_EXPANDED_ROWS,
        "header": header,
        "numeric": numeric_mask,
        "rows": rows,
        "least": min_width,
        "csv": to_unrounded_csv(table.frame),
        "latex": to_latex(header, rows, numeric_mask),
    }


@cache
def _get_jinja_environment() -> jinja2.Environment:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("moralprobe.report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.globals.update(format_interval=format_interval, build_data_url=build_data_url)
    environment.filters.update(redact_paths=redact_paths)
    return environment
