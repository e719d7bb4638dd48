"""How the script starts its workers: as forks of itself or, where a fork would not work, as new interpreters."""

import contextlib
import itertools
import logging
import os
import tempfile
import threading
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any, Self

from iceflow.local.script.inheritance import Inheritance
from iceflow.local.script.random_generators import NodeGenerators
from iceflow.local.workers.children import Leash, Role, no_forks
from iceflow.local.workers.process import START_IN_WORKER, Message, Uplink, WorkerProcess
from iceflow.local.workers.threads import has_native_pool
from iceflow.model.errors import FlowError
from iceflow.node.daemon import Launch
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks import randomness
from iceflow.store import disk

log = logging.getLogger("iceflow")

# Runs that several threads have under way at once begin with the same random state, so each takes a number.
_run_numbers: set[int] = set()


class Workers:
    """The script's side of the workers of one run. `launches` has each one's node by its name."""

    def __init__(self, program: Program, launches: Mapping[str, Launch], scratch: Sequence[Path]) -> None:
        self.names = list(launches)
        self._program = program
        self._launches = launches
        self._scratch = scratch
        self._inheritance = Inheritance()  # before any fork, after which the search would copy each page that it reads
        self._has_chosen = self._has_library_threads = False
        self._shipped: IO[bytes] | None = None  # the pickled program, if workers are new interpreters
        self._unshippable: str | None = None  # why they are forks, although the script has a native library's threads
        self._unloaded: set[str] = set()
        self._advanced: dict[str, dict[int, Any]] = {}
        self._files = contextlib.ExitStack()
        self._hash_seed = os.environ.get("PYTHONHASHSEED", "")
        if not self._hash_seed.isdigit():  # `hash` of a string must be the same in all workers, as it is in forks
            self._hash_seed = str(int.from_bytes(os.urandom(4)))

    def __enter__(self) -> Self:
        with no_forks:
            self._number = next(number for number in itertools.count() if number not in _run_numbers)
            _run_numbers.add(self._number)
        return self

    def __exit__(self, *exception: object) -> None:
        """The script's generators go on from where a worker left them, so that the next run draws other numbers."""
        for name in reversed(self.names):
            for index, state in self._advanced.get(name, {}).items():
                randomness.restore(self._inheritance.generators[index], state)
        self._inheritance.files.flush_relayed()
        _run_numbers.discard(self._number)
        self._files.close()

    def role_of(self, name: str) -> Role:
        """Call it just before each start of that worker."""
        if not self._has_chosen:  # only now, since the forwarder's fork has ended the threads that end at a fork
            self._has_chosen = True
            self._has_library_threads = self._inheritance.has_unknown_pools or has_native_pool()
            if self._has_library_threads:
                self._ship()
        self._inheritance.files.flush()
        label = "" if name == self.names[0] and not self._number else f"{name} of run {self._number}"
        if self._shipped is None:
            return self._fork(name, label)
        from iceflow.local.workers import fresh_start

        replaced = self._inheritance.files.replaced_standard_streams
        with self._temporary_file() as file:
            fresh_start.write_orders(file, self._launches[name], label, replaced, self._scratch)
        return Role(_never, partial(fresh_start.start, file, self._shipped, self._program, self._hash_seed))

    def hear(self, name: str, kind: Message, content: Any) -> None:
        if kind == "ended":
            self._advanced[name] = self._advanced.get(name, {}) | content
        elif kind == "unloadable":
            self._unloaded.add(name)
            self._give_up_shipping(content)
        elif kind == "log":
            logging.getLogger(content["name"]).handle(logging.makeLogRecord(content))
        else:
            try:
                self._inheritance.files.write(*content)
            except Exception as error:
                raise FlowError(f"cannot write what a step wrote to a file of the script: {error}") from error

    def take_back(self, name: str) -> bool:
        """Whether this worker ended only because it could not load the program. Its next start is then a fork."""
        unloaded = name in self._unloaded
        self._unloaded.discard(name)
        return unloaded

    def _ship(self) -> None:
        from iceflow.local.script import shipping  # cloudpickle takes a while to import

        with self._temporary_file() as file, no_forks:
            try:
                if shipping.dump(self._program, self._inheritance, file):  # or else no step can need those threads
                    self._shipped = file
            except Exception as error:
                self._give_up_shipping(f"{type(error).__name__}: {error}")

    def _give_up_shipping(self, cause: str) -> None:
        log.info("the workers are forks, since the flow cannot be copied to new interpreters (%s)", cause)
        self._shipped, self._unshippable = None, cause

    @contextlib.contextmanager
    def _temporary_file(self) -> Iterator[IO[bytes]]:
        """It has no name, is flushed at the end of the block, and stays open until the run ends."""
        try:
            yield (file := self._files.enter_context(tempfile.TemporaryFile(dir=self._scratch[0])))  # noqa: SIM115
            file.flush()
        except OSError as error:
            raise disk.unusable(self._scratch[0], error) from None

    def _fork(self, name: str, label: str) -> Role:
        inheritance = self._inheritance
        advice = START_IN_WORKER if threading.active_count() > 1 or self._has_library_threads else None
        if self._unshippable is not None:
            advice = (
                f"Workers start afresh for libraries with thread pools, such as Polars, but this flow cannot be "
                f"copied to them ({self._unshippable}). Make that object inside a step or a source, or run the flow "
                f"before the script uses the library"
            )
        process: WorkerProcess

        def begin(leash: Leash) -> None:
            nonlocal process
            uplink = Uplink(leash)
            inheritance.repair(uplink.relay)
            draws = NodeGenerators(self._program, inheritance.generators, label)
            process = WorkerProcess(self._launches[name], uplink, draws, inheritance.files.inherited_writers(), advice)

        return Role(lambda _: process.run(), begin, lambda: process.end())


async def _never(leash: Leash) -> None:
    raise AssertionError("a new interpreter has replaced this process")
