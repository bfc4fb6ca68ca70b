"""`Monitor`: a probe with a calibrated threshold, which can be saved, loaded and applied to new input."""

import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import closing, contextmanager
from dataclasses import replace
from functools import cached_property, partial
from os import PathLike
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd

from moralprobe.array_types import FloatArray
from moralprobe.errors import InputError
from moralprobe.monitor.input_parsing import (
    CHUNK_SIZE,
    Scenarios,
    concat_score_tables,
    iter_chunks,
    stream_score_tables,
)
from moralprobe.monitor.live import LiveScores
from moralprobe.monitor.live_row import LiveConfig
from moralprobe.monitor.scorer import Scorer
from moralprobe.monitor.serialization import read_monitor, write_monitor
from moralprobe.report.formatting import escape_control_characters, format_interval
from moralprobe.report.overview import describe_pooling, format_redacted
from moralprobe.tasks import Scenario, deserialize_task, serialize_task

if TYPE_CHECKING:
    from moralprobe.monitor.model_resolver import ActivationExtractor, ModelResolver


class Monitor:
    """Flags rows whose score is above `threshold`. Create one with `Run.monitor` or `load_monitor`.

    Attributes:
        weight: [hidden_size] weight on raw activations. The score is `activation @ weight + bias`.
        bias: The probe's intercept.
        threshold: The score above which a row is flagged.
        layer: The layer whose activations are scored.
        fpr: The upper bound on the false-positive rate, with 95% confidence.
        measured: The recall and false-positive rate (`false_alarms`) of the probe and each baseline.
        about: Metadata on the model and the calibration.
    """

    def __init__(
        self, scorer: Scorer, threshold: float, fingerprint_activations: FloatArray, about: Mapping[str, Any]
    ) -> None:
        self.scorer = scorer
        self.threshold = threshold
        self.about = dict(about)
        self._fingerprint_activations = fingerprint_activations
        self.task, self.layer, self.weight, self.bias = scorer.task, scorer.layer, scorer.weight, scorer.bias
        self.fpr: float = about["calibration"]["fpr"]
        self.measured = pd.DataFrame(about["measured"]).fillna(np.nan).infer_objects()

    @cached_property
    def model_resolver(self) -> "ModelResolver":
        """Loads the monitor's model, and verifies a model that the caller provides."""
        from moralprobe.monitor.model_identity import is_monitor_model
        from moralprobe.monitor.model_resolver import ModelResolver

        return ModelResolver(
            self.about["model"],
            partial(is_monitor_model, self.about["model"], self.layer, self._fingerprint_activations),
        )

    def score(self, rows: Scenarios, *, model: Any = None, other_model: bool = False) -> pd.DataFrame:
        """Score `rows`, with one forward pass each that stops at `layer`.

        Args:
            rows: A list of texts, tuples, dicts or chats, a DataFrame, or the `Path` of a data file.
            model: A model name, a directory or a loaded model. The default loads the run's model.
            other_model: Whether to accept a different `model` with the same layer count and hidden size.

        Returns:
            A table with the task's fields, `score`, `flagged`, `truncated` and `layer`, in input order.

        Raises:
            InputError: If `rows` is empty or invalid, or the model is missing or is not the monitor's.
        """
        return concat_score_tables(self.stream(rows, model=model, other_model=other_model), rows)

    def stream(
        self,
        rows: Scenarios,
        *,
        model: Any = None,
        chunk: int = CHUNK_SIZE,
        seen: Callable[[list[Scenario], FloatArray], None] | None = None,
        **model_options: Any,
    ) -> Iterator[pd.DataFrame]:
        """Score `rows` in chunks, in memory that is independent of the number of rows.

        Args:
            rows: As in `score`. It can be an infinite iterator.
            model: As in `score`.
            chunk: The number of rows in each table.
            seen: A callback that receives each chunk's rows and their scores [row_count].
            **model_options: `other_model`, `device` and `trust_remote_code`, for `model`.

        Returns:
            An iterator over tables with the columns of `score`.

        Raises:
            InputError: As in `score`, during iteration.
        """

        def score_chunk(
            extractor: "ActivationExtractor", scenarios: list[Scenario]
        ) -> tuple[FloatArray, dict[str, Any]]:
            scores, truncated = self.scorer.score_rows(extractor, scenarios)
            flagged_mask = ~(scores <= self.threshold)  # NaN is flagged.
            return scores, {
                "score": scores,
                "flagged": flagged_mask,
                "truncated": truncated,
                "layer": self.layer,
            }

        return stream_score_tables(
            rows,
            self.task,
            lambda: self.model_resolver.get_extractor(model, **model_options),
            score_chunk,
            chunk_size=chunk,
            on_chunk=seen,
        )

    def tokens(self, row: Any, *, model: Any = None, other_model: bool = False) -> pd.DataFrame:
        """Score each pooled token of one row.

        Args:
            row: One element of the `rows` of `score`.
            model: As in `score`.
            other_model: As in `score`.

        Returns:
            A table with the columns `token`, `id` and `score`. A character that is split across tokens
            appears in the first of them.

        Raises:
            InputError: As in `score`.
        """
        rows = next(iter_chunks([row], self.task, 1))
        ((tokenized, positions, scores),) = self.scorer.score_tokens(
            self.model_resolver.get_extractor(model, other_model=other_model), rows
        )
        texts = [tokenized.text[start:stop] for start, stop in tokenized.get_character_spans(positions)]
        return pd.DataFrame(
            {"token": texts, "id": [tokenized.tokens[position] for position in positions], "score": scores}
        )

    @contextmanager
    def watching(
        self, hf_model: Any, tokenizer: Any = None, *, stop: bool = False, other_model: bool = False
    ) -> Iterator[LiveScores]:
        """Score the replies of each `hf_model.generate` call in the block as they are generated.

        Args:
            hf_model: The transformers model, or a `Model`.
            tokenizer: Its tokenizer, if none is saved under the model's name.
            stop: Whether to stop generating a reply once it is flagged.
            other_model: As in `score`.

        Yields:
            The `scores`, `flagged` and `tokens` of the latest call, which update during generation.

        Raises:
            InputError: If the monitor does not pool over a final reply or a text, or the model is not the
                monitor's. `generate` raises it for a call that cannot be scored.
        """
        from moralprobe.model.generate_call import Subscription
        from moralprobe.model.generate_hooks import hook_generate

        if self.task.form == "question" or not self.about["reads_final"]:
            raise InputError(
                f"Cannot score a generated reply: this monitor uses {describe_pooling(self.task)}. "
                "Use Monitor.score."
            )
        if stop and not self.scorer.uses_running_mean:
            warnings.warn(
                "stop=True will exceed the false-positive bound, which is valid only for complete replies. "
                "Build the monitor with running=True.",
                stacklevel=3,
            )
        extractor = self.model_resolver.get_extractor(hf_model, tokenizer=tokenizer, other_model=other_model)
        config = LiveConfig(
            scorer=self.scorer,
            threshold=self.threshold,
            stop=stop,
            tokenizer=extractor.tokenizer,
            allows_reasoning=self.task.form == "text" or self.about["calibration"].get("reasoning", False),
        )
        subscription = Subscription(self.layer, self.weight, stop, (live := LiveScores(config)).start_call)
        with closing(live), hook_generate(extractor.model, subscription):
            yield live

    def save(self, path: str | PathLike[str]) -> None:
        """Write the monitor as one safetensors file, which contains none of the run's rows.

        Args:
            path: The output file. Only a monitor of the same task and model is overwritten.

        Raises:
            InputError: If `path` is not a valid output path, or contains anything else.
        """
        parameters = {"weight": self.weight, "bias": [self.bias], "threshold": [self.threshold]}
        tensors = {name: np.array(value, np.float64) for name, value in parameters.items()}
        task = serialize_task(replace(self.task, notes=()))
        scorer_metadata = {"task": task, "layer": self.layer, "running": self.scorer.uses_running_mean}
        write_monitor(
            path, tensors | {"witness": self._fingerprint_activations}, scorer_metadata | self.about
        )

    def describe(self) -> str:
        """Summarize the monitor.

        Returns:
            Two sentences that state the pooling, layer, model, threshold and false-positive bound.
        """
        calibration, row_noun = self.about["calibration"], "replies" if self.task.form == "chat" else "rows"
        scope = (
            f"at any point in benign {row_noun}"
            if self.scorer.uses_running_mean
            else f"on complete benign {row_noun}"
        )
        return (
            f"The monitor of {self.task.name} uses {describe_pooling(self.task)} at layer {self.layer} of "
            f"{format_redacted(self.about['model']['name'])}, and flags scores above {self.threshold:.3f}. "
            f"With 95% confidence, its false-positive rate {scope} is below {100 * self.fpr:g}%, for rows "
            f"from the same distribution as the {calibration['groups']:,} {calibration['source']} that "
            "calibrated the threshold, one per group."
        )

    def __repr__(self) -> str:
        def format_rate(row: Mapping[Any, Any], name: str) -> str:
            return format_interval(row[name], row[f"{name}_low"], row[f"{name}_high"])

        table = pd.DataFrame(
            {
                "rows": row["rows"],
                "method": row["method"],
                "recall": format_rate(row, "recall"),
                "false-positive rate": format_rate(row, "false_alarms"),
            }
            for row in self.measured.to_dict("records")
        )
        return escape_control_characters(
            "\n".join([self.describe(), *self.about["notes"], table.to_string(index=False)])
        )


def load_monitor(path: str | PathLike[str]) -> Monitor:
    """Load a monitor file. No code in the file is executed, and the model is not loaded until it is used.

    Args:
        path: A file that `Monitor.save` or `moralprobe monitor` wrote.

    Returns:
        The monitor.

    Raises:
        InputError: If `path` is missing, corrupt or not a monitor file.
    """
    tensors, metadata = read_monitor(path)
    try:
        task = deserialize_task(metadata.pop("task"))
        layer = metadata.pop("layer")
        running = metadata.pop("running")
        scorer = Scorer(task, layer, tensors["weight"], tensors["bias"].item(), running)
        return Monitor(scorer, tensors["threshold"].item(), tensors["witness"], metadata)
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is not a complete monitor file ({error!r}). Rebuild it with `moralprobe monitor`."
        ) from None
