"""The actor that drives a sink."""

import errno
import select
from collections.abc import Awaitable, Mapping
from typing import Any

from iceflow.engine.actor import Actor
from iceflow.engine.connectors import Sink, files_of
from iceflow.model.tags import Tag

READER_CHECK_SECONDS = 0.5


class SinkActor(Actor):
    """Gives a sink what arrives, and commits the sink's position with it."""

    outputs = ()
    state_stays = True

    def __init__(self, sink: Sink[Any]) -> None:
        self.sink = sink

    def describe(self) -> str:
        return f"sink {type(self.sink).__qualname__}"

    def stored_options(self) -> Mapping[str, object]:
        return self.sink.stored_options()

    def why_fixed(self) -> str | None:
        return None if self.sink.splits else "it is a sink with one writer"

    def check(self) -> None:
        self.sink.check()

    def on_start(self) -> Awaitable[None] | None:
        self._saved = self.state.as_dict("sink")
        self._unsaved = not self.context.resumed
        if 1 in files_of(self.sink):
            self.context.wake_after(READER_CHECK_SECONDS)
        return self.sink.open(self.context, self._saved.get("position"))

    def on_wake(self) -> None:
        """An idle flow would otherwise learn that nobody reads its output only from its next write."""
        poll = select.poll()
        poll.register(1, select.POLLERR)
        if any(events & select.POLLERR for _, events in poll.poll(0)):
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        self.context.wake_after(READER_CHECK_SECONDS)

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> Awaitable[None] | None:
        self._unsaved = True
        return self.sink.write(records, tag)

    def before_commit(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._saved["position"] = self.sink.flush()

    def on_stop(self) -> None:
        self.sink.close()
