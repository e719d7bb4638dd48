"""`iceflow get`, which shows the state that a running step has for one key."""

import json
import os
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from iceflow.cli.commands.watching import format_record, missing_key, read_key_argument
from iceflow.cli.options import access_options, with_console
from iceflow.model.errors import IceFlowError

if TYPE_CHECKING:
    from iceflow.cluster.console import Console

_RETRY_SECONDS = 0.1
_SILENT_SECONDS = 5.0  # the wait for a node that does not answer
_UNSETTLED_SECONDS = 30.0  # the wait for instances that are starting, moving or in a long turn, and for keys that move


@click.command(context_settings={"ignore_unknown_options": True})  # so that KEY can be a negative number
@access_options
@click.argument("step")
@click.argument("key")
def get(step: str, key: str, **access: Any) -> None:
    """Print the committed state that a step has for one KEY, as JSON.

    KEY is JSON, or else a string: 17 is a number, '"17"' a string, and '["a", 1]' a tuple. If the step has no state for
    it, the command exits with 1.
    """
    read_key_argument(key, access["app"], step)
    shown = with_console(access, partial(find_state, step=step, key=os.fsencode(key)))
    if not shown:
        raise IceFlowError(f"{step!r} keeps no state{missing_key(key)}")
    values = [{"instance": number, "value": json.loads(text)} for number, text in shown.items()]
    click.echo(format_record(values if len(values) > 1 else values[0]["value"]))


async def find_state(console: "Console", step: str, key: bytes) -> dict[int, str]:
    """Return a key's state as JSON, by the number of each instance that has some."""
    import asyncio

    from iceflow.cluster.inspection.asking import KeyFound, KeyOutcome, KeySearch
    from iceflow.stream.session import answer_of

    console.require_actor(step)
    session, now = console.session, console.session.endpoint.clock.now
    started = all_answered_at = now()
    while True:
        members = {member.node: member.certificate for member in console.flowgraph.members.values()}
        search = partial(KeySearch, console.access, session.node, console.plan, members, step, key)
        outcome: KeyOutcome = await answer_of(search)
        session.check_key()
        if isinstance(outcome, IceFlowError):
            raise outcome
        if isinstance(outcome, KeyFound):
            return outcome.shown
        if not outcome.silent:
            all_answered_at = now()
        if now() > min(all_answered_at + _SILENT_SECONDS, started + _UNSETTLED_SECONDS):
            nodes = ", ".join(f"node {node!r}" for node in outcome.silent)
            unsettled = "an instance has no node yet, or is starting, moving, being rescaled or in a long call"
            why = f"no answer from {nodes}" if nodes else unsettled
            raise IceFlowError(f"the state of that key in {step!r} is not known: {why}; see `iceflow status`")
        await asyncio.sleep(_RETRY_SECONDS)
        console = await console.reopened()
