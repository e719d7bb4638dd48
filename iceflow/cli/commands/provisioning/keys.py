"""`iceflow keys`: make an application's trust anchor, and issue keys under it."""

from pathlib import Path

import click

_DIRECTORY = click.Path(path_type=Path)


@click.group()
def keys() -> None:
    """Make the keys that an application's nodes sign with."""


@keys.command()
@click.argument("directory", metavar="DIR", type=_DIRECTORY)
@click.option("--app", required=True, metavar="APP", help="The application's NDN prefix, such as /word-count.")
def init(directory: Path, app: str) -> None:
    """Write a new trust anchor to DIR.

    Its secret stays there, and is needed only to issue keys.
    """
    from iceflow.net.packets.name import to_uri
    from iceflow.net.security.certificate import show_time
    from iceflow.net.security.keys import init_keys
    from iceflow.stream.protocol.names import app_prefix

    anchor = init_keys(directory, app_prefix(app))
    until = show_time(anchor.own.not_after)
    click.echo(f"wrote the trust anchor of {to_uri(anchor.app)} to {directory}, valid until {until}", err=True)


@keys.command()
@click.argument("directory", metavar="DIR", type=_DIRECTORY)
@click.option("--node", required=True, metavar="NODE", help="The node's name, as given to iceflow-node --name.")
@click.option("--out", required=True, metavar="DIR2", type=_DIRECTORY, help="The directory to write, for --keys.")
@click.option("--admin", is_flag=True, help="Also allow this key to scale, drain and revoke.")
@click.option("--days", default=365.0, metavar="N", help="How many days the key is valid.  [default: 365]")
@click.option("--renew", is_flag=True, help="Replace the key in DIR2. Processes that use it take up the new one.")
def issue(directory: Path, node: str, out: Path, admin: bool, days: float, renew: bool) -> None:
    """Issue a key for one node, under the trust anchor in DIR."""
    from iceflow.net.packets.name import to_uri
    from iceflow.net.security.certificate import show_time
    from iceflow.net.security.keys import DAY, issue_keys, renew_keys

    issued = (renew_keys if renew else issue_keys)(directory, node, out, admin=admin, valid_for=days * DAY)
    what = "an admin key" if issued.admin else "a key"
    until = show_time(issued.own.not_after)
    click.echo(f"wrote {what} for node {node!r} of {to_uri(issued.app)} to {out}, valid until {until}", err=True)
