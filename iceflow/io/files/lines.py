"""The connector for plain text, `Lines`, and the arguments that all file connectors share."""

from collections.abc import Sequence
from itertools import chain
from typing import TYPE_CHECKING, Any

from iceflow.codec.columns.extra import require_arrow
from iceflow.codec.plain_values import PLAIN_SCALARS, UNWRITABLE, is_shown_whole, to_plain
from iceflow.io.files.arguments import checked_existing, refuse_existing
from iceflow.io.files.decoding.text import Charset, LineReader
from iceflow.io.files.paths import PathArgument, path_text
from iceflow.io.files.reading.source import FileSource
from iceflow.io.files.writing.output_file import Existing
from iceflow.io.files.writing.sink import FileSink
from iceflow.io.json_text import to_json
from iceflow.model.errors import ConfigError
from iceflow.model.kinds import stored_as
from iceflow.runtime.actors.connectors import Source

if TYPE_CHECKING:
    from iceflow.io.files.typed.schema import ColumnTypes


def checked_types(types: Any) -> "ColumnTypes | None":
    """Validate the `types` argument of `Csv` or `Jsonl`."""
    if types is None:
        return None
    require_arrow("`types`")
    from iceflow.io.files.typed.schema import ColumnTypes

    return ColumnTypes.checked(types)


class TextFile:
    """Validates and holds the arguments that `Lines`, `Jsonl` and `Csv` share."""

    def __init__(
        self,
        path: PathArgument,
        *,
        follow: bool = False,
        encoding: str = "utf-8",
        errors: str = "strict",
        existing: Existing = None,
    ) -> None:
        if not isinstance(follow, bool):
            raise ConfigError(f"`follow` is True or False, not {follow!r}")
        self.existing = checked_existing(existing)
        self.path = path_text(path)
        self.follow = follow
        self.charset = Charset.checked(encoding, errors)

    def _require_readable(self) -> None:
        refuse_existing(self.existing, self.path)

    def _require_writable(self) -> None:
        if self.follow:
            raise ConfigError(f"`follow` is for reading; remove it from the sink that writes {self.path}")


class Lines(TextFile):
    """Reads or writes lines of text. `path` is a file, a glob, or `-` for standard input or output.

    As a source it gives each line without its line end. As a sink it writes a tuple or list as a tab-separated row, and
    any other record as one field.
    """

    def as_source(self) -> Source[str]:
        self._require_readable()
        return LinesSource(self.path, self.charset, follow=self.follow)

    def as_sink(self) -> FileSink[Any]:
        self._require_writable()
        return LinesSink(self.path, self.charset, self.existing)


@stored_as("LinesSource")
class LinesSource(FileSource[str]):
    """Gives each line as a record."""

    splits = True

    def parse(self, lines: list[str], numbers: Sequence[int], reader: LineReader) -> list[str]:
        return lines


@stored_as("LinesSink")
class LinesSink(FileSink[Any]):
    """Writes each record as a line."""

    def format(self, records: list[Any]) -> str:
        try:
            return "\n".join(records) + "\n"
        except TypeError:
            return _plain_table(records) or "".join(map(self._line, records))

    def encode_plain(self, records: list[Any]) -> bytes | None:
        text = _plain_table(records)
        return None if text is None else self.encode_text(text)

    def _line(self, record: Any) -> str:
        is_row = isinstance(record, tuple | list)
        try:
            fields = [_field(value) for value in (record if is_row else [record])]
        except UNWRITABLE as error:
            raise self.unwritable(record, error) from None
        for field in fields if is_row else ():
            if "\t" in field or "\n" in field or "\r" in field:
                what = "a tab" if "\t" in field else "a line break"
                raise self.unwritable(record, f"a field has {what}", "write it with Csv or Jsonl, which can hold that")
        return "\t".join(fields) + "\n"


def _plain_table(records: list[Any]) -> str | None:
    """Format a whole batch in a few calls, if it has only scalars or only rows of scalars of one width.

    Return None for any other batch, and if a field of a row contains a tab or a line break.
    """
    kinds = set(map(type, records))
    try:
        if kinds <= PLAIN_SCALARS:
            return "\n".join(records if kinds == {str} else map(str, records)) + "\n"
        if not kinds <= {tuple, list} or len(widths := set(map(len, records))) > 1:
            return None
        fields = tuple(chain.from_iterable(records))
        if not PLAIN_SCALARS.issuperset(map(type, fields)):
            return None
        text: str = ("\t".join(["%s"] * widths.pop()) + "\n") * len(records) % fields
    except ValueError:  # an integer with too many digits
        return None
    separators = text.count("\t") + text.count("\n")
    return text if separators == len(fields) and "\r" not in text else None


def _field(value: Any) -> str:
    """Return `str(value)` if that shows the whole value. Otherwise format the value's plain form, as JSON if nested."""
    if type(value) in PLAIN_SCALARS or is_shown_whole(value):
        return str(value)
    plain = to_plain(value)
    return to_json(plain) if isinstance(plain, list | dict) else str(plain)
