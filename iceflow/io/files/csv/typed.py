"""Reading a CSV file into columns of given types."""

from functools import cached_property
from typing import Any

import pyarrow as pa

from iceflow.io.files.csv.blocks import CleanBlock, CsvBlocks
from iceflow.io.files.csv.reading import CsvRecords
from iceflow.io.files.typed.conversion import Converter
from iceflow.io.files.typed.schema import ColumnTypes
from iceflow.io.notation import Notation
from iceflow.model.errors import InputError


class TypedCsv(CsvBlocks):
    """Gives the columns that `types` names. A row with a bad field is rejected, as a dict of its texts."""

    def __init__(self, rows: CsvRecords, types: ColumnTypes, notation: Notation | None) -> None:
        super().__init__(rows)
        self._types = types
        self._notation = notation

    def of_block(self, block: CleanBlock) -> pa.Table | None:
        types = {name: self._converter.fields[name].parsed_as for name in self._names}
        texts = dict.fromkeys(types, pa.string())
        for attempt in (types, texts) if types != texts else (types,):
            parsed = block.columns(attempt) if attempt else None
            if parsed is not None and (table := self._converter.of_parsed(parsed)) is not None:
                return table
        return None

    def of_rows(self, rows: list[dict[str, str]]) -> Any:
        if self.rows.layout is None:
            return []
        texts = {name: [row[name] for row in rows] for name in self._names}
        if not rows:
            return []
        faults: dict[int, str] = {}
        table = self._converter.of_texts(texts, faults, len(rows))
        for index, fault in sorted(faults.items()):
            self.reader.reject(self.rows.line_numbers[index], rows[index], fault)
        return table

    @cached_property
    def _converter(self) -> Converter:
        assert self.rows.layout is not None
        return Converter(self._types.schema, self._notation, self.rows.layout.delimiter)

    @cached_property
    def _names(self) -> list[str]:
        """The wanted columns that the file has. If it lacks one, the run fails, since every row would be rejected."""
        assert self.rows.layout is not None
        present = self.rows.layout.names or ()
        for name in self._types.schema.names:
            if name not in present and name not in self._types.optional:
                raise InputError(self._types.lacking(self.reader.name, name, present))
        return [name for name in self._types.schema.names if name in present]
