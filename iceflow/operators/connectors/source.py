"""The actor that drives a source."""

import math
from collections.abc import Awaitable, Callable, Collection, Iterator, Mapping, MutableMapping
from itertools import groupby, islice
from typing import Any, Literal, TypeAlias

from iceflow.codec.copying import Sharing, all_detached
from iceflow.codec.records import encode_records
from iceflow.model.errors import GraphError, InputError, RecordError
from iceflow.model.input_digests import InputDigest, reading_options_of
from iceflow.model.kinds import kind_of
from iceflow.model.tags import MAX_EPOCH
from iceflow.model.times import SplitNews
from iceflow.operators.calls import then
from iceflow.operators.functions import several_records
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import Source, SplitReport, files_of

_KEY = "splits"


class SplitTeller:
    """A large read is sent over several turns, so what is still to be told of it is kept in `saved`, which is state."""

    def __init__(self, saved: MutableMapping[Any, Any]) -> None:
        self._saved = saved
        self._silent: Collection[str] = ()
        self._told: tuple[str, ...] | None = None  # the open splits, as last told in this life
        self._report: tuple[tuple[tuple[str, int], ...], tuple[str, ...]] | None = saved.get(_KEY)

    def note(self, report: SplitReport | None) -> None:
        """Take the report on a read whose records are to be given to `by_split` next."""
        if report is not None:
            self._report, self._silent = (tuple(report.runs), tuple(report.open)), report.silent

    def by_split(self, records: list[Any]) -> Iterator[list[Any] | SplitNews]:
        """Yield the records in runs, each after the news that it needs."""
        if self._report is None:
            yield records
            return
        runs, still_open = self._report
        during = tuple(dict.fromkeys([*still_open, *(split for split, _ in runs)]))
        if runs and during != self._told:
            self._told = during
            yield SplitNews(open=during)
        at, left = 0, []
        for split, count in runs:
            if run := records[at : at + count]:
                yield SplitNews(current=split)
                yield run
            at += len(run)
            left += [(split, count - len(run))] if len(run) < count else []
        if left:
            self._report = self._saved[_KEY] = (tuple(left), still_open)
            return
        self._report = None
        self._saved.pop(_KEY, None)
        yield SplitNews(open=still_open, silent=self._silent, repeats=still_open == self._told)
        self._told, self._silent = still_open, ()


_TRICKLE_RECORDS = 32
_COMMITS = 8
_LONGEST_SECONDS = 0.01


class PollInterval:
    """The pause after a read that has caught up with a steady trickle, so that the next commit carries more.

    A commit for every record or two would keep all actors behind the source busy with their fixed costs, and records
    would wait for a core longer than they wait here. A source that always gives the same number is never slowed.
    """

    def __init__(self) -> None:
        self._most = 0
        self._commit_seconds = 0.0

    def committed(self, seconds: float) -> None:
        """One slow commit counts for little."""
        self._commit_seconds += (min(seconds, 2 * self._commit_seconds + 1e-4) - self._commit_seconds) / 8

    def after(self, records: int) -> float:
        self._most = max(self._most, records)
        caught_up = 2 * records <= self._most and records < _TRICKLE_RECORDS
        return min(_COMMITS * self._commit_seconds, _LONGEST_SECONDS) if caught_up else 0.0


Epochs: TypeAlias = float | Callable[[Any], int] | None


def _can_be_stored(records: list[Any]) -> bool:
    """What only goes to steps that run inside the source may be any Python object."""
    try:
        encode_records(records)
    except RecordError:
        return False
    return True


