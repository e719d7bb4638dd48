"""Records as JSON text, for every sink that writes it."""

import codecs
import gc
import json
from typing import Any

from iceflow.io.plain_values import PLAIN_SCALARS, to_plain

_ESCAPE = "iceflow-json-escape"
_MAX_DEPTH = 1024  # records are no deeper, so whatever is contains itself
_PLAIN_TYPES = PLAIN_SCALARS | {tuple, list, dict}
_BETWEEN = "\x7f"  # rare in text, and one ASCII character that JSON does not escape, so it is quick to write and find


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
    """Whether the encoder can be given them as they are.

    It would take a named tuple or another subclass for its base, and let two keys become equal. For speed, this looks
    at a whole level of nesting at a time. An instance of a user's class refers at least to that class, so values that
    refer to nothing are those that the encoder either writes rightly or hands to `_convert`.
    """
    level = values
    for _ in range(_MAX_DEPTH):
        if not (contents := gc.get_referents(*level)):
            return True
        kinds = set(map(type, level))
        if not kinds <= _PLAIN_TYPES:
            return False
        # A dict lists its keys among its contents unless they are all strings.
        if dict in kinds and (len(kinds) > 1 or len(contents) != sum(map(len, level))):
            dicts = [value for value in level if type(value) is dict]
            if any(type(key) is not str for key in set().union(*dicts)):
                return False
        level = contents
    return False


def _convert(value: Any) -> Any:
    if (plain := to_plain(value)) is value:
        raise TypeError(f"JSON has no {type(value).__name__}")
    return plain


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_ESCAPE, _escape)
_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_convert)
