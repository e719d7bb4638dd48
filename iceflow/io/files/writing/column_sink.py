"""`ColumnSink`, the base of the text sinks that can format whole columns."""

from typing import TYPE_CHECKING, Any

from iceflow.codec.batch import RecordBatch
from iceflow.codec.plain_values import UNWRITABLE
from iceflow.io.files.writing.sink import FileSink
from iceflow.model.errors import InputError, RecordError
from iceflow.model.tags import Tag

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_AT_ONCE = 2**15


class ColumnSink(FileSink[Any]):
    """Writes a table as the same bytes as its dict rows. A table that gives any trouble is written as those rows."""

    def format_columns(self, table: "pa.Table") -> str | None:
        """Do as `format` does for the rows of a table that is not empty. Return None or raise if in doubt."""
        raise NotImplementedError

    def formats_columns_ahead(self) -> bool:
        """Whether `format_columns` gives the right text also in a sink that has not been opened."""
        return True

    def write_arrow(self, table: "pa.Table", tag: Tag) -> None:
        for start in range(0, len(table), _ROWS_AT_ONCE):
            part = table.slice(start, _ROWS_AT_ONCE)
            if (data := self._encode_columns(part)) is None:
                self._write_as_rows(part, tag)
            else:
                self.write_formatted(data)

    def _format_ahead(self, batch: RecordBatch) -> bytes | None:
        if batch.columns is None:
            return super()._format_ahead(batch)
        return self._encode_columns(batch.columns) if batch and self.formats_columns_ahead() else None

    def _encode_columns(self, table: "pa.Table") -> bytes | None:
        if not table.num_columns or "format_columns" not in vars(type(self)):  # a subclass may format in its own way
            return None
        try:
            text = self.format_columns(table)
            return None if text is None else self.encode_text(text)
        except (InputError, RecordError, NotImplementedError, *UNWRITABLE):
            return None

    def _write_as_rows(self, table: "pa.Table", tag: Tag) -> None:
        """Halve a table that has a value which Python cannot hold, such as a date after the year 9999."""
        from iceflow.codec.columns.tables import rows_of

        try:
            rows = rows_of(table)
        except RecordError as error:
            if middle := len(table) // 2:
                self._write_as_rows(table[:middle], tag)
                self._write_as_rows(table[middle:], tag)
            else:
                row = first_row(table)
                self._context.reject(row, self.unwritable(row, error))
        else:
            self.write(rows, tag)


def first_row(table: "pa.Table") -> dict[str, Any]:
    """Return a row to show as a bad record. A value that Python cannot hold is replaced with Arrow's text for it."""
    from iceflow.codec.columns.tables import values_of

    row = {}
    for name, column in zip(table.column_names, table[:1].columns, strict=True):
        try:
            row[name] = values_of(name, column)[0]
        except RecordError:
            row[name] = column.combine_chunks().to_string(skip_new_lines=True)[1:-1]
    return row
