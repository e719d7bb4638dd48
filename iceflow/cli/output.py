"""Logs and report files."""

import contextlib
import json
import logging
import os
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


def report_writer(path: Path | None) -> Callable[[dict[str, Any]], None]:
    """Finds out now, not at the end of the run, whether the report can be written. `-` is standard output."""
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
    """It is also printed on the way out of a failure, which a reader that has left must not hide."""
    with contextlib.suppress(BrokenPipeError):
        print(json.dumps(report, indent=2), flush=True)
