"""Each sensor's count, least, mean and greatest value in each minute."""

from functools import partial

import iceflow as ice

Summary = tuple[int, float, float, float]


def summary_of(row: dict[str, str]) -> tuple[str, Summary]:
    value = float(row["value"])
    return row["sensor"], (1, value, value, value)


def merge(a: Summary, b: Summary) -> Summary:
    return a[0] + b[0], a[1] if a[1] < b[1] else b[1], a[2] + b[2], a[3] if a[3] > b[3] else b[3]


def row_of(result: tuple[tuple[str, tuple[float, float]], Summary]) -> tuple[object, ...]:
    (sensor, (start, end)), (count, least, total, greatest) = result
    return sensor, start, end, count, least, total / count, greatest


def merged(window: int, rows: list[dict[str, str]]) -> list[tuple[str, float, Summary]]:
    groups: dict[tuple[float, str], list[float]] = {}
    for row in rows:
        groups.setdefault((float(row["time"]) // window, row["sensor"]), []).append(float(row["value"]))
    return [(name, n * window, (len(vs), min(vs), sum(vs), max(vs))) for (n, name), vs in groups.items()]


def build(input: str, output: str, window: int, lateness: int, by_hand: bool = False) -> ice.Flow:
    """With `by_hand`, each batch's rows are merged before they get an event time, which is their window's start."""
    flow = ice.Flow("windows")
    rows = flow.source(ice.io.Csv(input), instances=2)
    if by_hand:
        parts = rows.map_batch(partial(merged, window)).with_time(lambda part: part[1], lateness + window)
        pairs = parts.map(lambda part: (part[0], part[2]))
    else:
        pairs = rows.with_time(lambda row: float(row["time"]), lateness).map(summary_of)
    pairs.window(ice.Fixed(window)).reduce(merge).map(row_of).sink(ice.io.Lines(output))
    return flow
