"""The check that keeps an instance from going on, unnoticed, without the files that a takeover has lost."""

from iceflow.model.errors import ACCEPT_LOSS, InputError
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.failure import StepError
from iceflow.runtime.callbacks.context import RunningContext


def require_exact_takeover(prototype: Actor, context: RunningContext) -> None:
    """Raise if the instance's commits rely on what its old host had, unless an admin has accepted the loss.

    The plan knows only what an actor's options tell. This also finds an actor whose code has asked for its directory,
    and a step of a worker program.
    """
    if context.loss_accepted or not context.resumed:
        return
    reason = prototype.why_no_takeover()
    if reason is None and context.needs_files:
        reason = "it kept files of its own on the node that was lost"
    if reason is not None:
        error = InputError(f"it cannot go on exactly after a takeover, since {reason}; {ACCEPT_LOSS}")
        raise StepError(context.name, error)
