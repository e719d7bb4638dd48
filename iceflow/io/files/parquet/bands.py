"""Reading a wide row group in bands of a few columns, since Arrow holds some pages of every column that it reads."""

import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import pyarrow as pa

from iceflow.io.files.paths import os_errors_explained
from iceflow.store import disk

_PAGE_BYTES = 2 * 2**20  # a column's dictionary and one of its pages, at their usual limits
_BAND_BYTES = 32 * 2**20  # of such pages; Arrow needs about three times as much to decode them


def bands_of(stored_bytes: Mapping[str, list[int]]) -> list[list[str]]:
    """Divide the names of columns into bands. Each comes with the size of its chunks, of which a struct has several."""
    bands: list[list[str]] = [[]]
    held = 0
    for name, sizes in stored_bytes.items():
        needed = sum(min(size, _PAGE_BYTES) for size in sizes)
        if bands[-1] and held + needed > _BAND_BYTES:
            bands.append([])
            held = 0
        bands[-1].append(name)
        held += needed
    return bands


def side_by_side(bands: Iterable[Iterable[pa.Table]], directory: Path | None) -> Iterator[pa.Table]:
    """Read each band to its end, into a temporary file. Then yield the first tables of all as one table, and so on."""
    doing = f"write a temporary file in {directory or tempfile.gettempdir()}"
    with os_errors_explained(doing):
        if directory is not None:
            disk.make_directories(directory, durable=False)
        file = tempfile.TemporaryFile(dir=directory)  # noqa: SIM115 (it is closed below)
    with file:
        places: list[list[tuple[int, int]]] = []  # for each band, the offset and size of each table
        for tables in bands:
            places.append([])
            for table in tables:
                stream = pa.BufferOutputStream()
                with pa.ipc.new_stream(stream, table.schema) as writer:
                    writer.write_table(table)
                with os_errors_explained(doing):
                    places[-1].append((file.tell(), file.write(stream.getvalue())))
                    file.flush()
        for same_rows in zip(*places, strict=True):
            parts = []
            for offset, size in same_rows:
                file.seek(offset)
                parts.append(pa.ipc.open_stream(file.read(size)).read_all())
            schema = pa.schema([field for part in parts for field in part.schema])
            yield pa.table([column for part in parts for column in part.columns], schema=schema)
