"""The owner's link to one backup."""

from contextlib import ExitStack
from functools import partial
from typing import Literal, Protocol

from msgspec.structs import replace

from iceflow.cluster.backups.messages import BackupEntry, SealedCommits
from iceflow.cluster.plan.owners import Backup
from iceflow.codec.messages import encode
from iceflow.stream.envelopes.exchange import AttachObjects, Exchange, Peer, ProducerEnd
from iceflow.stream.envelopes.format import Grant, LogEntry, StreamId

_RIDING_BYTES = 2**16  # a larger commit is fetched by name, under congestion control


class FedLog(Protocol):
    """What `BackupFeed` needs from `CommitLog`, which documents these members."""

    def commits_after(self, number: int) -> tuple[SealedCommits, BackupEntry] | None: ...

    def bytes_between(self, after: int, number: int) -> int: ...

    def review(self) -> None: ...


class StoreOffer:
    """The whole store, or its files, for one backup to fetch. Closing `served` withdraws it."""

    def __init__(self, kind: Literal["store", "files"], token: str, handover: int = 0) -> None:
        self.entry = BackupEntry(kind, token, handover=handover)
        self.number: int | None = None  # the last commit in it, once it has been pinned
        self.served = ExitStack()
        self.is_sent = False


class BackupFeed(ProducerEnd):
    """Sends a backup the commits up to `limit`, as far as its credit goes.

    A backup that is not yet `required` begins with an `offer` of the store. Its acknowledgements count only after it
    has fetched that, and only until it restarts.
    """

    def __init__(self, exchange: Exchange, log: FedLog, stream: StreamId, backup: Backup) -> None:
        super().__init__(stream, stream.reader, backup.node)
        self.backup = backup
        self.required = False  # it may be promoted, so nothing is ever released without it
        self.acknowledged: int | None = None  # None until it is known to hold a whole copy
        self.limit = 0
        self.offer: StoreOffer | None = None
        self.probe: BackupEntry | None = None  # that it has yet to answer
        self.on_closing = ExitStack()
        self._exchange, self._log = exchange, log
        self._grant: Grant | None = None
        self._sent = 0
        self._is_probe_sent = False

    @property
    def is_listening(self) -> bool:
        return self._grant is not None

    def send_up_to(self, limit: int) -> None:
        self.limit = limit
        if self.peer is not None and (limit > self._sent or self.offer or self.probe):
            self.peer.send_entries(self)

    def send_probe(self, token: str) -> None:
        self.probe, self._is_probe_sent = BackupEntry("probe", token), False

    def begin_again(self) -> None:
        """Forget the copy of a backup that is not required. It gets a new offer when it is next heard from."""
        self.withdraw_offer()
        self.acknowledged = self._grant = None

    def resume(self) -> None:
        if self._grant is None and self.peer is not None and (grant := self.peer.grants.get(self.stream)):
            self.on_grant(grant)

    def withdraw_offer(self) -> None:
        offer, self.offer = self.offer, None
        if offer is not None:
            offer.served.close()

    def close(self) -> None:
        self.withdraw_offer()
        self.on_closing.close()
        self._exchange.detach(self)

    def on_new_peer(self, peer: Peer) -> None:
        """The log calls `resume` when it is ready for grants."""

    def send_again(self) -> None:
        self._sent, self._is_probe_sent = 0, False
        if self.offer is not None:
            self.offer.is_sent = False
        self.send_up_to(self.limit)

    def on_grant(self, grant: Grant) -> None:
        if self._grant is None or grant.attempt != self._grant.attempt:
            if not self.required:
                self.begin_again()
            self.send_again()
        self._grant, token = grant, grant.chain.decode(errors="replace")
        has_fetched = self.offer is not None and self.offer.entry.token == token
        if has_fetched:
            self.withdraw_offer()
        if has_fetched or self.required or self.acknowledged is not None:
            self.acknowledged = grant.acknowledged
        if self.probe is not None and self.probe.token == token:
            self.probe = None
        self._log.review()

    def take_entry(self) -> tuple[LogEntry, AttachObjects | None] | None:
        offer = self.offer
        if self._grant is None:
            return None
        if self.probe is not None and not self._is_probe_sent:
            self._is_probe_sent = True
            return self._entry(0, self.probe), None
        if offer is not None and not offer.is_sent and offer.number is not None and offer.number <= self.limit:
            offer.is_sent = True
            return self._entry(offer.number, offer.entry), None
        if self.acknowledged is None:
            return None
        sent = max(self._sent, self.acknowledged)
        has_credit = self._log.bytes_between(self.acknowledged, sent) < self._grant.size_bytes
        if not has_credit or (found := self._log.commits_after(sent)) is None or found[0].number > self.limit:
            return None
        commits, description = found
        self._sent, entry = commits.number, self._entry(commits.number, description)
        return entry, partial(_attach, entry, commits.payload)

    def _entry(self, number: int, content: BackupEntry) -> LogEntry:
        assert self.peer is not None and self._grant is not None
        self.peer.send_entries(self)  # more may be due
        return LogEntry(self.stream, number, number, encode(replace(content, attempt=self._grant.attempt)))


def _attach(entry: LogEntry, payload: bytes, room: float) -> int:
    if len(payload) > min(room, _RIDING_BYTES):
        return 0
    entry.payloads = [payload]
    return len(payload)
