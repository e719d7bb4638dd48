"""Making a table of the fields of a batch, whether Arrow's parser has split them or ours."""

import reprlib
from collections.abc import Mapping, Sequence
from contextlib import suppress

import numpy as np
import pyarrow as pa

from iceflow.codec.columns.arrays import Column, from_numpy
from iceflow.io.files.typed.fields import BadField, Field, field_class
from iceflow.io.notation import Notation


class Converter:
    """Gives the columns of `schema` their types. A column that is left out of an argument is filled with None."""

    def __init__(self, schema: pa.Schema, notation: Notation | None = None, delimiter: str = "") -> None:
        self.schema = schema
        self.fields: dict[str, Field] = {}
        for column in schema:
            field = field_class(column.type)
            assert field is not None
            self.fields[column.name] = field(column.type, notation, delimiter)

    def of_parsed(self, parsed: pa.Table) -> pa.Table | None:
        """Convert what Arrow has parsed. Return None if some field is bad or unusual, so that `of_texts` is needed."""
        columns = {}
        for name, column in zip(parsed.column_names, parsed.columns, strict=True):
            if (converted := self.fields[name].column(column)) is None:
                return None
            columns[name] = converted
        return self._table(columns, len(parsed))

    def of_texts(self, texts: Mapping[str, Sequence[str | None]], faults: dict[int, str], count: int) -> pa.Table:
        """Convert `count` rows. Add the bad ones to `faults`, by index, and leave out all that are there."""
        table = self._table({name: self._column(name, column, faults) for name, column in texts.items()}, count)
        if not faults:
            return table
        is_good = np.ones(count, bool)
        is_good[list(faults)] = False
        return table.filter(from_numpy(is_good))

    def _column(self, name: str, texts: Sequence[str | None], faults: dict[int, str]) -> Column:
        field = self.fields[name]
        with suppress(UnicodeEncodeError):
            if (column := field.column(text_array(texts))) is not None:
                return column
        values = []
        for index, text in enumerate(texts):
            try:
                values.append(None if text is None else field.value(text))
            except BadField as error:
                values.append(None)
                faults.setdefault(index, field_fault(name, reprlib.repr(text), str(error)))
        return pa.array(values, field.type)

    def _table(self, columns: Mapping[str, Column], count: int) -> pa.Table:
        arrays = [columns[c.name] if c.name in columns else pa.nulls(count, c.type) for c in self.schema]
        return pa.Table.from_arrays(arrays, schema=self.schema)


def field_fault(name: str, shown: str, fault: str) -> str:
    return f"the column {name!r} has {shown}, {fault}"


def text_array(texts: Sequence[str | None]) -> pa.Array:
    """Return what `pyarrow.array` would, without its import of pandas."""
    encoded = [text.encode() if text else b"" for text in texts]
    offsets = np.zeros(len(texts) + 1, np.int32)
    np.cumsum(np.fromiter(map(len, encoded), np.int32, len(texts)), out=offsets[1:])
    valid = from_numpy(np.array([text is not None for text in texts])).buffers()[1] if None in texts else None
    buffers = [valid, pa.py_buffer(offsets), pa.py_buffer(b"".join(encoded))]
    return pa.Array.from_buffers(pa.string(), len(texts), buffers)
