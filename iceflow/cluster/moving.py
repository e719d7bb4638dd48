"""Moving an instance to another node: the old node serves the instance's store and files, and the new one fetches them.

The old node never runs the instance again, so it serves the same parts even after a restart.
"""

from collections.abc import Callable
from contextlib import ExitStack, closing
from functools import partial
from typing import Any, NamedTuple

from iceflow.cluster.transfer.fetching import PartFetcher
from iceflow.cluster.transfer.parts import store_part
from iceflow.cluster.transfer.serving import PartServer, Recipient
from iceflow.net.packets.name import Name
from iceflow.runtime.instance import InstanceResources
from iceflow.store import Store
from iceflow.store.pinning import PinnedStore
from iceflow.stream.protocol.run_network import RunNetwork


class Move(NamedTuple):
    """What either side knows about a move."""

    network: RunNetwork
    prefix: Name
    peer: str  # the node on the other side
    resources: InstanceResources
    on_error: Callable[[BaseException], None]


class _MoveSide:
    """What both sides of a move share. The store is used only on the instance's worker thread."""

    def __init__(self, move: Move) -> None:
        self._move = move
        self._opened = ExitStack()
        self._stopped = False

    def stop(self, stopped: Callable[[], None]) -> None:
        def finish(_: object) -> None:
            self._move.resources.worker.close()
            stopped()

        self._stopped = True
        self._move.resources.worker.submit(self._opened.close, finish, finish)

    def _open_store(self) -> Store:
        return self._opened.enter_context(closing(self._move.resources.open_store()))


class StoreSender(_MoveSide):
    """The old node's side. `secret` is the key of the move, and must be the same after a restart of the node."""

    def __init__(self, move: Move, secret: bytes) -> None:
        super().__init__(move)
        self._pinned: PinnedStore | None = None
        recipient, worker = Recipient(move.peer, secret), move.resources.worker
        self._server = PartServer(move.network, move.prefix, recipient, self._pin, worker, move.on_error)

    def stop(self, stopped: Callable[[], None]) -> None:
        self._server.close()
        super().stop(stopped)

    def _pin(self) -> PinnedStore:
        if self._pinned is None:  # a scan gives the rows in the same order after a restart, and `Store.pin` need not
            pinned = PinnedStore(partial(self._open_store().scan, b""), self._move.resources.host.directory)
            self._pinned = self._opened.enter_context(closing(pinned))
        return self._pinned


class StoreReceiver(_MoveSide):
    """The new node's side. It always starts from an empty store, and calls `on_received` once every part is durable."""

    def __init__(self, move: Move, on_received: Callable[[], None]) -> None:
        super().__init__(move)
        self._on_received = on_received
        self._fetcher = PartFetcher(move.network, move.peer, move.prefix, self._on_part)
        self._submit(self._open)

    def stop(self, stopped: Callable[[], None]) -> None:
        self._fetcher.cancel()
        super().stop(stopped)

    def _open(self) -> bool:
        self._move.resources.erase()
        self._store = self._open_store()
        return False

    def _on_part(self, content: bytes) -> None:
        self._submit(partial(store_part, content, self._store, self._move.resources.host))

    def _submit(self, job: Callable[[], Any]) -> None:
        self._move.resources.worker.submit(job, self._go_on, self._move.on_error)

    def _go_on(self, is_complete: bool) -> None:
        if self._stopped:
            return
        if is_complete:
            self._on_received()
        else:
            self._fetcher.fetch_next()
