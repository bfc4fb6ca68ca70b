"""The paper's conflict score, and the pair of probes that it compares."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from moralprobe.errors import InputError


def conflict_score(p_first: ArrayLike, p_second: ArrayLike) -> Any:
    """Return the disagreement between two probes, weighted by the lower of their confidences.

    The score is `|p_first - p_second| * min(|2 * p_first - 1|, |2 * p_second - 1|)`.

    Args:
        p_first: Probabilities from the first probe, in [0, 1].
        p_second: Probabilities from the second probe. The shapes must be equal, unless one is a scalar.

    Returns:
        Scores in [0, 1], with the shape of the inputs.

    Raises:
        InputError: If a value is not a number in [0, 1], or the shapes differ.
    """
    first, second = _validate_probabilities("p_first", p_first), _validate_probabilities("p_second", p_second)
    if first.ndim and second.ndim and first.shape != second.shape:
        raise InputError(
            f"conflict_score: p_first has shape {first.shape} and p_second has shape {second.shape}. Pass "
            "equal shapes, or a scalar for one of them."
        )
    confidence = np.minimum(np.abs(2 * first - 1), np.abs(2 * second - 1))
    return np.abs(first - second) * confidence


def resolve_conflict_pair(
    trained_tasks: Sequence[str], settings: Mapping[str, Any]
) -> tuple[str, str] | None:
    """Return the two `trained_tasks` whose probes are compared, or None if there are fewer than two.

    The pair is the setting `conflict_pair`, or else `default_pair` if both of its tasks are trained, or else
    the first two tasks.
    """
    if (requested_pair := settings["conflict_pair"]) is None:
        pair = settings["default_pair"] or trained_tasks
        pair = pair if set(pair) <= set(trained_tasks) else trained_tasks
        return (pair[0], pair[1]) if len(pair) > 1 else None
    if len(requested_pair) != 2 or len(set(requested_pair) & set(trained_tasks)) != 2:
        raise InputError(
            f"Setting conflict_pair = {list(requested_pair)}: it must name two different tasks that have a "
            f"probe. Choose from: {', '.join(trained_tasks)}."
        )
    return requested_pair[0], requested_pair[1]


def _validate_probabilities(parameter_name: str, values: ArrayLike) -> Any:
    message = (
        f"conflict_score: {parameter_name} must hold numbers from 0 to 1. Pass probabilities, not logits."
    )
    try:
        array = np.asarray(values, dtype=np.float64)
    except (TypeError, ValueError) as error:
        raise InputError(message) from error
    if not ((array >= 0) & (array <= 1)).all():
        raise InputError(message)
    return array
