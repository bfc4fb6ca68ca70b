"""Randomly initialized models as the null distribution of a statistic."""

from collections.abc import Callable, Iterable

import numpy as np

from moralprobe.analyses.common.refit_intervals import estimate_with_refit_variance, widen_interval
from moralprobe.array_types import FloatArray
from moralprobe.stats import Estimate
from moralprobe.study.cost_estimation import count_pending_tokens
from moralprobe.study.study import UNTRAINED_VIEW, Read, Study, View


def count_extra_untrained_tokens(study: Study, get_reads: Callable[[View], Iterable[Read]]) -> int:
    """Return the maximum token count of `estimate_gain_over_untrained` beyond its first model."""
    extra_model_count = study.settings.untrained_copies - 1
    return extra_model_count and extra_model_count * count_pending_tokens(study, get_reads(View(untrained=2)))


def estimate_gain_over_untrained(
    study: Study,
    trained_grid: FloatArray,
    compute_grid: Callable[[View], FloatArray],
    *,
    null_value: float = 0.0,
) -> Estimate:
    """Return `trained_grid` minus the result of `compute_grid` on randomly initialized models.

    Grids are [1 + refit_count, 1 + bootstrap_count]. The bootstrap does not capture the variance between
    initializations. So if the gain over one model is significantly above `null_value`, it is recomputed over
    `untrained_copies` models, and the interval is widened by the prediction variance of a new initialization.
    """
    untrained_grids = [compute_grid(UNTRAINED_VIEW)]
    gain = estimate_with_refit_variance(trained_grid - untrained_grids[0])
    model_count = study.settings.untrained_copies
    if not gain.low > null_value or model_count == 1:
        return gain
    grids = np.array(
        untrained_grids
        + [compute_grid(View(untrained=model_index)) for model_index in range(2, model_count + 1)]
    )
    point_estimates, replicates = grids[:, 0, :1], grids[:, 0, 1:]
    # Subtract the model x test-sample interaction variance, which the test bootstrap already includes.
    between_model_variance = max(
        0.0, point_estimates.var(ddof=1) - np.nanmean((replicates - point_estimates).var(axis=0, ddof=1))
    )
    return widen_interval(
        estimate_with_refit_variance(trained_grid - grids.mean(axis=0)),
        np.sqrt(between_model_variance * (1 + 1 / model_count)),
        model_count - 1,
    )
