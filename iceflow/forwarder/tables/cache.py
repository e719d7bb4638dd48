"""The content store, which is the forwarder's cache of Data packets.

A packet is fresh for the FreshnessPeriod that its producer gave it. A stale packet stays in the cache, but no longer
answers an Interest that has the MustBeFresh flag.
"""

from bisect import bisect_left, insort
from collections import OrderedDict

from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Data, Interest, full_name

_OVERHEAD_BYTES = 1024  # charged for each packet; it is more than the true cost, to keep the sorted indexes short


class ContentStore:
    """Holds the latest packet of each name, and evicts the least recently used one when it is full.

    The bytewise order of names is NDN's canonical order, so the names under a prefix are neighbours in a sorted list.
    """

    def __init__(self, capacity_bytes: int) -> None:
        self.capacity_bytes = capacity_bytes
        self.capacity_packets = capacity_bytes // _OVERHEAD_BYTES
        self.bytes = self.hits = self.misses = 0
        self._packets: OrderedDict[Name, tuple[bytes, float]] = OrderedDict()  # with the time that it goes stale
        self._fresh: list[Name] = []  # sorted; a name that has gone stale is removed when a look-up meets it
        self._names: list[Name] | None = None  # all names, sorted; built when a look-up first needs it

    def __len__(self) -> int:
        return len(self._packets)

    def add(self, data: Data, now: float) -> None:
        name, packets = data.name, self._packets
        if name in packets:
            self._remove(name, packets.pop(name))
        packets[name] = (data.wire, now + data.freshness_ms / 1000 if data.freshness_ms else 0.0)
        self.bytes += len(data.wire) + len(name) + _OVERHEAD_BYTES
        if self._names is not None:
            insort(self._names, name)
        if data.freshness_ms:
            insort(self._fresh, name)
        while self.bytes > self.capacity_bytes:
            self._remove(*packets.popitem(last=False))

    def find(self, interest: Interest, now: float) -> bytes | None:
        name = interest.name
        exact = interest.has_implicit_digest
        if exact:
            name = name[:-34]  # without the digest component
        elif interest.can_be_prefix:
            name = self._first_under(name, interest.must_be_fresh, now)
        found = self._packets.get(name)
        if (
            found is None
            or (interest.must_be_fresh and found[1] <= now)
            or (exact and full_name(name, found[0]) != interest.name)
        ):
            self.misses += 1
            return None
        self.hits += 1
        self._packets.move_to_end(name)
        return found[0]

    def _first_under(self, prefix: Name, fresh: bool, now: float) -> Name:
        """Return the first cached name under `prefix`, or `prefix` itself if there is none."""
        names = self._fresh if fresh else self._names
        if names is None:
            names = self._names = sorted(self._packets)
        start = at = bisect_left(names, prefix)
        while fresh and at < len(names) and names[at].startswith(prefix) and self._packets[names[at]][1] <= now:
            at += 1
        del names[start:at]
        return names[start] if start < len(names) and names[start].startswith(prefix) else prefix

    def _remove(self, name: Name, packet: tuple[bytes, float]) -> None:
        self.bytes -= len(packet[0]) + len(name) + _OVERHEAD_BYTES
        if self._names is not None:
            del self._names[bisect_left(self._names, name)]
        if packet[1]:
            at = bisect_left(self._fresh, name)
            if at < len(self._fresh) and self._fresh[at] == name:
                del self._fresh[at]
