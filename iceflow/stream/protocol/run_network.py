"""What all the streams of one run share within one process."""

from collections.abc import Callable
from functools import partial
from weakref import WeakSet

from iceflow.model.graph import InstanceId
from iceflow.net.fetching.content_keys import KeyMaker
from iceflow.net.fetching.packets import PacketFetcher
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.registrar import Registrar
from iceflow.stream.protocol.names import RunNames
from iceflow.sync import FullSync

_SYNC_INTERVAL = 0.25  # while pending Interests carry the news, sync only has to repair their loss
_SYNC_NODES = 3  # all members hear and answer each announcement, so beyond this many the interval grows by the square
_LONGEST_SYNC_INTERVAL = 10.0
_URGENT_SYNC_INTERVAL = 0.002


class SyncGroup:
    """One consumer actor's sync group: which of its streams exist, and how far they are.

    The group of a loop's first actor also has the progress logs of all the loop's members.
    """

    def __init__(self, network: "RunNetwork", actor: str) -> None:
        self._watchers: dict[Name, dict[Callable[[int], None], None]] = {}
        self._network = network
        self._urgent = False
        self._sync = FullSync(network.endpoint, network.trust, network.names.group(actor), self._tell)
        network.registrar.register(network.names.sync, self._sync.refresh)

    def hurry(self) -> None:
        """Some stream has no prefetch, so only sync carries its news."""
        self._urgent = True

    def announce(self, stream: Name, last: int) -> None:
        relaxed = min(_SYNC_INTERVAL * max(len(self._network.nodes) / _SYNC_NODES, 1) ** 2, _LONGEST_SYNC_INTERVAL)
        self._sync.min_interval = _URGENT_SYNC_INTERVAL if self._urgent else relaxed
        self._sync.publish(stream, last)
        self._tell(stream, last)

    def watch(self, stream: Name, on_last: Callable[[int], None]) -> Callable[[], None]:
        """Returns what ends the watch."""
        watchers = self._watchers.setdefault(stream, {})
        watchers[on_last] = None
        if last := self._sync.latest(stream):
            on_last(last)
        return partial(watchers.pop, on_last, None)

    def close(self) -> None:
        self._watchers.clear()
        self._sync.close()

    def _tell(self, stream: Name, last: int) -> None:
        for on_last in list(self._watchers.get(stream, ())):
            on_last(last)


class RunNetwork:
    """The network, the trust, the run's names, and which node hosts each instance.

    An instance's packets are asked of its host, by a ForwardingHint, and only that host's key may sign them.
    """

    def __init__(self, endpoint: Endpoint, registrar: Registrar, trust: Trust, names: RunNames) -> None:
        self.endpoint = endpoint
        self.clock = endpoint.clock
        self.registrar = registrar
        self.trust = trust
        self.names = names
        self.document_keys = KeyMaker(trust)  # for what a node says of itself; they are never stored
        self.hosts: dict[InstanceId, str | None] = {}  # None: any key holder, wherever the instance's prefix leads
        self.nodes: set[str | None] = set()  # that have ever been hosts
        self._hints: dict[InstanceId, Name | None] = {}
        self._waiting: dict[InstanceId, list[Callable[[], None]]] = {}
        self._asking: dict[InstanceId, WeakSet[PacketFetcher]] = {}
        self._groups: dict[str, SyncGroup] = {}

    def place(self, instance: InstanceId, node: str | None) -> None:
        """Those who wait are told a moment later, so that an instance that is placed here has reserved its names."""
        moved = self.hosts.get(instance, node) != node
        self.hosts[instance] = node
        self.nodes.add(node)
        self._hints[instance] = None if node is None else self.names.hint(node)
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
        """Ask an instance that has been placed for a signed packet."""
        hint, signed_by = self.hint(instance), self.hosts[instance]
        ask = PacketFetcher(
            self.endpoint, self.trust, name, on_data, hint=hint, signed_by=signed_by, long_poll=long_poll
        )
        self._asking.setdefault(instance, WeakSet()).add(ask)
        return ask

    def group(self, actor: str, *, urgent: bool = False) -> SyncGroup:
        if actor not in self._groups:
            self._groups[actor] = SyncGroup(self, actor)
        if urgent:
            self._groups[actor].hurry()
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
