"""Reading another instance's numbered log, in order and without gaps."""

from collections.abc import Callable
from functools import partial
from typing import Generic, TypeVar

from iceflow.model.graph import InstanceId
from iceflow.net.clock import Alarm
from iceflow.net.fetching.packets import LIFETIME, PacketFetcher
from iceflow.net.packets.name import Name, digits
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer
from iceflow.net.transport.endpoint import Failure
from iceflow.stream.protocol.run_network import RunNetwork

T = TypeVar("T")

_MOST_AHEAD = 32


class LogReader(Generic[T]):
    """Gives `on_entry` each entry after `position` once, verified and parsed.

    With `prefetch`, Interests wait at the producer for entries that do not exist yet: one while the log is quiet, and
    more while it is busy, so that the round trip does not limit the rate. Without, only entries that were `announced`
    are asked for. `room()` says how many entries may be asked for now; call `refill` when that rises.
    """

    def __init__(
        self,
        network: RunNetwork,
        producer: InstanceId,
        prefix: Name,
        position: int,
        *,
        parse: Callable[[bytes], T],
        on_entry: Callable[[int, T], None],
        room: Callable[[], int],
        prefetch: bool = True,
    ) -> None:
        self.position = position  # the last entry that was passed on
        self.known = position  # the last entry that is known to exist
        self.bytes_fetched = 0
        self._network = network
        self._producer = producer
        self._prefix = prefix
        self._parse = parse
        self._on_entry = on_entry
        self._room = room
        self._ahead = 1 if prefetch else 0
        self._asking: dict[int, PacketFetcher] = {}
        self._arrived: dict[int, T] = {}
        self._arrived_at = 0.0
        self._quiet = Alarm(network.clock, self._calm_down)
        self._closed = False

    def start(self) -> None:
        self._network.when_placed(self._producer, self.refill)

    @property
    def trouble(self) -> Failure | None:
        ask = self._asking.get(self.position + 1)
        return ask.trouble if ask else None

    def announced(self, last: int) -> None:
        if last > self.known:
            self.known = last
            for number, ask in self._asking.items():
                if number <= last:
                    ask.hurry()
            self.refill()

    def refill(self) -> None:
        if self._closed or self._producer not in self._network.hosts:
            return
        end = min(self.position + min(self._room(), _MOST_AHEAD), self.known + self._ahead)
        for number in range(self.position + 1, end + 1):
            if number not in self._asking and number not in self._arrived:
                self._asking[number] = self._network.ask(
                    self._producer,
                    self._prefix + digits(number),
                    partial(self._on_data, number),
                    long_poll=number > self.known,
                )

    def close(self) -> None:
        self._closed = True
        self._quiet.cancel()
        for ask in self._asking.values():
            ask.cancel()
        self._asking.clear()

    def _on_data(self, number: int, data: Data, signer: Signer) -> None:
        self._arrived[number] = self._parse(data.content)
        del self._asking[number]
        self.bytes_fetched += len(data.wire)
        now = self._network.clock.now()
        if self._ahead and now - self._arrived_at < LIFETIME / 4:
            self._ahead = min(self._ahead + 1, _MOST_AHEAD // 2)
            self._quiet.within(LIFETIME / 2)
        self._arrived_at = now
        while self.position + 1 in self._arrived and not self._closed:
            self.position += 1
            self._on_entry(self.position, self._arrived.pop(self.position))
        if number > self.known:
            self.announced(number)
        else:
            self.refill()

    def _calm_down(self) -> None:
        if self._network.clock.now() - self._arrived_at < LIFETIME / 4:
            self._quiet.within(LIFETIME / 2)
            return
        self._ahead = 1
        for number in [n for n in self._asking if n > self.known + 1]:
            self._asking.pop(number).cancel()
