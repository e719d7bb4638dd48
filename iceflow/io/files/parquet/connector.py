"""The connector for Parquet files, `Parquet`."""

from collections.abc import Sequence
from typing import Any

from iceflow.codec.columns.extra import require_arrow
from iceflow.io.files.arguments import checked_columns, checked_existing, refuse_existing
from iceflow.io.files.paths import PathArgument, path_text
from iceflow.io.files.writing.output_file import Existing
from iceflow.runtime.actors.connectors import Sink, Source


class Parquet:
    """Reads or writes Parquet. `path` is a file, or for a source also a glob.

    As a source it gives columns, with the types that they were written with. With `columns` it reads only those.

    As a sink it takes columns, dicts, other records with named fields, and frames. With `columns`, the file has just
    those, and tuples and lists are rows too. The file appears whole when the input has ended.
    """

    def __init__(self, path: PathArgument, columns: Sequence[str] | None = None, *, existing: Existing = None) -> None:
        require_arrow("Parquet")
        self._path = path_text(path)
        self._columns = checked_columns(columns)
        self._existing = checked_existing(existing)

    def as_source(self) -> Source[dict[str, Any]]:
        from iceflow.io.files.parquet.source import ParquetSource

        refuse_existing(self._existing, self._path)
        return ParquetSource(self._path, self._columns)

    def as_sink(self) -> Sink[Any]:
        from iceflow.io.files.parquet.sink import ParquetSink

        return ParquetSink(self._path, self._columns, self._existing)
