"""The actor that drives a `Sink`."""

import errno
import select
from collections.abc import Awaitable, Mapping
from typing import Any, cast

from iceflow.codec.batch import RecordBatch
from iceflow.model.kinds import kind_of
from iceflow.runtime.actors.connectors import Sink, SinkInput, files_of, providing
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.output.formatting import FormattedInputActor, FormattedSink, Formatter

READER_CHECK_SECONDS = 0.5
_STDOUT = 1


class SinkActor(FormattedInputActor):
    """Writes what arrives to a sink, and commits the sink's position together with the input positions.

    When the input has ended, it closes the sink before the final commit. So a `close` that fails, or is cut short by a
    kill, leaves the run unfinished, and is tried again when the run is resumed.
    """

    outputs = ()
    state_stays = True

    def __init__(self, sink: Sink[Any], sink_input: SinkInput | None = None) -> None:
        self.sink = sink
        self.input = sink_input or SinkInput()
        self.takes_columns = _takes_columns(sink)

    def describe(self) -> str:
        return f"sink {kind_of(type(self.sink))}"

    def stored_options(self) -> Mapping[str, object]:
        return self.sink.stored_options()

    def why_fixed(self) -> str | None:
        return None if self.sink.splits else "it is a sink with one writer"

    def why_no_takeover(self) -> str | None:
        return self.sink.why_no_takeover()

    def check(self) -> None:
        with providing(self.input):
            self.sink.check()

    def on_start(self) -> Awaitable[None] | None:
        self._saved = self.state.as_dict("sink")
        run, stored_run = cast(RunningContext, self.context).names.run, self._saved.get("run")
        self.input.run, self.input.restored = run, stored_run not in (None, run)
        self._unsaved = stored_run != run
        if self._unsaved:
            self._saved["run"] = run
        self._unsaved |= self.context.loss_accepted  # `open` may give up its position, which no restart would do
        if _STDOUT in files_of(self.sink):
            self.context.wake_after(READER_CHECK_SECONDS)
        self._closed = False
        with providing(self.input):
            return self.sink.open(self.context, self._saved.get("position"))

    def on_wake(self) -> None:
        """Fail if standard output has lost its reader. An idle flow would otherwise notice only at its next write."""
        poll = select.poll()
        poll.register(_STDOUT, select.POLLERR)
        if any(events & select.POLLERR for _, events in poll.poll(0)):
            raise BrokenPipeError(errno.EPIPE, "Broken pipe")
        self.context.wake_after(READER_CHECK_SECONDS)

    def on_batch(self, port: str, batch: RecordBatch) -> Awaitable[None] | None:
        self._unsaved = True
        if batch.columns is not None:
            return self.sink.write_arrow(batch.columns, batch.tag)
        return self.sink.write(batch.rows, batch.tag)

    def formatter(self) -> Formatter | None:
        return self.sink.formatter() if isinstance(self.sink, FormattedSink) else None

    def on_formatted(self, data: bytes) -> None:
        self._unsaved = True
        cast(FormattedSink[Any], self.sink).write_formatted(data)

    def before_commit(self) -> None:
        if self._closed:
            return
        self.input.ended = not cast(RunningContext, self.context).frontier
        if self._unsaved or self.input.ended:
            self._unsaved = False
            self._saved["position"] = self.sink.flush()
        if self.input.ended:
            self.on_stop()

    def after_commit(self) -> None:
        self.input.commits += 1
        while self.input.ended and self.input.after_last_commit:
            self.input.after_last_commit.pop()()

    def on_stop(self) -> None:
        if not self._closed:
            self._closed = True
            self.sink.close()


def _takes_columns(sink: Sink[Any]) -> bool:
    """A subclass that writes in its own way must see every record, so it does not inherit its base's `write_arrow`."""
    owners = (vars(kind) for kind in type(sink).__mro__ if kind is not Sink)
    return next(("write_arrow" in own for own in owners if "write" in own or "write_arrow" in own), False)
