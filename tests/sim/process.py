"""What a simulated process has in place of threads, cores and files.

A job on a worker normally runs in one instant of virtual time. To let time pass in the middle of a job, as it does in a
slow commit, the job runs as a `PausableJob`.
"""

import _thread
import fcntl
from collections import deque
from typing import NamedTuple

from iceflow.io.files.writing import file_locks
from iceflow.runtime.actors import settings as live_settings
from iceflow.store import MemoryStore
from iceflow.store.batch import DELETE_PREFIX, PUT, WriteBatch
from iceflow.store.pinning import PinnedStore
from iceflow.testing.clock import ProcessClock
from iceflow.testing.worker import VirtualWorker


class Violation(AssertionError):
    """An invariant does not hold."""


class CpuCost(NamedTuple):
    """The virtual seconds for which work occupies one of a machine's `cores`."""

    packet: float = 0.0  # for each packet that a node sends or receives
    turn: float = 0.0  # for each job of a worker
    record: float = 0.0  # for each record that a turn takes or sends
    cores: int = 1


class Cores:
    """The cores of one process. Work waits for the core that is free first, and is never interrupted."""

    def __init__(self, clock, cost):
        self._clock, self._cost = clock, cost
        self._free_at = [0.0] * cost.cores
        self._event_loop_free_at = 0.0

    def occupy(self, seconds, not_before=0.0):
        """Queue some work, and return the seconds from now until it is done."""
        if not seconds:
            return 0.0
        now, core = self._clock.now(), self._free_at.index(min(self._free_at))
        self._free_at[core] = max(now, not_before, self._free_at[core]) + seconds
        return self._free_at[core] - now

    def handle_packet(self, handle):
        """Call `handle` once the packet has had its CPU time. The event loop is one thread, so packets keep order."""
        delay = self.occupy(self._cost.packet, not_before=self._event_loop_free_at)
        self._event_loop_free_at = self._clock.now() + delay
        self._clock.call_later(delay, handle)


class FreezableClock(ProcessClock):
    """The clock of a process that can be frozen, as by SIGSTOP. What is due meanwhile happens when it is thawed."""

    def __init__(self, clock, skew=0.0):
        super().__init__(clock, skew)
        self.held = None  # a list, while it is frozen

    def call_soon(self, callback):
        return self.call_later(0, callback)

    def call_later(self, delay, callback):
        timer = super().call_later(
            delay, lambda: callback() if self.held is None else self.held.append((timer, callback))
        )
        return timer

    def freeze(self):
        self.held = self.held or []

    def thaw(self):
        held, self.held = self.held or [], None
        for timer, callback in held:
            self.call_soon(lambda timer=timer, callback=callback: timer.callback and callback())


class PausableJob:
    """Runs a function that can `pause` on virtual time.

    The function's thread is only a second stack. Either it or the simulation runs, never both, so a seed still gives
    one run. A seed starts thousands of these, so they use bare threads and locks, which cost far less than `Thread`.
    """

    running = None  # the job whose function is running at this moment

    def __init__(self, function):
        self._error = None
        self._setting_values = {}  # what its function saw when it last paused
        self._may_run, self._has_yielded = _thread.allocate_lock(), _thread.allocate_lock()
        self._may_run.acquire()
        self._has_yielded.acquire()
        self._switch_to(lambda: _thread.start_new_thread(self._run, (function,)))

    def pause(self, clock, seconds):
        """Let the rest of the simulation run for this long. Call it from inside the function."""
        clock.call_later(seconds, lambda: self._switch_to(self._may_run.release))
        self._has_yielded.release()
        self._may_run.acquire()

    def _switch_to(self, wake_thread):
        PausableJob.running = self
        with live_settings.using(self._setting_values):
            wake_thread()
            self._has_yielded.acquire()
            self._setting_values = live_settings.in_force
        PausableJob.running = None
        if self._error is not None:
            raise self._error

    def _run(self, function):
        try:
            function()
        except BaseException as error:
            self._error = error
        self._has_yielded.release()


class SimWorker(VirtualWorker):
    """A worker whose jobs first wait for `cpu_delay()`. If they are `pausable`, each runs as a `PausableJob`."""

    fatal = (Violation, KeyboardInterrupt)
    running_on = None  # the settings of the node whose job was the last to begin

    def __init__(self, clock, duration, cpu_delay, pausable, settings=None, setting_values=None):
        super().__init__(clock, duration, setting_values)
        self._settings = settings
        self._cpu_delay, self._pausable = cpu_delay, pausable

    def _delay(self):
        return super()._delay() + self._cpu_delay()

    def _run(self):
        SimWorker.running_on = self._settings
        if self._pausable:
            PausableJob(super()._run)
        else:
            super()._run()


def check_labels(required, what):
    """Raise `Violation` unless the node whose job is running has these labels. An enrolled node has all."""
    settings = SimWorker.running_on
    if required and settings and not settings.enrolled and not set(required) <= set(settings.offer.labels):
        raise Violation(f"without its labels: {what} runs on node {settings.name}, which has {settings.offer.labels}")


class Flusher(VirtualWorker):
    """A committer's worker. Its job only flushes, so it needs no second stack to take time: it calls `take`."""

    fatal = SimWorker.fatal
    running = None  # the flusher whose job is running at this moment

    def take(self, seconds):
        self._slept += seconds

    def _run(self):
        Flusher.running = self
        try:
            super()._run()
        finally:
            Flusher.running = None


class OpenStore:
    """A process's handle on a `disk`, which is a `MemoryStore` of what is durable, and outlives the process.

    Batches that are written wait in `unflushed`, where only this handle's reads see them. `write(store, batch)` and
    `flush(store)` carry out the two halves of a commit with `add` and `make_durable`. They may take time, and may kill.
    """

    def __init__(self, disk, write, flush):
        self.disk = disk
        self.unflushed = deque()  # each batch, with a function to call once it is durable
        self.writes = 0
        self._write, self._flush = write, flush

    def get(self, key):
        for batch, _ in reversed(self.unflushed):
            for kind, changed, value in reversed(batch.changes):
                if key == changed or (kind is DELETE_PREFIX and key.startswith(changed)):
                    return bytes(value) if kind is PUT else None
        return self.disk.get(key)

    def scan(self, prefix):
        if not self.unflushed:
            return self.disk.scan(prefix)
        view = copy_of(self.disk, prefix)
        for batch, _ in self.unflushed:
            view.commit(batch)
        return view.scan(prefix)

    def write(self, batch):
        self._write(self, batch)

    def flush(self):
        if self.unflushed:
            self._flush(self)

    def commit(self, batch):
        self.write(batch)
        self.flush()

    close = flush

    def pin(self, directory):
        return PinnedStore(list(self.scan(b"")).__iter__, directory)

    def add(self, batch, on_durable):
        self.unflushed.append((batch, on_durable))
        self.writes += 1

    def make_durable(self, writes):
        """Put the first `writes` batches on the disk, unless they are there."""
        while self.writes - len(self.unflushed) < writes:
            batch, on_durable = self.unflushed.popleft()
            self.disk.commit(batch)
            on_durable()


def copy_of(disk, prefix=b""):
    """Return a backup of a store."""
    batch, backup = WriteBatch(), MemoryStore()
    for key, value in disk.scan(prefix):
        batch.put(key, value)
    backup.commit(batch)
    return backup


def release_file_locks():
    """Do what a kernel does at a kill. All simulated processes are one real one, so the living lose their locks too."""
    for file in list(file_locks._open_files):
        if file.close.alive:
            fcntl.flock(file.fd, fcntl.LOCK_UN)
