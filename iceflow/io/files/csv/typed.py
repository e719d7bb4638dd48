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
        types = {title: self._converter.fields[name].parsed_as for title, name in self._names.items()}
        texts = dict.fromkeys(types, pa.string())
        for attempt in (types, texts) if types != texts else (types,):
            if not attempt or (parsed := block.columns(attempt)) is None:
                continue
            if (table := self._converter.of_parsed(parsed.rename_columns(list(self._names.values())))) is not None:
                return table
        return None

    def of_rows(self, rows: list[dict[str, str]]) -> Any:
        if self.rows.layout is None:
            return []
        texts = {name: [row[title] for row in rows] for title, name in self._names.items()}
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
    def _names(self) -> dict[str, str]:
        """The wanted columns that the file has, by its own names for them, whose case may differ.

        If it lacks one, the run fails, since every row would be rejected.
        """
        assert self.rows.layout is not None
        present, wanted = self.rows.layout.names or (), self._types.schema.names
        names = {name: name for name in wanted if name in present}
        for name in wanted:
            if name in present:
                continue
            alike = [other for other in present if other.casefold() == name.casefold() and other not in names]
            if len(alike) == 1:
                names[alike[0]] = name
            elif alike or name not in self._types.optional:
                raise InputError(self._types.lacking(self.reader.name, name, present))
        return names
