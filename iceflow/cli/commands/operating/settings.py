"""`iceflow set`, which changes the live settings of a running application."""

import logging
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from iceflow.cli.commands.watching import format_record
from iceflow.cli.options import access_options, with_console
from iceflow.model.errors import IceFlowError
from iceflow.model.secrets.redaction import remember_parameters

if TYPE_CHECKING:
    from iceflow.cluster.console import Console
    from iceflow.cluster.settings.changing import SettingsChanged

log = logging.getLogger("iceflow")


@click.command("set")
@access_options
@click.argument("pairs", metavar="NAME=VALUE...", nargs=-1, required=True)
def set_settings(pairs: tuple[str, ...], **access: Any) -> None:
    """Change live settings on all nodes, or none of them if one is refused. Needs an admin key.

    Each VALUE is converted to the type of its setting's default. Returns when the nodes that are up use the new values.
    """
    changed = with_console(access, partial(change_settings, texts=_read_pairs(pairs)))
    for node in changed.unconfirmed:
        log.warning("node %r did not confirm; it takes the new values when it next reaches another node", node)
    for node in changed.ignoring:
        log.warning("node %r runs code that cannot use all of these values, and ignores those; see its log", node)
    for name, value in changed.shown.items():
        click.echo(f"{name} = {format_record(value)}")


async def change_settings(console: "Console", texts: Mapping[str, str]) -> "SettingsChanged":
    from iceflow.cluster.settings.changing import SettingsChange
    from iceflow.stream.session import answer_of

    session, plan = console.session, console.plan
    members = {
        m.node: m.certificate for m in console.flowgraph.trusted_members(session.trust) if not plan.has_drained(m)
    }
    outcome: SettingsChanged | IceFlowError
    outcome = await answer_of(partial(SettingsChange, console.access, session.node, members, texts))
    session.check_key()
    if isinstance(outcome, IceFlowError):
        raise outcome
    return outcome


def _read_pairs(pairs: tuple[str, ...]) -> dict[str, str]:
    texts: dict[str, str] = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not name or not equals:
            raise click.UsageError(f"{pair!r} is not NAME=VALUE, as in threshold=30")
        if texts.setdefault(name, text) != text:
            raise click.UsageError(f"{name} is given twice, with different values")
        try:
            pair.encode()
        except UnicodeEncodeError:
            raise click.UsageError(f"the value of {name!r} is not UTF-8") from None
    remember_parameters(texts)
    return texts
