"""`Subscriber`: reading a stream from any asyncio program, as a named consumer or as an observer."""

import asyncio
import contextlib
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial
from os import PathLike
from typing import Self

from iceflow.model.errors import ConfigError, FlowError, nearest
from iceflow.model.graph import InstanceId
from iceflow.model.options import check_actor_name
from iceflow.net.packets.name import to_uri
from iceflow.stream.consuming.gaps import Missed, Since, check_missed, parse_since
from iceflow.stream.consuming.inlet import Inlet
from iceflow.stream.consuming.observer import Batch, Observer, batches_of
from iceflow.stream.discovery import ActorFinder, ActorLocation
from iceflow.stream.protocol.head import Head, ask_head
from iceflow.stream.protocol.names import app_prefix
from iceflow.stream.protocol.run_network import RunNetwork
from iceflow.stream.pubsub.acknowledgements import AcknowledgementServer
from iceflow.stream.session import Session, answer_of, choose_keys

_BUDGET_BYTES = 16 * 2**20
_LINGER_SECONDS = 2.0  # on leaving, how long to wait for the publisher to fetch the last acknowledgement
_LAST_LINGER_SECONDS = 15.0  # the same at the end of the stream, where the publisher cannot finish without it
_QUIET_SECONDS = 2.0  # after this long without a manifest, a named subscriber checks that the run is still the same
_BUSY_SECONDS = 0.002  # batches that are at hand are given for this long before the event loop gets its turn


