"""What the commands that run a flow have in common: their log, their signals and their report file."""

import contextlib
import json
import logging
import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

from iceflow.model.errors import ConfigError, IceFlowError


def log_to_stderr(level: int, form: str = "iceflow: %(message)s") -> None:
    handler = logging.StreamHandler()
    handler.setFormatter(logging.Formatter(form))
    logger = logging.getLogger("iceflow")
    logger.handlers, logger.propagate = [handler], False
    logger.setLevel(logging.DEBUG if os.environ.get("ICEFLOW_DEBUG") else level)


def interrupt_on_termination() -> None:
    """Make SIGTERM and SIGHUP act like Ctrl-C, so that the command cleans up. An ignored signal stays ignored."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)


def report_writer(path: Path | None) -> Callable[[dict[str, Any]], None]:
    """Return a function that writes a report to `path`: to standard output for `-`, and nowhere for None.

    The path is checked at once, so that a mistake in it does not show only at the end of a long run.
    """
    if str(path) == "-":
        return _print_report
    if path is not None and (path.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK)):
        raise ConfigError(f"the report cannot be written to {path}; name a file in a directory that exists")

    def write(report: dict[str, Any]) -> None:
        try:
            if path is not None:
                path.write_text(json.dumps(report, indent=2) + "\n")
        except OSError as error:
            raise IceFlowError(f"the report cannot be written to {path}: {error.strerror}") from None

    return write


def _print_report(report: dict[str, Any]) -> None:
    """Ignore a closed pipe: the report is also printed after a failure, which a second error would hide."""
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(report, indent=2), flush=True)
