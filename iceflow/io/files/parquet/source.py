"""`ParquetSource`, which reads the row groups of Parquet files as columns."""

import os
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from iceflow.codec.columns.dicts import no_column
from iceflow.io.files.parquet.reading import ParquetReader
from iceflow.io.files.parquet.schemas import converted, widened
from iceflow.io.files.paths import as_glob, descriptor, find_inputs, input_name
from iceflow.io.files.reading.inventory import Inventory
from iceflow.io.positions import decode_position
from iceflow.model.errors import ConfigError, InputError, RecordError
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.actor import Context
from iceflow.runtime.actors.connectors import Source, SplitReport


class ParquetPosition(NamedTuple):
    """The stored position of one instance of a `ParquetSource`."""

    digest: bytes  # of the `Inventory`
    share: int = 0  # which of the instance's `_Share`s is being read
    rows: int = 0  # how many rows of that share have been given


class _Share(NamedTuple):
    """The row groups that one instance reads of one file."""

    path: str
    groups: list[int]


@stored_as("ParquetSource")
class ParquetSource(Source[dict[str, Any]]):
    """Gives the rows of all its files with one schema, which has every file's columns in their widest types."""

    splits = True
    plain_records = True
    gives_columns = True

    def __init__(self, path: str, columns: tuple[str, ...] | None) -> None:
        self.path = path
        self.many_splits = as_glob(path) is not None
        self._columns = columns
        self._inventory: Inventory | None = None
        self._reader: ParquetReader | None = None
        self._tables: Iterator[pa.Table] = iter(())
        self._runs: list[tuple[str, int]] = []

    def files(self) -> list[str | int]:
        return [as_glob(self.path) or self.path]

    def stored_options(self) -> Mapping[str, object]:
        return {"columns": self._columns}

    def reading_options(self) -> Mapping[str, object]:
        return self.stored_options()

    def check(self) -> None:
        self._checked_schema()

    def arrow_schema(self) -> pa.Schema | None:
        try:
            return self._checked_schema() or None
        except ConfigError:  # the files may yet be written, or be on another host
            return None

    def input_digest(self) -> str:
        return (self._inventory or Inventory(self.path, self._paths(), None)).content_digest()

    def open(self, context: Context, position: Any) -> None:
        try:
            paths = self._paths()
        except ConfigError as error:
            raise InputError(str(error)) from None
        self._directory = context.scratch_directory
        inventory = self._inventory = Inventory(self.path, paths, self._directory)
        if position is None:
            inventory.save()
            self._at = ParquetPosition(inventory.digest)
        else:
            self._at = decode_position(position, ParquetPosition)
            inventory.resume(self._at.digest, context)
        self._schema, group_sizes = self._survey(map(self._open_file, paths))
        self._shares = _shares_of(group_sizes, context.instance, context.instances)

    def read(self) -> Any:
        while self._at.share < len(self._shares):
            share = self._shares[self._at.share]
            if self._reader is None:
                self._reader = self._open_file(share.path)
                self._tables = self._reader.tables(share.groups, self._schema.names, self._at.rows, self._directory)
            if (table := next(self._tables, None)) is not None:
                self._at = self._at._replace(rows=self._at.rows + len(table))
                self._runs = [(share.path, len(table))]
                try:
                    return converted(table, self._schema)
                except RecordError as error:
                    raise self._misfit(share.path, error) from None
            self.close()
            self._at = ParquetPosition(self._at.digest, self._at.share + 1)
        return None

    def split_report(self) -> SplitReport | None:
        still_open = self._shares[self._at.share : self._at.share + 2]
        return SplitReport(self._runs, [share.path for share in still_open]) if self.many_splits else None

    def position(self) -> Any:
        return tuple(self._at)

    def close(self) -> None:
        if self._reader is not None:
            self._reader.close()
            self._reader, self._tables = None, iter(())

    def _paths(self) -> list[str]:
        if descriptor(self.path, 0) is None and all(map(os.path.isfile, paths := find_inputs(self.path))):
            return paths
        raise ConfigError(
            f"Parquet is read from its end first, so it cannot come from a stream such as {input_name(self.path)}; "
            f"save it as a file, and name that"
        )

    def _open_file(self, path: str) -> ParquetReader:
        assert self._inventory is not None
        return ParquetReader(path, self._inventory.open(path))

    def _checked_schema(self) -> pa.Schema:
        try:
            return self._survey(map(ParquetReader, self._paths()))[0]
        except InputError as error:
            raise ConfigError(str(error)) from None

    def _survey(self, readers: Iterable[ParquetReader]) -> tuple[pa.Schema, dict[str, list[int]]]:
        """Return the schema of the records, and for each file the number of rows in each row group."""
        schema, group_sizes = pa.schema([]), {}
        names: dict[str, None] = {}
        for reader in readers:
            with reader:
                group_sizes[reader.path] = reader.group_sizes()
            names |= dict.fromkeys(reader.schema.names)
            wanted = [field for field in reader.schema if self._columns is None or field.name in self._columns]
            try:
                schema = widened(schema, pa.schema(wanted, reader.schema.metadata))
            except RecordError as error:
                raise self._misfit(reader.path, error) from None
        if self._columns is None or not names:
            return schema, group_sizes
        if unknown := [name for name in self._columns if name not in names]:
            raise InputError(f"cannot read {self.path}: {no_column(unknown[0], names)}")
        return pa.schema(map(schema.field, self._columns), schema.metadata), group_sizes

    def _misfit(self, path: str, error: RecordError) -> InputError:
        return InputError(
            f"{path} does not fit the other files of {self.path}: {str(error).rpartition('; ')[0]}; "
            f"leave that column out with columns=[...], or give the file a source of its own"
        )


def _shares_of(group_sizes: dict[str, list[int]], instance: int, instances: int) -> list[_Share]:
    """Divide all rows into equal parts. A row group goes to the instance whose part has the group's middle row."""
    total, start, shares = sum(map(sum, group_sizes.values())), 0, []
    for path, sizes in group_sizes.items():
        groups = []
        for group, size in enumerate(sizes):
            if size and (start + size // 2) * instances // total == instance - 1:
                groups.append(group)
            start += size
        if groups:
            shares.append(_Share(path, groups))
    return shares
