"""What `group_by` and `aggregate` were asked for, and the rules that hold however that is computed.

As in SQL, aggregates pass over None, and None is a key like any other. NaN equals NaN, and is greater than any number.
"""

from decimal import Decimal
from functools import cached_property
from typing import Literal, NamedTuple

from iceflow.model.errors import OR_SKIP, RecordError

START, END = "start", "end"  # the columns with a window's bounds
SUM_DIGITS = 38  # a sum of decimals may have this many, and a sum of ints has 64 bits


class Aggregate(NamedTuple):
    """One of the functions in `ice.agg`, with the column that it reads. Only `count` may have none."""

    function: Literal["count", "sum", "min", "max", "mean", "count_distinct"]
    column: str | None

    def __repr__(self) -> str:
        return f"{self.function}({'' if self.column is None else repr(self.column)})"

    @property
    def parts(self) -> tuple["Aggregate", ...]:
        """The aggregates that it is computed from. Each of those can be merged from its values for parts of a group."""
        return (self._replace(function="sum"), self._replace(function="count")) if self.function == "mean" else (self,)


class Grouping:
    """The key columns of a `group_by`, and its aggregates by the names of their results."""

    def __init__(self, keys: tuple[str, ...], results: dict[str, Aggregate]) -> None:
        self.keys, self.results = keys, results

    @cached_property
    def parts(self) -> list[Aggregate]:
        """What is stored for each group. Neither the names nor the order of the results may matter to a resumed run."""
        return sorted({part for result in self.results.values() for part in result.parts}, key=repr)

    @cached_property
    def columns(self) -> list[str]:
        """The columns that it reads."""
        return list(dict.fromkeys([*self.keys, *(part.column for part in self.parts if part.column is not None)]))

    def stored_options(self) -> dict[str, str]:
        return {"group_by": ", ".join(map(repr, self.keys)), "aggregate": ", ".join(map(repr, self.parts))}


def fits_64_bits(total: int | Decimal) -> bool:
    return -(2**63) <= total < 2**63


def cannot_add(column: str | None, kind: object) -> RecordError:
    return RecordError(
        f"sum and mean add up numbers, and the column {column!r} has {kind}; convert it before this step"
    )


def cannot_compare(column: str | None, kind: object) -> RecordError:
    return RecordError(
        f"the column {column!r} has {kind}, which can be neither a key of group_by nor compared by min, max or "
        f"count_distinct; select a single value from it"
    )


def overflow(name: str, aggregate: Aggregate, total: int | Decimal) -> RecordError:
    of_ints = isinstance(total, int)
    limit = "a 64-bit integer" if of_ints else f"a decimal of {SUM_DIGITS} digits"
    return RecordError(
        f"{name}={aggregate!r} overflows: {total} does not fit {limit}; cast the column {aggregate.column!r} to "
        f"{'a decimal or ' * of_ints}a float, {OR_SKIP}"
    )
