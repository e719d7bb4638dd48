"""`Publisher`: writing a stream from an asyncio program. What is sent is stored first, and then served."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Iterable, Sequence
from functools import partial
from os import PathLike
from typing import Any, NamedTuple, Self

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import all_detached
from iceflow.codec.messages import decode_row, encode
from iceflow.model.errors import ConfigError, FlowError, RecordError, StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.options import Retain, check_actor_name, parse_buffer_bytes, parse_retain
from iceflow.model.resuming.fingerprint import differences
from iceflow.model.tags import MAX_EPOCH, Tag
from iceflow.net.fetching.content_keys import KeyMaker
from iceflow.net.packets.name import stored_uri
from iceflow.store import MemoryStore, StateDirectory, Store, open_store
from iceflow.store.batch import WriteBatch
from iceflow.stream.discovery import ActorLocation, answer_questions
from iceflow.stream.producing.layout import PUBLIC, LogId
from iceflow.stream.producing.outlet import Outlet, StreamLimits
from iceflow.stream.producing.writer import OBJECT_BYTES, LogEnd, Publication, SavedWriter, Writer
from iceflow.stream.protocol.head import MAX_HEAD_CONSUMERS
from iceflow.stream.protocol.manifest import OBJECT_COST, StreamProgress
from iceflow.stream.protocol.names import app_prefix, draw_run
from iceflow.stream.pubsub.acknowledgements import WHERE, AcknowledgementPuller, ReaderPosition
from iceflow.stream.session import Session, answer_of, choose_keys

log = logging.getLogger("iceflow")

_KEY = b"publisher"
_OBSERVER_SECONDS = 2.0  # before leaving, how long observers get to fetch the last records
_LINGER_SECONDS = 0.3  # after the end, how long subscribers get to see that their last acknowledgement has arrived
# On leaving, how long to wait for a named subscriber that takes nothing. With `state`, a later publisher can deliver.
_PATIENCE_SECONDS, _PATIENCE_WITH_STATE_SECONDS = 10.0, 1.0
_ASK_SECONDS = 0.05
_SHARING_SECONDS = 0.002  # without `state`, sends that follow a commit this closely share the next one
_RETAINED_COMMITS = 8


class _SavedLog(NamedTuple):
    """A `LogId` and its `LogEnd`, as one flat row."""

    actor: str
    instance: int
    number: int
    chain: bytes
    progress: StreamProgress


class _SavedPublisher(msgspec.Struct):
    """The row that each commit of a publisher rewrites. The names of the fields are stored."""

    facts: dict[str, str]  # a later publisher on this state must agree with them
    run: int
    frontier: int | None = 0  # the last epoch used; None when the stream has ended
    sent: int = 0
    writer: tuple[dict[str, tuple[int, int]], list[_SavedLog]] = ({}, [])  # a `SavedWriter`'s first fields
    observed: bool = False  # if so, the next publisher keeps its first records for the observers
    sent_at: int = 0  # see `SavedWriter`


class Publisher:
    """The one writer of the stream `/<app>/<stream>`. Use it in an `async with`.

    Each of the named `subscribers` gets every record: `send` waits while one of them is `buffer_bytes` behind. Any
    other holder of a key may observe the stream, and can read as far back as `retain` keeps it.

    With `state`, a record is on disk when `send` returns, and a new publisher on that directory continues the stream.
    Without `state`, leaving the block waits until the named subscribers have all that was sent, and raises `FlowError`
    if one of them does not take it.

    With `keys`, records are encrypted for the holders of the application's keys, unless the stream is `public`.
    """

    def __init__(
        self,
        app: str,
        stream: str,
        *,
        keys: str | PathLike[str] | None = None,
        insecure: bool = False,
        forwarder: str | None = None,
        state: str | PathLike[str] | None = None,
        subscribers: Sequence[str] = (),
        retain: bool | float | str | None = None,
        buffer_bytes: int | str = "16MiB",
        public: bool = False,
    ) -> None:
        if isinstance(subscribers, str) or len(subscribers) > MAX_HEAD_CONSUMERS or stream in subscribers:
            raise ConfigError(
                f"`subscribers` is a list of at most {MAX_HEAD_CONSUMERS} names, other than the stream's own"
            )
        self._app = app_prefix(app)
        self._id = InstanceId(check_actor_name(stream), 1)
        self._keys = choose_keys(keys, insecure)
        self._forwarder = forwarder
        self._state = state
        self._encrypts = self._keys is not None and not public
        self._retain = parse_retain(stream, retain)
        self._limit = parse_buffer_bytes(stream, buffer_bytes) or 1
        self._subscribers = [InstanceId(check_actor_name(name), 1) for name in sorted(set(subscribers))]
        self._stack = contextlib.ExitStack()
        self._changed = asyncio.Event()
        self._commit_lock = asyncio.Lock()
        self._error: BaseException | None = None
        self._sent_at = -math.inf  # when records were last published, unless observers have had their time since
        self._last_with_records: dict[InstanceId, int] = {}  # for each named subscriber, the number of that manifest
        self._leaving = False
        self._logs: list[LogId] | None = None  # that list the batches of the open commit; None if none is open
        self._shared_bytes = 0.0  # up to this size, further batches may join the open commit
        self._tag = Tag()

    @property
    def sent(self) -> int:
        """How many records have been committed, including those of earlier publishers on the same state."""
        return self._saved.sent if self._state is None else self._outlet.sent

    async def __aenter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._store: Store = MemoryStore()
            directory = None
            if self._state is not None:
                directory = stack.enter_context(StateDirectory(str(self._state)))
                self._store = open_store(directory.path / "stream.db", durable=True)
                stack.callback(self._store.close)
            session = stack.enter_context(Session(self._app, self._keys, self._forwarder))
            self._open(session, stack)
            if directory is not None and directory.needs_conversion:
                with directory.converting(private=[file.name for file in directory.path.glob("stream.db*")]):
                    pass  # the rows are the same in every format, so only the format number and the file modes change
            await self._commit([], self._saved.frontier)
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """Deliver what was sent, unless the block was cancelled or interrupted.

        If the block has raised an error of its own, undelivered records are only logged, so as not to hide that error.
        """
        self._leaving = True
        self._commit_in_memory()
        self._changed.set()
        async with self._commit_lock:
            with self._stack:
                if self._error is not None:
                    return
                if error is None or isinstance(error, Exception):
                    lacking = await self._deliver()
                else:
                    lacking = [s for s in self._subscribers if self._outlet.backlogs[s].records]
                if not lacking or self._state is not None:
                    return
                message = self._undelivered(lacking)
        if error is None:
            raise FlowError(message)
        log.warning("%s", message)

    async def send(self, records: Iterable[Any], epoch: int | None = None) -> None:
        """Commit and publish one batch. Epochs must never fall. The default is the last epoch used, or at first 0."""
        current = self._saved.frontier
        if current is None:
            raise self._has_ended()
        if epoch is not None and (type(epoch) is not int or not current <= epoch <= MAX_EPOCH):
            raise RecordError(f"epochs are whole numbers that never fall, so {epoch!r} cannot follow {current}")
        if isinstance(records, str | bytes | dict):
            raise RecordError(f"send takes a list of records; put this {type(records).__name__} in one")
        batch = list(records)
        if self._logs is None or self._state is not None:  # a shared commit is open only while there is room
            batch = all_detached(batch)  # other tasks could change the records before they are encoded
            while any(backlog.full for backlog in self._outlet.backlogs.values()):
                await self._wait_for_change()
        await self._commit(batch, current if epoch is None else epoch)

    async def end(self) -> None:
        """End the stream, and wait until every named subscriber has acknowledged all of it. Observers get a moment."""
        await self._commit([], None)
        while any(backlog.size_bytes for backlog in self._outlet.backlogs.values()):
            await self._wait_for_change()
        await self._commit([], None)  # deletes what has been acknowledged
        if self._outlet.observed or self._subscribers:
            await asyncio.sleep(_OBSERVER_SECONDS if self._outlet.observed else _LINGER_SECONDS)
        self._sent_at = -math.inf

    async def _deliver(self) -> list[InstanceId]:
        """Give the readers time to fetch what was sent. Return the named subscribers that have not fetched it."""
        delivered = await asyncio.gather(*map(self._deliver_to, self._subscribers))
        if self._outlet.observed:
            await asyncio.sleep(max(self._sent_at + _OBSERVER_SECONDS - self._network.clock.now(), 0))
        return [subscriber for subscriber, done in zip(self._subscribers, delivered, strict=True) if not done]

    async def _deliver_to(self, subscriber: InstanceId) -> bool:
        """Wait for as long as a subscriber keeps taking records, and return whether it has them all.

        This polls the subscriber's position, because a subscriber acknowledges a batch only when it wants the next.
        """
        backlog, given, loop = self._outlet.backlogs[subscriber], 0, asyncio.get_running_loop()
        needed = self._last_with_records.get(subscriber, backlog.last)
        prefix = self._network.names.acknowledgements(subscriber, self._id)
        patience = _PATIENCE_SECONDS if self._state is None else _PATIENCE_WITH_STATE_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience) as deadline:
                while backlog.records and given < needed:
                    await asyncio.sleep(_ASK_SECONDS)
                    ask = partial(self._network.query, subscriber, prefix, WHERE, ReaderPosition)
                    position: ReaderPosition = await answer_of(ask)
                    before, given = given, max(position.number, position.given or 0)
                    if given > before:
                        deadline.reschedule(loop.time() + patience)
        return not backlog.records or given >= needed

    def _undelivered(self, subscribers: list[InstanceId]) -> str:
        counts = ", ".join(f"{self._outlet.backlogs[s].records:,} by subscriber {s.actor!r}" for s in subscribers)
        return (
            f"the publisher of {self._id.actor!r} was left with records that are not acknowledged ({counts}), and they "
            f"are lost; `await end()` first, which waits for every subscriber, or give it a `state` directory"
        )

    def _open(self, session: Session, stack: contextlib.ExitStack) -> None:
        """Load the state, start serving it, and register the prefixes under which the stream is found."""
        endpoint, row = session.endpoint, self._store.get(_KEY)
        facts = {
            "the stream": f"{stored_uri(self._app)}/{self._id.actor}",
            "subscribers": str([s.actor for s in self._subscribers]),
        }
        run = draw_run(endpoint.clock.wall(), endpoint.random)
        saved = self._saved = decode_row(row, _SavedPublisher) if row else _SavedPublisher(facts, run)
        if found := differences(facts, saved.facts, "in the stored state"):
            raise ConfigError(f"{self._state} belongs to another stream: {found}")
        network = self._network = stack.enter_context(session.join(saved.run))
        names, registrar = network.names, network.registrar
        for subscriber in self._subscribers:
            network.place(subscriber, None)
        object_bytes = max(min(self._limit // 4, OBJECT_BYTES), 256)
        keys = KeyMaker(session.trust) if self._encrypts else None
        partitions, logs = saved.writer
        ends = {LogId(row.actor, row.instance): LogEnd(row.number, row.chain, row.progress) for row in logs}
        writer = SavedWriter(partitions, ends, saved.sent, saved.sent_at)
        self._writer = Writer(names, self._id, writer, object_bytes, keys)
        self._outlet = Outlet(
            network,
            self._id,
            self._store,
            self._writer.last_numbers,
            streams=dict.fromkeys(self._subscribers, StreamLimits(self._limit)),
            new_link=partial(AcknowledgementPuller, resumed=row is not None),
            on_change=self._changed.set,
            on_error=self._fail,
            retain=self._retain,
            observed=saved.observed,
        )
        self._outlet.sent = saved.sent
        stack.callback(self._outlet.close)
        node = session.node or f"{self._id.actor}-publisher"

        def locate(actor: str) -> ActorLocation | None:
            here = ActorLocation(node, session.trust.certificate, names.run, [node], ["out"])
            return here if actor == self._id.actor else None

        answer_questions(endpoint, session.trust, names.find, (str,), locate)
        registrar.multicast(names.sync)
        registrar.register(names.hint(node), capture=True)
        for prefix in (names.node(node), names.instance(self._id)):
            registrar.register(prefix)
        registrar.register(names.sync, session.hold_keys() if self._encrypts else None)
        session.on_revoked(self._fail)

    async def _commit(self, records: list[Any], frontier: int | None) -> None:
        async def locked() -> None:
            async with self._commit_lock:
                self._add(records, frontier)
                writes, publication = self._seal()
                try:
                    await asyncio.to_thread(self._store.commit, writes)
                except StoreError as error:
                    self._fail(error)
                    raise
                self._publish(publication)

        if self._state is not None:
            await asyncio.shield(locked())  # a cancelled caller must not leave a commit unpublished
            return
        is_first = self._logs is None
        self._add(records, frontier)
        is_in_burst = self._network.clock.now() - self._sent_at < _SHARING_SECONDS
        most_bytes = self._writer.pending_bytes + OBJECT_COST * (self._saved.sent - self._outlet.sent)
        if not (records and is_in_burst and most_bytes < self._shared_bytes):
            self._commit_in_memory()
            await asyncio.sleep(0)  # readers are served only while this task waits
        elif is_first:
            asyncio.get_running_loop().call_soon(self._commit_in_memory)

    def _commit_in_memory(self) -> None:
        if self._logs is not None and self._error is None:
            writes, publication = self._seal()
            self._store.commit(writes)
            self._publish(publication)

    def _add(self, records: list[Any], frontier: int | None) -> None:
        """Add a batch to the open commit, or else begin one with it."""
        self._raise_error()
        saved, outlet, logs = self._saved, self._outlet, self._logs
        if logs is None:
            logs = [LogId.of(s) for s in self._subscribers] + ([PUBLIC] if outlet.retains or outlet.observed else [])
        if saved.frontier is None or (frontier is not None and frontier < saved.frontier):
            frontier = saved.frontier  # another task got ahead while this one waited for room
        if records and frontier is None:
            raise self._has_ended()
        if records and logs:
            if self._tag.epoch != frontier:
                self._tag = Tag(frontier or 0)
            for entry in self._writer.put("out", RecordBatch(records, self._tag)):
                for log_id in logs:
                    self._writer.add_to_manifest(log_id, 0, entry)
        self._logs, saved.frontier, saved.sent = logs, frontier, saved.sent + len(records)

    def _seal(self) -> tuple[WriteBatch, Publication]:
        saved, writes = self._saved, WriteBatch()
        progress, self._logs = dict.fromkeys(self._logs or (), StreamProgress(saved.frontier)), None
        publication = self._writer.seal(progress, writes, saved.sent, self._network.clock.wall())
        writer = self._writer.saved()
        ends = [_SavedLog(*log_id, end.number, end.chain, end.progress) for log_id, end in writer.log_ends.items()]
        saved.writer, saved.sent_at, saved.observed = (writer.partitions, ends), writer.sent_at, self._outlet.observed
        writes.put(_KEY, encode(saved))
        for key in self._outlet.take_garbage():
            writes.delete(key)
        return writes, publication

    def _publish(self, publication: Publication) -> None:
        saved, outlet = self._saved, self._outlet
        has_records = saved.sent > outlet.sent
        outlet.sent, outlet.sent_at, outlet.ended = saved.sent, saved.sent_at, saved.frontier is None
        outlet.reserve(publication)
        outlet.publish(publication)
        if has_records:
            self._sent_at = self._network.clock.now()
            self._last_with_records = {subscriber: backlog.last for subscriber, backlog in outlet.backlogs.items()}
        # A shared commit must fit every subscriber's room. It expires as a whole, so `retain` must hold several.
        rooms = [backlog.limit_bytes - backlog.size_bytes for backlog in outlet.backlogs.values()]
        self._shared_bytes = min([OBJECT_BYTES, (self._retain or Retain()).size_bytes / _RETAINED_COMMITS, *rooms])

    def _has_ended(self) -> RecordError:
        return RecordError(f"the stream {self._id.actor!r} has ended, and takes no more records")

    async def _wait_for_change(self) -> None:
        self._raise_error()
        self._changed.clear()
        await self._changed.wait()

    def _fail(self, error: BaseException) -> None:
        self._error = error
        self._changed.set()

    def _raise_error(self) -> None:
        if self._error is not None:
            raise self._error
        if self._leaving:
            raise RecordError(f"the publisher of {self._id.actor!r} has been left; use it inside its `async with`")
