"""An endless flow whose step `work` notes when it first sees each value of the setting `level`, on each worker."""

import os
import time
from pathlib import Path
from typing import Any

import iceflow as ice
from benchmarks.flows.scheduled import Scheduled


def build(output: Path, rate: float, instances: int) -> ice.Flow:
    flow = ice.Flow("tunable")
    level, seen = flow.setting("level", 0), set[int]()

    def work(count: int, event: Any) -> tuple[int, list[int]]:
        if (value := level.value) not in seen:
            seen.add(value)
            with output.open("a") as file:
                file.write(f"{value} {os.getpid()} {time.time()}\n")
        return count + 1, [sum(range(2000))]

    events = flow.source(Scheduled(f"{rate}x3600", keys=64, filled=0, record_bytes=0), epoch=3600.0, name="read")
    events.stateful(work, 0, name="work", instances=instances).sink(ice.io.Lines(os.devnull), name="write")
    return flow
