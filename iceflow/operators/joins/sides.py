"""The two sides of a join, and which of them keep the values that find no match."""

from collections.abc import Collection, Iterable
from typing import Any, Literal, TypeAlias

from iceflow.model.errors import GraphError

How: TypeAlias = Literal["inner", "left", "right", "outer"]

LEFT, RIGHT = SIDES = ("left", "right")
OTHER_SIDE = {LEFT: RIGHT, RIGHT: LEFT}
OUTER_SIDES: dict[str, tuple[str, ...]] = {"inner": (), "left": (LEFT,), "right": (RIGHT,), "outer": SIDES}


def check_how(step: str, how: object, allowed: Collection[str] = OUTER_SIDES.keys()) -> None:
    if not isinstance(how, str) or how not in allowed:
        *others, last = (f'"{kind}"' for kind in allowed)
        raise GraphError(f"`how` of {step} is {', '.join(others)} or {last}, not {how!r}")


def kind_of_join(how: str, step: str) -> str:
    """Return the words by which stored state knows a join, such as "left join"."""
    return step if how == "inner" else f"{how} {step}"


def matches(pairs: Iterable[Any], partners: Iterable[Iterable[Any]], *, is_left: bool) -> list[Any]:
    """Return the results for as many of a side's pairs as there are lists of their partners."""
    found = zip(pairs, partners, strict=False)
    if is_left:
        return [(key, (value, partner)) for (key, value), some in found for partner in some]
    return [(key, (partner, value)) for (key, value), some in found for partner in some]


def unmatched(side: str, value: Any) -> tuple[Any, Any]:
    """Return the two halves of the result for a value of this side that has found no match."""
    return (value, None) if side == LEFT else (None, value)
