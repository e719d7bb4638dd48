"""What a worker gets from the script that starts it, and the repairs that a fork of the script needs.

A fork has the script's memory, but none of its other threads. So the fork releases the locks that those threads held,
and rebuilds pools. It also drops the script's buffered output and exit handlers, which would otherwise happen twice.
"""

import _thread
import atexit
import contextlib
import logging
import queue
import random
import sys
import threading
from concurrent.futures import Executor
from typing import Any

from iceflow.local.script import pools
from iceflow.local.script.exiting import forget_exit_handlers
from iceflow.local.script.heap import live_objects, package_of
from iceflow.local.script.open_files import Relay, ScriptFiles, is_file_type
from iceflow.runtime.callbacks import randomness

LOCK_TYPES = (_thread.LockType, _thread.RLock)


class Inheritance:
    """The script's objects that need care in a worker, as they are when a run begins."""

    def __init__(self) -> None:
        found = live_objects(_needs_care)
        self.files = ScriptFiles(item for item in found if is_file_type(type(item)))
        self.generators = randomness.generators_among([*randomness.global_generators(), *found])
        self.global_states = [randomness.state_of(generator) for generator in randomness.global_generators()]
        self._locks = [item for item in found if type(item) in LOCK_TYPES]
        self._conditions = [item for item in found if issubclass(type(item), threading.Condition)]
        self._pools = [item for item in found if pools.is_pool_type(type(item))]
        self._logging = [item for item in found if issubclass(type(item), _logging_types())]
        # Whether a library has both an executor and threads of its own, as joblib has. A fork cannot repair that.
        with_executors = {package_of(type(item).__module__) for item in found if Executor in type(item).__mro__}
        with_threads = {package_of(type(thread).__module__) for thread in threading.enumerate()}
        self.has_unknown_pools = bool((with_executors & with_threads) - sys.stdlib_module_names)

    def repair(self, relay: Relay) -> None:
        """Call this in a fork of the script, before any of the flow's code runs."""
        forget_exit_handlers()
        own_lock = getattr(threading.current_thread(), "_tstate_lock", None)  # held for as long as this thread lives
        for lock in self._locks:
            if lock is not own_lock and (type(lock) is _thread.RLock or lock.locked()):
                lock._at_fork_reinit()
        for condition in self._conditions:
            vars(condition).get("_waiters", []).clear()  # otherwise `notify` might pick a thread that is gone
        self.files.take_over(relay)
        random.setstate(self.global_states[0])  # a fork reseeds `random`, which would undo the script's `random.seed`
        _forget_scripts_processes()
        for pool in self._pools:
            if recipe := pools.recipe_of(pool):
                pools.renew(pool, recipe)
        for item in self._logging:
            _repair_logging(item)


def _needs_care(kind: type) -> bool:
    return (
        kind in LOCK_TYPES
        or is_file_type(kind)
        or randomness.is_generator_type(kind)
        or issubclass(kind, (threading.Condition, Executor, *_logging_types()))
        or pools.is_pool_type(kind)
    )


def _logging_types() -> tuple[type, ...]:
    handlers = sys.modules.get("logging.handlers")
    return tuple(getattr(handlers, name) for name in ("BufferingHandler", "QueueListener") if hasattr(handlers, name))


def _repair_logging(item: Any) -> None:
    """Drop the records that the script has yet to write, and restart a listener whose queue is now the worker's own."""
    if isinstance(item, logging.Handler):
        vars(item).get("buffer", []).clear()
    elif item._thread is not None and isinstance(item.queue, queue.Queue | queue.SimpleQueue):
        with contextlib.suppress(queue.Empty):
            while True:
                item.queue.get_nowait()
        item._thread = None
        item.start()
        atexit.register(item.stop)


def _forget_scripts_processes() -> None:
    """The script's subprocesses are not this fork's children, so it must not wake them, wait for them or end them."""
    for module, name in (("multiprocessing.process", "_children"), ("concurrent.futures.process", "_threads_wakeups")):
        getattr(sys.modules.get(module), name, set()).clear()
