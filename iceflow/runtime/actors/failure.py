"""Turning an exception that stopped an instance into a message that names the step and shows the user's own code."""

import errno
import select
import sys
import traceback
from itertools import dropwhile
from pathlib import Path
from typing import cast

from iceflow.model.errors import ConfigError, FlowError, IceFlowError, InputError, ReaderLeft, StoreError
from iceflow.model.graph import InstanceId
from iceflow.model.secrets.redaction import redact_quoted

_OURS = (f"{Path(__file__).parents[2]}/", str(Path(traceback.__file__).with_name("asyncio")), "msgpack/")


class StepError(Exception):
    """Carries `error`, an exception from the code of the step named `step`, out of a turn."""

    def __init__(self, step: str, error: BaseException) -> None:
        super().__init__(step, error)
        self.step = step
        self.error = error


class StandardOutputClosed(BrokenPipeError):
    """What `print` raises in a worker when nobody reads standard output any more."""


def explain(error: BaseException, instance: InstanceId, node: str) -> tuple[IceFlowError, bool]:
    """Return the error to show for what stopped an instance, and whether only this host is at fault.

    A fault of the host, such as a full disk, does not fail the flow. The flow then waits until the node is back.
    """
    if isinstance(error, StoreError | ConfigError):
        return error, True
    step, cause = (error.step, error.error) if isinstance(error, StepError) else (instance.actor, error)
    if isinstance(stop := cause.__cause__, StopIteration) and type(cause) is RuntimeError and not _users_frames(cause):
        cause = stop  # Python wrapped the user's StopIteration as it passed through one of our generators
    is_hosts_fault = isinstance(cause, StoreError) or type(cause) is ConfigError
    if is_hosts_fault and _was_raised_by_iceflow(cause):  # in a worker program, these arrive inside a StepError
        return cast(IceFlowError, cause), True
    where = f"actor {step!r} (instance {instance.number}" if step == instance.actor else f"step {step!r} (in {instance}"
    trace = "" if isinstance(cause, InputError) else _users_traceback(cause)
    summary = f"{headline(cause)}\n{trace.rstrip()}" if trace else str(cause)
    kind = ReaderLeft if _is_from_standard_output(cause) else FlowError
    explained = kind(f"{where}, on node {node!r}) failed: {redact_quoted(summary)}")
    explained.__cause__ = cause
    no_space = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return explained, any(getattr(e, "errno", None) in no_space for e in (cause, cause.__cause__, cause.__context__))


def headline(error: BaseException) -> str:
    """Return the class and the text of an exception, even of one whose `__str__` fails."""
    try:
        return f"{type(error).__name__}: {error}"
    except Exception:
        return type(error).__name__


def has_reader_left() -> bool:
    """Whether standard output is a pipe or a socket that nobody reads any more."""
    poll = select.poll()
    poll.register(1, select.POLLERR)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in poll.poll(0))


def _is_from_standard_output(error: BaseException) -> bool:
    """Whether the reader of our output has left. A step's own socket or subprocess can raise `BrokenPipeError` too."""
    if isinstance(error, StandardOutputClosed):
        return True
    return isinstance(error, BrokenPipeError) and _was_raised_by_iceflow(error) and has_reader_left()


def _was_raised_by_iceflow(error: BaseException) -> bool:
    """Whether the innermost frame outside the standard library belongs to IceFlow or its bundled apps."""
    modules = [str(frame.f_globals.get("__name__")) for frame, _ in traceback.walk_tb(error.__traceback__)]
    packages = [name.partition(".")[0] for name in reversed(modules)]
    return next((package for package in packages if package not in sys.stdlib_module_names), "iceflow") == "iceflow"


def _is_ours(frame: traceback.FrameSummary) -> bool:
    return frame.filename.startswith(_OURS)


def _users_frames(error: BaseException) -> list[traceback.FrameSummary]:
    return [frame for frame in traceback.extract_tb(error.__traceback__) if not _is_ours(frame)]


def _users_traceback(error: BaseException) -> str:
    """Format the traceback without IceFlow's leading frames. IceFlow's own errors explain themselves without one."""
    report = traceback.TracebackException.from_exception(error)
    frames = _users_frames(error) if isinstance(error, IceFlowError) else list(dropwhile(_is_ours, report.stack))
    if isinstance(error, IceFlowError) and not frames:
        return ""
    report.stack = traceback.StackSummary.from_list(frames or report.stack)
    return "".join(report.format())
