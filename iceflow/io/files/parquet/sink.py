"""`ParquetSink`, which writes one Parquet file when its input has ended."""

import os
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, suppress
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from iceflow.codec.columns.extra import has_arrow_stream
from iceflow.codec.columns.frames import as_table
from iceflow.codec.copying import is_table
from iceflow.io.files.parquet.encoding import require_storable, write_parquet
from iceflow.io.files.parquet.reading import ParquetReader
from iceflow.io.files.parquet.schemas import converted, widened
from iceflow.io.files.parquet.spool import TableSpool
from iceflow.io.files.parquet.tables import table_of_records
from iceflow.io.files.paths import os_errors_explained
from iceflow.io.files.writing.column_sink import first_row
from iceflow.io.files.writing.destination import unwritable
from iceflow.io.files.writing.file_locks import blaming_old_owner
from iceflow.io.files.writing.output_file import Existing
from iceflow.io.files.writing.whole_file import WholeFile, check_whole_file
from iceflow.io.host_flags import is_stopping, will_run
from iceflow.io.positions import decode_position
from iceflow.model.errors import ConfigError, InputError, RecordError
from iceflow.model.kinds import stored_as
from iceflow.model.tags import Tag
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Sink, SinkInput, current_sink_input

# A note in the footer: the spool's token of each run that has appended. It keeps a run that was killed just before its
# last commit from appending its rows again.
_APPENDED_BY = b"iceflow.appended"


class SpoolPosition(NamedTuple):
    """The stored position of a `ParquetSink`."""

    size: int = 0  # of the tables in the spool
    schema: bytes = b""  # that fits them all
    written: bool = False  # the file is in place, and the spool is no longer needed


