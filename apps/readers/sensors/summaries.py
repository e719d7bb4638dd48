"""The count, least value, sum and greatest value of some readings."""

import math
from typing import NamedTuple

from .readings import Reading

Summary = tuple[int, float, float, float]
Summarised = tuple[str, float, Summary]  # stands for several readings of one sensor and window, none of which is late

NO_READINGS: Summary = (0, math.inf, -0.0, -math.inf)  # merging it changes nothing


class Windowing(NamedTuple):
    """What a source must know to summarise readings. A `lateness` of None means that no reading is late."""

    window: float
    lateness: float | None


def summary_of(reading: Reading | Summarised) -> tuple[str, Summary]:
    sensor, _, value = reading
    return sensor, value if type(value) is tuple else (1, value, value, value)  # type: ignore[return-value]


def merge(a: Summary, b: Summary) -> Summary:
    return a[0] + b[0], a[1] if a[1] < b[1] else b[1], a[2] + b[2], a[3] if a[3] > b[3] else b[3]
