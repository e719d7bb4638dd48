"""The options and arguments that several commands share, as decorators."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import AbstractAsyncContextManager
from functools import reduce
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS, MAX_REPLICAS
from iceflow.model.secrets.redaction import without_secrets

if TYPE_CHECKING:
    from iceflow.cluster.console import Console

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")

PATH = click.Path(path_type=Path, readable=False)
_FROM_FILE = "iceflow.param_file"


def combined(*options: Callable[[Any], Any]) -> Callable[[F], F]:
    """Return one decorator that adds all of `options` to a command, in this order."""
    return lambda command: reduce(lambda decorated, option: option(decorated), reversed(options), command)


def _parse_params(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    params: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, as in -p input=book.txt")
        if params.setdefault(key, value) != value:
            first, second = (without_secrets(key, repr(given)) for given in (params[key], value))
            raise click.BadParameter(f"{key} is given twice, as {first} and as {second}")
    return {**context.meta.get(_FROM_FILE, {}), **params}


def _read_param_file(context: click.Context, option: click.Parameter, path: Path | None) -> None:
    """Leave the file's parameters for `_parse_params`, which click calls later because this option is eager."""
    if path is not None:
        from iceflow.config.param_file import read_param_file

        context.meta[_FROM_FILE] = read_param_file(path)


def _parse_failover(context: click.Context, option: click.Parameter, text: str | None) -> float:
    from iceflow.config.failover import parse_failover

    return DEFAULT_FAILOVER_SECONDS if text is None else parse_failover(text)


def forwarder_option(default: str) -> Callable[[F], F]:
    return click.option("--forwarder", metavar="URI", help=f"unix:///path or tcp://host:port. Default: {default}.")


target_options = combined(
    click.argument("target"),
    click.option(
        "-p",
        "--param",
        "params",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_parse_params,
        help="Set one of the target's parameters. May be repeated.",
    ),
    click.option(
        "--param-file",
        metavar="FILE",
        type=PATH,
        is_eager=True,
        expose_value=False,
        callback=_read_param_file,
        help="Set parameters from a YAML mapping, where `ps` does not show them. -p overrides it.",
    ),
)
app_option = click.option("--app", metavar="PREFIX", help="The application's NDN prefix. Default: the flow's name.")
running_options = combined(
    app_option,
    click.option("--report", metavar="FILE", type=PATH, help="Write each instance's counts here, as JSON. May be -."),
    click.option("--trace", metavar="FILE", type=PATH, help="Write the times of each consumed object here."),
)
drop_option = click.option(
    "--drop", metavar="STEP", multiple=True, help="In an upgrade, discard this step's state. May be repeated."
)
changing_options = combined(
    click.option("--upgrade", is_flag=True, help="Go on with the stored state, although the flow has changed."),
    drop_option,
    click.option("--restore", metavar="DIR", type=PATH, help="Begin from this snapshot, with a new state directory."),
)
backup_options = combined(
    click.option(
        "--replicas",
        type=click.IntRange(1, MAX_REPLICAS),
        default=1,
        metavar="N",
        help="How many nodes hold each instance's state, counting the one that runs it. Default: 1.",
    ),
    click.option(
        "--failover",
        metavar="SECONDS",
        callback=_parse_failover,
        help="Let backups take over from a node that has been silent this long, as in 5 or 500ms; or off. "
        f"Default: {DEFAULT_FAILOVER_SECONDS:g}.",
    ),
)
public_option = click.option(
    "--public", is_flag=True, help="Do not encrypt results, so that any NDN client can read them."
)
http_option = click.option(
    "--http",
    metavar="HOST:PORT",
    help="Serve a read-only live page, /metrics, /health and /report.json here. Port 0 picks one.",
)
key_options = combined(
    click.option("--keys", metavar="DIR", type=PATH, help="A directory from `iceflow keys issue`."),
    click.option("--insecure", is_flag=True, help="Use no keys: anyone on the network can forge anything."),
    forwarder_option("NDN_CLIENT_TRANSPORT, then client.conf, then NFD's socket"),
)
# These name a running application and say how to reach it. A command passes their values on to `with_console`.
access_options = combined(
    click.argument("app"),
    key_options,
    click.option("--state", metavar="DIR", type=PATH, help="The --state of an `iceflow run`, in place of these."),
)


def with_console(access: Mapping[str, Any], action: Callable[["Console"], Awaitable[T]]) -> T:
    """Connect to the application that the values of `access_options` name, run `action`, and return its result."""
    import asyncio

    async def connected() -> T:
        async with open_console(**access) as console:
            return await action(console)

    return asyncio.run(connected())


def open_console(
    app: str, keys: Path | None, insecure: bool, forwarder: str | None, state: Path | None
) -> AbstractAsyncContextManager["Console"]:
    """Connect to a running application. The `state` directory of an `iceflow run` supplies keys and a forwarder."""
    from iceflow.cluster.console import connect

    if state is not None:
        from iceflow.local.run_state import forwarder_of

        keys, forwarder = keys or state, forwarder or forwarder_of(state)
    return connect(app, keys, insecure, forwarder)
