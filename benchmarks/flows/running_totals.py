"""An endless flow with keyed state: it fills `keys` keys at once, and then updates `rate` of them a second."""

import time
from typing import Any

import iceflow as ice

Update = tuple[str, float]  # a key, and when the update was made; 0 while filling


class Updates(ice.io.Source[Update]):
    endless = True
    poll_seconds = 0.005

    def __init__(self, keys: int, rate: int) -> None:
        self.keys, self.rate = keys, rate

    def open(self, context: ice.Context, position: Any) -> None:
        self.sent: int = position or 0
        self.due_from = time.time()

    def read(self) -> list[Update]:
        filling, now = self.sent < self.keys, time.time()
        count = (
            min(self.keys - self.sent, 20_000) if filling else min(int((now - self.due_from) * self.rate), self.rate)
        )
        self.due_from = now if filling else self.due_from + count / self.rate
        self.sent += count
        return [(f"key-{n % self.keys}", 0 if filling else now) for n in range(self.sent - count, self.sent)]

    def position(self) -> int:
        return self.sent


def count(total: int, made_at: float) -> tuple[int, list[tuple[int, float]]]:
    return total + 1, [(total + 1, made_at)] if made_at else []


def build(keys: int, rate: int, output: str) -> ice.Flow:
    flow = ice.Flow("running-totals")
    totals = flow.source(Updates(keys, rate), name="updates").stateful(count, 0, name="totals")
    totals.map(lambda row: (row[0], *row[1])).sink(ice.io.Lines(output), name="write")
    return flow
