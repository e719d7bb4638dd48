"""The run's option `failover`, and how it is passed on to a daemon together with `replicas`."""

import math

from iceflow.model.errors import ConfigError
from iceflow.model.limits import MIN_FAILOVER_SECONDS
from iceflow.model.options import seconds_in

_OFF = "off"


def parse_failover(value: object) -> float:
    """Return for how many seconds a node may be silent before backups take over. For "off", that is infinity."""
    seconds = math.inf if value in (_OFF, math.inf) else seconds_in(value)
    if seconds is None or seconds < MIN_FAILOVER_SECONDS:
        raise ConfigError(
            f"`failover` must be a time of at least {MIN_FAILOVER_SECONDS} seconds, such as 5 or '500ms', or else "
            f"{_OFF!r}, not {value!r}"
        )
    return seconds


def backup_flags(replicas: int | None, failover_seconds: float | None) -> list[str]:
    """Return the arguments that give `iceflow-node` these values. None leaves the daemon's default."""
    flags = [] if replicas is None else [f"--replicas={replicas}"]
    if failover_seconds is not None:
        text = _OFF if failover_seconds == math.inf else f"{failover_seconds:f}".rstrip("0").rstrip(".")
        flags.append(f"--failover={text}")
    return flags
