"""Where an Interest goes next: NFD's best-route and multicast."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import TYPE_CHECKING

from iceflow.forwarder.faces import Face
from iceflow.forwarder.tables.pit import InRecord, PitEntry
from iceflow.net.packets.link import DUPLICATE, NO_ROUTE
from iceflow.net.packets.packet import Interest

if TYPE_CHECKING:
    from iceflow.forwarder.core import Forwarder


class Strategy(ABC):
    """A repeated Interest is held back for `first_hold` seconds, doubling up to `longest_hold`."""

    name: str
    first_hold = 0.01
    longest_hold = 0.25

    def __init__(self, forwarder: "Forwarder") -> None:
        self.forwarder = forwarder

    @abstractmethod
    def on_interest(self, entry: PitEntry, record: InRecord, now: float) -> None: ...

    @abstractmethod
    def on_nack(self, entry: PitEntry, now: float) -> None:
        """An upstream has refused; its out-record has the reason."""

    @abstractmethod
    def on_loop(self, face: Face, interest: Interest, token: bytes | None) -> None: ...

    @abstractmethod
    def on_new_routes(self, entry: PitEntry, now: float) -> None: ...

    def _untried(self, entry: PitEntry, now: float) -> Iterator[tuple[InRecord, Face]]:
        """The next hops that have not had the Interest, each with the latest record that may go there."""
        for record in reversed(entry.ins.values()):
            if record.expires > now:
                yield from ((record, hop) for hop in self.forwarder.next_hops(entry, record) if hop not in entry.outs)


class BestRoute(Strategy):
    """The cheapest next hop; for a repeat, the cheapest unused one, or else the one used longest ago.

    Unlike NFD's, it tries the remaining next hops before it passes a Nack down. Static routes do not say on which
    side a producer is, and the consumer's retry would only go the same wrong way.
    """

    name = "best-route"

    def on_interest(self, entry: PitEntry, record: InRecord, now: float) -> None:
        forwarder, outs = self.forwarder, entry.outs
        hops = forwarder.next_hops(entry, record)
        if not outs or all(face.peer == record.face.peer for face in entry.awaited(now)):  # its sender will not answer
            if hops:
                forwarder.forward(entry, record, hops[0], now, self.first_hold)
            else:
                forwarder.drops.count("no route", entry.name, routine=True)
                forwarder.refuse(entry, record.face, NO_ROUTE)
            return
        last = max(outs.values(), key=lambda out: out.sent)
        if hops and now >= last.sent + last.hold:
            unused = [face for face in hops if face not in outs or outs[face].expires <= now]
            face = unused[0] if unused else min(hops, key=lambda face: outs[face].sent)
            forwarder.forward(entry, record, face, now, min(2 * last.hold, self.longest_hold))

    def on_nack(self, entry: PitEntry, now: float) -> None:
        awaited = entry.awaited(now)
        if len(awaited) > 1:
            return
        waiting = [face for face in entry.ins if not awaited or face.peer == awaited[0].peer]
        if waiting and not self.try_another(entry, now):  # one that we await and that awaits us is told too
            reason = min((out.nack for out in entry.outs.values() if out.nack), default=0)  # the least severe
            for face in waiting:
                self.forwarder.refuse(entry, face, reason)

    def on_loop(self, face: Face, interest: Interest, token: bytes | None) -> None:
        face.send_nack(interest.wire, token, DUPLICATE)

    def on_new_routes(self, entry: PitEntry, now: float) -> None:
        """Nothing: the consumer's next repeat finds them."""

    def try_another(self, entry: PitEntry, now: float) -> bool:
        """Send the Interest to a next hop that has not had it, if there is one."""
        for record, face in self._untried(entry, now):
            self.forwarder.forward(entry, record, face, now, self.first_hold)
            return True
        return False


class Multicast(Strategy):
    """Every next hop, also one that appears while the Interest is pending. It sends no Nacks."""

    name = "multicast"

    def on_interest(self, entry: PitEntry, record: InRecord, now: float) -> None:
        for face in self.forwarder.next_hops(entry, record):
            out = entry.outs.get(face)
            if out is None:
                self.forwarder.forward(entry, record, face, now, self.first_hold)
            elif now >= out.sent + out.hold:
                self.forwarder.forward(entry, record, face, now, min(2 * out.hold, self.longest_hold))

    def on_nack(self, entry: PitEntry, now: float) -> None:
        """Nothing: a member may yet appear."""

    def on_loop(self, face: Face, interest: Interest, token: bytes | None) -> None:
        """Nothing: copies are bound to meet."""

    def on_new_routes(self, entry: PitEntry, now: float) -> None:
        for record, face in self._untried(entry, now):
            self.forwarder.forward(entry, record, face, now, self.first_hold)
