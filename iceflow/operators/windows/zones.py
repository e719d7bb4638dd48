"""Where windows begin and end on the wall clock of a time zone. All times and lengths are microseconds.

A *reading* is what the zone's clocks show, counted as if it were UTC. The zone's *lead* is the reading less the time.
"""

from bisect import bisect_left
from datetime import UTC, datetime, timedelta, tzinfo
from functools import lru_cache
from typing import Any

from iceflow.model.errors import GraphError
from iceflow.model.times import SECOND

_DAY = 86_400 * SECOND
_ORIGIN, _TICK = datetime(1970, 1, 1, tzinfo=UTC), timedelta(microseconds=1)
_EARLIEST, _LATEST = ((datetime(year, 1, 1, tzinfo=UTC) - _ORIGIN) // _TICK for year in (2, 9999))
_CACHED = 8192  # days, and readings


class WallClockGrid:
    """Cuts time wherever the clocks show `offset` plus a multiple of `size`.

    A reading that the clocks skip cuts at the moment of the jump. One that they show twice cuts twice only if a whole
    window fits into the repeated stretch, so that hours stay hours, and each date has one day.
    """

    def __init__(self, size: int, offset: int, zone: tzinfo) -> None:
        self._size, self._offset, self._zone = size, offset, zone
        self.lengths = (size, offset)
        self._leads_near = lru_cache(_CACHED)(self._find_leads_near)
        self._cuts_at = lru_cache(_CACHED)(self._find_cuts_at)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self._size, self._offset, self._zone)

    def window_of(self, time: int) -> tuple[int, int]:
        """Return the last cut at or before `time`, and the first one after it."""
        size, offset, leads = self._size, self._offset, self._leads_near(time // _DAY)
        if len(leads) == 1 and size <= _DAY:
            start = time - (time + leads[0] - offset) % size
            return start, start + size
        readings = [time + lead - (time + lead - offset) % size for lead in leads]
        cuts = [cut for reading in readings for n in (-1, 0, 1, 2) for cut in self._cuts_at(reading + n * size)]
        return max(cut for cut in cuts if cut <= time), min(cut for cut in cuts if cut > time)

    def _lead_at(self, time: int) -> int:
        moment = _ORIGIN + min(max(time, _EARLIEST), _LATEST) * _TICK
        return (moment.astimezone(self._zone).utcoffset() or timedelta()) // _TICK

    def _find_leads_near(self, day: int) -> tuple[int, ...]:
        """Return the different leads from two days before this day until two days after it."""
        return tuple(dict.fromkeys(self._lead_at((day + n) * _DAY) for n in range(-2, 4)))

    def _find_cuts_at(self, reading: int) -> list[int]:
        leads = self._leads_near(reading // _DAY)
        times = sorted(reading - lead for lead in leads if self._lead_at(reading - lead) == lead)
        if times:
            return times if times[-1] - times[0] >= self._size else times[:1]
        around = range(reading - max(leads), reading - min(leads) + 1)
        return [around.start + bisect_left(around, reading, key=lambda time: time + self._lead_at(time))]


def time_zone(tz: str | tzinfo) -> tzinfo:
    """Return the zone that a user has given as `tz`, or raise `GraphError`."""
    if isinstance(tz, tzinfo):
        return tz
    if not isinstance(tz, str):
        raise GraphError(f'`tz` is the name of a time zone, such as "Europe/Berlin", or a tzinfo, not {tz!r}')
    from zoneinfo import ZoneInfo

    try:
        return ZoneInfo(tz)
    except (KeyError, ValueError, OSError):
        raise GraphError(
            f'this system knows no time zone {tz!r}; give a name such as "Europe/Berlin", and if that fails too, '
            f"install the zones with `pip install tzdata`"
        ) from None


def zone_name(zone: tzinfo) -> str:
    """Return a text for the zone that is the same in every process and on every host."""
    if isinstance(name := getattr(zone, "key", None) or getattr(zone, "zone", None), str):  # zoneinfo's, or pytz's
        return name
    # The `repr` of another class may hold an address or a path, so it is known by its leads in winter and in summer.
    moments = (datetime(2020, month, 1, tzinfo=UTC).astimezone(zone) for month in (1, 7))
    return "/".join(dict.fromkeys(f"UTC{moment:%z}" for moment in moments))
