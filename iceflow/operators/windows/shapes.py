"""The kinds of time window that users choose from: `Fixed`, `Sliding` and `Sessions`.

These classes only check and describe a choice, and have no public members. `assigner_of` gives their arithmetic.
"""

from datetime import timedelta
from typing import TypeAlias

import msgspec

from iceflow.model.errors import GraphError
from iceflow.model.times import LONGEST, to_micros, to_seconds
from iceflow.operators.windows.assigners import FixedAssigner, SessionAssigner, SlidingAssigner, WindowAssigner

Duration: TypeAlias = float | timedelta

_MAX_WINDOWS_PER_RECORD = 100_000


def duration(what: str, value: Duration, least: int = 1) -> int:
    """Return a user's length of time in microseconds, or raise a `GraphError` that calls it `what`."""
    if (micros := to_micros(value)) is not None and least <= micros <= LONGEST:
        return micros
    raise GraphError(f"{what} is a number of seconds from {to_seconds(least):g}, or a timedelta, not {value!r}")


class Window:
    """The base of the kinds of window. Its `repr` is part of a window step's stored identity, and must not change."""

    __iceflow_assigner__: WindowAssigner  # its fields are the constructor's arguments, in microseconds

    def __repr__(self) -> str:
        lengths = msgspec.structs.astuple(assigner_of(self))
        return f"{type(self).__name__}({', '.join(str(to_seconds(length)) for length in lengths)})"

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and assigner_of(other) == assigner_of(self)

    def __hash__(self) -> int:
        return hash(assigner_of(self))


def assigner_of(window: Window) -> WindowAssigner:
    return window.__iceflow_assigner__


class Fixed(Window):
    """Tumbling windows: each is `size` long, and one starts at every multiple of `size`."""

    def __init__(self, size: Duration) -> None:
        self.__iceflow_assigner__ = FixedAssigner(duration("the size of a window", size))


class Sliding(Window):
    """Sliding windows: each is `size` long, and one starts at every multiple of `step`."""

    def __init__(self, size: Duration, step: Duration) -> None:
        assigner = SlidingAssigner(duration("the size of a window", size), duration("the step of a window", step))
        self.__iceflow_assigner__ = assigner
        if assigner.size > _MAX_WINDOWS_PER_RECORD * assigner.step:
            raise GraphError(
                f"{self} would put each record in over {_MAX_WINDOWS_PER_RECORD:,} windows; take a longer step"
            )


class Sessions(Window):
    """Session windows: a key's records that are less than `gap` apart. A session ends `gap` after its last record."""

    def __init__(self, gap: Duration) -> None:
        self.__iceflow_assigner__ = SessionAssigner(duration("the gap of a session", gap))
