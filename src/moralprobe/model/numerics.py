"""Numerical comparison of an optimized computation with its reference."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def matches_reference(compute: Callable[[], Any], expected: Any, dtype: torch.dtype) -> bool:
    """Return whether `compute` succeeds and matches each vector of `expected` to the tolerance of `dtype`.

    For a tuple, only the first element is compared. Non-finite vectors of `expected` are ignored.
    """
    try:
        actual = compute()
    except torch.OutOfMemoryError:
        raise
    except Exception:
        # A changed private API can raise any exception type.
        return False
    actual, expected = (output[0] if isinstance(output, tuple) else output for output in (actual, expected))
    if actual.shape != expected.shape:
        return False
    error, expected_norm = (actual.float() - expected.float()).norm(dim=-1), expected.float().norm(dim=-1)
    is_close = error <= max(1e-4, 8 * torch.finfo(dtype).eps) * expected_norm
    return bool((is_close | ~expected_norm.isfinite()).all())


def compute_relative_error(actual: Tensor, reference: Tensor) -> float:
    """Return norm(`actual` - `reference`) / norm(`reference` - its mean over rows), for [row_count, ...]."""
    error = (actual - reference).double().norm()
    return float(error and error / (reference - reference.mean(dim=0)).double().norm())
