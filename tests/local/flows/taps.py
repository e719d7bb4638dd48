"""A source that a test opens and shuts through a file."""

from pathlib import Path

import iceflow as ice


class Tap(ice.io.Source):
    """0, 1, 2 and so on, up to the number in the file. It ends there if a full stop follows the number."""

    poll_seconds = 0.005

    def __init__(self, path, step=100):
        self.path, self.step = Path(path), step

    def open(self, context, position):
        self.next = position or 0

    def read(self):
        limit = self.path.read_text() if self.path.exists() else "0"
        numbers = list(range(self.next, min(self.next + self.step, int(limit.rstrip(".")))))
        self.next += len(numbers)
        return numbers if numbers or not limit.endswith(".") else None

    def position(self):
        return self.next
