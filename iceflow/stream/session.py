"""A real connection to a forwarder, with the keys to use it."""

import asyncio
import time
from collections.abc import Callable
from os import PathLike
from pathlib import Path
from random import Random
from typing import Protocol, Self, TypeVar

from iceflow.model.errors import ConfigError
from iceflow.net.clock import LoopClock
from iceflow.net.packets.name import Name, to_uri
from iceflow.net.security.key_renewal import KeyDirectoryWatcher
from iceflow.net.security.keys import Keys, load_keys
from iceflow.net.security.revocation import revoked_key_error
from iceflow.net.security.signing import Insecure, Trust
from iceflow.net.security.trust import KeyedTrust
from iceflow.net.transport.address import find_forwarder
from iceflow.net.transport.endpoint import Endpoint
from iceflow.net.transport.face import SocketFace
from iceflow.stream.revocation_news import RevocationNews

T = TypeVar("T")

_NEWS_SECONDS = 0.25  # for any process to tell of revocations; silence is all that says there are none


class Cancellable(Protocol):
    def cancel(self) -> None: ...


def choose_keys(
    keys: str | PathLike[str] | None, insecure: bool, spelling: str = "`keys` or `insecure=True`"
) -> Keys | None:
    """Load an issued directory, or the keys of an `iceflow run` from its state. Going without must be asked for."""
    if (keys is None) != insecure:
        raise ConfigError(f"give either {spelling}: a directory from `iceflow keys issue`, or no authentication at all")
    if keys is None:
        return None
    loaded = load_keys(Path(keys, "keys") if Path(keys, "keys").is_dir() else Path(keys))
    loaded.check(time.time())
    return loaded


class Session:
    """Make it on the running event loop. Without `keys` nothing is authenticated or encrypted."""

    def __init__(self, app: Name, keys: Keys | None, forwarder: str | None, *, encrypts: bool = True) -> None:
        if keys is not None and keys.app != app:
            raise ConfigError(
                f"these keys are for the application {to_uri(keys.app)}, not for {to_uri(app)}; "
                f"use that application's keys"
            )
        self.app = app
        self.node = keys.node if keys else ""
        self.forwarder = find_forwarder(forwarder)
        self.endpoint = Endpoint(SocketFace(self.forwarder), LoopClock(), Random())
        self.trust: Trust = Insecure(self.endpoint.drops)
        self.news: RevocationNews | None = None
        if keys is not None:
            self.trust = trust = KeyedTrust(keys, self.endpoint, encrypts=encrypts)
            self.news = RevocationNews(self.endpoint, trust, asking=encrypts)
            try:
                if keys.directory is not None:
                    KeyDirectoryWatcher(self.endpoint, trust, keys.directory)
                self.check_key()
            except ConfigError:
                self.endpoint.close()
                raise

    def check_key(self) -> None:
        """Raise `ConfigError` if this process has learnt that its own key is revoked."""
        if self.trust.is_revoked(self.trust.certificate):
            raise revoked_key_error(self.node)

    def on_revoked(self, callback: Callable[[ConfigError], None]) -> None:
        """Call back when this process learns that its own key is revoked."""

        def look() -> None:
            if self.trust.is_revoked(self.trust.certificate):
                callback(revoked_key_error(self.node))

        if isinstance(self.trust, KeyedTrust):
            self.trust.revoked.watchers.append(look)

    def hold_keys(self) -> Callable[[], None]:
        """For a producer that is no node: hand out no content key before others could tell it of revocations.

        Returns what to call once Interests under the sync prefix reach this process.
        """
        trust, news = self.trust, self.news
        if news is None or not isinstance(trust, KeyedTrust):
            return lambda: None
        release = trust.hold()

        def ask() -> None:
            news.ask()
            self.endpoint.clock.call_later(_NEWS_SECONDS, release)

        return ask

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.endpoint.close()


async def answer_of(start: Callable[[Callable[[T], None]], Cancellable]) -> T:
    """Await what protocol code gives to a callback, and cancel its work if that is no longer wanted."""
    answer: asyncio.Future[T] = asyncio.get_running_loop().create_future()
    work = start(lambda value: None if answer.done() else answer.set_result(value))
    try:
        return await answer
    finally:
        work.cancel()
