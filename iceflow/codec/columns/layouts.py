"""Arrow has several layouts for the same values. This keeps tables in those from which rows can be picked and joined.

Views and runs become plain columns. Dictionaries stay, since they are the categoricals and enums of data frames.
"""

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from iceflow.codec.columns.arrays import contiguous

_SHORT_DICTIONARY = 256  # one of up to this many values is always sent whole, and so keeps its unused categories
_PLAIN_TYPES = {pa.string_view(): pa.large_string(), pa.binary_view(): pa.large_binary()}
_LIST_VIEWS = (pa.ListViewType, pa.LargeListViewType)
_NEVER_SENT = (pa.RunEndEncodedType, pa.DenseUnionType, *_LIST_VIEWS)  # a few bytes may stand for any number of values


def types_in(kind: pa.DataType) -> Iterator[pa.DataType]:
    """Yield a type and those of its parts, at any depth."""
    yield kind
    if isinstance(kind, pa.BaseExtensionType):
        yield from types_in(kind.storage_type)
    elif isinstance(kind, pa.DictionaryType):
        yield from types_in(kind.value_type)
    else:
        for n in range(kind.num_fields):
            yield from types_in(kind.field(n).type)


def changed_type(kind: pa.DataType, change: Callable[[pa.DataType], pa.DataType]) -> pa.DataType:
    """Apply `change` to a type and its parts, from the inside out. An extension type that changes loses its name."""

    def changed(field: pa.Field) -> pa.Field:
        return field.with_type(changed_type(field.type, change))

    if isinstance(kind, pa.BaseExtensionType):
        storage = changed_type(kind.storage_type, change)
        return kind if storage == kind.storage_type else storage
    if isinstance(kind, pa.DictionaryType):
        kind = pa.dictionary(kind.index_type, changed_type(kind.value_type, change), kind.ordered)
    elif isinstance(kind, pa.StructType):
        kind = pa.struct(map(changed, kind))
    elif isinstance(kind, pa.MapType):
        kind = pa.map_(changed(kind.key_field), changed(kind.item_field), kind.keys_sorted)
    elif isinstance(kind, pa.FixedSizeListType):
        kind = pa.list_(changed(kind.value_field), kind.list_size)
    elif isinstance(kind, pa.ListType | pa.LargeListType):
        kind = (pa.list_ if isinstance(kind, pa.ListType) else pa.large_list)(changed(kind.value_field))
    return change(kind)


def is_usable(schema: pa.Schema) -> bool:
    return all(map(is_usable_type, schema.types))


def is_usable_type(kind: pa.DataType) -> bool:
    return not any(isinstance(part, _NEVER_SENT) or _plain_type(part) is not part for part in types_in(kind))


def usable_array(array: pa.Array) -> pa.Array:
    """Return the same values without views and runs, as far as Arrow can convert them."""
    import pyarrow.compute as pc

    if isinstance(array.type, pa.RunEndEncodedType):
        return usable_array(pc.run_end_decode(array))
    if isinstance(array.type, _LIST_VIEWS):  # Arrow's own cast takes them for lists whose items are in order
        ends = pc.cumulative_sum(array.value_lengths().fill_null(0).cast(pa.int64()))
        offsets = pa.concat_arrays([pa.array([0]), ends])
        return pa.LargeListArray.from_arrays(offsets, usable_array(array.flatten()), mask=array.is_null())
    if isinstance(array.type, pa.DictionaryType):
        values = usable_array(array.dictionary)
        if pa.types.is_nested(values.type):
            return values.take(array.indices)
        return pa.DictionaryArray.from_arrays(array.indices, values, ordered=array.type.ordered)
    return array.cast(changed_type(array.type, _plain_type))


def _plain_type(kind: pa.DataType) -> pa.DataType:
    if isinstance(kind, pa.DictionaryType) and any(map(pa.types.is_nested, types_in(kind.value_type))):
        return kind.value_type
    return next((plain for view, plain in _PLAIN_TYPES.items() if kind.id == view.id), kind)


def have_same_dictionaries(one: pa.Table, other: pa.Table) -> bool:
    """Whether two tables of one schema are known to have equal dictionaries. Nested ones are not compared."""
    firsts = ([*one.column(n).chunks[:1], *other.column(n).chunks[:1]] for n in _columns_with_dictionaries(one))
    return all(map(_share_a_dictionary, firsts))


def with_one_dictionary_each(table: pa.Table) -> pa.Table:
    """Give all chunks of a column the same dictionary.

    The indices get 32 bits if their own type is too small. Ordered dictionaries that differ have no order together.
    """
    for n in _columns_with_dictionaries(table):
        if (column := table.column(n)).num_chunks > 1:
            if pa.types.is_dictionary(kind := column.type) and not _share_a_dictionary(column.chunks):
                column = column.cast(pa.dictionary(kind.index_type, kind.value_type))
            try:
                whole = contiguous(column)
            except pa.ArrowInvalid:
                whole = contiguous(_with_wide_indices(column))
            table = table.set_column(n, table.field(n).with_type(whole.type), whole)
    return table


def _share_a_dictionary(chunks: list[pa.Array]) -> bool:
    return all(isinstance(c, pa.DictionaryArray) and c.dictionary.equals(chunks[0].dictionary) for c in chunks)


def _with_wide_indices(column: Any) -> Any:
    """Arrow cannot join dictionaries that have a null among their values either, so those are made anew."""
    if isinstance(column.type, pa.DictionaryType) and any(chunk.dictionary.null_count for chunk in column.chunks):
        return column.cast(column.type.value_type).dictionary_encode()

    def widened(kind: pa.DataType) -> pa.DataType:
        return pa.dictionary(pa.int32(), kind.value_type, kind.ordered) if pa.types.is_dictionary(kind) else kind

    return column.cast(changed_type(column.type, widened))


def with_short_dictionaries(table: pa.Table) -> pa.Table:
    """Drop the unused values of long dictionaries. An ordered one stays whole, since its order is its meaning."""
    for n in _columns_with_dictionaries(table):
        chunks = [_shortened(chunk) for chunk in table.column(n).chunks]
        table = table.set_column(n, table.field(n), pa.chunked_array(chunks, table.field(n).type))
    return table


def _shortened(array: pa.Array) -> pa.Array:
    import pyarrow.compute as pc

    kind = array.type
    if not any(map(pa.types.is_dictionary, types_in(kind))):
        return array
    if pa.types.is_struct(kind):
        parts = [_shortened(array.field(n)) for n in range(kind.num_fields)]
        return pa.StructArray.from_arrays(parts, fields=list(kind), mask=array.is_null())
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        own = pa.concat_arrays([array])  # a slice has the items of all lists, and this copy only its own
        return type(own).from_arrays(own.offsets, _shortened(own.values), kind, mask=own.is_null())
    if not pa.types.is_dictionary(kind) or kind.ordered or len(array.dictionary) <= max(len(array), _SHORT_DICTIONARY):
        return array
    used = array.indices.unique().drop_null().sort()
    indices = pc.index_in(array.indices, value_set=used).cast(kind.index_type)
    return pa.DictionaryArray.from_arrays(indices, array.dictionary.take(used))


def _columns_with_dictionaries(table: pa.Table) -> list[int]:
    return [n for n, kind in enumerate(table.schema.types) if any(map(pa.types.is_dictionary, types_in(kind)))]
