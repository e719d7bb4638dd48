"""Formatting records as JSON, for all sinks that write it."""

import codecs
import gc
import json
import math
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec

from iceflow.codec.plain_values import PLAIN_SCALARS, UNWRITABLE, to_plain

EXPONENT_UNDER, EXPONENT_FROM = 1e-4, 1e16  # Python writes a float of a size outside these with an exponent

_ESCAPE = "iceflow-json-escape"
_MAX_DEPTH = 1024  # no record is nested deeper, so a deeper value must contain itself
_PLAIN_DEPTH = 32  # far within the nesting that any record may have
_PLAIN_TYPES = PLAIN_SCALARS | {tuple, list, dict}
_BETWEEN = "\x7f"  # separates values; it is rare in text, and JSON does not escape it, so it is quick to write and find


class _Suitability(NamedTuple):
    is_plain: bool  # the values can go to an encoder without `to_plain`
    suits_msgspec: bool  # msgspec's encoder writes them just as Python's does


def to_json(value: Any) -> str:
    """Return the value as JSON, or raise one of `UNWRITABLE`. NaN and infinity are written as Python reads them."""
    return _encoder.encode(value if _survey([value]).is_plain else to_plain(value))


def to_json_lines(values: list[Any]) -> str:
    """Return a line of JSON for each value, exactly as `to_json` would write it.

    msgspec's encoder is several times as fast as Python's, and is used wherever the two agree. Otherwise Python's is
    called once, on a list with a separator between the values that then becomes the line end.
    """
    survey = _survey(values)
    if not survey.is_plain:
        survey = _survey(values := to_plain(values))
    if survey.suits_msgspec:
        with suppress(*UNWRITABLE):  # such as a lone surrogate
            return msgspec.json.Encoder().encode_lines(values).decode()
    return _python_json_lines(values)


def plain_json_lines(values: list[Any]) -> str | None:
    """Do as `to_json_lines` does if the values are plain data of no great depth. For any others, return None."""
    if type(values[0]) not in _PLAIN_TYPES:
        return None
    try:
        lines = msgspec.json.Encoder().encode_lines(values)  # first, since a survey must not meet a cycle
        survey = _survey(values, _PLAIN_DEPTH)
        return lines.decode() if survey.suits_msgspec else _python_json_lines(values) if survey.is_plain else None
    except Exception:  # msgspec reads the fields of users' classes, which may raise anything
        return None


def _python_json_lines(values: list[Any]) -> str:
    marked: list[Any] = [_BETWEEN] * (2 * len(values) - 1)
    marked[::2] = values
    text = _encoder.encode(marked)
    if text.count(_BETWEEN) != len(values) - 1:  # a value contains the separator
        return "\n".join(map(_encoder.encode, values)) + "\n"
    return text[1:-1].replace(f',"{_BETWEEN}",', "\n") + "\n"


def encode_json(text: str, encoding: str = "utf-8") -> bytes:
    """Encode JSON text, with JSON escapes for characters that the encoding lacks, such as lone surrogates."""
    return text.encode(encoding, _ESCAPE)


def _survey(values: list[Any], depth: int = _MAX_DEPTH) -> _Suitability:
    """Look at all that the values contain, a whole level of nesting at a time, by the garbage collector's references.

    An encoder would write a named tuple or another subclass as its base class, and would let two keys become equal.
    """
    level, floats_agree = values, True
    for _ in range(depth):
        kinds = set(map(type, level))
        if not kinds <= _PLAIN_TYPES:
            break
        if float in kinds and floats_agree:
            floats_agree = _need_no_exponent([abs(value) for value in level if type(value) is float and value])
        if kinds <= PLAIN_SCALARS:
            return _Suitability(is_plain=True, suits_msgspec=floats_agree)
        contents = gc.get_referents(*level)
        # The references of a dict include its keys, unless those are all strings.
        if dict in kinds and (len(kinds) > 1 or len(contents) != sum(map(len, level))):
            dicts = [value for value in level if type(value) is dict]
            if any(type(key) is not str for key in set().union(*dicts)):
                break
        level = contents
    return _Suitability(is_plain=False, suits_msgspec=False)


def _need_no_exponent(magnitudes: list[float]) -> bool:
    """Whether all are finite, and Python writes them without an exponent. msgspec spells the others differently."""
    return not magnitudes or (
        math.isfinite(sum(magnitudes)) and min(magnitudes) >= EXPONENT_UNDER and max(magnitudes) < EXPONENT_FROM
    )


def _convert(value: Any) -> Any:
    if (plain := to_plain(value)) is value:
        raise TypeError(f"JSON has no {type(value).__name__}")
    return plain


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_ESCAPE, _escape)
_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_convert)
