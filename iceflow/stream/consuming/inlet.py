"""The inlet: a consumer's end of one stream. It fetches no more than the consumer has room for.

A manifest is first *queued*, while only the manifest itself is in memory. It is *admitted* when its objects fit the
receive window, and those that did not come with it are then fetched. It is *ready* when they have all arrived. The
consumer then takes it, and releases its room after the commit. A manifest that is *stale* is ready without its objects.
"""

from collections import deque
from collections.abc import Callable
from functools import partial

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.payload import decompress
from iceflow.codec.records import unpack
from iceflow.model.errors import Malformed
from iceflow.model.graph import InstanceId
from iceflow.model.tags import Tag, parse_tag
from iceflow.net.fetching.content_keys import KeyFetcher
from iceflow.net.fetching.objects import ObjectFetcher
from iceflow.net.packets.packet import MAX_PACKET_BYTES
from iceflow.net.security.cipher import decrypt
from iceflow.net.transport.endpoint import Failure
from iceflow.stream.consuming.log_reader import Arrival, LogReader
from iceflow.stream.envelopes.clocks import PeerClock
from iceflow.stream.protocol.manifest import Manifest, chain_hash
from iceflow.stream.protocol.run_network import RunNetwork

_MOST_QUEUED = 64  # while this many manifests are queued, no more are asked for
_AWAITED = b""  # stands in for the secret of a content key that is still being fetched


class Delivery(msgspec.Struct):
    """One manifest with its objects and their content keys. Each payload is known to be the producer's."""

    producer: InstanceId
    manifest: Manifest
    chain: bytes  # the hash of the manifest
    tags: list[Tag]  # of each object
    payloads: list[bytes]  # empty for an object that has not arrived
    records: int
    cost_bytes: int  # see `Manifest.cost_bytes`
    number: int = 0  # of the manifest in its log
    arrived_at: float = 0.0  # when the manifest came
    fetch_seconds: float = 0.0  # from then until its last object or key had been fetched; 0 if all came with it
    missing: int = 0  # how many objects and content keys have yet to arrive
    secrets: dict[bytes, bytes] = {}  # by key id
    clock: PeerClock | None = None  # of the producer's node
    committed_at: float = 0.0  # when the producer committed it, on the same clock as `arrived_at`
    is_stale: bool = False  # it is too old for `max_age`, and its objects may not have been fetched
    left_out: dict[int, int] = {}  # by an object's index, how many of its records the actor has not been given

    @staticmethod
    def of(producer: InstanceId, content: bytes, separate: list[bytes], number: int = 0) -> "Delivery":
        """Read a manifest, or raise `Malformed`. `separate` is empty, or has all the objects that are not inline."""
        manifest, remaining = Manifest.decode(content), iter(separate)
        delivery = Delivery(producer, manifest, chain_hash(content), [], [], 0, manifest.cost_bytes, number)
        for entry in manifest.objects:
            delivery.tags.append(parse_tag(entry.tag))
            delivery.payloads.append(entry.inline or next(remaining, b""))
            delivery.records += entry.records
        if separate and (b"" in delivery.payloads or next(remaining, None) is not None):
            raise Malformed("a manifest that came with other objects than it lists")
        return delivery

    def batch(self, index: int) -> RecordBatch:
        return RecordBatch.from_value(self.value(index), self.tags[index], self.manifest.objects[index].records)

    def value(self, index: int) -> object:
        """Return what the object with this index holds."""
        entry, payload = self.manifest.objects[index], self.payloads[index]
        if entry.key_id is not None:
            payload = decrypt(self.secrets[entry.key_id], payload)
        return unpack(decompress(payload, entry.raw_bytes))


