import pandas as pd

KEY_COLUMNS = ["cell_id", "distribution", "estimator", "estimator_config", "n_examples"]
ROUNDING_TOLERANCE = {"rtol": 1e-4, "atol": 1e-7}
"""The tolerance between runs that were trained in different packs."""


def read_metrics(store):
    """Return the metrics table, read with pandas and sorted. Assert that each key is unique."""
    metrics = pd.read_parquet(f"{store}/metrics")
    assert not metrics.duplicated(KEY_COLUMNS).any()
    return metrics.sort_values(KEY_COLUMNS, ignore_index=True)


def assert_same_metrics(store, other, **tolerance):
    _assert_frames_equal(read_metrics(store), read_metrics(other), tolerance)


def assert_same_run(store, other, **tolerance):
    """Assert that the metrics and the loss curves are equal."""
    assert_same_metrics(store, other, **tolerance)
    curves = (pd.read_parquet(f"{path}/losses") for path in (store, other))
    actual, expected = (c.sort_values(["run_id", "step"], ignore_index=True) for c in curves)
    _assert_frames_equal(actual, expected, tolerance)


def _assert_frames_equal(actual, expected, tolerance):
    """Compare exactly, unless `tolerance` is given."""
    assert not expected.empty
    pd.testing.assert_frame_equal(actual, expected, check_exact=not tolerance, **tolerance)
