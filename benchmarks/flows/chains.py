"""Sources, maps and an all-reduce, with one map and with two, taking turns. Each action is timed by itself."""

import json
import operator
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

import iceflow as ice


def same(record: Any) -> Any:
    return record


def chains(first: Callable[[int], Any]) -> dict[str, list[Callable[[Any], Any]]]:
    return {"one map": [first], "two maps": [first, same], "both in one map": [lambda number: same(first(number))]}


@ice.program
def main(flow: ice.WorkerFlow, records: int, width: int, runs: int, output: str) -> None:
    """A record is an array of `width` numbers, or if that is 0 a plain number."""
    ones = np.ones(width)
    compared = chains((lambda number: ones * number) if width else (lambda number: 1 * number))
    seconds: dict[str, list[float]] = {name: [] for name in compared}
    for run in range(1 + runs):
        for name in [*compared][:: 1 if run % 2 else -1]:
            started = time.perf_counter()
            tset = flow.source(ice.io.Items(range(records)), instances=flow.workers)
            for function in compared[name]:
                tset = tset.map(function)
            totals = tset.all_reduce(operator.add).collect()
            seconds[name].append(time.perf_counter() - started)
            if len(totals) != flow.workers or np.any(np.array(totals) != records * (records - 1) // 2):
                raise ValueError(f"{name} gave the wrong totals, {totals}")
    if flow.worker == 0:
        Path(output).write_text(json.dumps({name: times[1:] for name, times in seconds.items()}))