class SourceActor(Actor):
    """Sends what a source reads, and commits the source's position with it.

    It holds the current epoch open. Timed epochs are numbered from the start of the run, so that sources which
    start or restart at different times still close the same epoch at about the same moment.
    """

    inputs = ()
    announces_splits = False  # a `with_time` needs to know which split each record is from

    def __init__(self, source: Source[Any], epoch: Epochs = None, when_full: Literal["wait", "drop"] = "wait") -> None:
        if when_full not in ("wait", "drop"):
            raise GraphError(f'`when_full` is "wait" or "drop", not {when_full!r}')
        if not (epoch is None or callable(epoch) or (type(epoch) in (int, float) and 0 < epoch < math.inf)):
            raise GraphError(f"`epoch` is a number of seconds or a function from a record to its epoch, not {epoch!r}")
        self.source = source
        self._epochs = 1.0 if epoch is None and source.endless else epoch
        self._drops = when_full == "drop"
        self.epoch_was_chosen = epoch is not None
        self.sends_as = Sharing.PLAIN if source.plain_records else Sharing.SHARED

    def describe(self) -> str:
        return f"source {kind_of(type(self.source))}"

    def stored_options(self) -> Mapping[str, object]:
        epochs = "a function" if callable(self._epochs) else self._epochs and float(self._epochs)
        return {**self.source.stored_options(), "epoch": epochs}

    @property
    def epochs(self) -> Epochs:
        return self._epochs

    @property
    def has_timed_epochs(self) -> bool:
        return isinstance(self._epochs, int | float)

    def why_rooted(self) -> str | None:
        return "it reads its node's standard input" if any(type(f) is int for f in files_of(self.source)) else None

    def check(self) -> None:
        self.source.check()

    def on_start(self) -> Awaitable[None] | None:
        self._saved = self.state.as_dict("source")
        self._tag = self.context.first_tag().with_(epoch=self._saved.get("epoch", 0))
        self._opened_at = self.context.now()
        self._unsaved = self._input_noted = False
        self._breath, self._commit_began = PollInterval(), 0.0
        self._unsent = self.state.as_list("unsent")
        self._splits = SplitTeller(self._saved) if self.announces_splits else None
        if "position" in self._saved and type(self.source).position is Source.position and not self.source.endless:
            raise InputError(
                f"{type(self.source).__name__} has no position(), so after this restart it would give its first "
                f"records again; define position() and start from it in open(), and run with a new state directory"
            )
        self.context.hold(self._tag)
        self.context.wake_after(0, insist=self._drops)
        return self.source.open(self.context, self._saved.get("position"))

    def on_wake(self) -> Awaitable[None] | None:
        if self._unsent and not self.context.full:
            self._send(self._ration())
            return None
        self._rejected = self.context.rejected
        return then(self.source.read(), self._on_read)

    def _on_read(self, records: list[Any] | None) -> None:
        if records is not None and type(records) is not list:
            records = list(several_records(f"{type(self.source).__name__}.read", records))
        moved = records is None or bool(records) or self.context.rejected > self._rejected
        self._unsaved |= moved or self.source.position_moved
        if records is None:
            if self._unsent:
                self.context.wake_after(0)
            else:
                self.context.hold(None)
            return
        if self._splits is not None and not self.context.full:
            self._splits.note(self.source.split_report())
        if len(records) > 2 * self.context.allowance and not self.context.full and _can_be_stored(records):
            self._unsent.extend(records if self.source.plain_records else all_detached(records))
            self._send(self._ration())
        else:
            self._send(records, self._breath.after(len(records)) if moved else self.source.poll_seconds)

    def _ration(self) -> list[Any]:
        """What was read beyond its consumers' target time waits here, where it can still go to any instance."""
        count = int(min(self.context.allowance, len(self._unsent)))
        records = list(islice(self._unsent.peek_items(), count))
        del self._unsent[:count]
        return records

    def _send(self, records: list[Any], pause: float = 0.0) -> None:
        if isinstance(self._epochs, int | float):
            self._close_timed_epoch(self._epochs)
        if self.context.full:
            if records:
                cause = 'its consumers were behind, and it has when_full="drop"'
                self.context.count_loss("dropped", self.context.name, cause, len(records))
        elif self._splits is None:
            self._send_in_epochs(records)
        else:
            for part in self._splits.by_split(records):
                if isinstance(part, SplitNews):
                    self.context.announce_splits(part, self._tag)
                else:
                    self._send_in_epochs(part)
        self.context.wake_after(pause, insist=self._drops)

    def _send_in_epochs(self, records: list[Any]) -> None:
        if not callable(epoch_of := self._epochs):
            self.send_by("out", records, self._tag)
            return
        # Not the key of `groupby`: that would take a StopIteration from the function for the end of the records.
        epochs, at = [epoch_of(record) for record in records], 0
        for epoch, run in groupby(epochs):
            start, at = at, at + len(list(run))
            self._advance(epoch)
            self.send_by("out", records[start:at], self._tag)

    def before_commit(self) -> None:
        if self._unsaved:
            self._saved["position"] = self.source.position()
            self._note_input()
            self._commit_began = self.context.now()

    def after_commit(self) -> None:
        if self._unsaved:
            self._unsaved = False
            self._breath.committed(self.context.now() - self._commit_began)
            self.source.acknowledge()

    def on_stop(self) -> None:
        self.source.close()

    def _note_input(self) -> None:
        if self._input_noted or self.source.endless:
            return
        files = files_of(self.source)
        if self.context.instance > 1 and any(type(file) is int for file in files):  # only the first one reads those
            return
        if (digest := self.source.input_digest()) is not None:
            path = files[0] if len(files) == 1 and isinstance(files[0], str) else ""
            self.context.inputs = {path: InputDigest(digest, path, reading_options_of(self.source))}
            self._input_noted = True

    def _close_timed_epoch(self, seconds: float) -> None:
        now = self.context.now()
        due = int((self.context.wall() - self.context.started_at) / seconds)
        if now - self._opened_at > 1.5 * seconds:  # the system clock is behind the founder's, or stepped back
            due = max(due, self._tag.epoch + 1)
        if due > self._tag.epoch and not self.context.full:
            self._opened_at = now
            self._advance(due)

    def _advance(self, epoch: Any) -> None:
        if not hasattr(epoch, "__index__") or not self._tag.epoch <= epoch <= MAX_EPOCH:
            raise InputError(
                f"`epoch` gave {epoch!r} after {self._tag.epoch}; epochs are whole numbers from 0 that never fall"
            )
        if epoch > self._tag.epoch:
            self._tag = self._tag.with_(epoch=int(epoch))
            self._saved["epoch"] = self._tag.epoch
            self.context.hold(self._tag)
