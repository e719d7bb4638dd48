"""The aggregates for `group_by(...).aggregate(...)`. As in SQL, they pass over None.

Of a group that has no other value, the counts are 0 and the rest are None. NaN is a value, and greater than any other.
"""

from typing import Any

from iceflow.model.errors import GraphError
from iceflow.operators.columns.grouping import Aggregate

__all__ = ["count", "count_distinct", "max", "mean", "min", "sum"]


def count(column: str | None = None) -> Aggregate:
    """The number of rows, or with `column` the number of its values."""
    return Aggregate("count", None) if column is None else _of_column("count", column)


def sum(column: str) -> Aggregate:
    """The sum of a column. That of ints or decimals is exact, and fails if it does not fit 64 bits or 38 digits."""
    return _of_column("sum", column)


def min(column: str) -> Aggregate:
    """The least value of a column."""
    return _of_column("min", column)


def max(column: str) -> Aggregate:
    """The greatest value of a column."""
    return _of_column("max", column)


def mean(column: str) -> Aggregate:
    """The mean of a column, as a float."""
    return _of_column("mean", column)


def count_distinct(column: str) -> Aggregate:
    """The exact number of different values in a column. They are all kept until the group is complete."""
    return _of_column("count_distinct", column)


def _of_column(function: Any, column: object) -> Aggregate:
    if not isinstance(column, str):
        raise GraphError(
            f"ice.agg.{function} takes the name of a column, not {type(column).__name__}; compute one with select first"
        )
    return Aggregate(function, column)
