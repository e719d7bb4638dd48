"""Where a TSet is in its flow's graph, and the means by which steps are attached there."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Self, TypeVar

from iceflow.api.side_inputs import Cached
from iceflow.compile.wiring import Port
from iceflow.model.errors import GraphError
from iceflow.model.graph import Link
from iceflow.model.options import StepOptions
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import ERRORS, Combine, Transform

if TYPE_CHECKING:
    from iceflow.api.flow import Flow
    from iceflow.api.tset import TSet

T = TypeVar("T")


class Wired:
    """The half of `TSet` that only this package uses."""

    def __init__(
        self,
        flow: "Flow",
        ports: tuple[Port, ...],
        link: Link | None = None,
        loops: tuple[int, ...] = (),
        *,
        copies: bool = False,
        cached: Cached | None = None,
    ) -> None:
        self._flow = flow
        self._wiring = flow._wiring
        self._outputs = ports
        self._link = link  # how the next step is fed, if that was chosen
        self._loops = loops
        self._copies = copies  # every instance has the same records, as after `all_reduce`
        self._cached = cached
        self._rounds_of: tuple[tuple[int, ...], ...] = ()  # the loops whose own TSet this is, but for stateless steps
        self._sides: Mapping[str, tuple[Port, ...]] = {}  # what the step that makes it sets aside
        flow._note(self)

    @property
    def _ports(self) -> tuple[Port, ...]:
        """The outputs whose union this is."""
        return self._outputs

    def _at(self, ports: tuple[Port, ...], link: Link | None = None, *, copies: bool = False) -> "TSet[Any]":
        """A TSet of the same flow and loops."""
        raise NotImplementedError

    def _out_of(self, actor: str, port: str = "out") -> "TSet[Any]":
        result = self._at((Port(actor, port),))
        result._sides = {ERRORS: self._wiring.errors_of(actor)}
        return result

    def _side(self, side: str, refusal: str) -> "TSet[Any]":
        if not self._sides.get(side):
            raise GraphError(refusal)
        return self._at(self._sides[side])

    def _partner(self, step: str, other: "TSet[T]") -> "TSet[T]":
        if not isinstance(other, Wired):
            raise GraphError(f"{step} takes a TSet, not {type(other).__name__}; for a list use ice.io.Items")
        if other._flow is not self._flow:
            raise GraphError(f"{step} cannot mix TSets of the flows {self._flow.name!r} and {other._flow.name!r}")
        if other._loops != self._loops:
            raise GraphError(
                f"{step} needs TSets of the same loop; bring one from outside in with loop.enter(...), "
                f"and take one from inside out by returning it from the body"
            )
        return other

    def _fused(self, make: Callable[[str, str], Transform | Combine], kind: str) -> "TSet[Any]":
        """Hang the step that `make(source, to)` gives on each of this TSet's outputs."""
        wiring = self._wiring
        ports = tuple(wiring.fuse(actor, make(port, wiring.fresh_name(kind)), kind) for actor, port in self._ports)
        return self._at(ports, self._link)

    def _add(self, actor: Actor, kind: str, options: StepOptions, *, single: bool = False) -> str:
        specs = self._wiring.specs
        widest = max((port.actor for port in self._ports), key=lambda name: specs[name].instances)
        like = None if single else widest
        return self._wiring.add(actor, kind, options, like=like, follows=widest, loops=self._loops)

    def _feed(self, flow: "Flow", target: Port, link: Link | None = None, *, feedback: bool = False) -> None:
        if flow is not self._flow:
            raise GraphError(f"{target.actor!r} is fed by a TSet of another flow, {self._flow.name!r}", target.actor)
        for port in self._ports:
            self._wiring.connect(port, target, link or self._link, feedback=feedback)

    def _feed_by_key(self, target: Port) -> None:
        if self._link not in (None, "keyed_partition"):
            raise GraphError(
                f"{target.actor!r} partitions its input by key; remove the {self._link}() before it", target.actor
            )
        self._feed(self._flow, target, "keyed_partition")

    def _unlinked(self, step: str) -> Self:
        if self._link is not None:
            raise GraphError(f"{step!r} is a link itself; remove the {self._link}() before it", step)
        return self
