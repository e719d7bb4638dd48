"""`iceflow testbed run` and `iceflow testbed experiment`."""

import contextlib
import logging
import math
import sys
from collections.abc import Callable
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

import click

from iceflow.cli.options import PATH, running_options, target_options
from iceflow.cli.output import interrupt_on_termination, log_to_stderr, report_writer
from iceflow.model.errors import ConfigError, IceFlowError

if TYPE_CHECKING:
    from iceflow.testbed import Network

log = logging.getLogger("iceflow")

EXPERIMENTS = ("word-count", "goodput", "sharing", "latency", "sync-traffic", "partition", "scale-out")

_BACKENDS = click.Choice(["minindn", "netns", "local"])
_FORWARDERS = {"nfd": "NFD", "embedded": "the embedded forwarder"}


@click.group()
def testbed() -> None:
    """Run applications on emulated networks."""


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
@click.option("--backend", type=_BACKENDS, help="Default: the first that can run.")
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
    from iceflow.testbed.processes import make_output_directory, uninterrupted

    log_to_stderr(logging.INFO)
    interrupt_on_termination()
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
        make_output_directory(out)
    write_report = report_writer(report)
    _log_backend(network, asked=backend is not None)
    with network, contextlib.ExitStack() as stack:
        hosts = ", ".join(f"{instance} on {host}" for instance, host in application.places.items())
        log.info("the network is up, with %s; %s", _FORWARDERS[network.forwarder], hosts)
        files: list[IO[bytes]] = []
        if out is not None or not sys.stdout.isatty():  # nodes write to a terminal directly, as they may draw a table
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
                    _save_report(outcome, write_report, out)
    _log_summary(outcome)


def _log_backend(network: "Network", *, asked: bool) -> None:
    reasons = "; ".join(f"not {name}: {why}" for name, why in network.passed_over.items())
    why = "as asked" if asked else f"the first that can run ({reasons})" if reasons else "the first that can run"
    log.info("back end %s, %s", network.backend, why)
    log.info("the delay, loss and bandwidth of the links in %s are applied in user space", network.topology.name)


def _save_report(report: dict[str, Any], write: Callable[[dict[str, Any]], None], out: Path | None) -> None:
    write(report)
    if out is None:
        return
    report_writer(out / "report.json")(report)
    from iceflow.testbed.running.reports import plot_links

    _try_to_plot(plot_links, report, out / "links.svg")


def _try_to_plot(plot: Callable[[dict[str, Any], Path], None], data: dict[str, Any], path: Path) -> bool:
    """Return whether the plot was written. It is skipped if matplotlib is not installed."""
    try:
        plot(data, path)
    except ImportError:
        log.info("there is no plot without matplotlib; install iceflow[plot]")
        return False
    except OSError as error:
        raise IceFlowError(f"the plot cannot be written to {path.parent}: {error.strerror}") from None
    return True


def _log_summary(report: dict[str, Any]) -> None:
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


@testbed.command()
@click.argument("name", type=click.Choice(EXPERIMENTS), metavar="NAME")
@click.option("--out", metavar="DIR", type=PATH, help="A new directory for the result, plot and logs. Default: NAME.")
@click.option("--backend", type=_BACKENDS, help="Only netns has TCP beside IceFlow. Default: the first that can run.")
@click.option("--embedded", is_flag=True, help="Use the embedded forwarder even where NFD is installed.")
@click.option("--quick", is_flag=True, help="Only see that it works: a few seconds, too small to measure.")
def experiment(name: str, out: Path | None, backend: str | None, embedded: bool, quick: bool) -> None:
    """Measure one of IceFlow's claims, and write NAME.json and NAME.svg.

    NAME is word-count, goodput, sharing, latency, sync-traffic, partition or scale-out.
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
    if _try_to_plot(experiments.plot, result, out / f"{name}.svg"):
        click.echo(out / f"{name}.svg")