@stored_as("ParquetSink")
class ParquetSink(Sink[Any]):
    """Keeps its records in a spool, and writes the file at the end, when the types of all columns are known.

    A record gets into the spool only if one schema, which Parquet can hold, fits it and all before it. So writing the
    file cannot fail because of a record.
    """

    splits = False

    def __init__(self, path: str, columns: tuple[str, ...] | None, existing: Existing) -> None:
        self.path = path
        self._columns = columns
        self._appends = existing == "append"
        self._output: WholeFile | None = None

    def files(self) -> list[str | int]:
        return [self.path]

    def stored_options(self) -> Mapping[str, object]:
        return {"columns": self._columns, "append": self._appends}

    def why_no_takeover(self) -> str:
        return f"the rows for {self.path} wait on its node's disk until the input ends"

    def check(self) -> None:
        sink_input = current_sink_input() or SinkInput()
        self._refuse_endless(sink_input)
        check_whole_file(self.path)
        if will_run.get():
            self._first_schema(sink_input)

    def open(self, context: Context, position: Any) -> None:
        sink_input = current_sink_input()
        self._context = context
        self._ends_at_close = sink_input is None  # without the engine, only `close` can say that the input has ended
        self._input = sink_input or SinkInput()
        self._refuse_endless(self._input)
        if position is None and sink_input is not None and context.resumed:
            raise InputError(
                f"cannot go on writing {self.path}, since the sink that wraps it has not stored its position; "
                f"return that from flush(), pass it to open(), and start again with an empty state directory"
            )
        self._at = SpoolPosition() if position is None else decode_position(position, SpoolPosition)
        self._spool_path = self._place_for_spool()
        self._input.after_last_commit.append(self._delete_spool)
        if self._at.written:
            return
        with os_errors_explained(f"write {self.path}"), ExitStack() as on_failure:
            with blaming_old_owner(self.path, taken_over=context.taken_over):
                output = WholeFile(self.path, durable=context.durable)
            on_failure.callback(output.close)
            if context.loss_accepted and self._at.size:
                context.report_problem("dropped", f"{self.path} lacks the rows that had come before a takeover")
                self._at = self._at._replace(size=0)
            self._spool = TableSpool(self._spool_path, self._at.size, durable=context.durable)
            if self._input.restored and self._spool.token in self._tokens_in_old_file():
                raise InputError(
                    f"{self.path} has had this run's rows added since the snapshot was taken; put the file back as it "
                    f"was then, and repeat the command"
                )
            stored = self._at.schema
            self._schema = pa.ipc.read_schema(pa.py_buffer(stored)) if stored else self._first_schema(self._input)
            on_failure.pop_all()
        self._output = output
        self._refused: dict[pa.Field, str] = {}  # types that some earlier value does not fit, with the message

    def write(self, records: list[Any], tag: Tag) -> None:
        for are_tables, run in groupby(records, lambda record: has_arrow_stream(record) and is_table(record)):
            if not are_tables:
                self._add_or_reject(list(run), partial(table_of_records, columns=self._columns))
                continue
            for frame in run:
                try:
                    table = as_table(frame)
                except RecordError as error:
                    self._reject(frame, error)
                else:
                    self.write_arrow(table, tag)

    def write_arrow(self, table: pa.Table, tag: Tag) -> None:
        self._add_or_reject(table, lambda part: part)

    def flush(self) -> Any:
        if not self._at.written:
            if self._input.ended:
                self._write_file()
            else:
                self._spool.sync()
            self._at = SpoolPosition(self._spool.size, self._schema.serialize().to_pybytes(), self._input.ended)
        return tuple(self._at)

    def close(self) -> None:
        if self._output is None:
            return
        try:
            if self._ends_at_close:
                self._write_file()
                self._delete_spool()
        finally:
            self._output.close()
            self._output = None

    def _refuse_endless(self, sink_input: SinkInput) -> None:
        if sink_input.endless:
            raise ConfigError(
                f"{self.path} would never be written, since a Parquet file is complete only when its input has ended, "
                f"and this flow is endless; write Jsonl or Csv, which can be read while they grow"
            )

    def _place_for_spool(self) -> Path:
        """An instance has no directory in a simulation, so there the spool lies beside the file."""
        name = f"rows-{zlib.crc32(os.fsencode(self.path)):08x}"
        directory = self._context.directory
        return Path(self.path).absolute().with_name(f".{name}") if directory is None else directory / name

    def _delete_spool(self) -> None:
        with suppress(OSError):
            self._spool_path.unlink()

    def _first_schema(self, sink_input: SinkInput) -> pa.Schema:
        """Return what is known before the first record: from `columns`, from the file's old rows and from the flow."""
        schema = pa.schema([(name, pa.null()) for name in self._columns or ()])
        try:
            if (old := self._open_old_file()) is not None:
                old.close()
                schema = widened(old.schema, schema)
            if (given := sink_input.schema) is not None:
                self._refuse_other_columns(given)
                schema = widened(schema, given)
            require_storable(schema)
        except (InputError, RecordError) as error:
            raise ConfigError(f"cannot {'add to' if self._appends else 'write'} {self.path}: {error}") from None
        return schema

    def _open_old_file(self) -> ParquetReader | None:
        has_rows = self._appends and os.path.isfile(self.path) and os.path.getsize(self.path)
        return ParquetReader(self.path) if has_rows else None

    def _tokens_in_old_file(self) -> list[bytes]:
        if (old := self._open_old_file()) is None:
            return []
        old.close()
        tokens: list[bytes] = (old.footer.metadata or {}).get(_APPENDED_BY, b"").split()
        return tokens

    def _refuse_other_columns(self, schema: pa.Schema) -> None:
        if self._columns and (extra := [name for name in schema.names if name not in self._columns]):
            raise RecordError(f"there is no column {extra[0]!r}; name them all with columns=[...]")

    def _add_or_reject(self, records: Any, to_table: Callable[[Any], pa.Table]) -> None:
        """Add a list or a table. If that fails, halve it until the records that are to blame stand alone."""
        try:
            self._add(to_table(records))
        except RecordError as error:
            if len(records) == 1:
                self._reject(records[0] if isinstance(records, list) else first_row(records), error)
            elif middle := len(records) // 2:
                self._add_or_reject(records[:middle], to_table)
                self._add_or_reject(records[middle:], to_table)

    def _reject(self, record: Any, error: RecordError) -> None:
        cause, _, remedy = str(error).rpartition("; ")
        explained = unwritable(self.path, record, cause, remedy) if cause else unwritable(self.path, record, error)
        self._context.reject(record, explained)

    def _add(self, table: pa.Table) -> None:
        self._refuse_other_columns(table.schema)
        schema = widened(self._schema, table.schema)
        table = converted(table, schema)
        if not schema.equals(self._schema):
            require_storable(schema)
            self._require_earlier_rows_to_fit(schema)
        self._schema = schema
        if len(table):
            self._spool.add(table)

    def _require_earlier_rows_to_fit(self, schema: pa.Schema) -> None:
        """A wider type may not hold every value: a float cannot hold each large int."""
        for old in self._schema:
            if old.type in (pa.null(), (field := schema.field(old.name)).type):
                continue
            if field not in self._refused:
                try:
                    for table in self._all_tables():
                        converted(table, pa.schema([field]))
                    continue
                except RecordError as error:
                    self._refused[field] = str(error)
            raise RecordError(self._refused[field])

    def _all_tables(self) -> Iterator[pa.Table]:
        if (old := self._open_old_file()) is not None:
            with old:
                yield from old.tables(range(old.footer.num_row_groups), old.schema.names, 0, self._context.directory)
        for table in self._spool.tables():
            if is_stopping():
                raise InputError(f"the node stopped before {self.path} was written")
            yield table

    def _write_file(self) -> None:
        assert self._output is not None
        schema, tokens = self._schema, self._tokens_in_old_file()
        try:
            if (old := self._open_old_file()) is not None:
                old.close()
                schema = widened(old.schema, schema)  # another run may have added to it while this one was down
            if self._spool.token in tokens:
                return
            notes = {_APPENDED_BY: b" ".join([*tokens, self._spool.token])} if self._appends else None
            with os_errors_explained(f"write {self.path}"), self._output.replacing() as file:
                write_parquet(file, schema, self._all_tables(), notes)
        except RecordError as error:
            raise InputError(f"cannot add to {self.path}, which has changed since this run began: {error}") from None
