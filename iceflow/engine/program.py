"""A graph together with the code that it runs."""

from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from os import PathLike
from typing import Any, Protocol

from iceflow.engine.actor import Actor
from iceflow.model.errors import ConfigError
from iceflow.model.graph import Graph
from iceflow.model.tags import Tag


@dataclass(frozen=True)
class Transform:
    """A stateless step that runs inside its producer: it makes the output `to` of what is sent on `source`."""

    step: str
    source: str
    to: str
    apply: Callable[[list[Any], Tag], list[Any] | Awaitable[list[Any]]]
    batch: int | None = 2048  # the most records in one call; None for all there are


@dataclass(frozen=True)
class Combine:
    """Like a `Transform`, but it merges the values of equal keys over a whole commit, ahead of a keyed shuffle."""

    step: str
    source: str
    to: str
    merge: Callable[[Any, Any], Any]


@dataclass(frozen=True)
class Program:
    graph: Graph
    actors: Mapping[str, Actor]  # each instance runs a copy
    fused: Mapping[str, tuple[Transform | Combine, ...]] = field(default_factory=dict)

    def check(self, actor: str) -> None:
        """Ask an actor whether it could run on this host."""
        try:
            self.actors[actor].check()
        except ConfigError as error:
            raise ConfigError(f"actor {actor!r}: {error}") from None


class Runner(Protocol):
    """Runs a program to its end and returns the report."""

    def __call__(
        self, program: Program, *, workers: int, state: str | PathLike[str] | None, timeout: float | None
    ) -> dict[str, Any]: ...
