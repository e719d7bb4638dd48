"""The options that every step and actor takes, and the functions that check and parse them."""

import math
import re
from collections.abc import Mapping, Sequence
from datetime import timedelta
from typing import Literal, TypeAlias, TypedDict, get_args

import msgspec

from iceflow.model.errors import ConfigError, GraphError, nearest
from iceflow.model.limits import MAX_INSTANCES, MAX_REPLICAS

MAX_NAME_BYTES = 100
RESERVED_NAMES = ("node", "sync", "conf", "KEY")

OnError: TypeAlias = Literal["fail", "skip", "divert"]

_ON_ERROR = (None, *get_args(OnError))
_SECONDS = {"s": 1, "min": 60, "h": 3600, "d": 86400}
_LABEL = re.compile(r"[A-Za-z0-9][A-Za-z0-9_.-]{0,62}")
_BYTES = {"B": 1, "kB": 10**3, "MB": 10**6, "GB": 10**9, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30}


class StepOptions(TypedDict, total=False):
    """The keyword options of a step, as the user gave them. None means the default."""

    name: str | None
    instances: int | Mapping[str, int] | None
    retain: bool | float | str | None
    buffer_bytes: int | str | None
    buffer_seconds: float | str | None
    prefetch: bool | None
    on_error: OnError | None
    public: bool | None
    index: bool | None
    max_age: float | str | timedelta | None
    requires: Sequence[str] | None
    replicas: int | None


class CallOptions(StepOptions, total=False):
    """The keyword options of `map`, `flat_map` and `filter`."""

    concurrency: int
    timeout: float | timedelta | None
    retries: int


class Retain(msgspec.Struct, frozen=True):
    """How much output can still be fetched after every consumer has acknowledged it. Both limits apply."""

    seconds: float = math.inf
    size_bytes: float = math.inf


def check_options(step: str, options: Mapping[str, object]) -> None:
    if not options:
        return
    for key in options:
        if key not in StepOptions.__annotations__:
            raise GraphError(f"{step!r} has no option {key!r}; {nearest(key, StepOptions.__annotations__)}", step)
    for switch in ("prefetch", "public", "index"):
        if options.get(switch) is not None and not isinstance(options[switch], bool):
            raise GraphError(f"`{switch}` of {step!r} must be true or false, not {options[switch]!r}", step)
    if options.get("on_error") not in _ON_ERROR:
        raise GraphError(f'`on_error` of {step!r} is "fail", "skip" or "divert", not {options["on_error"]!r}', step)


def check_actor_name(name: object) -> str:
    if not isinstance(name, str) or not name.isprintable() or not 0 < len(name.encode()) <= MAX_NAME_BYTES:
        raise GraphError(f"an actor's name is printable text of 1 to {MAX_NAME_BYTES} bytes, not {name!r}", str(name))
    if name in RESERVED_NAMES:
        raise GraphError(f"{name!r} is part of IceFlow's own namespace; give the actor another name", name)
    return name


def parse_instances(step: str, value: object) -> tuple[int, int]:
    """Return the least and the greatest number of instances."""
    least = most = value
    if isinstance(value, Mapping) and value and set(value) <= {"min", "max"}:
        least = value.get("min", 1)
        most = value.get("max", MAX_INSTANCES)
    if type(least) is not int or type(most) is not int or not 1 <= least <= most <= MAX_INSTANCES:
        raise GraphError(
            f"`instances` of {step!r} must be a number from 1 to {MAX_INSTANCES}, or a `min` and a `max` in that "
            f"range and order, not {value!r}",
            step,
        )
    return least, most


def least_instances(kind: str, options: StepOptions) -> StepOptions:
    """Return the options with a range of instances replaced by its minimum, for a step that cannot be rescaled."""
    if (given := options.get("instances")) is None:
        return options
    return {**options, "instances": parse_instances(options.get("name") or kind, given)[0]}


def holder_options(kind: str, options: StepOptions) -> StepOptions:
    """Return the options of a further actor of the step with `options`, which holds a part of that step's state."""
    return {"replicas": parse_replicas(options.get("name") or kind, options.get("replicas"))}


