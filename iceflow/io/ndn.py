"""Another application's output as a source."""

import asyncio
import contextlib
import logging
from os import PathLike
from typing import Any

from iceflow.engine.actor import Context
from iceflow.engine.connectors import Source
from iceflow.model.errors import ConfigError, Malformed
from iceflow.net.name import split, value_of
from iceflow.stream.names import app_prefix
from iceflow.stream.observer import Observer
from iceflow.stream.session import Session, choose_keys

log = logging.getLogger("iceflow")

_WAIT_SECONDS = 0.05


class Ndn(Source[Any]):
    """What the actor `/<app>/<actor>` of a running application sends, on all its outputs or on `output`.

    It never holds that application back. It reads as far back as the actor's `retain` keeps, and resumes exactly
    within that; records that were gone are counted as `missed`. It ends when the actor has finished.
    `keys` are keys of the other application, or the state directory of its `iceflow run`.
    """

    poll_seconds = 0.0  # `read` does the waiting, and the connection is served only meanwhile

    def __init__(
        self,
        name: str,
        *,
        keys: str | PathLike[str] | None = None,
        insecure: bool = False,
        forwarder: str | None = None,
        output: str | None = None,
        endless: bool = True,
    ) -> None:
        app, _, actor = name.rstrip("/").rpartition("/")
        try:
            self._app = app_prefix(app)
            self._actor = value_of(split(app_prefix(f"/{actor}" if name.startswith("/") else actor))[0]).decode()
        except (ConfigError, Malformed, UnicodeError):
            raise ConfigError(f"Ndn takes a name of the form /<app>/<actor>, not {name!r}") from None
        self.endless = endless
        self._name = name
        self._keys = keys
        self._insecure = insecure
        self._forwarder = forwarder
        self._output = output

    async def open(self, context: Context, position: Any) -> None:
        insecure = self._insecure or (self._keys is None and not context.keyed)
        keys = choose_keys(self._keys, insecure, f"`keys` or `insecure=True` to Ndn({self._name!r})")
        self._context = context
        self._ready = asyncio.Event()
        self._session = session = Session(self._app, keys, self._forwarder or context.forwarder)
        self._observer = Observer(session.endpoint, session.trust, self._app, self._actor, self._ready.set, position)

    async def read(self) -> list[Any] | None:
        if not self._observer.ended:
            await asyncio.sleep(0)  # serve the connection even if something is ready
            with contextlib.suppress(TimeoutError):
                await asyncio.wait_for(self._ready.wait(), _WAIT_SECONDS)
        self._ready.clear()
        batches = self._observer.take()
        if missed := self._observer.missed:
            self._observer.missed = 0
            self._context.count("missed", missed)
            log.warning(
                "%d records of %s were gone before they were read; give it a longer `retain`", missed, self._name
            )
        records = [record for batch in batches if self._output in (None, batch.output) for record in batch.records]
        return None if not records and self._observer.ended else records

    def position(self) -> Any:
        return self._observer.position

    def close(self) -> None:
        self._observer.close()
        self._session.endpoint.close()
