"""The connector for tables of delimited text, `Csv`, and its source."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal

from iceflow.io.files.arguments import checked_columns
from iceflow.io.files.csv.layout import CsvOptions
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.io.files.csv.sink import CsvSink
from iceflow.io.files.decoding.text import Charset, LineReader, RecordReader
from iceflow.io.files.lines import TextFile, checked_types
from iceflow.io.files.paths import PathArgument
from iceflow.io.files.reading.source import FileSource
from iceflow.io.files.writing.output_file import Existing
from iceflow.io.notation import Notation
from iceflow.model.errors import ConfigError
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.connectors import Sink, Source

if TYPE_CHECKING:
    import pyarrow as pa

    from iceflow.io.files.typed.schema import ColumnTypes


class Csv(TextFile):
    """Reads or writes CSV. `path` is a file, a glob, or `-` for standard input or output.

    As a source it gives dicts of `str`, or tuples if `header` is False and there are no `columns`. The `delimiter` and
    the number of title lines to `skip` are detected in each file, unless they are given. `fill` completes short rows.
    `repeated_header` says whether to skip or keep a row that equals the header, where the file does not make that
    clear.

    With `types`, which maps names to Python or Arrow types, it reads only those columns, and gives them as Arrow
    columns. `decimal` and `thousands` then say how numbers are written.

    As a sink it takes dicts, other records with named fields, tuples, lists and frames. The header is `columns`, or
    else the first record's names. Text that a spreadsheet would run as a formula gets a leading apostrophe, unless
    `formulas` is "keep".
    """

    def __init__(
        self,
        path: PathArgument,
        *,
        header: bool = True,
        columns: Sequence[str] | None = None,
        delimiter: str | None = None,
        quote: str | None = '"',
        skip: int | None = None,
        fill: str | None = None,
        repeated_header: Literal["skip", "keep"] | None = None,
        types: Mapping[str, Any] | None = None,
        decimal: Literal[".", ","] | None = None,
        thousands: str | None = None,
        follow: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        existing: Existing = None,
        formulas: Literal["escape", "keep"] = "escape",
    ) -> None:
        super().__init__(path, follow=follow, encoding=encoding, errors=errors, existing=existing)
        if not isinstance(header, bool):
            raise ConfigError(f"`header` is True or False, not {header!r}; names go in `columns`")
        names = checked_columns(columns)
        delimiter = "\t" if delimiter == "\\t" else delimiter  # a shell passes `\t` as two characters
        if quote is not None and not (_is_separator(quote) and quote.isascii()):
            raise ConfigError(f"`quote` is one ASCII character, or None if fields are never quoted, not {quote!r}")
        if delimiter is not None and (not _is_separator(delimiter) or delimiter == quote):
            raise ConfigError(f"`delimiter` is one character, such as ';' or '\\t', not {delimiter!r}")
        if skip is not None and (type(skip) is not int or skip < 0):
            raise ConfigError(f"`skip` is the number of lines above the table, not {skip!r}")
        if fill is not None and not isinstance(fill, str):
            raise ConfigError(f'`fill` is the text for fields that a row lacks, such as "", not {fill!r}')
        if repeated_header not in (None, "skip", "keep"):
            raise ConfigError(f'`repeated_header` is "skip" or "keep", not {repeated_header!r}')
        if formulas not in ("escape", "keep"):
            raise ConfigError(f'`formulas` is "escape" or "keep", not {formulas!r}')
        self._escapes = formulas == "escape"
        self._options = CsvOptions(header, names, delimiter, quote, skip, fill, repeated_header)
        self._types = checked_types(types)
        self._notation = None
        if decimal is not None or thousands is not None:
            if types is None:
                raise ConfigError("`decimal` and `thousands` are for reading numbers; name their columns in `types`")
            self._notation = Notation(decimal or ("," if thousands == "." else "."), thousands)
        if types is not None and not header and columns is None:
            raise ConfigError("`types` needs the names of the columns; with header=False, list them all in `columns`")

    def as_source(self) -> Source[Any]:
        self._require_readable()
        if self._types is not None:
            return TypedCsvSource(
                self.path, self.charset, self._options, self._types, self._notation, follow=self.follow
            )
        return CsvSource(self.path, self.charset, self._options, follow=self.follow)

    def as_sink(self) -> Sink[Any]:
        self._require_writable()
        reading = {"skip": self._options.skip, "repeated_header": self._options.repeated_header, "types": self._types}
        for option, value in reading.items():
            if value is not None:
                raise ConfigError(f"`{option}` is for reading; remove it from the sink that writes {self.path}")
        return CsvSink(self.path, self.charset, self._options, self.existing, escapes=self._escapes)


@stored_as("CsvSource")
class CsvSource(FileSource[Any]):
    """Gives each row as a record."""

    splits = True

    def __init__(self, path: str, charset: Charset, options: CsvOptions, *, follow: bool = False) -> None:
        super().__init__(path, charset, follow=follow)
        self.options = options

    def reading_options(self) -> Mapping[str, object]:
        return {**super().reading_options(), **self.options._asdict()}

    def records(self, reader: LineReader, format_state: Any) -> RecordReader[Any]:
        return CsvRecords(reader, self.options, format_state)


@stored_as("CsvSource")
class TypedCsvSource(CsvSource):
    """Gives the rows as Arrow columns."""

    gives_columns = True

    def __init__(
        self,
        path: str,
        charset: Charset,
        options: CsvOptions,
        types: "ColumnTypes",
        notation: Notation | None,
        *,
        follow: bool,
    ) -> None:
        super().__init__(path, charset, options, follow=follow)
        self._types = types
        self._notation = notation

    def arrow_schema(self) -> "pa.Schema":
        return self._types.schema

    def reading_options(self) -> Mapping[str, object]:
        marks = {"decimal": self._notation.decimal, "thousands": self._notation.thousands} if self._notation else {}
        return {**super().reading_options(), "types": self._types.as_text(), **marks}

    def records(self, reader: LineReader, format_state: Any) -> RecordReader[Any]:
        from iceflow.io.files.csv.typed import TypedCsv

        return TypedCsv(CsvRecords(reader, self.options, format_state), self._types, self._notation)


def _is_separator(value: Any) -> bool:
    return isinstance(value, str) and len(value) == 1 and value not in "\r\n"
