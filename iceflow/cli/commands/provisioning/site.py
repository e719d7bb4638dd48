"""`iceflow site`: write the keys, the systemd unit and the routes of each host of a deployment."""

from pathlib import Path

import click

from iceflow.cli.commands.node import node
from iceflow.cli.options import PATH


@click.command()
@click.argument("file", metavar="SITE.yaml", type=PATH)
@click.option("--out", required=True, metavar="DIR", type=PATH, help="The site's directory. Keep it: it has the keys.")
@click.option("--renew", is_flag=True, help="Give every host, and the admin, a new key.")
def site(file: Path, out: Path, renew: bool) -> None:
    """Write each host's keys, systemd unit and routes.

    SITE.yaml names the flow's target and parameters, and the hosts with their links and labels. Only files in DIR are
    written. Run it again after each change: it keeps the keys, and says which hosts must be installed again.
    """
    from iceflow.site.description import read_site
    from iceflow.site.writing import write_site

    for line in write_site(read_site(file, node), out, renew=renew):
        click.echo(line, err=True)
