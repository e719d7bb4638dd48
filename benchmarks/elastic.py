"""What the benchmarks of scaling share: a run of flows/scheduled.py that they watch and steer, and its output."""

import asyncio
import contextlib
import shutil
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from benchmarks.harness import HERE, WORK, iceflow_run, last_line, running
from iceflow.cli.options import open_console
from iceflow.cluster.console import Console

OUTPUT, STATE = WORK / "scheduled", WORK / "scheduled-state"
_PATIENCE_SECONDS = 60


class Row(NamedTuple):
    number: int
    due: float
    came: float

    @property
    def delay(self) -> float:
        return self.came - self.due


@contextlib.asynccontextmanager
async def scheduled(workers: int, **params: object) -> AsyncIterator[Console]:
    """A run with `--state`, from its first output. The console is in this process, so that no start-up takes a core."""
    WORK.mkdir(exist_ok=True)
    shutil.rmtree(STATE, ignore_errors=True)
    OUTPUT.unlink(missing_ok=True)
    command = iceflow_run(HERE / "flows/scheduled.py", "--state", STATE, workers=workers, output=OUTPUT, **params)
    with running(command) as run:
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while not last_line(OUTPUT):
            if run.poll() is not None or time.monotonic() > deadline:
                sys.exit("no output came")
            await asyncio.sleep(0.02)
        async with open_console("scheduled", None, False, None, STATE) as console:
            yield console
        if run.poll() is not None:
            sys.exit("the run has stopped")


async def watch(console: Console, seconds: float, every: float) -> list[tuple[float, dict[str, Any]]]:
    """Reports, each with its time."""
    reports, end = [], time.time() + seconds
    while time.time() < end:
        console = await console.reopened()
        reports.append((time.time(), await console.report()))
        await asyncio.sleep(every)
    return reports


def checked_output(keys: int, filled: int = 0, *, records: int = 0) -> Sequence[Row]:
    """Exits unless each key's records came once and in order, with the right counts, and the first `records` all."""
    rows, counts = [], dict.fromkeys(range(filled), 1)
    for line in OUTPUT.read_text().split("\n")[:-1]:
        number, count, due, came = line.split()
        rows.append(row := Row(int(number), float(due), float(came)))
        counts[row.number % keys] = expected = counts.get(row.number % keys, 0) + 1
        if not int(count) == expected == row.number // keys + 1:
            sys.exit(f"line {len(rows)} of the output is wrong: {line}")
    if missing := records - sum(row.number < filled + records for row in rows):
        sys.exit(f"{missing} records are missing from the output")
    return rows
