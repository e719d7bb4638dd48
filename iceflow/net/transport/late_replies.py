"""Answering an Interest once, after work that may take longer than the Interest lives."""

from iceflow.net.drops import put_bounded
from iceflow.net.packets.name import Name
from iceflow.net.transport.endpoint import Request

_MOST_KEPT = 256  # when there are more, the oldest is forgotten


class LateReplies:
    """Keeps, by name, the latest Interest until its reply is ready, and from then on that reply."""

    def __init__(self) -> None:
        self._kept: dict[Name, Request | bytes] = {}

    def take_if_repeated(self, interest: Request) -> bool:
        """Return whether the work for this Interest has already begun. If it has, the Interest is seen to."""
        kept = self._kept.get(interest.name)
        if isinstance(kept, bytes):
            interest.reply(kept)
        elif kept is not None:
            self._kept[interest.name] = interest
        return kept is not None

    def hold(self, interest: Request) -> None:
        put_bounded(self._kept, interest.name, interest, _MOST_KEPT)

    def reply(self, name: Name, packet: bytes) -> None:
        if isinstance(interest := self._kept.get(name), Request):
            self._kept[name] = packet
            interest.reply(packet)
