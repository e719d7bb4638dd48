"""Drives flows/tally.py and checks what it wrote."""

import json
from pathlib import Path

FLOWS = Path(__file__).with_name("flows")


def set_tap(shell, limit, name="tap"):
    shell.write("tap.new", str(limit)).replace(shell.directory / name)


class Tally:
    def __init__(self, shell, workers=2, state="state"):
        self.shell = shell
        self.arguments = ["--workers", workers, *(["--state", state] if state else [])]

    def start(self, *arguments, **options):
        return self.shell.run(FLOWS / "tally.py", *self.arguments, *arguments, **options)

    def rows(self):
        return self.shell.read("out").count("\n")

    def reach(self, run, rows):
        set_tap(self.shell, rows)
        run.until(lambda: self.rows() >= rows)
        return run

    def crash(self):
        """Kill every process in mid-stream, when each instance has committed something."""
        run = self.reach(self.start(), 1000)
        run.until(lambda: self.shell.read("drawn").count("\n") == 1000)
        self.reach(run, 2000)
        set_tap(self.shell, 3000)
        run.kill_all()

    def complete(self, rows, run=None):
        set_tap(self.shell, f"{rows}.")
        run = (run or self.start()).finish()
        self.check(rows)
        return run

    def check(self, rows):
        written, drawn = (list(map(json.loads, self.shell.read(name).splitlines())) for name in ("out", "drawn"))
        assert sorted(number for _, (number, *_) in written) == list(range(rows))
        assert sorted([key, value[:2]] for key, value in written) == sorted(drawn), "two readers saw different draws"
        states = {}
        for key, (_, token, count, total) in written:
            before = states.get(key, (0, 0))
            assert (count, total) == (before[0] + 1, before[1] + token), f"the state of key {key} jumped"
            states[key] = (count, total)
