"""The figures that an instance contributes to its node's status, and so to the run's report.

The figures from the checkpoint (`records_in`, `records_out`, `counters`) survive a restart. All other totals are kept
in memory, and start again from 0 when the process restarts or the instance moves: the bytes fetched and served, the
seconds, the latencies, and each stream's records, bytes and retries.
"""

import math
import os
import threading
import time
import weakref
from contextlib import suppress
from typing import Any, Literal, TypeAlias

from iceflow.model.graph import InstanceId
from iceflow.net.clock import Clock
from iceflow.runtime.diagnostics.watchdog import Watchdog
from iceflow.runtime.input_gate import InputGate
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.stream.producing.layout import PUBLIC
from iceflow.stream.producing.outlet import Outlet


class ThreadTimes:
    """The CPU time of the newest thread with this name, as Linux counts it. A simulation has no such thread."""

    def __init__(self, name: str) -> None:
        thread = next((thread for thread in reversed(threading.enumerate()) if thread.name == name), None)
        self.exists = thread is not None
        self._file: int | None = None
        self._seconds: float | None = None
        if thread is not None:
            with suppress(OSError):  # kept open, since each system call waits for the interpreter while a callback runs
                self._file = os.open(f"/proc/self/task/{thread.native_id}/schedstat", os.O_RDONLY)
                weakref.finalize(self, os.close, self._file)

    def read(self) -> float | None:
        """Return the seconds for which the thread has run or waited for a core, or the last reading if it has ended.

        Waiting for a core counts, so that computing on a crowded host is not mistaken for waiting for I/O.
        """
        if self._file is not None:
            with suppress(OSError, ValueError):
                ran, waited, _ = map(int, os.pread(self._file, 128, 0).split())
                if ran:
                    self._seconds = (ran + waited) / 1e9
        return self._seconds


Doing: TypeAlias = Literal["busy", "blocked", "starved"]


class Stopwatch:
    """An instance is busy during a turn, blocked while it has no room for output, and otherwise starved."""

    def __init__(self, clock: Clock) -> None:
        self._clock = clock
        self._seconds = dict.fromkeys(("busy", "blocked", "starved"), 0.0)
        self._doing: Doing = "starved"
        self._since = clock.now()
        self._thread: ThreadTimes | None = None

    def turn_to(self, doing: Doing, now: float) -> None:
        self._seconds[self._doing] += now - self._since
        self._doing, self._since = doing, now

    def read(self) -> dict[str, float]:
        self.turn_to(self._doing, self._clock.now())
        return dict(self._seconds)

    def read_cpu(self, instance: InstanceId) -> dict[str, float | None]:
        thread = self._thread = self._thread or ThreadTimes(str(instance))
        return {"cpu_seconds": thread.read(), "process_cpu_seconds": time.process_time() if thread.exists else None}


def rest_status(checkpoint: Checkpoint, first_epoch: int, *, holds_records: bool) -> dict[str, Any]:
    """Describe an instance that has come to rest in a stop. `entries` rises with all that it takes or sends."""
    ends = checkpoint.writer.log_ends if checkpoint.writer else {}
    positions = (*checkpoint.positions.values(), *checkpoint.progress_positions.values())
    return {
        "entries": sum(end.number for log, end in ends.items() if log != PUBLIC) + sum(p.number for p in positions),
        "epoch": max(checkpoint.input_epoch, checkpoint.frontier or 0),  # inside a loop, only the latter rises
        "watermark": checkpoint.watermarks.input,
        "key_types": {step: known.words for step, known in checkpoint.key_types.items()},
        "holds_records": holds_records,
        "first_epoch": first_epoch,
    }


def instance_status(
    instance: InstanceId,
    checkpoint: Checkpoint,
    stopwatch: Stopwatch,
    watchdog: Watchdog,
    input_gate: InputGate | None,
    outlet: Outlet | None,
) -> dict[str, Any]:
    inlets, backlogs = input_gate.inlets if input_gate else {}, outlet.backlogs if outlet else {}
    ended = {p: inlet for p, inlet in input_gate.ended.items() if p.actor != instance.actor} if input_gate else {}
    return {
        "instance": instance.number,
        "records_in": checkpoint.records_in,
        "records_out": checkpoint.records_out,
        "bytes_fetched": input_gate.bytes_fetched if input_gate else 0,
        "bytes_served": outlet.bytes_served if outlet else 0,
        "backlog_bytes": sum(backlog.size_bytes for backlog in backlogs.values()),
        "done": checkpoint.finished,
        "counters": checkpoint.counters,
        "frontier": checkpoint.frontier,
        "fixed": checkpoint.why_fixed,
        "seconds": stopwatch.read(),
        **stopwatch.read_cpu(instance),
        "inputs": [
            {
                "actor": producer.actor,
                "instance": producer.number,
                "records": inlet.records_taken,
                "bytes": inlet.bytes_fetched,
                "receive_window": inlet.receive_window if producer in inlets else 0,
                "held_bytes": inlet.held_bytes if producer in inlets else 0,
                "round_trip": input_gate.round_trip(producer),
                "retries": inlet.fetcher.retries,
                "behind": max(inlet.reader.known - checkpoint.position(producer).number, 0),
                "trouble": input_gate.trouble(producer) if producer in inlets else None,
                "ended": producer not in inlets,
                "idle_seconds": watchdog.idle_inputs.seconds.get(producer, 0.0),
            }
            for producer, inlet in sorted((ended | inlets).items())
            if input_gate is not None and (producer.actor != instance.actor or checkpoint.rescaling.rescale is None)
        ],
        "outputs": [
            {
                "actor": consumer.actor,
                "instance": consumer.number,
                "backlog_bytes": backlog.size_bytes,
                "backlog_records": backlog.records,
                "records": backlog.records_added,
                "limit_records": int(backlog.credit) if backlog.credit < math.inf else None,
                "limit_bytes": backlog.limit_bytes,
                "full": backlog.full or backlog.behind,
                "unacknowledged_seconds": watchdog.unacknowledged.seconds.get(consumer, 0.0),
            }
            for consumer, backlog in sorted(backlogs.items())
            if outlet is not None and consumer in outlet.open_streams
        ],
    }
