"""The arguments that several commands share."""

from collections.abc import Callable
from typing import Any, TypeVar

import click

F = TypeVar("F", bound=Callable[..., Any])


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
            raise click.BadParameter(f"{key} is given twice, as {params[key]!r} and as {value!r}")
    return params
