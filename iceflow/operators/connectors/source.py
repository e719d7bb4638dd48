"""The actor that drives a `Source`: it polls the source, cuts its records into epochs, and commits its position."""

import math
from collections.abc import Awaitable, Callable, Mapping, Sequence
from itertools import groupby
from typing import Any, Literal, TypeAlias, cast

from iceflow.codec.batch import ColumnBatch, RecordBatch, column_batch_of
from iceflow.codec.columns.extra import has_arrow_stream, is_series
from iceflow.codec.copying import Sharing, all_detached
from iceflow.model.errors import GraphError, InputError
from iceflow.model.kinds import kind_of
from iceflow.model.resuming.input_digests import InputDigest, reading_options_of
from iceflow.model.tags import MAX_EPOCH, Tag
from iceflow.model.times import SplitNews
from iceflow.operators.calls import later
from iceflow.operators.connectors.splits import SplitAnnouncer
from iceflow.operators.connectors.unsent import Unsent, can_be_stored
from iceflow.operators.functions import several_records
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import Source, files_of
from iceflow.runtime.callbacks.context import RunningContext

Epochs: TypeAlias = float | Literal["each"] | Callable[[Any], int] | None  # seconds per epoch, or a record's epoch


class SourceActor(Actor):
    """Sends what a source reads, and commits the source's position together with those records.

    It holds the current epoch open. Timed epochs are numbered from the start of the run, so that sources which start or
    restart at different times still close the same epoch at about the same moment.
    """

    inputs = ()
    announces_splits = False  # set when a `with_time` downstream must know which split each record is from
    backlog_epoch: int | None = None  # set when it feeds a table: its first epoch, which lasts until it has caught up
    keeps_columns = True  # a read that gives columns is sent as columns
    _insists = False  # it is woken even while its consumers have no room

    def __init__(self, source: Source[Any], epoch: Epochs = None) -> None:
        is_seconds = isinstance(epoch, int | float) and type(epoch) in (int, float) and 0 < epoch < math.inf
        self.has_epoch_per_record = isinstance(epoch, str) and epoch == "each"
        if not (epoch is None or callable(epoch) or is_seconds or self.has_epoch_per_record):
            raise GraphError(
                f'`epoch` is a number of seconds, "each", or a function from a record to its epoch, not {epoch!r}'
            )
        self.source = source
        self.epochs = 1.0 if epoch is None and source.endless else epoch
        self.epoch_was_chosen = epoch is not None
        self.sends_as = Sharing.PLAIN if source.plain_records else Sharing.SHARED

    def describe(self) -> str:
        return f"source {kind_of(type(self.source))}"

    def stored_options(self) -> Mapping[str, object]:
        epochs = float(self.epochs) if isinstance(self.epochs, int | float) else self.epochs
        return {**self.source.stored_options(), "epoch": "a function" if callable(epochs) else epochs}

    @property
    def has_timed_epochs(self) -> bool:
        return isinstance(self.epochs, int | float)

    @property
    def has_live_epochs(self) -> bool:
        """Whether its epochs only say when records came, so that no step should keep one open for long."""
        return self.has_timed_epochs or (self.has_epoch_per_record and self.source.endless)

    def why_rooted(self) -> str | None:
        return "it reads its node's standard input" if any(type(f) is int for f in files_of(self.source)) else None

    def why_no_takeover(self) -> str | None:
        return self.why_rooted() or self.source.why_no_takeover()

    def check(self) -> None:
        self.source.check()

    def on_start(self) -> Awaitable[None] | None:
        self._saved = self.state.as_dict("source")
        self._running = cast(RunningContext, self.context)
        first = self.context.first_tag()
        self._tag = first.with_(epoch=self._saved.get("epoch", max(self.backlog_epoch or 0, first.epoch)))
        self._has_caught_up = False
        self._opened_at = self.context.now()
        self._unacknowledged = self._input_noted = False
        # If a loss was accepted, `open` may give up its position, which no restart would do.
        self._unsaved = self.context.loss_accepted and "position" in self._saved
        self._splits = SplitAnnouncer(self._saved) if self.announces_splits else None
        self._unsent = Unsent(self.context, self._saved, self._splits)
        has_no_position = type(self.source).position is Source.position
        if "position" in self._saved and has_no_position and not self.source.endless:
            raise InputError(
                f"{type(self.source).__name__} has no position(), so after this restart it would give its first "
                f"records again; define position() and start from it in open(), and run with a new state directory"
            )
        self._next_epoch: int = self._saved.get("next epoch", first.epoch + self.context.instance - 1)  # see `_number`
        self.context.hold(self._tag)
        self.context.wake_after(0, insist=self._insists)
        return self.source.open(self.context, self._saved.get("position"))

    def on_wake(self) -> Awaitable[None] | None:
        if not self._unsent:
            return self._read()
        self._send(*self._unsent.take(self.context.allowance))
        self.context.wake_after(0)
        return None

    def _read(self) -> Awaitable[None] | None:
        self._rejected = self.context.rejected
        records = self.source.read()
        if isinstance(records, Awaitable):
            return later(records, self._on_read)
        self._on_read(records)
        return None

    def _on_read(self, records: list[Any] | None) -> None:
        """From here on, `records` may also be an Arrow table, which has a length and can be sliced like a list."""
        if has_arrow_stream(records) and not is_series(records):  # a series is a list of values
            records = self._from_columns(column_batch_of(records, self._tag, is_plain=self.source.plain_records))
        elif records is not None and type(records) is not list:
            records = list(several_records(f"{type(self.source).__name__}.read", records))
        if records and self._running.read_at == math.inf:
            self._running.read_at = self.context.now()
        moved = records is None or bool(records) or self.context.rejected > self._rejected
        self._unsaved |= moved or self.source.position_moved
        if records is None:
            self._on_end()
            return
        if self._splits is not None:
            self._splits.note(self.source.split_report())
        if self._tag.epoch == self.backlog_epoch and not self._has_caught_up:
            answer = self.source.has_caught_up()
            self._has_caught_up = not moved if answer is None else answer
        self._accept(records, self._number(records), 0.0 if moved else self.source.poll_seconds)

    def _from_columns(self, read: RecordBatch) -> Any:
        return read.columns if read and self.keeps_columns else read.as_rows().rows

    def _on_end(self) -> None:
        self.context.hold(None)

    def _accept(self, records: list[Any], epochs: Sequence[int], pause: float) -> None:
        """Send a read, and have the next one made after `pause`.

        The rest of a large read waits here and not in a consumer's buffer, so that it can still go to any instance.
        """
        is_plain = self.source.plain_records or type(records) is not list
        if len(records) > 2 * self.context.allowance and (is_plain or can_be_stored(records)):
            self._unsent.add(records if is_plain else all_detached(records), epochs)
            records, epochs = self._unsent.take(self.context.allowance)
        self._send(records, epochs)
        self.context.wake_after(pause)

    def _number(self, records: list[Any]) -> Sequence[int]:
        """Return the epochs of newly read records if each has its own. A record that is dropped later leaves a gap."""
        if not (self.has_epoch_per_record and records):
            return ()
        first, step = self._next_epoch, self.context.instances
        self._next_epoch = self._saved["next epoch"] = first + len(records) * step
        return range(first, self._next_epoch, step)

    def _send(self, records: list[Any], epochs: Sequence[int]) -> None:
        held = self._tag
        is_backlog = held.epoch == self.backlog_epoch
        if isinstance(self.epochs, int | float) and not is_backlog:
            self._close_timed_epoch(self.epochs)
        own_epochs = iter(epochs)
        for part in (records,) if self._splits is None else self._splits.by_split(records):
            if isinstance(part, SplitNews):
                self.context.announce_splits(part, self._tag)
            elif self.has_epoch_per_record:
                for at, epoch in zip(range(len(part)), own_epochs, strict=False):
                    self._advance(epoch)
                    self._send_in_epoch(part[at : at + 1])
            else:
                self._send_in_epochs(part)
        if is_backlog and self._has_caught_up and not self._unsent:
            self._advance(self._tag.epoch + 1)
        if self.has_epoch_per_record:
            self._advance(self._unsent.first_epoch if self._unsent else self._next_epoch)
        if self._tag is not held:
            self._saved["epoch"] = self._tag.epoch
            self.context.hold(self._tag)

    def _send_in_epochs(self, records: list[Any]) -> None:
        if not callable(epoch_of := self.epochs):
            self._send_in_epoch(records)
            return
        rows = records if type(records) is list else ColumnBatch(records, self._tag).rows
        # `epoch_of` is not the key of `groupby`, which would take a StopIteration from it for the end of the records.
        epochs, at = [epoch_of(record) for record in rows], 0
        for epoch, run in groupby(epochs):
            start, at = at, at + len(list(run))
            self._advance(epoch)
            self._send_in_epoch(records[start:at])

    def _send_in_epoch(self, records: list[Any]) -> None:
        if type(records) is list:
            self._running.send_by("out", records, self._tag)
        else:
            self.context.send_batch("out", ColumnBatch(records, self._tag))

    def before_commit(self) -> None:
        if self._unsaved:
            self._saved["position"] = self.source.position()
            self._note_input()
            self._unsaved, self._unacknowledged = False, True

    def after_commit(self) -> None:
        if self._unacknowledged:
            self._unacknowledged = False
            self.source.acknowledge()

    def awaits_commits(self) -> bool:
        return type(self.source).acknowledge is not Source.acknowledge or "acknowledge" in vars(self.source)

    def on_stop(self) -> None:
        self.source.close()

    def _note_input(self) -> None:
        """Record the digest of a bounded input, once, so that a resumed run can tell if the input has changed."""
        if self._input_noted or self.source.endless:
            return
        files = files_of(self.source)
        if self.context.instance > 1 and any(type(file) is int for file in files):  # only instance 1 reads a pipe
            return
        if (digest := self.source.input_digest()) is not None:
            path = files[0] if len(files) == 1 and isinstance(files[0], str) else ""
            self.context.input_digests = {path: InputDigest(str(digest), path, reading_options_of(self.source))}
            self._input_noted = True

    def _close_timed_epoch(self, seconds: float) -> None:
        now = self.context.now()
        due = int((self.context.wall() - self.context.started_at) / seconds)
        if now - self._opened_at > 1.5 * seconds:  # the system clock is behind the coordinator's, or was set back
            due = max(due, self._tag.epoch + 1)
        if due > self._tag.epoch:
            self._opened_at = now
            self._advance(due)

    def _advance(self, epoch: Any) -> None:
        if not hasattr(epoch, "__index__") or not self._tag.epoch <= epoch <= MAX_EPOCH:
            least = self.context.first_tag().epoch
            raise InputError(
                f"`epoch` gave {epoch!r} after {self._tag.epoch}; epochs are whole numbers from {least} that never fall"
                + (". An upgrade has added this source ahead of steps that had reached that epoch" if least else "")
            )
        if epoch > self._tag.epoch:
            self._tag = Tag(int(epoch), (), self._tag.dimensions)
