"""Ending a node's process as Python ends a script: exit handlers run, and files are flushed and closed.

Python's own exit cannot be used. It would also run the exit handlers and finalizers that a fork inherited from the
script, and it would wait for ever for a callback that never returns.
"""

import atexit
import contextlib
import io
import logging
import sys
import threading
import weakref
from collections.abc import Iterable
from typing import Any

from iceflow.local.script.heap import live_objects, package_of
from iceflow.local.script.open_files import is_file_type, is_open_for_writing
from iceflow.model.errors import FlowError

# The objects of these packages hold nothing that awaits writing, and the node may still need them.
_LEFT_OPEN = ("iceflow", "asyncio", "socket", "_socket", "ssl", "multiprocessing", "builtins")


def forget_exit_handlers() -> None:
    """In a new worker: drop the exit handlers that exist so far. They belong to the script, which will run them."""
    atexit._clear()
    finalize: Any = weakref.finalize
    for finalizer in list(finalize._registry):
        finalizer.atexit = False
    finalize._registered_with_atexit = False


def finish(inherited: Iterable[Any] = ()) -> None:
    """Run exit handlers, close what this process has opened, and flush the `inherited` files.

    Raises `FlowError` if a file could not be written.
    """
    for wait_for_pools in reversed(getattr(threading, "_threading_atexits", ())):
        with contextlib.suppress(Exception):
            wait_for_pools()
    atexit._run_exitfuncs()
    if multiprocessing := sys.modules.get("multiprocessing.util"):
        multiprocessing._run_finalizers()  # ends this process's own pools, and flushes its queues
    for reference in reversed(logging._handlerList):  # type: ignore[attr-defined]
        with contextlib.suppress(Exception):
            if not isinstance(handler := reference(), logging.StreamHandler):  # its file is flushed below
                handler.flush()
    newest_first = live_objects(_needs_closing)[::-1]
    opened = sorted(newest_first, key=_closing_order)
    steps = [(file, "close") for file in opened] + [(file, "flush") for file in sorted(inherited, key=_closing_order)]
    failure = None
    for file, action in steps:
        is_file = is_file_type(type(file))
        if is_file and (not is_open_for_writing(file) or _is_standard_stream(file)):
            continue
        try:
            getattr(file, action)()
        except OSError as error:
            if is_file and not isinstance(error, ConnectionError) and failure is None:
                failure = FlowError(f"cannot write {getattr(file, 'name', file)}, which a step left open: {error}")
                failure.__cause__ = error
        except Exception:  # Python, too, ignores what goes wrong in a finalizer
            pass
    if failure is not None:
        raise failure


def _needs_closing(kind: type) -> bool:
    """Whether this is a file, or anything else that closes itself when it is collected, such as a ZIP archive."""
    if is_file_type(kind):
        return True
    has_both = all(any(name in vars(base) for base in kind.__mro__) for name in ("close", "__del__"))
    return has_both and package_of(kind.__module__) not in _LEFT_OPEN


def _closing_order(file: Any) -> int:
    """A sort key by which each layer of a file is closed before the layer that it writes to."""
    kind = type(file)
    if not is_file_type(kind):
        return 2
    if issubclass(kind, io.TextIOBase):
        return 0
    return 4 if kind is io.FileIO else 3 if kind in (io.BufferedWriter, io.BufferedRandom) else 1


def _is_standard_stream(file: Any) -> bool:
    with contextlib.suppress(Exception):
        return file is sys.stdout or file is sys.stderr or file.fileno() <= 2
    return False