class Inlet:
    """Fetches a producer's manifests after `position`, and their objects, and offers them whole and in order.

    All that has been admitted and not yet released stays within the `receive_window`. When the inlet holds nothing, it
    admits a manifest of any size. `consumer` is None for the public log. `check` may refuse a manifest by raising
    `Malformed`. Objects are not fetched for a manifest that `is_stale`. If that returns None, since it cannot tell
    yet, the manifest stays queued until a later call of `admit`.
    """

    def __init__(
        self,
        network: RunNetwork,
        producer: InstanceId,
        consumer: InstanceId | None,
        position: int,
        *,
        receive_window: int,
        on_ready: Callable[[], None],
        arrival: Arrival = Arrival.LONG_POLL,
        check: Callable[[Delivery], None] | None = None,
        is_stale: Callable[[Delivery], bool | None] | None = None,
    ) -> None:
        self.receive_window = receive_window  # in bytes
        self.held_bytes = 0
        self.records_taken = 0
        self._network = network
        self._producer = producer
        self._most_queued = max(min(receive_window // MAX_PACKET_BYTES, _MOST_QUEUED), 1)  # each may fill a packet
        self._on_ready = on_ready
        self._check = check
        self._is_stale = is_stale
        self._queued: deque[Delivery] = deque()
        self._admitted: deque[Delivery] = deque()
        self._object_bytes = 0
        self._secrets: dict[bytes, bytes] = {}  # holds only the content key that arrived last
        self._asking_keys: dict[bytes, KeyFetcher] = {}
        self.fetcher = ObjectFetcher(network.endpoint, partial(network.hint, producer))
        self.reader = LogReader(
            network,
            producer,
            network.names.manifests(producer, consumer),
            position,
            parse=self._parse,
            on_entry=self._queue,
            room=self._room,
            group=None if consumer is None else network.group(consumer.actor, urgent=arrival is Arrival.ANNOUNCED),
            arrival=arrival,
        )

    @property
    def bytes_fetched(self) -> int:
        return self._object_bytes + self.reader.bytes_fetched

    @property
    def trouble(self) -> Failure | None:
        """Why a fetch is not succeeding, if the network has given a reason."""
        for_keys = (asking.trouble for asking in self._asking_keys.values())
        return self.fetcher.trouble or self.reader.trouble or next(for_keys, None)

    @property
    def ready(self) -> bool:
        return bool(self._admitted) and not self._admitted[0].missing

    @property
    def next(self) -> Manifest:
        return self._admitted[0].manifest

    def take(self) -> Delivery:
        """Return the next manifest with its objects. Call it only if the inlet is `ready`."""
        delivery = self._admitted.popleft()
        self.records_taken += delivery.records
        return delivery

    def release(self, delivery: Delivery) -> None:
        self.held_bytes -= delivery.cost_bytes
        if self._queued or self._is_stale is not None:
            self.admit()
        self.reader.refill()

    def close(self) -> None:
        self.reader.close()
        self.fetcher.clear()
        for asking in self._asking_keys.values():
            asking.cancel()
        self._queued.clear()
        self._admitted.clear()

    def _room(self) -> int:
        return self._most_queued - len(self._queued)

    def _parse(self, content: bytes, separate: list[bytes]) -> Delivery:
        delivery = Delivery.of(self._producer, content, separate)
        if separate:
            self._object_bytes += sum(map(len, separate))
        if self._check is not None:
            self._check(delivery)
        return delivery

    def _queue(self, number: int, delivery: Delivery) -> None:
        delivery.number, delivery.arrived_at = number, self._network.clock.now()
        self._queued.append(delivery)
        if delivery.manifest.frontier is None:
            self.reader.close()
        self.admit()

    def admit(self) -> None:
        """Start on the queued manifests that there is room for."""
        queued, is_stale = self._queued, self._is_stale
        if is_stale is not None:
            self._abandon_fetches(is_stale)
        while queued and (not self.held_bytes or self.held_bytes + queued[0].cost_bytes <= self.receive_window):
            if (stale := is_stale is not None and is_stale(queued[0])) is None:
                break
            delivery = queued.popleft()
            self._admitted.append(delivery)
            self.held_bytes += delivery.cost_bytes
            if stale:
                delivery.is_stale = True
                continue
            for index, entry in enumerate(delivery.manifest.objects):
                if entry.key_id is not None and entry.key_id not in delivery.secrets:
                    self._provide_key(delivery, entry.key_id)
                if not delivery.payloads[index]:
                    delivery.missing += 1
                    name = self._network.names.object(self._producer, entry.partition, entry.number, entry.tag)
                    self.fetcher.fetch(name, entry.segments, entry.digest, partial(self._on_object, delivery, index))
        if self.ready:
            self._on_ready()

    def _abandon_fetches(self, is_stale: Callable[[Delivery], bool | None]) -> None:
        """Stop fetching if all that is under way has gone stale, as after an outage, so that it delays nothing."""
        unfinished = [delivery for delivery in self._admitted if delivery.missing]
        if unfinished and all(map(is_stale, reversed(unfinished))):
            self.fetcher.clear()
            for asking in self._asking_keys.values():
                asking.cancel()
            self._asking_keys.clear()
            for delivery in unfinished:
                delivery.is_stale, delivery.missing, delivery.secrets = True, 0, {}

    def _provide_key(self, delivery: Delivery, key_id: bytes) -> None:
        network, owner = self._network, self._network.names.instance(self._producer)
        if key_id not in self._secrets and key_id not in self._asking_keys:
            ask, on_secret = partial(network.ask, self._producer), partial(self._on_key, key_id)
            self._asking_keys[key_id] = KeyFetcher(network.endpoint, network.trust, owner, key_id, ask, on_secret)
        delivery.secrets[key_id] = self._secrets.get(key_id, _AWAITED)
        delivery.missing += key_id not in self._secrets

    def _on_key(self, key_id: bytes, secret: bytes) -> None:
        del self._asking_keys[key_id]
        self._secrets = {key_id: secret}
        for delivery in self._admitted:
            if delivery.secrets.get(key_id) == _AWAITED:
                delivery.secrets[key_id] = secret
                self._note_arrival(delivery)
        if self.ready:
            self._on_ready()

    def _on_object(self, delivery: Delivery, index: int, payload: bytes) -> None:
        delivery.payloads[index] = payload
        self._note_arrival(delivery)
        self._object_bytes += len(payload)
        if self.ready:
            self._on_ready()

    def _note_arrival(self, delivery: Delivery) -> None:
        delivery.fetch_seconds = self._network.clock.now() - delivery.arrived_at
        delivery.missing -= 1
