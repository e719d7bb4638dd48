"""Steps on columns, for both kinds of seed."""

import pyarrow as pa
import pyarrow.compute as pc

import iceflow as ice

# Limits that flows this small would never reach. With these values, chunks are cut and merged all the time.
SMALL_CHUNKS = {
    "iceflow.operators.columns.chunks._MOST_ROWS": 7,
    "iceflow.operators.columns.chunks._PART_ROWS": 2,
    "iceflow.operators.columns.chunks._SMALL_ROWS": 3,
    "iceflow.operators.columns.chunks._MOST_SMALL": 2,
    "iceflow.operators.columns.chunks._LEAST_TO_MERGE": 2,
    "iceflow.operators.columns.actors._ROWS_AT_ONCE": 10,
    "iceflow.operators.columns.lifting._LEAST_TO_MERGE": 1,
}


def as_dicts(pairs):
    return pairs.map(lambda pair: {"key": pair[0], "value": pair[1]})


def as_columns(pairs, **options):
    return as_dicts(pairs).map_arrow(pa.table, **options)


def as_pair(row):
    return row["key"], row["value"]


def sums_by_key(columns, **options):
    """Give the same pairs as `keyed_reduce(add)` would, by way of an expression on either side."""
    doubled = columns.select("key", twice=pc.field("value") * 2)
    sums = doubled.group_by("key").aggregate(twice=ice.agg.sum("twice"), **options)
    return sums.select("key", value=pc.field("twice") / 2).map(as_pair)


def sums_in_windows(timed, window, **options):
    return timed.group_by("key").window(window).aggregate(value=ice.agg.sum("value"), **options)


def windows_of(time, size, step):
    """Return the starts of the sliding windows that have this time."""
    return range(time - time % step, time - size, -step)
