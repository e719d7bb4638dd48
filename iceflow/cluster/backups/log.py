"""The owner's side of an instance's backups: it keeps the commits that some backup lacks, and knows which are safe."""

from bisect import bisect_right
from collections import deque
from collections.abc import Callable, Collection
from functools import partial
from hashlib import sha256
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

from iceflow.cluster.backups.feed import BackupFeed, StoreOffer
from iceflow.cluster.backups.messages import BackupEntry, SealedCommits, key_token, stream_to
from iceflow.cluster.backups.recording import RecordingStore, encode_changes
from iceflow.cluster.plan.owners import Backup, Owner
from iceflow.cluster.transfer.serving import PartServer, Recipient, serve_piece
from iceflow.model.errors import StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.fetching.content_keys import KeyMaker, serve_keys
from iceflow.net.packets.name import Name, digits, read_digits, split
from iceflow.net.security.cipher import SECRET_BYTES, encrypt
from iceflow.net.transport.endpoint import Request
from iceflow.runtime.actors.worker import Worker
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.store.pinning import PinnedStore
from iceflow.stream.envelopes.exchange import Exchange
from iceflow.stream.protocol.manifest import segment_bytes

_MOST_KEPT_BYTES = 64 * 2**20  # for a backup that is fetching the store; beyond this, releases wait for it
_NUMBER = attrgetter("number")


class LogHost(NamedTuple):
    """What a `CommitLog` needs from its node."""

    exchange: Exchange
    worker: Worker  # the only one that writes to the store
    new_worker: Callable[[str], Worker]
    directory: Path | None  # of the instance's files
    on_copied: Callable[[Backup], None]  # a new backup has all that was released, and is required from now on
    on_error: Callable[[BaseException], None]


