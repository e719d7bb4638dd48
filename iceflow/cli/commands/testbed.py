"""`iceflow testbed`."""

import contextlib
import logging
import math
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from iceflow.cli.experiment import experiment
from iceflow.cli.options import PATH, running_options, target_options
from iceflow.cli.output import log_to_stderr, report_writer
from iceflow.model.errors import ConfigError, IceFlowError

if TYPE_CHECKING:
    from iceflow.testbed import Network

log = logging.getLogger("iceflow")

_FORWARDERS = {"nfd": "NFD", "embedded": "the embedded forwarder"}


@click.group()
def testbed() -> None:
    """Run applications on emulated networks."""


testbed.add_command(experiment)


def _parse_places(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    places: dict[str, str] = {}
    for pair in pairs:
        actor, _, host = pair.rpartition("=")
        if not actor or not host:
            raise click.BadParameter(f"{pair!r} is not ACTOR=HOST, as in --place word-count=b")
        if places.setdefault(actor, host) != host:
            raise click.BadParameter(f"{actor} is placed twice; to spread it, write {actor}={places[actor]},{host}")
    return places


@testbed.command()
@click.argument("topology")
@target_options
@click.option(
    "--place",
    "places",
    multiple=True,
    metavar="ACTOR=HOST",
    callback=_parse_places,
    help="Put an actor, or an instance such as B/2, on a host; or spread it, as in B=c,d. May be repeated.",
)
@click.option(
    "--fault",
    "faults",
    multiple=True,
    metavar="FAULT",
    help="Such as 'cut a:b at=4s for=5s', 'kill-node c at=500kB for=1s' or 'kill-forwarder b at=4s'. May be repeated.",
)
@click.option("--backend", type=click.Choice(["minindn", "netns", "local"]), help="Default: the first that can run.")
@click.option("--routing", type=click.Choice(["static", "nlsr"]), default="static", help="NLSR needs minindn.")
@click.option("--embedded", is_flag=True, help="Use the embedded forwarder even where NFD is installed.")
@click.option("--seed", default=0, metavar="N", help="Decides which packets are lost.")
@click.option("--timeout", type=click.FloatRange(0), metavar="SECONDS", help="Fail if the flow takes longer.")
@click.option("--workers", type=click.IntRange(1), metavar="N", help="How many workers a worker program has.")
@click.option("--out", metavar="DIR", type=PATH, help="Keep the results, the logs, the report and a plot here.")
@running_options
def run(
    topology: str,
    target: str,
    params: dict[str, str],
    places: dict[str, str],
    faults: tuple[str, ...],
    backend: str | None,
    routing: str,
    embedded: bool,
    seed: int,
    timeout: float | None,
    workers: int | None,
    out: Path | None,
    app: str | None,
    report: Path | None,
) -> None:
    """Run TARGET on the network of a Mini-NDN file, or on pair, chain, dumbbell or campus."""
    from iceflow.compile.overwriting import refuse_overwriting
    from iceflow.testbed import Application, Network
    from iceflow.testbed.processes import make_out, uninterrupted

    log_to_stderr(logging.INFO)
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, signal.default_int_handler)
    if timeout is not None and math.isnan(timeout):
        raise ConfigError("--timeout is a number of seconds, not nan")
    application = Application(topology, target, params, place=places, faults=faults, app=app, workers=workers)
    network = Network(
        application.topology, application.app, backend=backend, routing=routing, embedded=embedded, out=out, seed=seed
    )
    if report is not None:
        refuse_overwriting(application.program.actors, str(report))
        if report.exists() and Path(topology).is_file() and report.samefile(topology):
            raise ConfigError(f"--report would write over the topology {topology}; write to another file")
    if out is not None:
        make_out(out)
    write_report = report_writer(report)
    _introduce(network, asked=backend is not None)
    with network, contextlib.ExitStack() as stack:
        hosts = ", ".join(f"{instance} on {host}" for instance, host in application.places.items())
        log.info("the network is up, with %s; %s", _FORWARDERS[network.forwarder], hosts)
        files: list[IO[bytes]] = []
        if out is not None or not sys.stdout.isatty():  # a terminal is left to the nodes, which may draw a table
            files.append(open(1, "wb", closefd=False))  # noqa: SIM115
        if out is not None:
            files.append(stack.enter_context((out / "results.txt").open("wb")))
        try:
            with uninterrupted():
                application.start(network, files or None)
            application.wait(timeout)
        except BrokenPipeError:
            raise
        except OSError as error:
            raise IceFlowError(f"the results cannot be written: {error.strerror}") from None
        finally:
            with uninterrupted():
                application.stop()
                if application.nodes:
                    outcome = application.report()
                    _keep(outcome, write_report, out)
    _conclude(outcome)


def _introduce(network: "Network", *, asked: bool) -> None:
    reasons = "; ".join(f"not {name}: {why}" for name, why in network.passed_over.items())
    why = "as asked" if asked else f"the first that can run ({reasons})" if reasons else "the first that can run"
    log.info("back end %s, %s", network.backend, why)
    log.info("the delay, loss and bandwidth of the links in %s are applied in user space", network.topology.name)


def _keep(report: dict[str, Any], write: Callable[[dict[str, Any]], None], out: Path | None) -> None:
    write(report)
    if out is None:
        return
    report_writer(out / "report.json")(report)
    try:
        from iceflow.testbed.plot import plot_links
    except ImportError:
        log.info("there is no plot without matplotlib; install iceflow[plot]")
        return
    try:
        plot_links(report, out / "links.svg")
    except OSError as error:
        raise IceFlowError(f"the plot cannot be written to {out}: {error.strerror}") from None


def _conclude(report: dict[str, Any]) -> None:
    ends = [end for link in report["links"].values() for end in link["from"].values()]
    carried, packets = sum(end["bytes"] for end in ends), sum(end["packets"] for end in ends)
    dropped = sum(end["lost"] + end["overflowed"] + end["blocked"] for end in ends)
    log.info(
        f"done in {report['seconds']:.1f} s; the links carried {carried:,} bytes in {packets:,} packets, "
        f"and dropped {dropped:,}"
    )
    for fault in report["faults"]:
        if fault["began"] is None:
            log.warning("the flow was done before the fault %r was due", fault["fault"])
    if missed := report["emulator"]["missed"]:
        log.warning("%d more packets were lost because this machine could not keep up", missed)
