"""`iceflow testbed experiment`."""

import logging
import signal
from pathlib import Path

import click

from iceflow.cli.options import PATH
from iceflow.cli.output import log_to_stderr, report_writer
from iceflow.model.errors import IceFlowError

log = logging.getLogger("iceflow")

EXPERIMENTS = ("word-count", "goodput", "sharing", "latency", "sync-traffic", "partition", "scale-out")


@click.command()
@click.argument("name", type=click.Choice(EXPERIMENTS), metavar="NAME")
@click.option("--out", metavar="DIR", type=PATH, help="A new directory for the result, plot and logs. Default: NAME.")
@click.option(
    "--backend",
    type=click.Choice(["minindn", "netns", "local"]),
    help="Only netns has TCP beside IceFlow. Default: the first that can run.",
)
@click.option("--embedded", is_flag=True, help="Use the embedded forwarder even where NFD is installed.")
@click.option("--quick", is_flag=True, help="Only see that it works: a few seconds, too small to measure.")
def experiment(name: str, out: Path | None, backend: str | None, embedded: bool, quick: bool) -> None:
    """Measure one of IceFlow's claims, and write NAME.json and NAME.svg.

    NAME is word-count, goodput, sharing, latency, sync-traffic, partition or scale-out.
    """
    from iceflow.testbed import experiments
    from iceflow.testbed.experiments.lab import Lab
    from iceflow.testbed.processes import make_out

    log_to_stderr(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    out = out or Path(name)
    lab = Lab(out / "logs", backend=backend, embedded=embedded, quick=quick)
    make_out(out)
    log.info("back end %s", lab.backend)
    result = experiments.run(name, lab)
    report_writer(out / f"{name}.json")(result)
    log.info("all outputs were exact")
    click.echo(out / f"{name}.json")
    try:
        experiments.plot(result, out / f"{name}.svg")
    except ImportError:
        log.info("there is no plot without matplotlib; install iceflow[plot]")
    except OSError as error:
        raise IceFlowError(f"the plot cannot be written to {out}: {error.strerror}") from None
    else:
        click.echo(out / f"{name}.svg")
