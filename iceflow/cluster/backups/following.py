"""A backup's side: it consumes the owner's commits, and acknowledges each when its own copy has made it durable."""

from collections import deque
from collections.abc import Callable
from functools import partial
from typing import NamedTuple, TypeVar

import msgspec

from iceflow.cluster.backups.messages import BackupEntry, key_token, stream_to
from iceflow.cluster.backups.recording import decode_changes, last_recorded
from iceflow.cluster.plan.owners import Backup, Owner
from iceflow.cluster.transfer.fetching import PartFetcher
from iceflow.cluster.transfer.parts import store_part
from iceflow.codec.messages import decode
from iceflow.model.errors import Malformed, StoreError
from iceflow.model.graph import InstanceId
from iceflow.net.fetching.content_keys import KeyFetcher
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.fetching.segments import SegmentFetcher, WantedObject
from iceflow.net.packets.name import digits
from iceflow.net.security.cipher import decrypt
from iceflow.runtime.instance import InstanceResources
from iceflow.store import Store
from iceflow.store.layout import erase
from iceflow.stream.envelopes.exchange import Exchange, Peer, ReaderEnd
from iceflow.stream.envelopes.format import Grant, LogEntry

T = TypeVar("T")

_CREDIT_BYTES = 32 * 2**20


class FollowerListener(NamedTuple):
    on_received: Callable[[int], None]  # it has all commits and the files, for the handover of this number
    on_error: Callable[[BaseException], None]


class _AnnouncedCommits(msgspec.Struct):
    number: int
    entry: BackupEntry
    payload: bytes  # empty until it has been fetched


