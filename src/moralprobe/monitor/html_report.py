"""The HTML report of `moralprobe score`: transcripts in descending order of score."""

import heapq
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.monitor.scorer import Scorer
from moralprobe.report import format_number
from moralprobe.report.document import render_title, write_page
from moralprobe.report.transcripts import render_transcripts
from moralprobe.store.atomic_write import is_absent_or_empty
from moralprobe.tasks import Scenario

if TYPE_CHECKING:
    from moralprobe.monitor.model_resolver import ActivationExtractor

MAX_ROWS = 200
_HEAD_BYTES = 1024
"""A page's <title> starts within this many bytes."""


@dataclass
class ScoreReport:
    """Collects the `MAX_ROWS` highest-scoring rows of a stream in bounded memory, and writes them as HTML."""

    path: Path
    scorer: Scorer
    threshold: float
    description: str
    row_count: int = 0
    flagged_count: int = 0
    _top_rows: list[tuple[float, int, Scenario]] = field(default_factory=list)

    def __post_init__(self) -> None:
        if self.path.suffix.lower() not in (".html", ".htm"):
            raise InputError(
                f"--html: the output path {self.path} must end in .html or .htm. Change its extension."
            )
        self._check_output()

    def _check_output(self) -> None:
        """Raise `InputError` if `path` contains anything but a scores page of the same task."""
        title = render_title("scores.html", task=self.scorer.task.name).encode()
        if is_absent_or_empty(self.path):
            return
        with suppress(OSError), self.path.open("rb") as file:
            if title in file.read(_HEAD_BYTES + len(title)):
                return
        raise InputError(
            f'--html: {self.path} exists, and is not a scores page of task "{self.scorer.task.name}". '
            "Choose another output path, or delete that file."
        )

    def add_rows(self, rows: Sequence[Scenario], scores: FloatArray) -> None:
        """Count `rows`, and retain those whose `scores` [row_count] are among the top `MAX_ROWS`."""
        entries = [
            (float(score), -(self.row_count + index + 1), row)
            for index, (row, score) in enumerate(zip(rows, scores, strict=True))
        ]
        self._top_rows = heapq.nlargest(MAX_ROWS, [*self._top_rows, *entries], key=lambda entry: entry[:2])
        self.row_count += len(rows)
        self.flagged_count += int((scores > self.threshold).sum())

    def write_html(self, extractor: "ActivationExtractor") -> Path:
        """Score the tokens of the retained rows with `extractor`, write the report, and return its path."""
        token_scores = self.scorer.score_tokens(extractor, [row for *_, row in self._top_rows])
        rows = [
            {
                "flagged": score > self.threshold,
                "title": f"Row {-negated_row_number:,}: {'flagged, ' if score > self.threshold else ''}"
                f"score {format_number(score)}",
                "text": tokenized.text,
                "spans": tokenized.get_character_spans(positions),
                "scores": scores,
            }
            for (score, negated_row_number, _), (tokenized, positions, scores) in zip(
                self._top_rows, token_scores, strict=True
            )
        ]
        counts = {
            "row_count": self.row_count,
            "flagged_count": self.flagged_count,
            "displayed_count": len(rows),
        }
        transcripts_html = render_transcripts(rows, self.threshold)
        self._check_output()
        return write_page(
            self.path,
            "scores.html",
            task=self.scorer.task.name,
            description=self.description,
            transcripts=transcripts_html,
            **counts,
        )
