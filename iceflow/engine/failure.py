"""What went wrong in user code, and where."""

import errno
import traceback
from pathlib import Path

from iceflow.model.errors import ConfigError, FlowError, IceFlowError, InputError, StoreError
from iceflow.model.graph import InstanceId

_PACKAGE = f"{Path(__file__).parent.parent}/"


class StepError(Exception):
    """An exception from the code of the step `step`. The exception itself is `error`."""

    def __init__(self, step: str, error: BaseException) -> None:
        super().__init__(step, error)
        self.step = step
        self.error = error


def explain(error: BaseException, instance: InstanceId, node: str) -> tuple[IceFlowError, bool]:
    """The error to show for what stopped an instance, and whether the fault is only this host's, such as a full disk.

    The flow has not failed then: it waits until the node is back.
    """
    if isinstance(error, StoreError | ConfigError):
        return error, True
    step, cause = (error.step, error.error) if isinstance(error, StepError) else (instance.actor, error)
    if isinstance(cause, StoreError) or type(cause) is ConfigError:  # a worker program learns of these only now
        return cause, True
    where = f"actor {step!r} (instance {instance.number}" if step == instance.actor else f"step {step!r} (in {instance}"
    trace = "" if isinstance(cause, InputError) else _users_traceback(cause)
    summary = f"{type(cause).__name__}: {cause}\n{trace.rstrip()}" if trace else str(cause)
    explained = FlowError(f"{where}, on node {node!r}) failed: {summary}")
    explained.__cause__ = cause
    no_space = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return explained, any(getattr(e, "errno", None) in no_space for e in (cause, cause.__cause__, cause.__context__))


def _users_traceback(error: BaseException) -> str:
    """The traceback without IceFlow's own leading frames. IceFlow's own errors explain themselves, and need none."""
    report = traceback.TracebackException.from_exception(error)
    ours = (_PACKAGE, str(Path(traceback.__file__).with_name("asyncio")))
    frames = list(report.stack)
    while frames and frames[0].filename.startswith(ours):
        del frames[0]
    if isinstance(error, IceFlowError):
        frames = [frame for frame in frames if not frame.filename.startswith(ours)]
        if not frames:
            return ""
    report.stack = traceback.StackSummary.from_list(frames or report.stack)
    return "".join(report.format())
