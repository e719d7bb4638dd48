"""Serving signed packets that are numbered from 1: windows, progress entries and reports."""

from collections.abc import Callable

from iceflow.codec.messages import write_message
from iceflow.net.packets.name import Name, digits, read_digits, value_of
from iceflow.net.transport.endpoint import Request
from iceflow.stream.protocol.run_network import RunNetwork

WHERE = b"where-"  # with random characters after it, in place of a report's number: asks for the reader's position

_HELD_NUMBERS = 256  # full: Interests that have lapsed go first, then those for the highest number
_HELD_FOR_ONE = 8  # full: the oldest goes


class LogServer:
    """Answers Interests for `<prefix>/<n>` up to `last`, and keeps those for later numbers until they can be answered.

    `content(n)` gives None for an entry that no longer exists. Packets are signed when they are asked for, so
    entries that are never fetched cost nothing, and old entries carry the node's current key.
    """

    def __init__(self, network: RunNetwork, prefix: Name, last: int, content: Callable[[int], bytes | None]) -> None:
        self.prefix = prefix
        self.last = last
        self.bytes_served = 0
        self.highest_served = 0
        self.asked_at: float | None = None
        self._network = network
        self._content = content
        self._held: dict[int, list[Request]] = {}
        self._signed = (0, b"", b"")  # the last packet, with its number and its signer's certificate
        network.endpoint.serve(prefix, self._on_request)

    def advance(self, last: int) -> None:
        self.last = last
        for number in sorted(n for n in self._held if n <= last):
            self._answer(number, self._held.pop(number))

    def close(self) -> None:
        self._held.clear()
        self._network.endpoint.unserve(self.prefix)

    def _on_request(self, request: Request) -> None:
        number = read_digits(request.name[len(self.prefix) :])
        now = self.asked_at = self._network.clock.now()
        if number <= self.last:
            self._answer(number, [request])
            return
        # A renewal comes shortly before the Interest that it replaces lapses, and one reply does for both.
        others = [held for held in self._held.get(number, ()) if held.expires > now]
        self._held[number] = [*others[1 - _HELD_FOR_ONE :], request]
        if len(self._held) > _HELD_NUMBERS:
            del self._held[max(self._held, key=lambda n: (self._held[n][-1].expires <= now, n))]

    def _answer(self, number: int, requests: list[Request]) -> None:
        trust = self._network.trust
        if self._signed[0] != number or self._signed[2] is not trust.certificate or not number:
            content = self._content(number) if number else None
            if content is None:
                self._network.endpoint.drops.count("collected", requests[0].name, routine=True)
                return
            self._signed = (number, trust.sign(self.prefix + digits(number), content), trust.certificate)
        wire = self._signed[1]
        self.highest_served = max(self.highest_served, number)
        for request in requests:
            self.bytes_served += len(wire)
            request.reply(wire)


class AcknowledgementServer(LogServer):
    """A reader's reports on one log: it has committed the entries up to `last`, whose digest is `chain`.

    An empty `chain` means that it does not know the digest.
    """

    def __init__(self, network: RunNetwork, prefix: Name, last: int, chain: bytes) -> None:
        super().__init__(network, prefix, last, lambda number: b"")
        self.chain = chain
        self.turn_seconds = 0.0  # how long it aims to take from one commit to the next
        self.given = last  # the last entry that a `Subscriber` has passed on whole, whether or not it is handled yet

    def _on_request(self, request: Request) -> None:
        if value_of(request.name[len(self.prefix) :]).startswith(WHERE):
            turn_ms = round(1000 * self.turn_seconds)
            position = write_message(number=self.last, chain=self.chain, turn_ms=turn_ms, given=self.given)
            request.reply(self._network.trust.sign(request.name, position))
        else:
            super()._on_request(request)
