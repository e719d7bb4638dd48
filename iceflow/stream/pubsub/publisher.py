"""Layer 1: publishing to a named stream, with no graph."""

import asyncio
import contextlib
import logging
import math
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from os import PathLike
from typing import Any, Self

import msgspec

from iceflow.codec.batch import RecordBatch
from iceflow.codec.copying import all_detached
from iceflow.codec.messages import dump, load, read_message
from iceflow.model.errors import ConfigError, FlowError, RecordError, StoreError
from iceflow.model.fingerprint import differences
from iceflow.model.graph import InstanceId
from iceflow.model.options import check_actor_name, parse_buffer_bytes, parse_retain
from iceflow.model.tags import MAX_EPOCH, Tag
from iceflow.net.fetching.content_keys import KeyMaker
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import generic, stored_uri
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer
from iceflow.net.transport.registrar import Registrar
from iceflow.store import MemoryStore, StateDirectory, Store, open_store
from iceflow.store.batch import WriteBatch
from iceflow.stream.discovery import ActorLocation, answer_questions
from iceflow.stream.producing.layout import PUBLIC, LogId
from iceflow.stream.producing.outlet import Outlet, StreamLimits
from iceflow.stream.producing.writer import OBJECT_BYTES, SavedWriter, Writer
from iceflow.stream.protocol.head import MAX_HEAD_CONSUMERS
from iceflow.stream.protocol.log_server import WHERE
from iceflow.stream.protocol.manifest import StreamProgress
from iceflow.stream.protocol.names import RunNames, app_prefix, draw_run
from iceflow.stream.protocol.run_network import RunNetwork
from iceflow.stream.session import Session, answer_of, choose_keys

log = logging.getLogger("iceflow")

_KEY = b"publisher"
_LISTENER_SECONDS = 2.0
_FAREWELL_SECONDS = 0.3  # for subscribers to see that their last report has arrived
# On leaving, how long a named subscriber may take nothing. With `state` a later publisher can deliver the rest.
_PATIENCE_SECONDS, _PATIENCE_WITH_STATE_SECONDS = 10.0, 1.0
_ASK_SECONDS = 0.05


