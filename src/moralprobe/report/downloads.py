"""Downloads embedded in a report: tables as CSV, LaTeX or ZIP, and files as data URLs."""

import base64
import io
import zipfile
from collections.abc import Mapping, Sequence

import pandas as pd

from moralprobe.report.formatting import Interval, escape_control_characters
from moralprobe.store.tables import to_csv

MIME_TYPES = {"csv": "text/csv", "tex": "text/x-tex", "png": "image/png", "svg": "image/svg+xml"}
MIME_TYPES |= {"pdf": "application/pdf", "zip": "application/zip"}
_LATEX_ESCAPES = str.maketrans(
    {character: f"\\{character}" for character in "&%$#_{}"}
    | {"\\": r"\textbackslash{}", "~": r"\textasciitilde{}", "^": r"\textasciicircum{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}", "\n": " ", "\r": " ", "\N{NO-BREAK SPACE}": "~"}
    | {"\N{MINUS SIGN}": "$-$", "\N{EN DASH}": "--"}
)


def build_data_url(content: bytes | str, extension: str) -> str:
    """Return `content` as a base64 data URL, with the MIME type of the file `extension`."""
    encoded = base64.b64encode(content.encode() if isinstance(content, str) else content).decode()
    return f"data:{MIME_TYPES[extension]};base64,{encoded}"


def to_unrounded_csv(frame: pd.DataFrame) -> str:
    """Return `frame` as unrounded CSV, with each `Interval` column expanded to three columns."""
    columns = {}
    for name, column in frame.reset_index(drop=True).items():
        while str(name) in columns:
            name = f"{name}'"
        if any(isinstance(cell, Interval) for cell in column):
            for suffix, attribute in (("", "value"), (" low", "low"), (" high", "high")):
                columns[f"{name}{suffix}"] = pd.Series([getattr(cell, attribute, None) for cell in column])
        else:
            columns[str(name)] = column
    return to_csv(pd.DataFrame(columns))


def to_latex(header: Sequence[str], rows: Sequence[Sequence[str]], numeric_mask: Sequence[bool]) -> str:
    """Return formatted `rows` as a booktabs `tabular`, with the `numeric_mask` columns right-aligned."""

    def format_row(cells: Sequence[str]) -> str:
        # LaTeX would parse a leading bracket or star as an argument of the preceding \\ or rule.
        text = " & ".join(escape_control_characters(cell).translate(_LATEX_ESCAPES) for cell in cells)
        prefix = "{}" if text.lstrip().startswith(("[", "*", "(")) else ""
        return prefix + text + r" \\"

    begin_command = (
        r"\begin{tabular}{" + "".join("r" if is_numeric else "l" for is_numeric in numeric_mask) + "}"
    )
    body = [r"\toprule", format_row(header), r"\midrule", *map(format_row, rows), r"\bottomrule"]
    return "\n".join([begin_command, *body, r"\end{tabular}", ""])


def build_archive_url(tables: Mapping[str, bytes | str]) -> str:
    """Return the data URL of a deterministic ZIP file that has each of `tables` as NAME.csv."""
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as zip_file:
        for name, content in tables.items():
            zip_file.writestr(zipfile.ZipInfo(f"{name}.csv"), content, zipfile.ZIP_DEFLATED)
    return build_data_url(buffer.getvalue(), "zip")
