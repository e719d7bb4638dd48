"""Keyed state behind a random step, under a steady load. A record that is lost, repeated, or drawn twice shows."""

import random
import time
from pathlib import Path

import iceflow as ice

RATE = 1000  # numbers a second
KEYS = 500


class Paced(ice.io.Source):
    """0, 1, 2 and so on, unless the file `pause` exists. Once `end` exists, it ends before the number in that file."""

    poll_seconds = 0.02

    def __init__(self, directory):
        self.end, self.pause = directory / "end", directory / "pause"

    def open(self, context, position):
        self.next, self.read_at = position or 0, time.monotonic()

    def read(self):
        now, first = time.monotonic(), self.next
        if self.end.exists():
            self.next = min(int(self.end.read_text()), first + RATE)
            return list(range(first, self.next)) or None
        if self.pause.exists():
            return []
        self.next += int(min(now - self.read_at, 0.1) * RATE)
        self.read_at = now if self.next > first else self.read_at
        return list(range(first, self.next))

    def position(self):
        return self.next


def draw(number):
    return random.randrange(KEYS), (number, random.getrandbits(32))


def add(state, value):
    count, total = state[0] + 1, state[1] + value[1]
    return (count, total), [(*value, count, total)]


def build(directory: Path) -> ice.Flow:
    flow = ice.Flow("draws")
    drawn = flow.source(Paced(directory), name="numbers").map(draw, name="draw", instances=2)
    drawn.sink(ice.io.Jsonl(directory / "drawn"), name="witness")
    drawn.stateful(add, (0, 0), name="add", instances=2).sink(ice.io.Jsonl(directory / "out"), name="write")
    return flow
