"""A producer's committed objects: served by name, and kept for as long as some window lists them."""

from dataclasses import dataclass

from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.net.packets.name import SEGMENT, Name, read_digits, read_number, segment
from iceflow.net.packets.packet import make_data
from iceflow.net.packets.tlv import read
from iceflow.net.transport.endpoint import Request
from iceflow.store import Store
from iceflow.stream.producing.layout import SEGMENTS_PER_ROW, object_key, object_keys
from iceflow.stream.protocol.manifest import ManifestEntry, segment_bytes
from iceflow.stream.protocol.run_network import RunNetwork

_CACHE_BYTES = 16 * 2**20  # full: the oldest rows go, and are read from the store again if needed
_FRESHNESS_MS = 1000  # lets clients that do not know the run ask with MustBeFresh


class Rows:
    """Committed rows of a store, the recent ones in memory, and the keys of those that are to be deleted."""

    def __init__(self, store: Store) -> None:
        self.garbage: list[bytes] = []  # whoever commits next takes these
        self._store = store
        self._cache: dict[bytes, bytes] = {}
        self._bytes = 0

    def get(self, key: bytes) -> bytes | None:
        row = self._cache.get(key)
        if row is None and (row := self._store.get(key)) is not None:
            self.remember(key, row)
        return row

    def remember(self, key: bytes, row: bytes) -> None:
        self._cache[key] = row
        self._bytes += len(row) + 200
        while self._bytes > _CACHE_BYTES:
            self._forget(next(iter(self._cache)))

    def discard(self, key: bytes) -> None:
        self.garbage.append(key)
        if key in self._cache:
            self._forget(key)

    def _forget(self, key: bytes) -> None:
        self._bytes -= len(self._cache.pop(key)) + 200


@dataclass(slots=True)
class _Object:
    tag: list[bytes]
    segments: int
    key_id: bytes | None
    manifests: int = 0
    name: Name = b""  # once it has been asked for; one that rides in its windows never is


class ObjectServer:
    def __init__(self, network: RunNetwork, producer: InstanceId, rows: Rows) -> None:
        self.bytes_served = 0
        self._network = network
        self._producer = producer
        self._rows = rows
        self._prefix = network.names.data(producer)
        self._objects: dict[tuple[int, int], _Object] = {}
        network.endpoint.serve(self._prefix, self._on_request)

    @property
    def key_ids(self) -> set[bytes | None]:
        """The content keys that its objects need."""
        return {kept.key_id for kept in self._objects.values()}

    def keep(self, listing: ManifestEntry) -> tuple[int, int]:
        """Note one more window that lists this object. Returns what to `release` when that window goes."""
        key = (listing.partition, listing.number)
        if key not in self._objects:
            self._objects[key] = _Object(listing.tag, listing.segments, listing.key_id)
        self._objects[key].manifests += 1
        return key

    def release(self, key: tuple[int, int]) -> None:
        kept = self._objects[key]
        kept.manifests -= 1
        if not kept.manifests:
            del self._objects[key]
            for row in object_keys(*key, kept.segments):
                self._rows.discard(row)

    def close(self) -> None:
        self._network.endpoint.unserve(self._prefix)

    def _on_request(self, request: Request) -> None:
        name, first = request.name, len(self._prefix)
        second = read(name, first, len(name))[2]
        key = (read_digits(name[first:second]), read_digits(name[second : read(name, second, len(name))[2]]))
        kept = self._objects.get(key)
        if kept is not None and not kept.name:
            kept.name = self._network.names.object(self._producer, *key, kept.tag)
        if kept is not None and request.can_be_prefix and kept.name.startswith(name):
            number = 0
        elif kept is not None and name.startswith(kept.name):
            number = read_number(name[len(kept.name) :], SEGMENT)
        else:
            self._network.endpoint.drops.count("collected", name, routine=True)
            return
        row = self._rows.get(object_key(*key, number // SEGMENTS_PER_ROW)) if number < kept.segments else None
        if row is None:
            raise Malformed("no such segment")
        size = segment_bytes(kept.name)
        start = number % SEGMENTS_PER_ROW * size
        wire = make_data(
            kept.name + segment(number),
            memoryview(row)[start : start + size],
            freshness_ms=_FRESHNESS_MS,
            final_block=segment(kept.segments - 1),
        )
        self.bytes_served += len(wire)
        request.reply(wire)
