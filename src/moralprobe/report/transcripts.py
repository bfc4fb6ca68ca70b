"""HTML transcripts whose tokens are colored by score."""

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from typing import Any

import numpy as np
import regex

from moralprobe.report.blocks import Html
from moralprobe.report.document import render_template

Segment = tuple[str, float | None]
"""A substring and its score, which is None if its tokens are not pooled."""


def split_scored_segments(
    text: str, spans: Sequence[Sequence[int]], scores: Sequence[float]
) -> list[Segment]:
    """Split `text` at the character `spans` of its scored tokens, and drop the text after the last span.

    Tokens within one grapheme cluster are merged, and their `scores` are averaged.
    """
    grapheme_bounds = [0, *(match.end() for match in regex.finditer(r"\X", text))]
    merged_spans: list[tuple[int, int, list[float]]] = []
    for (start, stop), score in zip(spans, scores, strict=True):
        grapheme_start = grapheme_bounds[bisect_right(grapheme_bounds, start) - 1]
        grapheme_stop = grapheme_bounds[bisect_left(grapheme_bounds, stop)]
        if merged_spans and (grapheme_start < merged_spans[-1][1] or grapheme_start == grapheme_stop):
            merged_spans[-1] = (
                merged_spans[-1][0],
                max(grapheme_stop, merged_spans[-1][1]),
                [*merged_spans[-1][2], score],
            )
        else:
            merged_spans.append((grapheme_start, grapheme_stop, [score]))
    segments: list[Segment] = []
    offset = 0
    for grapheme_start, grapheme_stop, span_scores in merged_spans:
        segments += [
            (text[offset:grapheme_start], None),
            (text[grapheme_start:grapheme_stop], float(np.mean(span_scores))),
        ]
        offset = grapheme_stop
    return [segment for segment in segments if segment[0]]


def render_transcripts(rows: Sequence[dict[str, Any]], threshold: float) -> Html:
    """Render `rows`, each a dict with `title`, `flagged`, `text`, `spans` and `scores`."""
    segmented_rows = [
        row | {"segments": split_scored_segments(row["text"], row["spans"], row["scores"])} for row in rows
    ]
    distances = [abs(score - threshold) for row in rows for score in row["scores"]]
    scale = float(np.quantile(distances or [1.0], 0.95)) or 1.0
    return Html(render_template("transcripts.html", rows=segmented_rows, threshold=threshold, scale=scale))
