"""`iceflow testbed experiment`: measure one of IceFlow's claims."""

import logging
from pathlib import Path

import click

from iceflow.cli.commands.testbed.shared import BACKENDS, embedded_option, try_to_plot
from iceflow.cli.options import PATH
from iceflow.cli.output import interrupt_on_termination, log_to_stderr, report_writer

log = logging.getLogger("iceflow")

EXPERIMENTS = ("word-count", "goodput", "sharing", "latency", "sync-traffic", "partition", "scale-out", "failover")


@click.command()
@click.argument("name", type=click.Choice(EXPERIMENTS), metavar="NAME")
@click.option("--out", metavar="DIR", type=PATH, help="A new directory for the result, plot and logs. Default: NAME.")
@click.option("--backend", type=BACKENDS, help="Only netns has TCP beside IceFlow. Default: the first that can run.")
@embedded_option
@click.option("--quick", is_flag=True, help="Only see that it works: a few seconds, too small to measure.")
def experiment(name: str, out: Path | None, backend: str | None, embedded: bool, quick: bool) -> None:
    """Measure one of IceFlow's claims, and write NAME.json and NAME.svg.

    NAME is word-count, goodput, sharing, latency, sync-traffic, partition, scale-out or failover.
    """
    from iceflow.testbed import experiments
    from iceflow.testbed.experiments.lab import Lab
    from iceflow.testbed.processes import make_output_directory

    log_to_stderr(logging.INFO)
    interrupt_on_termination()
    out = out or Path(name)
    lab = Lab(out / "logs", backend=backend, embedded=embedded, quick=quick)
    make_output_directory(out)
    log.info("back end %s", lab.backend)
    result = experiments.run(name, lab)
    report_writer(out / f"{name}.json")(result)
    log.info("all outputs were exact")
    click.echo(out / f"{name}.json")
    if try_to_plot(experiments.plot, result, out / f"{name}.svg"):
        click.echo(out / f"{name}.svg")
