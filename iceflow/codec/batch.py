"""`RecordBatch`, the unit in which records move through the engine, in its two forms: rows and Arrow columns.

The form with columns imports `pyarrow` and NumPy only in its methods, so that flows of rows never load them.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import chain, compress, groupby, pairwise
from typing import TYPE_CHECKING, Any, TypeAlias

from iceflow.codec.columns.extra import require_arrow
from iceflow.codec.copying import all_detached
from iceflow.codec.keys.groups import check_keys, hashes_of, keys_of, split_by_key
from iceflow.codec.records import encode_records, pack, unpack
from iceflow.codec.sizes import mean_size
from iceflow.codec.types.registry import EncodedColumns, TimedRows, columns
from iceflow.model.errors import Malformed, RecordError
from iceflow.model.limits import KEY_GROUPS
from iceflow.model.tags import Tag
from iceflow.model.times import AFTER_ALL, BEFORE_ALL, LateTime

if TYPE_CHECKING:
    import pyarrow as pa

    from iceflow.codec.columns.arrays import Numbers


class RecordBatch:
    """Records that share a tag, and their event times if they have any: `times[i]` belongs to `rows[i]`.

    The engine never changes a batch or its lists, so one batch can go to several steps without being copied. A user's
    function may change the list that it is given, and therefore only gets one that nobody else will read.

    A batch may hold its records as Arrow `columns`. Its `rows` are then dicts, which are made when they are first read.
    """

    __slots__ = ("rows", "tag", "times")

    columns: "pa.Table | None" = None

    def __init__(self, rows: list[Any], tag: Tag, times: list[int] | None = None) -> None:
        self.rows = rows
        self.tag = tag
        self.times = times

    @staticmethod
    def from_arrow(table: Any, tag: Tag) -> "RecordBatch":
        """Return a batch of columns, with a copy of anything that has the Arrow stream interface, such as a frame."""
        return column_batch_of(table, tag)

    def __repr__(self) -> str:
        return f"RecordBatch({self.rows!r}, {self.tag!r}, {self.times!r})"

    def __len__(self) -> int:
        return len(self.rows)

    @property
    def is_timed(self) -> bool:
        return self.times is not None

    def bounding_times(self) -> list[int]:
        """Return some of the event times, among them the least and the greatest."""
        return self.times or []

    def as_rows(self) -> "RecordBatch":
        """Return the records in the form of rows. Those that are made of columns are new, and nobody else has them."""
        return self

    def with_rows(self, rows: list[Any]) -> "RecordBatch":
        """Return a batch with other records. If this one has event times, there must be one record for each."""
        return self if rows is self.rows else RecordBatch(rows, self.tag, self.times)

    def with_tag(self, tag: Tag) -> "RecordBatch":
        return RecordBatch(self.rows, tag, self.times)

    def with_times(self, times: list[int]) -> "RecordBatch":
        return RecordBatch(self.rows, self.tag, times)

    def without_times(self) -> "RecordBatch":
        return self if self.times is None else RecordBatch(self.rows, self.tag)

    def at_time(self, time: int) -> "RecordBatch":
        """Return the same records, all with this event time."""
        return self.with_times([time] * len(self))

    def marked_late(self, watermarks: Mapping[int, int], step: str) -> "RecordBatch":
        """Make a `LateTime` of some event times. `watermarks` has, by position, the watermark that each is behind."""
        times = list(self.times or ())
        for at, watermark in watermarks.items():
            times[at] = LateTime(times[at], watermark, step)
        return self.with_times(times)

    def detached(self) -> "RecordBatch":
        """Return equal records that share no mutable object with these."""
        return self.with_rows(all_detached(self.rows))

    def slice(self, start: int, end: int) -> "RecordBatch":
        """Return the records from `start` up to `end`, in a new list."""
        return RecordBatch(self.rows[start:end], self.tag, self.times and self.times[start:end])

    def where(self, keep: Sequence[object]) -> "RecordBatch":
        """Return the records for which the entry in `keep` is true."""
        return RecordBatch(list(compress(self.rows, keep)), self.tag, self.times and list(compress(self.times, keep)))

    def take(self, positions: Sequence[int]) -> "RecordBatch":
        """Return the records at these positions, in that order."""
        rows, times = self.rows, self.times
        return RecordBatch([rows[at] for at in positions], self.tag, times and [times[at] for at in positions])

    def without(self, positions: Iterable[int]) -> "RecordBatch":
        """Return all records but those at these positions."""
        keep = bytearray(b"\1") * len(self)
        for at in positions:
            keep[at] = 0
        return self.where(keep)

    def can_extend(self, other: "RecordBatch") -> bool:
        """Whether the two can be joined by `concat`."""
        one, two = self.tag, other.tag
        if one.epoch != two.epoch or one.dimensions != two.dimensions or one.loops != two.loops:  # quicker than `!=`
            return False
        return other.columns is None and (self.times is None) == (other.times is None)

    @staticmethod
    def concat(batches: Sequence["RecordBatch"]) -> "RecordBatch":
        """Join one or more batches, each of which can extend the first."""
        first = batches[0]
        if len(batches) == 1:
            return first
        if isinstance(first, ColumnBatch) and all(batch.columns is not None for batch in batches):
            return first.followed_by(batches[1:])
        rows: list[Any] = []
        for batch in batches:
            rows += batch.rows
        times = None if first.times is None else list(chain.from_iterable(batch.times or () for batch in batches))
        return RecordBatch(rows, first.tag, times)

    @staticmethod
    def joined(batches: Iterable["RecordBatch"]) -> Iterator["RecordBatch"]:
        """Yield the same records in the same order, with neighbouring batches joined wherever they can be."""
        run: list[RecordBatch] = []
        for batch in batches:
            if run and not run[0].can_extend(batch):
                yield run[0] if len(run) == 1 else RecordBatch.concat(run)
                run = []
            run.append(batch)
        if run:
            yield RecordBatch.concat(run)

    def by_time(self) -> Iterator[tuple[int, "RecordBatch"]]:
        """Yield each run of neighbouring records that share an event time, with that time and as a batch without times.

        A late record is always a run by itself, since its time also says how late it was.
        """
        times, untimed, end = self.times or [], self.without_times(), 0
        for _, run in groupby(times, lambda time: object() if type(time) is LateTime else time):
            start, end = end, end + len(list(run))
            yield times[start], untimed.slice(start, end)

    def keys(self) -> list[Any]:
        """Return the key of each record, or raise `RecordError` if the records are not (key, value) pairs."""
        return keys_of(self.rows)

    def check_keys(self) -> None:
        """Raise `RecordError` if `split_by_key` would."""
        check_keys(self.keys())

    def split_by_key(self, owners: Sequence[int], shares: int) -> list["RecordBatch"]:
        """Divide (key, value) pairs into `shares` batches, in order. A key group goes to the share `owners[group]`."""
        rows, times = self.rows, self.times
        if times is None:
            return [RecordBatch(part, self.tag) for part in split_by_key(rows, owners, shares)]
        parts: list[tuple[list[Any], list[int]]] = [([], []) for _ in range(shares)]
        for hashed, row, time in zip(hashes_of(self.keys()), rows, times, strict=True):
            part_rows, part_times = parts[owners[hashed % KEY_GROUPS]]
            part_rows.append(row)
            part_times.append(time)
        return [RecordBatch(part_rows, self.tag, part_times) for part_rows, part_times in parts]

    def record_bytes(self) -> float:
        """Guess the encoded size of one record."""
        return len(encode_records(self.rows[:1]))

    def memory_of_record(self) -> float:
        """Guess the bytes that one record takes in memory."""
        return mean_size(self.rows) if self.rows else 0

    def to_value(self) -> list[Any] | TimedRows | EncodedColumns:
        """Return the records and their times, without the tag, as a value that can be encoded or kept in state."""
        return self.rows if self.times is None else TimedRows(self.times, self.rows)

    @staticmethod
    def from_value(value: object, tag: Tag, records: int | None = None) -> "RecordBatch":
        """Undo `to_value`. Columns are refused unless they have this many `records`, if that is given."""
        if type(value) is list:
            return RecordBatch(value, tag)
        if type(value) is TimedRows:
            return RecordBatch(value.rows, tag, value.times)
        if type(value) is EncodedColumns:
            return _decode_columns(value, tag, records)
        raise Malformed(f"a batch that is a {type(value).__name__}, not a list")

    def encode(self) -> bytes:
        """Return the records and their times as bytes. The tag is left out, since it travels in the object's name."""
        return pack(self.to_value())

    def encode_privately(self) -> bytes:
        """Do as `encode` does, for readers inside the flow, which know a quicker form for some batches."""
        if self.columns is not None:
            return self.encode()
        return pack(self.with_rows(columns(self.rows, by_length=True)).to_value())

    @staticmethod
    def decode(raw: bytes, tag: Tag) -> "RecordBatch":
        return RecordBatch.from_value(unpack(raw), tag)


