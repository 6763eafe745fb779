import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from ripplewalk.engine.times import to_seconds

pytestmark = pytest.mark.fast


def test_time_unit_is_detected_per_value():
    times = np.array([1.7e9, 1.7e12 + 500, 1.7e15, 1.7e18])
    assert to_seconds(times).tolist() == [1.7e9, 1.7e9 + 0.5, 1.7e9, 1.7e9]
    assert times[2] == 1.7e15


def test_values_outside_plausible_ranges_are_unchanged():
    year_9999 = 253402300799.0
    times = np.array([np.nan, 0, -5, 17, 2e8, year_9999, np.inf, 1e300])
    np.testing.assert_array_equal(to_seconds(times), times)


@given(st.lists(st.floats(0, 1e19)))
def test_to_seconds_is_idempotent(values):
    once = to_seconds(np.array(values))
    np.testing.assert_array_equal(to_seconds(once), once)
