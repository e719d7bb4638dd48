"""Starts, watches and checks a run of flows/scheduled.py, which all benchmarks of scaling use."""

import asyncio
import contextlib
import sys
import time
from collections.abc import AsyncIterator, Sequence
from typing import Any, NamedTuple

from benchmarks.harness import HERE, WORK, clear, iceflow_run, last_line, running
from iceflow.cli.options import open_console
from iceflow.cluster.console import Console

OUTPUT, STATE = WORK / "scheduled", WORK / "scheduled-state"
_PATIENCE_SECONDS = 60


class OutputRow(NamedTuple):
    """One record in the output: when it was due at the source, and when it arrived at the sink."""

    number: int
    due: float
    arrived: float

    @property
    def delay(self) -> float:
        return self.arrived - self.due


@contextlib.asynccontextmanager
async def scheduled(workers: int, **params: object) -> AsyncIterator[Console]:
    """Start a run with `--state`, wait for its first output, and yield a console.

    The console is in this process, because starting `iceflow` commands would take a core from the run.
    """
    WORK.mkdir(exist_ok=True)
    clear(STATE, OUTPUT)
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
    """Take a report at intervals of `every` seconds, and return each with its time."""
    reports, end = [], time.time() + seconds
    while time.time() < end:
        console = await console.reopened()
        reports.append((time.time(), await console.report()))
        await asyncio.sleep(every)
    return reports


def checked_output(keys: int, filled: int = 0, *, records: int = 0) -> Sequence[OutputRow]:
    """Return the output, or exit if it is wrong.

    Each key's records must have come once, in order and with the right counts. None of the first `records` may be
    missing.
    """
    rows, counts = [], dict.fromkeys(range(filled), 1)
    for line in OUTPUT.read_text().split("\n")[:-1]:
        number, count, due, arrived = line.split()
        rows.append(row := OutputRow(int(number), float(due), float(arrived)))
        counts[row.number % keys] = expected = counts.get(row.number % keys, 0) + 1
        if not int(count) == expected == row.number // keys + 1:
            sys.exit(f"line {len(rows)} of the output is wrong: {line}")
    if missing := records - sum(row.number < filled + records for row in rows):
        sys.exit(f"{missing} records are missing from the output")
    return rows
