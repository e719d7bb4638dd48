"""The options that the testbed's commands share, and how they choose a back end and draw their plots."""

import logging
import math
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import click

from iceflow.cli.options import backup_options, combined
from iceflow.model.errors import ConfigError, IceFlowError

if TYPE_CHECKING:
    from iceflow.testbed import Network

log = logging.getLogger("iceflow")

T = TypeVar("T")

BACKENDS = click.Choice(["minindn", "netns", "local"])


def _parse_places(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    from iceflow.testbed.running.placement import parse_places

    try:
        return parse_places(pairs)
    except ConfigError as error:
        raise click.BadParameter(str(error)) from None


def _check_timeout(context: click.Context, option: click.Parameter, seconds: float | None) -> float | None:
    if seconds is not None and math.isnan(seconds):
        raise ConfigError("--timeout is a number of seconds, not nan")
    return seconds


embedded_option = click.option(
    "--embedded", is_flag=True, help="Use the embedded forwarder even where NFD is installed."
)
# These are the keyword arguments of `Application`, under the same names.
application_options = combined(
    click.option(
        "--place",
        multiple=True,
        metavar="ACTOR=HOST",
        callback=_parse_places,
        help="Put an actor, an instance such as B/2, or * for the rest, on a host; or spread it, as in B=c,d. "
        "May be repeated.",
    ),
    click.option(
        "--fault",
        "faults",
        multiple=True,
        metavar="FAULT",
        help="Such as 'cut a:b at=4s for=5s', 'set a:b bw=2 at=5s', 'kill-node c at=500kB for=1s' or "
        "'kill-forwarder b at=4s'. May be repeated.",
    ),
    click.option("--duration", metavar="TIME", help="End well this long after starting the nodes, as in 30s."),
    click.option(
        "--sample",
        metavar="TIME",
        help="Write the links' bytes by kind of packet and the forwarders' counters to samples.csv this often, "
        "as in 250ms.",
    ),
    click.option("--warm-up", metavar="TIME", help="Leave the sources' first records out of the latencies, as in 1s."),
    click.option("--workers", type=click.IntRange(1), metavar="N", help="How many workers a worker program has."),
    backup_options,
)
network_options = combined(
    click.option("--backend", type=BACKENDS, help="Default: the first that can run."),
    click.option("--routing", type=click.Choice(["static", "nlsr"]), default="static", help="NLSR needs minindn."),
    embedded_option,
)
timeout_option = click.option(
    "--timeout",
    type=click.FloatRange(0),
    metavar="SECONDS",
    callback=_check_timeout,
    help="Fail if the flow takes longer.",
)


def log_network(network: "Network", *, asked: bool) -> None:
    from iceflow.testbed.topology import host_spec

    reasons = "; ".join(f"not {name}: {why}" for name, why in network.passed_over.items())
    why = "as asked" if asked else f"the first that can run ({reasons})" if reasons else "the first that can run"
    log.info("back end %s, %s", network.backend, why)
    log.info("the delay, loss and bandwidth of the links in %s are applied in user space", network.topology.name)
    for host in network.topology.hosts:
        if limits := host_spec(network.topology, host).describe_limits():
            log.info("host %s has %s", host, limits)


def try_to_plot(plot: Callable[[T, Path], object], data: T, path: Path) -> bool:
    """Return whether the plot was written. It is skipped if matplotlib is not installed."""
    try:
        plot(data, path)
    except ImportError:
        log.info("there is no plot without matplotlib; install iceflow[plot]")
        return False
    except OSError as error:
        raise IceFlowError(f"the plot cannot be written to {error.filename or path}: {error.strerror}") from None
    return True