class BackupFollower(ReaderEnd):
    """Keeps one copy of an instance's store, for one generation of its owner. The store is used only on the worker."""

    def __init__(
        self,
        exchange: Exchange,
        instance: InstanceId,
        owner: Owner,
        backup: Backup,
        resources: InstanceResources,
        listener: FollowerListener,
    ) -> None:
        super().__init__(stream_to(backup, instance, owner.generation), instance, owner.node)
        self._exchange, self._backup, self._resources, self._listener = exchange, backup, resources, listener
        self._network = network = exchange.network
        self._prefix_of = partial(network.names.backup, owner.node, instance, owner.generation)
        hint = network.names.hint(owner.node)
        self._ask_owner = partial(PacketFetcher, network.endpoint, network.trust, hint=hint, signed_by=owner.node)
        self._segments = SegmentFetcher(network.endpoint, lambda: hint)
        self._owner_node = owner.node
        self._store: Store | None = None
        self._attempt = network.endpoint.random.getrandbits(63)
        self._durable = self._submitted = 0  # the last commit that is durable here, and that the worker has been given
        self._announced: deque[_AnnouncedCommits] = deque()
        self._secrets: dict[bytes | None, bytes | None] = {None: None}  # by key id
        self._key_fetcher: KeyFetcher | None = None
        self._parts: PartFetcher | None = None
        self._token = self._offer_token = self._answered = ""  # of the commits, of the last offer, and for the grant
        self._round = 0  # rises when the outcomes of the worker's jobs so far no longer matter
        self._is_writing = False
        self._submit(self._open, self._on_opened)

    def stop(self, stopped: Callable[[], None]) -> None:
        """Acknowledge nothing more. From here on, the owner can release no commit that this copy lacks."""

        def finish(_: object) -> None:
            self._resources.worker.close()
            stopped()

        self._round += 1
        self._forget_announced()
        if self._parts is not None:
            self._parts.cancel()
        self._exchange.detach(self)
        self._resources.worker.submit(self._close, finish, finish)

    def on_new_peer(self, peer: Peer) -> None:
        peer.send_grant(self)

    def send_again(self) -> None:
        if self.peer is not None:
            self.peer.send_grant(self)

    def take_grant(self) -> Grant:
        return Grant(self.stream, self._attempt, self._durable, self._answered.encode(), _CREDIT_BYTES)

    def on_entry(self, entry: LogEntry) -> None:
        content = decode(entry.content, BackupEntry)
        if content.attempt != self._attempt:
            return
        if content.kind == "commits":
            self._on_commits(_AnnouncedCommits(entry.number, content, b"".join(entry.payloads)))
        elif content.kind == "probe":
            self._answered = content.token
            self._acknowledge()
        elif content.token != self._offer_token:
            self._on_offer(entry.number, content)

    def _on_opened(self, last: int) -> None:
        self._durable = self._submitted = last
        self._exchange.attach(self)

    def _acknowledge(self) -> None:
        self.send_again()
        self._exchange.flush()

    def _on_commits(self, commits: _AnnouncedCommits) -> None:
        entry = commits.entry
        if entry.token != self._token:  # the owner has restarted, and no longer serves what it announced before
            self._token = entry.token
            self._forget_announced()
        last = self._announced[-1].number if self._announced else self._submitted
        if entry.after > last:
            self._listener.on_error(_older_copy(self.remote))
        elif commits.number > last:
            self._announced.append(commits)
            if not commits.payload:
                name, done = self._prefix_of(entry.token) + digits(commits.number), partial(self._on_fetched, commits)
                self._segments.fetch(WantedObject(name, entry.segments, entry.digest, done))
            self._write_ready()

    def _on_fetched(self, commits: _AnnouncedCommits, payload: bytes) -> None:
        commits.payload = payload
        self._write_ready()

    def _write_ready(self) -> None:
        """Give the worker all commits that have arrived, so that they share a flush."""
        announced, ready = self._announced, []
        while not self._is_writing and announced and announced[0].payload and self._has_key(announced[0].entry):
            commits = announced.popleft()
            ready.append((commits.payload, self._secrets[commits.entry.key_id]))
            self._submitted = commits.number
        if ready:
            self._is_writing = True
            self._submit(partial(self._write, ready), partial(self._on_written, self._submitted))

    def _on_written(self, number: int, _: None) -> None:
        self._durable, self._is_writing = number, False
        self._write_ready()
        self._acknowledge()

    def _has_key(self, entry: BackupEntry) -> bool:
        def on_secret(secret: bytes) -> None:
            self._secrets, self._key_fetcher = {None: None, entry.key_id: secret}, None
            self._write_ready()

        if entry.key_id is not None and entry.key_id not in self._secrets and self._key_fetcher is None:
            network, prefix = self._network, self._prefix_of(key_token(entry.token, self._backup))
            self._key_fetcher = KeyFetcher(
                network.endpoint, network.trust, prefix, entry.key_id, self._ask_owner, on_secret
            )
        return entry.key_id in self._secrets

    def _forget_announced(self) -> None:
        self._announced.clear()
        self._segments.clear()
        if self._key_fetcher is not None:
            self._key_fetcher.cancel()
            self._key_fetcher = None

    def _on_offer(self, number: int, offer: BackupEntry) -> None:
        def go_on(is_complete: bool) -> None:
            if not is_complete:
                parts.fetch_next()
            elif offer.kind == "files":
                self._listener.on_received(offer.handover)
            else:
                self._durable, self._submitted, self._answered = number, number, offer.token
                self._acknowledge()

        def on_part(content: bytes) -> None:
            self._submit(lambda: store_part(content, self._opened, self._resources.host), go_on)

        self._offer_token, self._round, self._is_writing = offer.token, self._round + 1, False
        self._forget_announced()
        if self._parts is not None:
            self._parts.cancel()
        parts = self._parts = PartFetcher(self._network, self._owner_node, self._prefix_of(offer.token), on_part)
        self._submit(self._erase_files if offer.kind == "files" else self._erase_all, lambda _: go_on(False))

    def _submit(self, job: Callable[[], T], done: Callable[[T], None]) -> None:
        def unless_outdated(callback: Callable[[T], None], outcome: T) -> None:
            if self._round == submitted_in:
                callback(outcome)

        submitted_in = self._round
        self._resources.worker.submit(job, partial(unless_outdated, done), self._listener.on_error)

    # On the worker

    @property
    def _opened(self) -> Store:
        assert self._store is not None
        return self._store

    def _open(self) -> int:
        self._erase_files()  # those of a handover that was called off are out of date
        self._store = self._resources.open_store()
        return last_recorded(self._store)

    def _close(self) -> None:
        store, self._store = self._store, None
        if store is not None:
            store.close()

    def _erase_all(self) -> None:
        self._close()
        self._resources.erase()
        self._store = self._resources.open_store()

    def _erase_files(self) -> None:
        if self._resources.host.directory is not None:
            erase(self._resources.host.directory)

    def _write(self, ready: list[tuple[bytes, bytes | None]]) -> None:
        for payload, secret in ready:
            try:
                changes = decode_changes(payload if secret is None else decrypt(secret, payload))
            except Malformed as error:
                what = f"a commit of {self.remote} from node {self._owner_node!r}"
                raise StoreError(f"{what} cannot be read, so this node cannot be its backup: {error}") from None
            self._opened.write(changes)
        self._opened.flush()


def _older_copy(instance: InstanceId) -> StoreError:
    return StoreError(
        f"the backup of {instance} here lacks commits that it has acknowledged: it is an older copy. Put the current "
        f"one back, or leave this node off until it has been replaced"
    )
