"""Keys that stand for records of any type, so that equal records can be grouped."""

import operator
from dataclasses import fields, is_dataclass
from datetime import UTC, datetime
from typing import Any

from iceflow.model.keys import ALWAYS_KEYS, NUMPY_KEY_KINDS

_STANDS_FOR = b"\x00iceflow: stands for"


def as_key(record: Any) -> Any:
    """Equal records give equal keys, and the others do not. All NaNs count as one."""
    if type(record) in ALWAYS_KEYS:
        return record
    if type(record) is tuple:
        parts = tuple(map(as_key, record))
        return record if all(map(operator.is_, parts, record)) else parts
    if isinstance(record, dict | set | frozenset):
        items = record.items() if isinstance(record, dict) else record
        return (_STANDS_FOR, isinstance(record, dict), *sorted(map(as_key, items), key=_rank))
    if isinstance(record, list):
        return (_STANDS_FOR, "list", *map(as_key, record))
    if isinstance(record, datetime):
        return (_STANDS_FOR, "datetime", (record.astimezone(UTC) if record.tzinfo else record).isoformat())
    if is_dataclass(record):
        values = (getattr(record, field.name) for field in fields(record) if field.compare)
        return (_STANDS_FOR, "record", type(record).__qualname__, *map(as_key, values))
    if hasattr(record, "dtype") and (record.__hash__ is None or record.dtype.kind not in NUMPY_KEY_KINDS):
        return (_STANDS_FOR, "array", record.shape, record.dtype.str, record.tobytes())
    return (_STANDS_FOR, "nan") if record != record else record


def _rank(key: Any) -> tuple[int, Any]:
    """A total order on keys, in which equal ones are level."""
    if type(key) is tuple:
        return 4, [_rank(part) for part in key]
    return (0, 0) if key is None else (1 if isinstance(key, str) else 2 if isinstance(key, bytes) else 3, key)
