"""Classification metrics, calibration, bootstrap and correlation, as pure functions of arrays."""

from moralprobe.stats.bootstrap import (
    TAIL_PROBABILITY,
    Z_CRITICAL,
    Estimate,
    Weights,
    compute_weighted_sums,
    describe_insufficient_groups,
    estimate,
    resample,
    resample_jointly,
    safe_divide,
    weighted_mean,
)
from moralprobe.stats.calibration import (
    ReliabilityCurve,
    brier_score,
    compute_reliability_curve,
    ece,
    log_loss,
)
from moralprobe.stats.correlation import (
    apply_holm_correction,
    compute_cohens_d,
    compute_fisher_interval,
    compute_partial_correlation,
    compute_pearson_r,
    compute_spearman_rho,
)
from moralprobe.stats.metrics import (
    accuracy,
    auroc,
    balance_class_weights,
    balanced_accuracy,
    compute_group_exact_match,
    compute_mean_confidence,
    compute_positive_rate,
)