class ColumnBatch(RecordBatch):
    """A batch whose records are the rows of an Arrow table. Nothing in it can be changed, so it is never copied.

    Code that knows only rows still works on it, at the cost of making them. That cost is paid once, at the step or the
    actor that needs rows, with `as_rows`.
    """

    __slots__ = ("_as_rows", "_times", "columns", "key_columns", "late_step", "time_array", "watermarks")

    columns: "pa.Table"

    def __init__(
        self,
        table: "pa.Table",
        tag: Tag,
        time_array: "Numbers | None" = None,
        watermarks: "Numbers | None" = None,
        late_step: str = "",
        key_columns: int | None = None,
    ) -> None:
        self.columns, self.tag, self.time_array = table, tag, time_array
        self.watermarks = watermarks  # for each record, the one that it is behind or `BEFORE_ALL`; None if none is late
        self.late_step = late_step  # see `LateTime.step`
        self.key_columns = key_columns  # on its way to a keyed step, this many columns at the start are the key
        self._as_rows: RecordBatch | None = None
        self._times: list[int] | None = None

    @property
    def rows(self) -> list[Any]:  # type: ignore[override]
        if self._as_rows is None:
            self._as_rows = self.as_rows()
        return self._as_rows.rows

    @property
    def times(self) -> list[int] | None:  # type: ignore[override]
        if self._times is None and self.time_array is not None:
            self._times = times = self.time_array.tolist()
            for at in self.late_positions():
                times[at] = LateTime(times[at], int(self.watermarks[at]), self.late_step)  # type: ignore[index]
        return self._times

    def __reduce__(self) -> tuple[Any, ...]:
        return RecordBatch.from_value, (self.to_value(), self.tag)

    def __len__(self) -> int:
        return int(self.columns.num_rows)

    @property
    def is_timed(self) -> bool:
        return self.time_array is not None

    def late_positions(self) -> list[int]:
        return [] if self.watermarks is None else (self.watermarks > BEFORE_ALL).nonzero()[0].tolist()

    def bounding_times(self) -> list[int]:
        if self.time_array is None or self.watermarks is not None or not len(self):
            return self.times or []
        return [int(self.time_array.min()), int(self.time_array.max())]

    def as_rows(self) -> RecordBatch:
        from iceflow.codec.columns.tables import rows_of

        return RecordBatch(rows_of(self.columns), self.tag, self.times)

    def with_rows(self, rows: list[Any]) -> RecordBatch:
        return RecordBatch(rows, self.tag, self.times)

    def with_columns(self, table: "pa.Table") -> "ColumnBatch":
        """Return a batch with other columns. If this one has event times, the table must have a row for each."""
        return ColumnBatch(table, self.tag, self.time_array, self.watermarks, self.late_step)

    def with_tag(self, tag: Tag) -> "ColumnBatch":
        return ColumnBatch(self.columns, tag, self.time_array, self.watermarks, self.late_step, self.key_columns)

    def with_times(self, times: list[int]) -> RecordBatch:
        import numpy as np

        timed = ColumnBatch(self.columns, self.tag, np.array(times, np.int64), key_columns=self.key_columns)
        if LateTime not in map(type, times):
            return timed
        late = {at: time for at, time in enumerate(times) if type(time) is LateTime}
        if len(steps := {time.step for time in late.values()}) > 1:  # only rows can name a step for each record
            return self.as_rows().with_times(times)
        return timed.marked_late({at: time.watermark for at, time in late.items()}, steps.pop())

    def without_times(self) -> "ColumnBatch":
        return self if self.time_array is None else ColumnBatch(self.columns, self.tag, key_columns=self.key_columns)

    def marked_late(self, watermarks: Mapping[int, int], step: str) -> "ColumnBatch":
        import numpy as np

        behind = np.full(len(self), BEFORE_ALL)
        behind[list(watermarks)] = list(watermarks.values())
        return ColumnBatch(self.columns, self.tag, self.time_array, behind, step, self.key_columns)

    def detached(self) -> "ColumnBatch":
        return self

    def slice(self, start: int, end: int) -> "ColumnBatch":
        return self._picked(self.columns[start:end], slice(start, end))

    def where(self, keep: "Sequence[object] | Numbers") -> "ColumnBatch":
        import numpy as np

        from iceflow.codec.columns.arrays import from_numpy

        mask = np.asarray(keep, dtype=bool)
        return self if mask.all() else self._picked(self.columns.filter(from_numpy(mask)), mask)

    def take(self, positions: "Sequence[int] | Numbers") -> "ColumnBatch":
        import numpy as np

        from iceflow.codec.columns.arrays import from_numpy

        indices = np.asarray(positions, dtype=np.int64)
        return self._picked(self.columns.take(from_numpy(indices)), indices)

    def can_extend(self, other: RecordBatch) -> bool:
        from iceflow.codec.columns.layouts import have_same_dictionaries

        return (
            isinstance(other, ColumnBatch)
            and (self.tag, self.is_timed, self.key_columns) == (other.tag, other.is_timed, other.key_columns)
            and self.late_step == other.late_step
            and self.columns.schema.equals(other.columns.schema, check_metadata=True)
            and have_same_dictionaries(self.columns, other.columns)
        )

    def followed_by(self, others: Sequence[Any]) -> "ColumnBatch":
        """Do as `concat` does."""
        import numpy as np
        import pyarrow as pa

        batches = [self, *others]
        table = pa.concat_tables([batch.columns for batch in batches])
        times = None if self.time_array is None else np.concatenate([batch.time_array for batch in batches])
        watermarks = None if self.watermarks is None else np.concatenate([batch.watermarks for batch in batches])
        return ColumnBatch(table, self.tag, times, watermarks, self.late_step, self.key_columns)

    def by_time(self) -> Iterator[tuple[int, RecordBatch]]:
        if (times := self.time_array) is None or self.watermarks is not None or not len(self):
            yield from super().by_time()
            return
        untimed, cuts = self.without_times(), ((times[1:] != times[:-1]).nonzero()[0] + 1).tolist()
        for start, end in pairwise([0, *cuts, len(self)]):
            yield int(times[start]), untimed.slice(start, end)

    def check_keys(self) -> None:
        if self.key_columns is None:
            super().check_keys()

    def split_by_key(self, owners: Sequence[int], shares: int) -> list[RecordBatch]:
        from iceflow.codec.columns.keys import shares_of

        if self.key_columns is None:
            return super().split_by_key(owners, shares)
        share_of = shares_of(self.columns, self.key_columns, owners)
        order = share_of.argsort(kind="stable")
        in_order, cuts = self.take(order), share_of[order].searchsorted(range(shares + 1)).tolist()
        return [in_order.slice(start, end) for start, end in pairwise(cuts)]

    def record_bytes(self) -> float:
        return max(float(self.columns.nbytes) / max(len(self), 1), 1) + 8 * self.is_timed

    def memory_of_record(self) -> float:
        return self.record_bytes()

    def to_value(self) -> EncodedColumns:
        from iceflow.codec.columns.wire import encode_table

        times, watermarks = (
            b"" if a is None else a.astype("<i8").tobytes() for a in (self.time_array, self.watermarks)
        )
        key_columns = -1 if self.key_columns is None else self.key_columns
        return EncodedColumns(encode_table(self.columns), times, watermarks, self.late_step, key_columns)

    def _picked(self, table: "pa.Table", index: Any) -> "ColumnBatch":
        """Return a batch of some records. `table` has their rows, and `index` picks them from a NumPy array."""
        times, watermarks = (None if a is None else a[index] for a in (self.time_array, self.watermarks))
        return ColumnBatch(table, self.tag, times, watermarks, self.late_step, self.key_columns)


