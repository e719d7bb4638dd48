"""A model of one direction of a link, which computes when each packet arrives, or that it is lost."""

from collections import deque
from random import Random

from iceflow.testbed.links.paths import LinkSpec

_IN_FLIGHT = 50_000  # the most packets that may be queued or under way; more overflow


class LinkModel:
    """One direction of a link. Packets arrive in the order in which they were sent.

    A packet waits in the queue, is transmitted at the link's bandwidth, and may then be lost. So the counts `bytes` and
    `packets` include the `lost` packets, but not those that `overflowed` the queue or were `blocked` by a cut.
    """

    def __init__(self, link: LinkSpec, random: Random) -> None:
        self.up = True
        self.bytes = self.packets = self.lost = self.overflowed = self.blocked = 0
        self._link = link
        self._random = random
        self._seconds_a_byte = 8e-6 / link.bw if link.bw else 0.0
        self._free = self._last_arrival = float("-inf")
        self._starts: deque[float] = deque()  # when the transmission of each queued packet starts
        self._arrivals: deque[float] = deque()

    def send(self, size: int, now: float) -> float | None:
        """Return when a packet of `size` bytes that is sent at `now` arrives, or None if it never does."""
        if not self.up:
            self.blocked += 1
            return None
        link, starts, arrivals = self._link, self._starts, self._arrivals
        while starts and starts[0] <= now:
            starts.popleft()
        while arrivals and arrivals[0] <= now:
            arrivals.popleft()
        if len(starts) >= link.max_queue_size or len(arrivals) >= _IN_FLIGHT:
            self.overflowed += 1
            return None
        start = max(now, self._free)
        starts.append(start)
        self._free = start + size * self._seconds_a_byte
        self.bytes += size
        self.packets += 1
        if link.loss and self._random.random() * 100 < link.loss:
            self.lost += 1
            return None
        delay = max(0.0, link.delay + self._random.uniform(-link.jitter, link.jitter)) if link.jitter else link.delay
        self._last_arrival = max(self._last_arrival, self._free + delay)
        arrivals.append(self._last_arrival)
        return self._last_arrival

    def counts(self) -> dict[str, int]:
        return {key: getattr(self, key) for key in ("bytes", "packets", "lost", "overflowed", "blocked")}