class CommitLog:
    """Implements `Copies` for one generation of an instance, in one process. Without backups it costs nothing.

    `copied` is the `since` of the last backup that `on_copied` was called for, in any process.
    """

    def __init__(self, host: LogHost, instance: InstanceId, owner: Owner, copied: int) -> None:
        self.safe = -1  # the last commit that is durable here and on all backups that are awaited
        self._flushed = -1  # the last that is durable here
        self._host, self._id, self._owner = host, instance, owner
        self._network = network = host.exchange.network
        self._token = self._new_token()
        self._keys = KeyMaker(network.trust) if network.trust.encrypts else None
        self._store: RecordingStore | None = None
        self._written: deque[SealedCommits] = deque()  # the worker adds to this
        self._sealed_bytes = 0
        self._kept: list[SealedCommits] = []
        self._feeds: list[BackupFeed] = []  # in the order of the plan
        self._on_safe: Callable[[], None] | None = None  # from `start` until `close` or an error
        self._on_confirmed: Callable[[], None] | None = None
        self._needs_tail = bool(owner.backups)
        self._is_giving = False
        self._prefix = self._prefix_of(self._token)
        network.endpoint.serve(self._prefix, self._on_request)
        self.follow(owner, copied)

    # On the worker

    def open(self, store: Store) -> Store:
        """Return the store through which all writes must go."""
        recording = RecordingStore(store, lambda number, batch: self._seal(number - 1, number, batch))
        recording.is_recording = self._needs_tail
        if self._needs_tail and recording.last:
            self._seal(recording.forgotten, recording.last, recording.tail())
        self._store = recording
        return recording

    def last_written(self) -> int:
        return self._store.last if self._store is not None and self._store.is_recording else 0

    def _seal(self, after: int, number: int, batch: WriteBatch) -> None:
        payload, key_id = encode_changes(batch), None
        if self._keys is not None:
            key = self._keys.use()
            payload, key_id = encrypt(key.secret, payload, self._keys.entropy), key.id
        now, digest = self._network.clock.now(), sha256(payload).digest()
        self._written.append(SealedCommits(after, number, payload, digest, key_id, now, self._sealed_bytes))
        self._sealed_bytes += len(payload)

    def _pin(self, store: RecordingStore, kind: str) -> tuple[int, PinnedStore]:
        if kind == "files":
            return store.last, PinnedStore(lambda: iter(()), self._host.directory)
        store.is_recording = True
        store.record(WriteBatch())  # so that the copy says how far it has got
        store.flush()
        return store.last, store.pin(None)

    # On the event loop

    def start(self, on_safe: Callable[[], None], *, is_giving: bool = False) -> None:
        """Begin to send, once the store is flushed. One that `is_giving` takes no turns, and so can be handed over."""
        assert self._store is not None
        self._on_safe, self._is_giving = on_safe, is_giving
        self.on_flushed(self._store.last)

    def on_flushed(self, number: int) -> None:
        self._flushed = max(self._flushed, number)
        self.review()

    def follow(self, owner: Owner, copied: int) -> None:
        """Take up a plan in which the instance has the same generation."""
        if owner is self._owner and self._feeds:
            return
        self._owner = owner
        before = {feed.stream: feed for feed in self._feeds}
        streams = {stream_to(backup, self._id, owner.generation): backup for backup in owner.backups}
        self._feeds = [before.pop(s) if s in before else self._new_feed(backup) for s, backup in streams.items()]
        for feed in before.values():
            feed.close()
        for feed, backup in zip(self._feeds, owner.backups, strict=True):
            feed.required |= backup.is_current or backup.since == copied
        for feed in self._feeds:
            feed.resume()
        if before and not self._feeds:
            self._host.worker.submit(self._stop_recording, lambda _: None, self._host.on_error)
        self.review()

    def give_up_on(self, stores: Collection[str]) -> None:
        """Keep no commits for the backups on these stores, which are silent, unless they are required."""
        for feed in self._feeds:
            if feed.backup.store_id not in stores:
                feed.resume()
            elif not feed.required and feed.is_listening:
                feed.begin_again()
                self.review()

    def confirm(self, done: Callable[[], None]) -> None:
        """Call `done` once the backups have shown that they still follow this owner, so none has taken over."""
        self._on_confirmed = done
        for feed in self._feeds:
            if feed.required:
                feed.send_probe(self._new_token())
        self.review()

    def review(self) -> None:
        """Send what has become durable, and release what the backups have."""
        if self._on_safe is not None and self._store is not None:
            self._advance(self._store, self._on_safe)
        else:
            for feed in self._feeds:
                feed.send_up_to(0)
        if self._feeds:
            self._host.exchange.flush_soon()
        if self._on_confirmed is not None and not any(feed.probe for feed in self._feeds):
            done, self._on_confirmed = self._on_confirmed, None
            done()

    def awaited(self) -> list[str]:
        """Return the nodes of the backups that hold up a release."""
        return [feed.backup.node for feed in self._feeds if self._is_awaited(feed) and _held_by(feed) < self._flushed]

    def status(self) -> list[dict[str, Any]]:
        """Return how far each backup is behind."""
        now, rows = self._network.clock.now(), []
        for feed in self._feeds:
            lacking = self._kept[self._index_after(_held_by(feed)) :]
            rows.append(
                {
                    "node": feed.backup.node,
                    "lag_commits": sum(commits.number - commits.after for commits in lacking),
                    "lag_bytes": sum(len(commits.payload) for commits in lacking),
                    "lag_seconds": float(now - lacking[0].written_at) if lacking else 0.0,
                }
            )
        return rows

    def close(self) -> None:
        self._on_safe = self._on_confirmed = None
        self._network.endpoint.unserve(self._prefix)
        for feed in self._feeds:
            feed.close()
        self._feeds = []

    def commits_after(self, number: int) -> tuple[SealedCommits, BackupEntry] | None:
        if (index := self._index_after(number)) == len(self._kept):
            return None
        commits = self._kept[index]
        segments = -(-len(commits.payload) // segment_bytes(self._prefix + digits(commits.number)))
        return commits, BackupEntry("commits", self._token, commits.after, segments, commits.digest, commits.key_id)

    def bytes_between(self, after: int, number: int) -> int:
        kept, first, last = self._kept, self._index_after(after), self._index_after(number) - 1
        return kept[last].bytes_before + len(kept[last].payload) - kept[first].bytes_before if first <= last else 0

    def _advance(self, store: RecordingStore, on_safe: Callable[[], None]) -> None:
        limit = safe = self._flushed
        while self._written:
            self._kept.append(self._written.popleft())
        for feed in self._feeds:
            if _held_by(feed) > store.last:
                self._on_safe = None
                self._host.on_error(_older_copy(self._id, feed.backup))
                return
            self._make_offer(store, feed)
            feed.send_up_to(limit)
            if self._is_awaited(feed):
                limit = safe = min(safe, _held_by(feed))
        del self._kept[: self._index_after(min(map(_needed_after, self._feeds), default=store.last))]
        for feed in self._feeds:
            if not feed.required and _held_by(feed) >= max(self.safe, 0):
                feed.required = True
                self._host.on_copied(feed.backup)
        if safe > self.safe:
            self.safe = store.safe = safe
            on_safe()

    def _is_awaited(self, feed: BackupFeed) -> bool:
        if feed.required or feed.acknowledged is not None:
            return True
        return feed.offer is not None and self.bytes_between(-1, 2**63) > _MOST_KEPT_BYTES

    def _make_offer(self, store: RecordingStore, feed: BackupFeed) -> None:
        """Offer a new backup the store, and the heir the files once every backup has the last commit."""
        if feed.offer is not None or not feed.is_listening:
            return
        is_heir = self._is_giving and self._owner.handover and feed.backup.store_id == self._owner.heir
        if feed.acknowledged is None:
            offer = StoreOffer("store", self._new_token())
        elif is_heir and all(other.acknowledged == store.last for other in self._feeds):
            offer = StoreOffer("files", self._new_token(), self._owner.handover)
        else:
            return
        feed.offer, pin = offer, partial(self._pin, store, offer.entry.kind)
        self._host.worker.submit(pin, partial(self._on_pinned, feed, offer), self._host.on_error)

    def _on_pinned(self, feed: BackupFeed, offer: StoreOffer, outcome: tuple[int, PinnedStore]) -> None:
        offer.number, pinned = outcome
        if feed.offer is not offer:
            pinned.close()
        else:
            worker, network = self._host.new_worker(f"copying {self._id}"), self._network
            recipient = Recipient(feed.backup.node, network.trust.entropy(SECRET_BYTES))
            prefix = self._prefix_of(offer.entry.token)
            offer.served.callback(worker.submit, pinned.close, lambda _: worker.close(), lambda _: worker.close())
            offer.served.callback(PartServer(network, prefix, recipient, pinned, worker, self._host.on_error).close)
        self.on_flushed(offer.number)

    def _stop_recording(self) -> None:
        if self._store is not None:
            self._store.is_recording = False

    def _new_feed(self, backup: Backup) -> BackupFeed:
        network, exchange = self._network, self._host.exchange
        feed = BackupFeed(exchange, self, stream_to(backup, self._id, self._owner.generation), backup)
        if self._keys is not None:
            prefix = self._prefix_of(key_token(self._token, backup))
            unserve = serve_keys(network.endpoint, network.trust, prefix, self._keys.secret_of, only_to=backup.node)
            feed.on_closing.callback(unserve)
        exchange.attach(feed)
        return feed

    def _on_request(self, request: Request) -> None:
        first, *_ = split(request.name[len(self._prefix) :]) or [b""]
        number = read_digits(first)
        if (found := self.commits_after(number - 1)) is not None and found[0].number == number:
            serve_piece(request, self._prefix + first, found[0].payload)

    def _index_after(self, number: int) -> int:
        return bisect_right(self._kept, number, key=_NUMBER)

    def _prefix_of(self, token: str) -> Name:
        return self._network.names.backup(self._owner.node, self._id, self._owner.generation, token)

    def _new_token(self) -> str:
        return self._network.endpoint.random.randbytes(8).hex()


def _held_by(feed: BackupFeed) -> int:
    return -1 if feed.acknowledged is None else feed.acknowledged


def _needed_after(feed: BackupFeed) -> int:
    """Return the commit after which a backup needs all. One that has not been heard from will get a new offer."""
    return _held_by(feed) if feed.required or feed.is_listening else 2**63


def _older_copy(instance: InstanceId, backup: Backup) -> StoreError:
    return StoreError(
        f"the backup of {instance} on node {backup.node!r} has commits that the store here lacks: this store is an "
        f"older copy. Put the current one back, or leave this node off until it has been replaced"
    )