class Publisher:
    """The one writer of the stream `/<app>/<stream>`. Use it in an `async with`.

    Each of the named `subscribers` gets every record: `send` waits while one of them is `buffer_bytes` behind.
    Anyone else with a key may listen in, and reads as far back as `retain` keeps. With `state`, a record is on disk
    when `send` returns, and a new publisher on that directory continues the stream. Without `state`, leaving the block
    waits until the named subscribers have all that was sent, and raises `FlowError` if one does not take it.

    With `keys`, records are encrypted for those who hold a key of the application, unless the stream is `public`.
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
        self._turn = asyncio.Lock()
        self._error: BaseException | None = None
        self._saved: dict[str, Any] = {}
        self._sent_at = -math.inf  # when records were last published, if listeners have not been given time since
        self._last_manifests: dict[InstanceId, int] = {}  # for each named subscriber, the last one with records
        self._leaving = False

    @property
    def sent(self) -> int:
        """How many records have been committed, earlier publishers' on the same state included."""
        return self._outlet.sent

    async def __aenter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._store: Store = MemoryStore()
            if self._state is not None:
                directory = stack.enter_context(StateDirectory(str(self._state)))
                self._store = open_store(directory.path / "stream.db", durable=True)
                stack.callback(self._store.close)
            session = stack.enter_context(Session(self._app, self._keys, self._forwarder))
            self._open(session, stack)
            await self._commit([], self._saved["frontier"])
            self._stack = stack.pop_all()
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, trace: object) -> None:
        """A cancellation or an interrupt leaves at once. No other error is hidden behind one about subscribers."""
        self._leaving = True
        self._changed.set()
        async with self._turn:
            with self._stack:
                if self._error is not None:
                    return
                if error is None or isinstance(error, Exception):
                    lacking = await self._deliver()
                else:
                    lacking = [s for s in self._subscribers if self._outlet.consumer_logs[s].backlog_records]
                if not lacking or self._state is not None:
                    return
                message = self._undelivered(lacking)
        if error is None:
            raise FlowError(message)
        log.warning("%s", message)

    async def send(self, records: Iterable[Any], epoch: int | None = None) -> None:
        """Commit and publish one batch. Epochs never fall; the default is the last one used, at first 0."""
        current = self._saved["frontier"]
        if current is None:
            raise RecordError(f"the stream {self._id.actor!r} has ended, and takes no more records")
        if epoch is not None and (type(epoch) is not int or not current <= epoch <= MAX_EPOCH):
            raise RecordError(f"epochs are whole numbers that never fall, so {epoch!r} cannot follow {current}")
        if isinstance(records, str | bytes | dict):
            raise RecordError(f"send takes a list of records; put this {type(records).__name__} in one")
        batch = all_detached(list(records))  # other tasks run before it is encoded
        while any(lane.full for lane in self._outlet.consumer_logs.values()):
            await self._change()
        await self._commit(batch, current if epoch is None else epoch)

    async def end(self) -> None:
        """End the stream, and wait until every named subscriber has reported all of it. Listeners get a moment."""
        await self._commit([], None)
        while any(lane.backlog_bytes for lane in self._outlet.consumer_logs.values()):
            await self._change()
        await self._commit([], None)  # deletes what was reported
        if self._outlet.observed or self._subscribers:
            await asyncio.sleep(_LISTENER_SECONDS if self._outlet.observed else _FAREWELL_SECONDS)
        self._sent_at = -math.inf

    async def _deliver(self) -> list[InstanceId]:
        """Give the readers time to fetch what was sent. Returns the named subscribers that have not."""
        delivered = await asyncio.gather(*map(self._deliver_to, self._subscribers))
        if self._outlet.observed:
            await asyncio.sleep(max(self._sent_at + _LISTENER_SECONDS - self._network.clock.now(), 0))
        return [subscriber for subscriber, done in zip(self._subscribers, delivered, strict=True) if not done]

    async def _deliver_to(self, subscriber: InstanceId) -> bool:
        """It asks instead of awaiting reports, since a subscriber reports a batch only when it wants the next one."""
        lane, given, loop = self._outlet.consumer_logs[subscriber], 0, asyncio.get_running_loop()
        patience = _PATIENCE_SECONDS if self._state is None else _PATIENCE_WITH_STATE_SECONDS
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(patience) as deadline:
                while lane.backlog_records and given < self._last_manifests.get(subscriber, lane.last):
                    await asyncio.sleep(_ASK_SECONDS)
                    before, given = given, await answer_of(partial(self._ask_given, subscriber))
                    if given > before:
                        deadline.reschedule(loop.time() + patience)
        return not lane.backlog_records or given >= self._last_manifests.get(subscriber, lane.last)

    def _ask_given(self, subscriber: InstanceId, on_answer: Callable[[int], None]) -> PacketFetcher:
        def on_data(data: Data, signer: Signer) -> None:
            position = read_message(data.content, number=int, given=int | None)
            on_answer(max(position["number"], position["given"] or 0))

        network = self._network
        question = generic(WHERE + network.endpoint.random.randbytes(8).hex().encode())
        return network.ask(
            subscriber, network.names.acknowledgements(subscriber, self._id, "window") + question, on_data
        )

    def _undelivered(self, subscribers: list[InstanceId]) -> str:
        lanes = self._outlet.consumer_logs
        counts = ", ".join(f"{lanes[s].backlog_records:,} by subscriber {s.actor!r}" for s in subscribers)
        return (
            f"the publisher of {self._id.actor!r} was left with records that are not acknowledged ({counts}), and they "
            f"are lost; `await end()` first, which waits for every subscriber, or give it a `state` directory"
        )

    def _open(self, session: Session, stack: contextlib.ExitStack) -> None:
        endpoint, row = session.endpoint, self._store.get(_KEY)
        facts = {
            "the stream": f"{stored_uri(self._app)}/{self._id.actor}",
            "subscribers": str([s.actor for s in self._subscribers]),
        }
        run = draw_run(endpoint.clock.wall(), endpoint.random)
        self._saved = load(row) if row else {"facts": facts, "run": run, "frontier": 0, "sent": 0, "writer": None}
        if found := differences(facts, self._saved["facts"], "in the stored state"):
            raise ConfigError(f"{self._state} belongs to another stream: {found}")
        names, registrar = RunNames(self._app, self._saved["run"]), Registrar(endpoint)
        network = self._network = RunNetwork(endpoint, registrar, session.trust, names)
        stack.callback(registrar.close)
        stack.callback(network.close)
        for subscriber in self._subscribers:
            network.place(subscriber, None)
        object_bytes = max(min(self._limit // 4, OBJECT_BYTES), 256)
        keys = KeyMaker(session.trust) if self._encrypts else None
        partitions, ends = self._saved["writer"] or ({}, [])
        saved = msgspec.convert((partitions, {(actor, number): end for actor, number, *end in ends}), SavedWriter)
        self._writer = Writer(names, self._id, saved, object_bytes, keys)
        self._outlet = Outlet(
            network,
            self._id,
            self._store,
            self._writer.last_numbers,
            streams=dict.fromkeys(self._subscribers, StreamLimits(self._limit)),
            on_change=self._changed.set,
            on_error=self._fail,
            retain=self._retain,
            resumed=row is not None,
            observed=self._saved.get("observed", False),
        )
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
        async def in_turn() -> None:
            async with self._turn:
                self._raise_error()
                await self._write(records, frontier)

        await asyncio.shield(in_turn())  # a cancelled caller must not leave a commit unpublished

    async def _write(self, records: list[Any], frontier: int | None) -> None:
        logs = [LogId.of(s) for s in self._subscribers] + ([PUBLIC] if self._outlet.wants_public else [])
        if self._saved["frontier"] is None or (frontier is not None and frontier < self._saved["frontier"]):
            frontier = self._saved["frontier"]  # another task got ahead while this one waited for room
        if records and frontier is None:
            raise RecordError(f"the stream {self._id.actor!r} has ended, and takes no more records")
        listings = (
            self._writer.put("out", RecordBatch(records, Tag(frontier or 0)), shared=len(logs) > 1)
            if records and logs
            else []
        )
        for log_id in logs:
            for listing in listings:
                self._writer.add_to_manifest(log_id, 0, listing)
        batch, sent = WriteBatch(), self._saved["sent"] + len(records)
        publication = self._writer.seal(dict.fromkeys(logs, StreamProgress(frontier)), batch, sent)
        partitions, ends = self._writer.saved()
        self._saved |= {
            "frontier": frontier,
            "sent": sent,
            "writer": (partitions, [(*log, *end) for log, end in ends.items()]),
        }
        self._saved["observed"] = self._outlet.observed  # so that a later publisher keeps its first records for them
        batch.put(_KEY, dump(self._saved))
        for key in self._outlet.take_garbage():
            batch.delete(key)
        try:
            if self._state is None:
                self._store.commit(batch)
            else:
                await asyncio.to_thread(self._store.commit, batch)
        except StoreError as error:
            self._fail(error)
            raise
        self._outlet.sent, self._outlet.ended = sent, frontier is None
        self._outlet.publish(publication)
        if records:
            self._sent_at = self._network.clock.now()
            self._last_manifests = {subscriber: lane.last for subscriber, lane in self._outlet.consumer_logs.items()}

    async def _change(self) -> None:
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
