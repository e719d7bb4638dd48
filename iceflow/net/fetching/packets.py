"""Fetches one signed packet, and retries until it has arrived and been verified."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass

from iceflow.model.errors import Malformed
from iceflow.net.clock import Alarm
from iceflow.net.packets.name import Name
from iceflow.net.packets.packet import Data
from iceflow.net.security.signing import Signer, Trust
from iceflow.net.transport.endpoint import Endpoint, Failure, Pending

LIFETIME = 1.0
RENEW_AFTER = 0.8  # before the Interest expires, and after every forwarder has stopped holding repeats back
_FIRST_TIMEOUT = 0.2
_FIRST_PAUSE = 0.005
_LONGEST_PAUSE = 0.5
_MOVE_NEWS_SECONDS = 2.0  # a reader has heard of an instance's move within this time


def should_bypass_caches(failures: int) -> bool:
    """Return whether the retry after this many failures should use a name that nobody else asks for.

    NDNd never sends an Interest to a next hop that has itself asked for the name, and retries keep that record alive.
    So once a neighbour has asked for the same name, repeating the plain Interest may never succeed.
    """
    return failures % 4 == 3


@dataclass(eq=False, repr=False)
class PacketFetcher:
    """Fetches and verifies one packet. It retries until it has the packet or is cancelled.

    `long_poll` is for a packet that may not exist yet. An Interest is then kept pending, and a timeout does not count
    as a failure. If `signed_by` is given, only a packet signed by that node is accepted. `_on_data` may raise
    `Malformed` to refuse the packet. After any refusal the fetcher bypasses the caches, since they may hold the bad
    copy.

    After a drain, caches hold packets that the old host signed, and the new host may answer before the reader has heard
    of the move. Such packets are refused too, but if `moved_from_or_to(node)` holds, the drop is a routine one.
    """

    _endpoint: Endpoint
    _trust: Trust
    name: Name
    _on_data: Callable[[Data, Signer], None] | None  # None once the fetch has ended
    _: KW_ONLY
    hint: Name | None = None
    signed_by: str | None = None
    moved_from_or_to: Callable[[str | None], bool] = lambda node: False
    long_poll: bool = False
    trailer: bytes = b""
    can_be_prefix: bool = False

    def __post_init__(self) -> None:
        self.trouble: Failure | None = None  # why the last Interest failed
        self._timeout = RENEW_AFTER if self.long_poll else _FIRST_TIMEOUT
        self._pause = _FIRST_PAUSE
        self._distrusts_caches = False
        self._timeouts = 0
        self._refused_signers: list[str | None] = []  # one for each refused packet that has not been counted yet
        self._retry = Alarm(self._endpoint.clock, self._send)
        self._pending: Pending | None = None
        self._send()

    def hurry(self) -> None:
        """End the long poll: the packet is known to exist, so if it does not arrive soon, it was lost."""
        if self.long_poll and self._on_data is not None:
            self.long_poll = False
            self._timeout = _FIRST_TIMEOUT
            self._retry.within(_FIRST_TIMEOUT / 4)

    def redirect(self, hint: Name | None, signed_by: str | None) -> None:
        """Follow the producer to another node. Forwarders may still send the name the old way, so use a unique one."""
        if self._on_data is not None:
            self.hint, self.signed_by, self._distrusts_caches = hint, signed_by, True
            self._send()

    def ask_afresh(self) -> None:
        """Ask at once, by a unique name that no forwarder holds back as a repeat.

        Later retries use the plain name again, since only that can be answered after an Interest has timed out.
        """
        if self._on_data is not None:
            self._send(afresh=True)

    def cancel(self) -> None:
        self._on_data = None
        self._stop_attempt()

    def _stop_attempt(self) -> None:
        self._retry.cancel()
        if self._pending is not None:
            self._pending.cancel()

    def _send(self, *, afresh: bool = False) -> None:
        self._stop_attempt()
        afresh = afresh or self._distrusts_caches or should_bypass_caches(self._timeouts)
        self._pending = self._endpoint.express(
            self.name,
            self._received,
            self._failed,
            lifetime=LIFETIME,
            timeout=self._timeout,
            can_be_prefix=self.can_be_prefix,
            hint=self.hint,
            trailer=self.trailer,
            bypass_caches=afresh and not self.trailer,
        )

    def _failed(self, why: Failure) -> None:
        self.trouble = None if why == "timeout" and self.long_poll else why
        self._timeouts += why == "timeout"
        if why in ("timeout", "reconnected"):
            self._timeout = min(self._timeout * 2, RENEW_AFTER)
            self._send()
        else:
            self._back_off()

    def _back_off(self) -> None:
        self._retry.within(self._pause)
        self._pause = min(self._pause * 2, _LONGEST_PAUSE)

    def _received(self, data: Data) -> None:
        self._retry.cancel()
        self._trust.verify(data, lambda signer: self._verified(data, signer))

    def _verified(self, data: Data, signer: Signer | None) -> None:
        on_data = self._on_data
        if on_data is None:
            return
        if signer is not None and self.signed_by is not None and not signer.may_speak_for(self.signed_by):
            self._refused_signers.append(signer.node)
            self._endpoint.clock.call_later(_MOVE_NEWS_SECONDS, self._count_refused_signers)
        elif signer is not None:
            try:
                on_data(data, signer)
            except Malformed as error:
                self._endpoint.drops.count("malformed", data.name, str(error))
            else:
                self._count_refused_signers()
                self.cancel()
                return
        if self._on_data is not None:
            self._distrusts_caches = True
            self._back_off()

    def _count_refused_signers(self) -> None:
        drops = self._endpoint.drops
        while self._refused_signers:
            if self.moved_from_or_to(node := self._refused_signers.pop()):
                drops.count("moved", self.name, routine=True)
            else:
                drops.count("wrong signer", self.name, f"signed by node {node!r}, not by {self.signed_by!r}")