class Subscriber:
    """Reads `/<app>/<stream>`: a `Publisher`'s stream, or an actor's output. Use `async with`, then `async for`.

    With a `name` from the publisher's `subscribers`, it gets every record at least once. A batch is acknowledged when
    the next one is asked for. A later subscriber of that name starts after the last acknowledgement that the publisher
    has fetched.

    Without a name it only observes, and never holds the stream back. It reads `since` the stream's "start", from "now"
    on, or from a length of time ago, such as "5min". If records are gone before it has read them, it raises
    `FlowError`; with `missed="drop"` it only counts them in `missed`.
    """

    def __init__(
        self,
        app: str,
        stream: str,
        *,
        name: str | None = None,
        keys: str | PathLike[str] | None = None,
        insecure: bool = False,
        forwarder: str | None = None,
        since: Since = "start",
        missed: Missed = "fail",
    ) -> None:
        self._since = parse_since(since)
        check_missed(missed)
        if name is not None and (since, missed) != ("start", "fail"):
            raise ConfigError("a subscriber with a `name` gets every record, so it takes neither `since` nor `missed`")
        self.missed = 0
        self._drops_missed = missed == "drop"
        self._app = app_prefix(app)
        self._stream = check_actor_name(stream)
        self._name = None if name is None else check_actor_name(name)
        self._keys = choose_keys(keys, insecure)
        self._forwarder = forwarder
        self._stack = contextlib.ExitStack()
        self._ready = asyncio.Event()
        self._linger: Callable[[], Awaitable[None]] | None = None
        self._ended = False
        self._lock = asyncio.Lock()
        self._batches = self._observe() if self._name is None else self._consume(InstanceId(self._name, 1))
        self._next: asyncio.Future[list[Batch] | None] | None = None
        self._at_hand: deque[Batch] = deque()
        self._busy_until = 0.0

    async def __aenter__(self) -> Self:
        self._session = self._stack.enter_context(Session(self._app, self._keys, self._forwarder))
        self._session.on_revoked(lambda _: self._ready.set())
        return self

    async def __aexit__(self, *exception: object) -> None:
        if self._next is not None:
            self._next.cancel()
        with self._stack, contextlib.suppress(TimeoutError):
            if self._linger is not None:
                await asyncio.wait_for(self._linger(), _LAST_LINGER_SECONDS if self._ended else _LINGER_SECONDS)

    def __aiter__(self) -> AsyncIterator[Batch]:
        """A second `async for` goes on where the first one stopped."""
        return self

    async def __anext__(self) -> Batch:
        """Cancelling a call, as by a timeout, loses no batch. After a failure, every later call raises it again."""
        now = self._session.endpoint.clock.now
        if self._at_hand and now() < self._busy_until:
            return self._at_hand.popleft()
        async with self._lock:
            await asyncio.sleep(0)
            while not self._at_hand:
                if self._next is None:
                    self._next = asyncio.ensure_future(anext(self._batches, None))
                batches = await asyncio.shield(self._next)
                if batches is None:
                    raise StopAsyncIteration
                self._next = None
                self._at_hand += batches
            self._busy_until = now() + _BUSY_SECONDS
            return self._at_hand.popleft()

    async def _wait(self) -> None:
        await self._ready.wait()
        self._session.check_key()
        self._ready.clear()

    async def _find(self) -> ActorLocation:
        session = self._session
        return await answer_of(partial(ActorFinder, session.endpoint, session.trust, self._app, self._stream))

    async def _check_run(self, run: int) -> None:
        if (await self._find()).run != run:
            raise FlowError(
                f"the publisher of {self._stream!r} has started afresh, and what it had not delivered is lost; "
                f"subscribe again, and give it a `state` directory so that it can continue"
            )

    async def _observe(self) -> AsyncIterator[list[Batch]]:
        session, stream = self._session, f"{to_uri(self._app)}/{self._stream}"
        observer = Observer(
            session.endpoint, session.trust, self._app, self._stream, self._ready.set, since=self._since
        )
        self._stack.callback(observer.close)
        while True:
            await self._wait()
            if observer.is_sink:
                raise ConfigError(f"{stream} is a sink, and has no output; read the actor that feeds it")
            batches, gaps = observer.take(), observer.take_gaps()
            self.missed, ended = observer.missed, observer.ended
            if gaps and not self._drops_missed:
                raise FlowError(gaps[0].explain(stream))
            yield batches
            if ended:
                return

    async def _consume(self, me: InstanceId) -> AsyncIterator[list[Batch]]:
        producer, found = InstanceId(self._stream, 1), await self._find()
        network = self._stack.enter_context(self._session.join(found.run))
        registrar = network.registrar
        network.place(producer, found.hosts[0])
        head: Head = await answer_of(partial(ask_head, network, producer))
        if str(me) not in head.consumers:
            known = [consumer.rpartition("/")[0] for consumer in head.consumers]
            raise ConfigError(f"{self._stream!r} has no subscriber {me.actor!r}; {nearest(me.actor, known)}")
        first, last = head.consumers[str(me)]
        if head.ended and first > last:
            return
        prefix = network.names.acknowledgements(me, producer)
        acknowledgements = AcknowledgementServer(network, prefix, first - 1)
        self._linger = partial(_until_collected, network, producer, me, acknowledgements)
        registrar.multicast(network.names.sync)
        registrar.register(network.names.instance(me))
        if self._session.node:
            registrar.register(network.names.node(self._session.node))  # so that its certificate can be fetched
        inlet = Inlet(network, producer, me, first - 1, receive_window=_BUDGET_BYTES, on_ready=self._ready.set)
        self._stack.callback(inlet.close)
        while True:
            while not inlet.ready:
                try:
                    await asyncio.wait_for(self._wait(), _QUIET_SECONDS)
                except TimeoutError:
                    await self._check_run(found.run)
            delivery = inlet.take()
            if acknowledgements.chain not in (b"", delivery.manifest.previous):
                raise FlowError(
                    f"manifest {delivery.number} of {self._stream!r} does not follow the one that was read before it: "
                    f"the publisher's `state` is an older copy. Put the current one back, or start afresh"
                )
            if batches := batches_of(delivery, found.outputs):
                if len(batches) > 1:
                    yield batches[:-1]
                acknowledgements.given = delivery.number
                yield batches[-1:]
            acknowledgements.chain = delivery.chain
            acknowledgements.advance(delivery.number)
            if delivery.manifest.frontier is None:
                self._ended = True
                return
            inlet.release(delivery)


async def _until_collected(
    network: RunNetwork, producer: InstanceId, me: InstanceId, acknowledgements: AcknowledgementServer
) -> None:
    """Wait until the publisher's head shows the last acknowledgement.

    Having served it is not enough: the packet may be lost, and the publisher may still need this reader's certificate.
    """
    while True:
        head: Head = await answer_of(partial(ask_head, network, producer))
        if head.run != network.names.run or head.consumers[str(me)].first > acknowledgements.last:
            return
        await asyncio.sleep(0.02)
