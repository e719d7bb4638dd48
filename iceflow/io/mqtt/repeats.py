"""Recognising the further copies that a broker sends of one published message."""

from iceflow.io.mqtt.client import Message

_REMEMBERED = 50_000  # topics, and retained messages; when full, all are forgotten, and one may then come again


class Repeats:
    """Is shown each message once, in order. Two publications of the same content are never taken for one."""

    def __init__(self) -> None:
        self._previous: int | None = None
        self._subscriptions: set[int] = set()  # those that the previous message has been sent for
        self._retained: set[int] = set()
        self._latest: dict[int, int] = {}  # the digest of each topic's last message, by the topic's hash

    def is_repeat(self, message: Message, digest: int) -> bool:
        """`digest` is a hash of the message's topic and payload."""
        if message.is_retained:
            return self._is_known_retained(message, digest)
        if len(self._latest) >= _REMEMBERED:
            self._latest.clear()
        self._latest[hash(message.topic)] = digest
        # Where filters overlap, a broker may send a copy for each, one after the other.
        subscriptions = message.subscriptions
        if subscriptions and digest == self._previous and self._subscriptions.isdisjoint(subscriptions):
            self._subscriptions.update(subscriptions)
            return True
        self._previous, self._subscriptions = digest if subscriptions else None, set(subscriptions)
        return False

    def _is_known_retained(self, message: Message, digest: int) -> bool:
        """A retained message comes with every new subscription, even if it was given when it was published."""
        if digest in self._retained or self._latest.get(hash(message.topic)) == digest:
            return True
        if len(self._retained) >= _REMEMBERED:
            self._retained.clear()
        self._retained.add(digest)
        return False
