"""The forms of the standard library's types. A module is imported only when a value of its types arrives."""

import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Iterator, Mapping
from datetime import date, datetime, time, timedelta
from functools import cache
from itertools import chain
from types import SimpleNamespace
from typing import Any

from iceflow.codec.types import extensions as markers
from iceflow.codec.types.extensions import Reader, Writer, expect
from iceflow.model.errors import RecordError

MAX_FRACTION_BITS = 2**18
PATH_TYPES = ("PosixPath", "PurePosixPath", "PureWindowsPath")
IP_TYPES = tuple(f"IPv{version}{kind}" for version in (4, 6) for kind in ("Address", "Network", "Interface"))


def zone_name(zone: Any) -> str | None:
    """Return the IANA name of a `ZoneInfo`, and None for any other time zone."""
    zoneinfo = sys.modules.get("zoneinfo")
    return zone.key if zoneinfo and type(zone) is zoneinfo.ZoneInfo else None


def _write_clock(marker: Any) -> Writer:
    return lambda value: [marker, value.isoformat(), value.fold, zone_name(value.tzinfo)]


def _read_clock(kind: type[datetime] | type[time]) -> Reader:
    def read(items: list[Any]) -> Any:
        text, fold, zone = items
        value = kind.fromisoformat(text)
        if zone is not None:
            import zoneinfo

            try:
                return value.replace(tzinfo=zoneinfo.ZoneInfo(zone), fold=fold)
            except zoneinfo.ZoneInfoNotFoundError:
                pass  # this host lacks the zone; the offset in the text still gives the same instant
        return value.replace(fold=fold) if fold else value

    return read


def _read_date(items: list[Any]) -> date:
    (text,) = items
    return date.fromisoformat(text)


def _read_timedelta(items: list[Any]) -> timedelta:
    days, seconds, microseconds = items
    return timedelta(expect(int, days), expect(int, seconds), expect(int, microseconds))


def _read_decimal(items: list[Any]) -> Any:
    (text,) = items
    make, context = _decimal_type()
    return make(expect(str, text), context)


@cache
def _decimal_type() -> tuple[Any, Any]:
    import decimal

    # Under a user's own context, text that is no number might be read as NaN.
    return decimal.Decimal, decimal.Context(traps=[decimal.InvalidOperation])


def _write_fraction(value: Any) -> list[Any]:
    if _is_too_long(value.numerator, value.denominator):
        raise RecordError(f"a Fraction is over the limit of {MAX_FRACTION_BITS} bits; use its limit_denominator()")
    return [markers.FRACTION, int(value.numerator), int(value.denominator)]


def _read_fraction(items: list[Any]) -> Any:
    import fractions

    numerator, denominator = items
    if _is_too_long(expect(int, numerator), expect(int, denominator)):
        raise ValueError(f"a Fraction over the limit of {MAX_FRACTION_BITS} bits")
    return fractions.Fraction(numerator, denominator)


def _is_too_long(numerator: int, denominator: int) -> bool:
    return int(max(abs(numerator), abs(denominator))).bit_length() > MAX_FRACTION_BITS


def _read_complex(items: list[Any]) -> complex:
    real, imaginary = items
    return complex(expect(float, real), expect(float, imaginary))


def _read_uuid(items: list[Any]) -> Any:
    import uuid

    (data,) = items
    return uuid.UUID(bytes=expect(bytes, data))


def _write_as_text(marker: Any) -> Writer:
    return lambda value: [marker, type(value).__name__, str(value)]


def _read_from_text(module: str, names: tuple[str, ...]) -> Reader:
    def read(items: list[Any]) -> Any:
        name, text = items
        if expect(str, name) not in names:
            raise ValueError(f"not one of the types of {module}")
        return getattr(markers.library(module, module), name)(expect(str, text))

    return read


def _flattened(mapping: Mapping[Any, Any]) -> Iterator[Any]:
    return chain.from_iterable(mapping.items())


def _paired(items: list[Any]) -> Iterator[tuple[Any, Any]]:
    return zip(items[::2], items[1::2], strict=True)


def _write_default_dict(value: defaultdict[Any, Any]) -> list[Any]:
    from iceflow.codec.types.default_factories import write_factory

    return [markers.DEFAULT_DICT, write_factory(value.default_factory), *_flattened(value)]


def _read_default_dict(items: list[Any]) -> defaultdict[Any, Any]:
    from iceflow.codec.types.default_factories import read_factory

    return defaultdict(read_factory(items[0]), _paired(items[1:]))


def _read_namespace(items: list[Any]) -> SimpleNamespace:
    return SimpleNamespace(**dict(_paired(items)))


# By `markers.library_name`.
WRITERS: dict[str, Writer] = {
    "datetime.datetime": _write_clock(markers.DATETIME),
    "datetime.time": _write_clock(markers.TIME),
    "datetime.date": lambda value: [markers.DATE, value.isoformat()],
    "datetime.timedelta": lambda value: [markers.TIMEDELTA, value.days, value.seconds, value.microseconds],
    "decimal.Decimal": lambda value: [markers.DECIMAL, str(value)],
    "fractions.Fraction": _write_fraction,
    "builtins.complex": lambda value: [markers.COMPLEX, value.real, value.imag],
    "uuid.UUID": lambda value: [markers.UUID, value.bytes],
    **{f"pathlib.{name}": _write_as_text(markers.PATH) for name in PATH_TYPES},
    **{f"ipaddress.{name}": _write_as_text(markers.IP_ADDRESS) for name in IP_TYPES},
    "collections.Counter": lambda value: [markers.COUNTER, *_flattened(value)],
    "collections.OrderedDict": lambda value: [markers.ORDERED_DICT, *_flattened(value)],
    "collections.defaultdict": _write_default_dict,
    "collections.deque": lambda value: [markers.DEQUE, value.maxlen, *value],
    "types.SimpleNamespace": lambda value: [markers.NAMESPACE, *_flattened(vars(value))],
}

READERS: dict[int, Reader] = {
    markers.DATETIME.code: _read_clock(datetime),
    markers.TIME.code: _read_clock(time),
    markers.DATE.code: _read_date,
    markers.TIMEDELTA.code: _read_timedelta,
    markers.DECIMAL.code: _read_decimal,
    markers.FRACTION.code: _read_fraction,
    markers.COMPLEX.code: _read_complex,
    markers.UUID.code: _read_uuid,
    markers.PATH.code: _read_from_text("pathlib", PATH_TYPES),
    markers.IP_ADDRESS.code: _read_from_text("ipaddress", IP_TYPES),
    markers.COUNTER.code: lambda items: Counter(dict(_paired(items))),
    markers.ORDERED_DICT.code: lambda items: OrderedDict(_paired(items)),
    markers.DEFAULT_DICT.code: _read_default_dict,
    markers.DEQUE.code: lambda items: deque(items[1:], items[0]),
    markers.NAMESPACE.code: _read_namespace,
}
