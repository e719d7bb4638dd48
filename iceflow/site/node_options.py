"""Reads a site's `options`, which are further options of the daemon, and checks them against its command."""

from collections.abc import Mapping
from typing import TypeAlias

import click

from iceflow.config.yaml_actors import located
from iceflow.config.yaml_tree import entries, one_or_many
from iceflow.model.errors import nearest
from iceflow.model.parameters.conversion import Value, convert
from iceflow.monitor.http.address import split_address
from iceflow.net.transport.address import parse_uri

NodeOptions: TypeAlias = Mapping[str, list[str]]  # by an option's name without dashes, the arguments that it stands for

_NOT_AN_OPTION = {
    **dict.fromkeys(["app", "workers", "replicas", "failover"], "give it at the top of the file"),
    **dict.fromkeys(["actors", "spare"], "give it directly under a host"),
    **dict.fromkeys(["param", "param-file"], "use `params`"),
    **dict.fromkeys(["name", "keys", "insecure"], "each node has its host's name, and a key for that name"),
    **dict.fromkeys(["upgrade", "drop", "restore"], "it is for one start, and the top of a unit says how to give it"),
    "label": "give the host `labels`",
}
_ONLY_WITH = {"forwarder": "nfd", "listen": "embedded", "peer": "embedded"}  # these take the URIs of forwarders


def read_options(mapping: Value | None, node_command: click.Command, *, uses_nfd: bool) -> NodeOptions:
    known = {
        flag.removeprefix("--"): option
        for option in node_command.params
        for flag in option.opts
        if isinstance(option, click.Option) and flag.startswith("--") and not option.is_eager
    }
    options = {}
    for name, value in entries(mapping, "`options`").items():
        assert mapping is not None
        place = mapping.keys[name]
        if name in _NOT_AN_OPTION:
            raise place.error(f"`{name}` does not belong in `options`; {_NOT_AN_OPTION[name]}")
        if name not in known:
            raise place.error(f"`options` has no key {name!r}; {nearest(name, known.keys() - _NOT_AN_OPTION.keys())}")
        if _ONLY_WITH.get(name) == ("embedded" if uses_nfd else "nfd"):
            raise place.error(f"the option `{name}` needs `forwarder: {_ONLY_WITH[name]}` at the top; or remove it")
        options[name] = _arguments(name, known[name], value)
    return options


def argument_text(value: Value, what: str) -> str:
    """Return a value as text that a command line can hold."""
    text: str = convert(value, str, what)
    if any(character == "\0" or "\ud800" <= character <= "\udfff" for character in text):
        raise value.error(f"{what} has an escape that stands for no character of a command line; remove it")
    return text


def _arguments(name: str, option: click.Option, value: Value) -> list[str]:
    what = f"the option `{name}`"
    if option.is_flag:
        return [f"--{name}"] if convert(value, bool, what) else []
    arguments = []
    for item in one_or_many(value) if option.multiple else [value]:
        text = argument_text(item, what)
        try:
            option.type.convert(text, option, None)
        except click.BadParameter as error:
            raise item.error(f"{what}: {error.message}") from None
        with located(item):
            if name in _ONLY_WITH:
                parse_uri(text, udp=name != "forwarder")
            elif name == "http":
                split_address(text)
        arguments.append(f"--{name}={text}")
    return arguments
