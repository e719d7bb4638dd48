"""Decoding one Parquet file, a bounded number of bytes at a time."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.parquet as pq

from iceflow.codec.columns.frames import as_table
from iceflow.codec.columns.tables import empty_table
from iceflow.io.files.parquet.bands import bands_of, side_by_side
from iceflow.io.files.paths import open_input, os_errors_explained
from iceflow.model.errors import InputError, RecordError

_MAGIC = b"PAR1"  # a Parquet file begins and ends with it
_TABLE_BYTES = 2 * 2**20  # the aim for the size of a decoded table
_BUFFER_BYTES = 2**16  # for each column; without a buffer, Arrow reads a column's whole part of a row group at once
_SAMPLE_ROWS = 64


class ParquetReader:
    """An open Parquet file. It raises `InputError` for a file that is damaged or has another format."""

    def __init__(self, path: str, fd: int | None = None) -> None:
        """It takes over `fd`, if the caller has opened the file."""
        self.path = path
        with os_errors_explained(f"read {path}"):
            self._file = os.fdopen(open_input(path) if fd is None else fd, "rb", buffering=0)
        try:
            with self._damage_explained():
                self._parquet = pq.ParquetFile(
                    self._file, buffer_size=_BUFFER_BYTES, pre_buffer=False, page_checksum_verification=True
                )
                schema = as_table(empty_table(self._parquet.schema_arrow), is_plain=True).schema
                self.footer = self._parquet.metadata
        except BaseException:
            self.close()
            raise
        # Other notes describe this file, and would be wrong in one that is written from some of its rows.
        pandas_types = (schema.metadata or {}).get(b"pandas")
        self.schema = pa.schema(list(schema), pandas_types and {b"pandas": pandas_types})

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def close(self) -> None:
        self._file.close()

    def group_sizes(self) -> list[int]:
        """Return the number of rows in each row group."""
        return [self.footer.row_group(group).num_rows for group in range(self.footer.num_row_groups)]

    def tables(
        self, groups: Sequence[int], wanted: Sequence[str], skip: int = 0, directory: Path | None = None
    ) -> Iterator[pa.Table]:
        """Yield the rows of these row groups after the first `skip`, with those `wanted` columns that the file has.

        A wide row group passes through a temporary file in `directory`.
        """
        present = set(self.schema.names)
        names = [name for name in wanted if name in present]
        for group in groups:
            if skip >= (size := self.footer.row_group(group).num_rows):
                skip -= size
                continue
            with self._damage_explained():
                for table in self._tables_of_group(group, names, directory):
                    table.validate(full=True)
                    if skip < len(table):
                        yield as_table(table[skip:], is_plain=True) if names else table.slice(skip, len(table) - skip)
                    skip, size = max(skip - len(table), 0), size - len(table)
                if size:
                    raise pa.ArrowInvalid("a row group does not have as many rows as the footer says")

    def _tables_of_group(self, group: int, names: list[str], directory: Path | None) -> Iterator[pa.Table]:
        stored = self._stored_bytes(group, names)
        bands = bands_of(stored)
        # The first rows are measured too, since a long value that is repeated is stored only once.
        samples = (next(self._decoded(group, band, _SAMPLE_ROWS), None) for band in bands)
        sampled = sum(sample.nbytes / len(sample) for sample in samples if sample)
        row_bytes = max(sum(map(sum, stored.values())) / self.footer.row_group(group).num_rows, sampled, 8)
        decoders = [self._decoded(group, band, max(int(_TABLE_BYTES / row_bytes), 1)) for band in bands]
        return decoders[0] if len(decoders) == 1 else side_by_side(decoders, directory)

    def _decoded(self, group: int, names: list[str], rows_at_once: int) -> Iterator[pa.Table]:
        for batch in self._parquet.iter_batches(rows_at_once, [group], names, use_threads=False):
            yield pa.Table.from_batches([batch.select(names)])

    def _stored_bytes(self, group: int, names: list[str]) -> dict[str, list[int]]:
        """Return the unpacked size of each column's chunks. A nested column has a chunk for each of its leaves."""
        footer = self.footer.row_group(group)
        sizes: dict[str, list[int]] = {name: [] for name in names}
        for chunk in map(footer.column, range(footer.num_columns)):
            path = chunk.path_in_schema
            sizes.get(path if path in sizes else path.partition(".")[0], []).append(chunk.total_uncompressed_size)
        return sizes

    @contextmanager
    def _damage_explained(self) -> Iterator[None]:
        try:
            yield
        except RecordError as error:
            raise InputError(f"cannot read {self.path}: {error}") from None
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            with os_errors_explained(f"read {self.path}"):
                raise InputError(f"{self.path} {self._fault(error)}") from None

    def _fault(self, error: Exception) -> str:
        fd = self._file.fileno()
        if not (size := os.fstat(fd).st_size):
            return "is empty, so it is not a Parquet file; write it again, or leave it out"
        if os.pread(fd, len(_MAGIC), 0) != _MAGIC:
            return "is not a Parquet file; read text with Csv, Jsonl or Lines, and unpack a packed file first"
        if size < 2 * len(_MAGIC) or os.pread(fd, len(_MAGIC), size - len(_MAGIC)) != _MAGIC:
            return "has no Parquet footer, so it is cut short or still being written; copy or write it again in full"
        return f"is damaged ({' '.join(str(error).split())[:200]}); copy or write it again"
