"""Records as JSON text, for every sink that writes it."""

import codecs
import json
import operator
from functools import reduce
from itertools import chain
from typing import Any

from iceflow.io.plain_values import PLAIN_SCALARS, to_plain

_ESCAPE = "iceflow-json-escape"
_MAX_DEPTH = 1024  # records are no deeper, so whatever is contains itself
_BETWEEN = "iceflow: next record"


def to_json(value: Any) -> str:
    """Raises one of `UNWRITABLE` for what JSON cannot hold. NaN and infinity are written as Python reads them."""
    return _encoder.encode(value if _are_plain([value]) else to_plain(value))


def to_json_lines(values: list[Any]) -> str:
    """One call of the encoder for all, with a marker between them that then becomes the line end."""
    plain = values if _are_plain(values) else to_plain(values)
    marked: list[Any] = [_BETWEEN] * (2 * len(plain) - 1)
    marked[::2] = plain
    text = _encoder.encode(marked)
    if text.count(_BETWEEN) != len(plain) - 1:  # a value has the marker's text
        return "\n".join(map(_encoder.encode, plain)) + "\n"
    return text[1:-1].replace(f',"{_BETWEEN}",', "\n") + "\n"


def encode_json(text: str, encoding: str = "utf-8") -> bytes:
    """JSON text as bytes, with escapes for what the encoding lacks, such as lone surrogates."""
    return text.encode(encoding, _ESCAPE)


def _are_plain(values: list[Any]) -> bool:
    """Whether the encoder can be given them as they are. It looks at a whole level of nesting at a time, for speed."""
    level = values
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, level))
        if kinds <= PLAIN_SCALARS:
            return True
        if not kinds <= PLAIN_SCALARS | {tuple, list, dict}:
            return False
        dicts, rows = _those_of(level, kinds, {dict}), _those_of(level, kinds, {tuple, list})
        if any(type(key) is not str for key in set().union(*dicts)):
            return False
        level = reduce(operator.iadd, chain(rows, map(dict.values, dicts)), [])
    return False


def _those_of(values: list[Any], kinds: set[type], wanted: set[type]) -> list[Any]:
    if kinds.isdisjoint(wanted):
        return []
    return values if kinds <= wanted else [value for value in values if type(value) in wanted]


def _refuse(value: Any) -> Any:
    raise TypeError(f"JSON has no {type(value).__name__}")


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_ESCAPE, _escape)
_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_refuse)
