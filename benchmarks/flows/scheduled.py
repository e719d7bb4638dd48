"""An endless flow, `read` -> `work` -> `write`, whose output tells how long each record took.

`work` counts each key's records. An output line has a record's number, that count, when it was due, and when it came.
"""

import math
import os
import time
from pathlib import Path
from typing import Any

import iceflow as ice

Event = tuple[int, float, bytes]  # its number, when it was due (0 for the records that fill the state), and a payload

_FILLING_RECORDS = 20_000
_BATCH_RECORDS = 50


class Scheduled(ice.io.Source[tuple[str, Event]]):
    """Gives `filled` records at once, and then follows `schedule`: phases such as "200x10,800x30", of rate x seconds.

    A record is due by the schedule however late it is read. At a rate of inf it is due when it is read.
    """

    endless = True
    poll_seconds = 0.005

    def __init__(self, schedule: str, keys: int, filled: int, record_bytes: int) -> None:
        self.phases = [tuple(map(float, phase.split("x"))) for phase in schedule.split(",")]
        self.keys, self.filled, self.load = keys, filled, bytes(record_bytes)

    def open(self, context: ice.Context, position: Any) -> None:
        self.sent = position or 0
        self.filled = max(self.filled, self.sent)  # a resumed run begins the schedule again
        self.started = time.time()

    def position(self) -> int:
        return self.sent

    def read(self) -> list[tuple[str, Event]]:
        now, first = time.time(), self.sent
        if first < self.filled:
            self.started, times = now, [0.0] * min(self.filled - first, _FILLING_RECORDS)
        else:
            times = [due for n in range(_BATCH_RECORDS) if (due := self._due(first - self.filled + n, now)) <= now]
        self.sent += len(times)
        return [(f"key-{n % self.keys}", (n, due, self.load)) for n, due in enumerate(times, first)]

    def _due(self, number: float, now: float) -> float:
        start = self.started
        for rate, seconds in self.phases:
            if number < rate * seconds:
                return now if rate == math.inf else start + number / rate
            start, number = start + seconds, number - (rate and rate * seconds)
        return math.inf


class Stamped(ice.io.Sink[tuple[str, tuple[int, int, float]]]):
    splits = False

    def __init__(self, path: Path) -> None:
        self.path = path

    def open(self, context: ice.Context, position: Any) -> None:
        self.file = self.path.open("w")

    def write(self, records: list[tuple[str, tuple[int, int, float]]], tag: ice.Tag) -> None:
        now = time.time()
        self.file.writelines(f"{number} {count} {due} {now}\n" for _, (number, count, due) in records)

    def flush(self) -> None:
        self.file.flush()

    def close(self) -> None:
        self.file.close()


def build(
    output: Path,
    schedule: str,
    keys: int,
    filled: int = 0,
    wait: float = 0.0,
    most: int = 1,
    buffer_seconds: float = 1.0,
    record_bytes: int = 0,
    epoch: float = 1.0,
    filtered: bool = False,
    state_bytes: int = 0,
) -> ice.Flow:
    def work(count: int, event: Event) -> tuple[int, list[tuple[int, int, float]]]:
        if wait:
            time.sleep(wait)
        return count + 1, [(event[0], count + 1, event[1])] if event[1] else []

    def work_with_load(state: tuple[int, bytes], event: Event) -> tuple[tuple[int, bytes], Any]:
        """Keep random bytes beside the count, since counts alone compress to almost nothing."""
        count, results = work(state[0], event)
        return (count, os.urandom(state_bytes)), results

    flow = ice.Flow("scheduled")
    events = flow.source(Scheduled(schedule, keys, filled, record_bytes), epoch, name="read")
    if filtered:  # it passes all, and only changes the graph
        events = events.filter(bool, name="filter")
    instances = {"min": 1, "max": most}
    step: tuple[Any, Any] = (work_with_load, (0, b"")) if state_bytes else (work, 0)
    counted = events.stateful(*step, name="work", instances=instances, buffer_seconds=buffer_seconds)
    counted.sink(Stamped(output), name="write")
    return flow
