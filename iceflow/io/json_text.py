"""Records as JSON text, for every sink that writes it."""

import codecs
import json
from itertools import chain
from typing import Any

from iceflow.io.plain_values import PLAIN_SCALARS, to_plain

_ESCAPE = "iceflow-json-escape"
_MAX_DEPTH = 1024  # records are no deeper, so whatever is contains itself
_CONTAINERS = {tuple, list, dict}


def to_json(value: Any) -> str:
    """Raises one of `UNWRITABLE` for what JSON cannot hold. NaN and infinity are written as Python reads them."""
    return _encoder.encode(value if _is_plain(value) else to_plain(value))


def encode_json(text: str, encoding: str = "utf-8") -> bytes:
    """JSON text as bytes, with escapes for what the encoding lacks, such as lone surrogates."""
    return text.encode(encoding, _ESCAPE)


def _is_plain(value: Any) -> bool:
    """Whether the encoder can be given it as it is. It looks at a whole level of nesting at a time, for speed."""
    level = [value]
    for _ in range(_MAX_DEPTH):
        kinds = set(map(type, level)) - PLAIN_SCALARS
        if not kinds or not kinds <= _CONTAINERS:
            return not kinds
        dicts = [item for item in level if type(item) is dict] if dict in kinds else []
        if any(type(key) is not str for key in set().union(*dicts)):
            return False
        rows = [item for item in level if type(item) in (tuple, list)] if kinds != {dict} else []
        level = [*chain.from_iterable(rows), *chain.from_iterable(map(dict.values, dicts))]
    return False


def _refuse(value: Any) -> Any:
    raise TypeError(f"JSON has no {type(value).__name__}")


def _escape(error: UnicodeError) -> tuple[str, int]:
    assert isinstance(error, UnicodeEncodeError)
    return json.dumps(error.object[error.start : error.end])[1:-1], error.end


codecs.register_error(_ESCAPE, _escape)
_encoder = json.JSONEncoder(ensure_ascii=False, check_circular=False, separators=(",", ":"), default=_refuse)
