"""Event times and lengths of time, in whatever type they come, are exact to the microsecond."""

from decimal import Decimal
from fractions import Fraction

import numpy as np
import pytest

from iceflow.model.times import event_time, to_micros


@pytest.mark.parametrize("kind", [int, np.int64, Decimal, Fraction])
def test_nanoseconds_are_not_rounded_to_a_float(kind):
    assert event_time(kind(1_700_000_000_999_999_999), "ns") == 1_700_000_000_999_999


@pytest.mark.parametrize(("count", "unit"), [(2 * 10**9, "ns"), (2000, "ms"), (2, "s")])
def test_a_numpy_timedelta_has_its_own_unit(count, unit):
    assert to_micros(np.timedelta64(count, unit)) == 2_000_000
    assert to_micros(np.timedelta64("NaT", unit)) is None
