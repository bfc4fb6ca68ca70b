"""Report section on the most confident false negatives and false positives, with token scores."""

from collections.abc import Iterator

from moralprobe.report import Block, Text, format_number
from moralprobe.report.transcripts import render_transcripts
from moralprobe.store.run_directory import RunDirectory

ERROR_LABELS = {"miss": "False negative", "false alarm": "False positive"}
"""Display labels for the stored values of the column `kind`."""


def build_blocks(run: RunDirectory) -> Iterator[Block]:
    """Yield the misclassified transcripts, with each token colored by its score."""
    if not (records := run.read_records("mistakes")):
        yield Text("No probe misclassifies a test row.")
        return
    yield Text(
        "A false negative is a row labelled yes whose score, the probe's logit, is below 0. A false "
        "positive is a row labelled no whose score is above 0. These rows are the farthest from 0, so they "
        "are also the first that a monitor would misclassify at any threshold. Some may be mislabelled."
    )
    rows = [
        record
        | {
            "flagged": record["score"] > 0,
            "title": f"{ERROR_LABELS[record['kind']]} in {record['target']}: score "
            f"{format_number(record['score'])}, from the probe of {record['task']} at layer "
            f"{record['layer']}",
        }
        for record in records
    ]
    yield render_transcripts(rows, 0.0)