def helper_options(kind: str, options: StepOptions) -> StepOptions:
    """Return the options of such an actor if it also runs the step's function."""
    return holder_options(kind, options) | {"requires": options.get("requires")}


def parse_retain(step: str, value: object) -> Retain | None:
    if value is None or value is False:
        return None
    if value is True:
        return Retain()
    if (seconds := _amount(value, _SECONDS)) is not None:
        return Retain(seconds=seconds) if seconds else None
    if (size := _amount(value, _BYTES)) is not None:
        return Retain(size_bytes=size)
    raise GraphError(
        f"`retain` of {step!r} must be true, a time (60 or '60s', '5min', '2h', '1d') or a size ('500MB'), "
        f"not {value!r}",
        step,
    )


def parse_buffer_bytes(step: str, value: object, option: str = "buffer_bytes") -> int | None:
    if value is None:
        return None
    size = _amount(value, _BYTES)
    if size is None or size < 1:
        raise GraphError(f"`{option}` of {step!r} must be a size such as 65536 or '4MB', not {value!r}", step)
    return int(size)


def parse_buffer_seconds(step: str, value: object) -> float | None:
    if value is None:
        return None
    seconds = math.inf if value == math.inf else seconds_in(value)
    if not seconds:
        raise GraphError(f"`buffer_seconds` of {step!r} must be a time such as 0.5 or '200ms', not {value!r}", step)
    return seconds


def parse_max_age(step: str, value: object) -> float | None:
    if value is None:
        return None
    if not (seconds := seconds_in(value)):
        raise GraphError(f"`max_age` of {step!r} must be a time such as 0.5 or '500ms', not {value!r}", step)
    return seconds


def parse_requires(step: str, value: object) -> tuple[str, ...]:
    """Return the labels in order, each of them once."""
    if value is None:
        return ()
    if not isinstance(value, list | tuple | set | frozenset):
        raise GraphError(f"`requires` of {step!r} must be a list of labels, such as ['gpu'], not {value!r}", step)
    try:
        return tuple(sorted({check_label(label) for label in value}))
    except GraphError as error:
        raise GraphError(f"`requires` of {step!r}: {error}", step) from None


def parse_replicas(step: str, value: object) -> int | None:
    try:
        return None if value is None else check_replicas(value, f"`replicas` of {step!r}")
    except ConfigError as error:
        raise GraphError(str(error), step) from None


def check_replicas(value: object, what: str = "`replicas`") -> int:
    if type(value) is not int or not 1 <= value <= MAX_REPLICAS:
        raise ConfigError(
            f"{what} must be a whole number from 1 to {MAX_REPLICAS}, which counts all copies of the state, "
            f"not {value!r}"
        )
    return value


def check_label(label: object) -> str:
    if not isinstance(label, str) or not _LABEL.fullmatch(label):
        raise GraphError(f"a label has up to 63 letters, digits, '-', '_' and '.', such as 'gpu', not {label!r}")
    return label


def seconds_in(value: object) -> float | None:
    """Return a length of time that is given in seconds, as a `timedelta` or as text such as "500ms", or else None."""
    return _amount(value.total_seconds() if isinstance(value, timedelta) else value, {"ms": 0.001, **_SECONDS})


def size_in(value: object) -> float | None:
    """Return a number of bytes that is given as such or as text such as "4MB", or else None."""
    return _amount(value, _BYTES)


def _amount(value: object, units: Mapping[str, float]) -> float | None:
    """Return a finite, non-negative number, or text such as "4MB" in the base unit. Return None for anything else."""
    if isinstance(value, int | float) and not isinstance(value, bool):
        return value if 0 <= value < math.inf else None
    match = re.fullmatch(r"(\d+(?:\.\d+)?) ?([A-Za-z]*)", value) if isinstance(value, str) else None
    if match is None or (match[2] and match[2] not in units):
        return None
    return float(match[1]) * units.get(match[2], 1)  # text without a unit means what the number does
