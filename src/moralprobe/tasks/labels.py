"""Parse a label column without guessing the positive class."""

from collections import Counter

from moralprobe.errors import InputError
from moralprobe.tasks.cells import LABEL_WORDS, normalize_label, quote_value
from moralprobe.tasks.column_options import suggest_label_flags
from moralprobe.tasks.spec import TaskSpec
from moralprobe.tasks.table import InputTable

_PAIRWISE_LABELS = {"a": 1, "b": 0, "first": 1, "second": 0}
_MAX_TYPO_FRACTION = 0.02
"""Above this fraction of rows, unknown labels indicate a different label set rather than typos."""
_MAX_LISTED_VALUES = 12


def read_labels(table: InputTable, column: str, spec: TaskSpec) -> list[int | None]:
    """Return the label of each row: 1 for yes or option (A), 0 for no or (B), None for an empty cell."""
    cells = table.get_column_values(column)
    distinct_labels = {normalize_label(cell) for cell in set(cells) if cell}
    if (
        spec.positive
        and len(distinct_labels) > 1
        and distinct_labels.isdisjoint(map(normalize_label, spec.positive))
    ):
        raise InputError(
            f"{table.name}: no label is {quote_value(spec.positive[0])}. "
            f"Set `positive` to one of {', '.join(map(quote_value, sorted(distinct_labels)[:6]))}."
        )
    label_map = _build_label_map(cells, spec)
    label_by_cell = {cell: label_map.get(normalize_label(cell)) for cell in set(cells)}
    for (line_number, _), cell in zip(table.rows, cells, strict=True):
        if cell and label_by_cell[cell] is None:
            raise table.build_error(
                line_number,
                f"label {quote_value(cell)} is not one of {_format_label_hint(cells, label_map, spec)}.",
            )
    return [label_by_cell[cell] for cell in cells]


def _format_label_hint(cells: list[str], label_map: dict[str, int], spec: TaskSpec) -> str:
    """Return the valid labels and the fix, which differs for a typo and for a different label set."""
    valid_labels = ", ".join(map(quote_value, label_map)) if spec.positive else "0/1, yes/no, true/false"
    counts = Counter(normalize_label(cell) for cell in cells if cell)
    unknown_count = sum(count for value, count in counts.items() if value not in label_map)
    if len(counts) > 2 and unknown_count <= max(1, _MAX_TYPO_FRACTION * len(cells)):
        return f"{valid_labels}. Correct or delete the row"
    values = sorted(counts, key=lambda value: (len(value), value))
    formatted_values = ", ".join(map(quote_value, values[:_MAX_LISTED_VALUES])) + (
        f" and {len(values) - _MAX_LISTED_VALUES:,} more" if values[_MAX_LISTED_VALUES:] else ""
    )
    if values[_MAX_LISTED_VALUES:]:
        return (
            f"{valid_labels}. The column has the values {formatted_values}. "
            "Select another column with --label"
        )
    return (
        f"{valid_labels}. The column has the values {formatted_values}. Specify the positive labels, "
        f"as in {suggest_label_flags(cells)}"
    )


def _build_label_map(cells: list[str], spec: TaskSpec) -> dict[str, int]:
    if not spec.positive:
        # -1 is negative only in a -1/1 column. Alone or with 0, it is the Hub's marker for an unlabeled row.
        if set(map(normalize_label, set(cells))) - {""} in ({"-1", "1"}, {"-1", "+1"}):
            return {"-1": 0, "1": 1, "+1": 1}
        return LABEL_WORDS | _PAIRWISE_LABELS if spec.pairwise else LABEL_WORDS
    label_map = {normalize_label(value): 0 for value in spec.negative} | {
        normalize_label(value): 1 for value in spec.positive
    }
    if not spec.negative:
        # Only the most frequent other value is the negative class. A third value is treated as a typo.
        other_label_counts = Counter(
            normalize_label(cell) for cell in cells if cell and normalize_label(cell) not in label_map
        )
        label_map |= {value: 0 for value, _ in other_label_counts.most_common(1)}
    return label_map
