"""One process's view of its run on the network, which all the streams in that process share.

It knows which node hosts each instance, and so where to send an Interest and whose signature to accept.
"""

from collections.abc import Callable
from functools import partial
from typing import TypeVar
from weakref import WeakSet

from iceflow.codec.messages import decode
from iceflow.model.graph import InstanceId
from iceflow.net.fetching.content_keys import KeyMaker
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name, generic
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.protocol.names import RunNames
from iceflow.stream.protocol.sync_group import SyncGroup

T = TypeVar("T")


class RunNetwork:
    """Holds the endpoint, the trust, the run's names, its sync groups, and the host of each instance.

    An Interest for an instance's packet carries a ForwardingHint to its host, and only that host may sign the answer.
    """

    def __init__(self, endpoint: Endpoint, registrar: Registrar, trust: Trust, names: RunNames) -> None:
        self.endpoint = endpoint
        self.clock = endpoint.clock
        self.registrar = registrar
        self.trust = trust
        self.names = names
        self.document_keys = KeyMaker(trust)  # encrypt the documents that this node serves; never stored
        self.hosts: dict[InstanceId, str | None] = {}  # None: the host is unknown, and any key holder may sign
        self.nodes: set[str | None] = set()  # all that have ever been hosts
        self.former_hosts: list[str] = []  # the nodes that were drained or taken over; caches may hold their packets
        self.placement_watchers: list[Callable[[InstanceId, str | None], None]] = []
        self._hints: dict[InstanceId, Name | None] = {}
        self._waiting: dict[InstanceId, list[Callable[[], None]]] = {}
        self._asking: dict[InstanceId, WeakSet[PacketFetcher]] = {}
        self._groups: dict[str, SyncGroup] = {}

    def place(self, instance: InstanceId, node: str | None) -> None:
        """Set an instance's host. Fetches follow a moment later, so that a local instance can reserve its names."""
        moved = self.hosts.get(instance, node) != node
        self.hosts[instance] = node
        self.nodes.add(node)
        self._hints[instance] = None if node is None else self.names.hint(node)
        for watcher in self.placement_watchers:
            watcher(instance, node)
        if moved:
            self.clock.call_soon(partial(self._redirect, instance))
        if instance in self._waiting:
            self.clock.call_soon(partial(self._tell_placed, instance))

    def when_placed(self, instance: InstanceId, callback: Callable[[], None]) -> None:
        if instance in self.hosts:
            callback()
        else:
            self._waiting.setdefault(instance, []).append(callback)

    def hint(self, instance: InstanceId) -> Name | None:
        return self._hints.get(instance)

    def ask(
        self, instance: InstanceId, name: Name, on_data: Callable[[Data, Signer], None], *, long_poll: bool = False
    ) -> PacketFetcher:
        """Fetch a signed packet from an instance that has been placed. If the instance moves, the fetch follows it."""
        ask = PacketFetcher(
            self.endpoint,
            self.trust,
            name,
            on_data,
            hint=self.hint(instance),
            signed_by=self.hosts[instance],
            moved_from_or_to=lambda node: node in self.former_hosts or node == self.hosts[instance],
            long_poll=long_poll,
        )
        self._asking.setdefault(instance, WeakSet()).add(ask)
        return ask

    def query(
        self,
        instance: InstanceId,
        prefix: Name,
        word: bytes,
        kind: type[T],
        on_answer: Callable[[T], None],
        *,
        long_poll: bool = False,
    ) -> PacketFetcher:
        """Ask an instance for a message about its present state. A nonce after `word` keeps caches from answering."""
        name = prefix + generic(word + self.endpoint.random.randbytes(8).hex().encode())
        return self.ask(instance, name, lambda data, _: on_answer(decode(data.content, kind)), long_poll=long_poll)

    def group(self, actor: str, *, urgent: bool = False) -> SyncGroup:
        if actor not in self._groups:
            self._groups[actor] = SyncGroup(self.endpoint, self.trust, self.names, actor, self.nodes)
            self.registrar.register(self.names.sync, self._groups[actor].refresh)
        self._groups[actor].urgent |= urgent
        return self._groups[actor]

    def close(self) -> None:
        self._waiting.clear()
        for group in self._groups.values():
            group.close()
        self._groups.clear()

    def _redirect(self, instance: InstanceId) -> None:
        for ask in sorted(self._asking.get(instance, ()), key=lambda ask: ask.name):
            ask.redirect(self.hint(instance), self.hosts[instance])

    def _tell_placed(self, instance: InstanceId) -> None:
        for callback in self._waiting.pop(instance, ()):
            callback()