def column_batch_of(table: Any, tag: Tag, *, is_plain: bool = False) -> ColumnBatch:
    """Do as `RecordBatch.from_arrow` does. For `is_plain`, see `as_table`."""
    require_arrow("a batch of columns", RecordError)
    from iceflow.codec.columns.frames import as_table

    return ColumnBatch(as_table(table, is_plain=is_plain), tag)


def _decode_columns(value: EncodedColumns, tag: Tag, records: int | None) -> ColumnBatch:
    require_arrow("reading records that were sent as columns", RecordError)
    import numpy as np

    from iceflow.codec.columns.wire import decode_table

    table, key_columns = decode_table(value.table, records), None if value.key_columns < 0 else value.key_columns
    size = 8 * table.num_rows
    is_late = bool(value.late_step) and size > 0
    if len(value.times) not in ((size,) if is_late else (0, size)) or len(value.watermarks) != size * is_late:
        raise Malformed("columns that do not have one event time for each row")
    if value.key_columns > table.num_columns:
        raise Malformed("columns that lack a part of their key")
    times, watermarks = (np.frombuffer(raw, "<i8") if raw else None for raw in (value.times, value.watermarks))
    if any(a is not None and not BEFORE_ALL <= a.min() <= a.max() <= AFTER_ALL for a in (times, watermarks)):
        raise Malformed("columns with an event time that is out of range")
    return ColumnBatch(table, tag, times, watermarks, value.late_step if is_late else "", key_columns)


Encoder: TypeAlias = Callable[[RecordBatch], bytes]
