import numpy as np
import pandas as pd

from moralprobe.store.run_directory import RunDirectory


def assert_same_results(first, second, tolerance=0.0):
    """Assert that the run directories `first` and `second` have equal tables and probe logits."""
    first, second = RunDirectory.open_completed(first), RunDirectory.open_completed(second)
    assert list(first.tables) == list(second.tables)
    for name in first.tables:
        pd.testing.assert_frame_equal(
            first.tables[name], second.tables[name], rtol=tolerance, atol=tolerance, obj=name
        )
    for name, values in first.read_arrays("probes").items():
        np.testing.assert_allclose(
            second.read_arrays("probes")[name], values, rtol=0, atol=tolerance, err_msg=name
        )
