"""The arguments that several commands share."""

from collections.abc import Callable
from contextlib import AbstractAsyncContextManager
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from iceflow.model.secrets.facts import without_secrets

if TYPE_CHECKING:
    from iceflow.cluster.console import Console

F = TypeVar("F", bound=Callable[..., Any])

PATH = click.Path(path_type=Path, readable=False)


def target_options(command: F) -> F:
    """Gives the command `target: str` and `params: dict[str, str]`."""
    command = click.option(
        "-p",
        "--param",
        "params",
        multiple=True,
        metavar="KEY=VALUE",
        callback=_parse_params,
        help="Set one of the target's parameters. May be repeated.",
    )(command)
    return click.argument("target")(command)


def _parse_params(context: click.Context, option: click.Parameter, pairs: tuple[str, ...]) -> dict[str, str]:
    params: dict[str, str] = {}
    for pair in pairs:
        key, equals, value = pair.partition("=")
        if not key or not equals:
            raise click.BadParameter(f"{pair!r} is not KEY=VALUE, as in -p input=book.txt")
        if params.setdefault(key, value) != value:
            first, second = (without_secrets(key, repr(given)) for given in (params[key], value))
            raise click.BadParameter(f"{key} is given twice, as {first} and as {second}")
    return params


def _apply(command: F, *options: Callable[[F], F]) -> F:
    for option in reversed(options):
        command = option(command)
    return command


def forwarder_option(default: str) -> Callable[[F], F]:
    return click.option("--forwarder", metavar="URI", help=f"unix:///path or tcp://host:port. Default: {default}.")


def running_options(command: F) -> F:
    """Gives the command `app: str | None` and `report: Path | None`."""
    return _apply(
        command,
        click.option("--app", metavar="PREFIX", help="The application's NDN prefix. Default: the flow's name."),
        click.option(
            "--report", metavar="FILE", type=PATH, help="Write each instance's counts here, as JSON. May be -."
        ),
    )


def public_option(command: F) -> F:
    """Gives the command `public: bool`."""
    meaning = "Do not encrypt results, so that any NDN client can read them."
    return click.option("--public", is_flag=True, help=meaning)(command)


def http_option(command: F) -> F:
    """Gives the command `http: str | None`, for `iceflow.monitor.http.address.listen_at`."""
    meaning = "Serve a read-only live page, /metrics, /health and /report.json here. Port 0 picks one."
    return click.option("--http", metavar="HOST:PORT", help=meaning)(command)


def key_options(command: F) -> F:
    """Gives the command `keys: Path | None`, `insecure: bool` and `forwarder: str | None`."""
    return _apply(
        command,
        click.option("--keys", metavar="DIR", type=PATH, help="A directory from `iceflow keys issue`."),
        click.option("--insecure", is_flag=True, help="Use no keys: anyone on the network can forge anything."),
        forwarder_option("NDN_CLIENT_TRANSPORT, then client.conf, then NFD's socket"),
    )


def access_options(command: F) -> F:
    """The APP argument, and the ways to reach it, as `open_console` takes them."""
    return _apply(
        command,
        click.argument("app"),
        key_options,
        click.option("--state", metavar="DIR", type=PATH, help="The --state of an `iceflow run`, in place of these."),
    )


def open_console(
    app: str, keys: Path | None, insecure: bool, forwarder: str | None, state: Path | None
) -> AbstractAsyncContextManager["Console"]:
    """Connect to a running application. The `state` directory of an `iceflow run` supplies keys and a forwarder."""
    from iceflow.cluster.console import connect

    if state is not None:
        from iceflow.local.run_state import forwarder_of

        keys, forwarder = keys or state, forwarder or forwarder_of(state)
    return connect(app, keys, insecure, forwarder)
