"""The public surface, as lines of text. `python -m tests.release.surface` adds what is new to `surface.txt`."""

import ast
import importlib
import inspect
import pkgutil
import re
import sys
import textwrap
from pathlib import Path
from unittest import mock

import click
import yaml

from iceflow.cli.main import cli
from iceflow.config import yaml_actors as config_actors
from iceflow.config import yaml_config as config
from iceflow.model.options import StepOptions
from iceflow.site.description import HOST_KEYS, SITE_KEYS
from iceflow.state.containers import StateDict, StateList
from iceflow.state.disk import DiskRows
from tests.monitor.reports import slow_chain
from tests.monitor.serving import get, serving

ROOT = Path(__file__).parents[2]
STORED = Path(__file__).with_name("surface.txt")
REFERENCE = ROOT / "docs/api.md"

PACKAGES = [
    "iceflow",
    *(f"iceflow.{name}" for name in ["agg", "io", "testing", "testbed", "stream", "sync", "forwarder", "store"]),
]
# Of these, only the call itself and the members given are public.
FOR_SYNC = {
    "iceflow.sync.Endpoint": ["close", "drops"],
    "iceflow.sync.Insecure": [],
    "iceflow.sync.LoopClock": [],
    "iceflow.sync.Registrar": ["multicast", "register"],
    "iceflow.sync.SocketFace": [],
}
# What `State` gives. These cannot be imported, and only the members given are public.
CONTAINERS = {
    StateDict: ["fold", "peek", "peek_items"],
    StateList: ["peek_items"],
    DiskRows: ["commit", "get", "scan", "view"],
}
OWN_PARAMETERS = {
    "serve": "limits",
    "SocketFace": "queue_bytes",
    "Registrar.register": "capture",
    "VirtualClock.call_later": "owner",
}


def current():
    """Each public name, with its parameters or else an empty string."""
    return dict(sorted(_python())) | dict(_commands(cli, "iceflow")) | dict(_configs()) | dict(_routes())


def stored():
    lines = [line.partition("(") for line in STORED.read_text().splitlines() if not line.startswith("#")]
    return {name: bracket + rest for name, bracket, rest in lines}


def broken(old, new):
    """What a program that was written for `old` could no longer rely on."""
    return [
        f"{name}{call} is " + (f"now {name}{new[name]}" if name in new else "gone")
        for name, call in old.items()
        if name not in new or not _accepts(new[name], call)
    ]


def _accepts(new, old):
    """Whether every call that fitted `old` means the same to `new`."""
    if not old or not new:
        return old == new
    before, after = _parameters(old), _parameters(new)
    places = [[name for name, p in each.items() if p.kind < p.KEYWORD_ONLY] for each in (before, after)]
    kept = all(
        name in after
        and after[name].kind in (p.kind, p.POSITIONAL_OR_KEYWORD)
        and p.default in (p.empty, after[name].default)
        for name, p in before.items()
    )
    added = [p for name, p in after.items() if name not in before and p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
    return kept and places[1][: len(places[0])] == places[0] and all(p.default is not p.empty for p in added)


def _parameters(call):
    return inspect.signature(eval(f"lambda {call[1:-1]}: None", {})).parameters


class _Text(str):
    __repr__ = str.__str__


def _call(function, *, method=False):
    """The parameters without annotations. A default that is no literal is `...`."""

    def plain(parameter):
        default = parameter.default
        if type(default) is str and '"' not in default:
            default = _Text(f'"{default}"')
        elif default is list or default is print:
            default = _Text(default.__name__)
        elif default not in (None, parameter.empty) and type(default) not in (bool, int, float, str, tuple):
            default = _Text("...")
        return parameter.replace(annotation=parameter.empty, default=default)

    parameters = list(inspect.signature(function).parameters.values())[method:]
    return str(inspect.Signature([plain(p) for p in parameters if p.name != OWN_PARAMETERS.get(function.__qualname__)]))


def _member(cls, name):
    found = inspect.getattr_static(cls, name, None)
    if isinstance(found, classmethod):
        return _call(getattr(cls, name))
    return _call(found, method=True) if inspect.isfunction(found) else ""


def _members(cls):
    """Also those that are only annotated, or set on `self`."""
    names = set()
    for base in cls.__mro__:
        if base.__module__.startswith("iceflow."):
            names |= {*vars(base), *inspect.get_annotations(base)}
            for node in ast.walk(ast.parse(textwrap.dedent(inspect.getsource(base)))):
                if isinstance(node, ast.Attribute) and isinstance(node.ctx, ast.Store):
                    names |= {node.attr} if ast.unparse(node.value) == "self" else set()
    protocols = {"__getitem__", "__enter__", "__aenter__", "__aiter__"}
    return {name for name in names if not name.startswith("_") or name in protocols}


def not_public():
    """The reference's table of them, as `Class.member`. A constructor is `Class.__init__`."""
    rows = REFERENCE.read_text().partition("\n## Not public\n")[2].splitlines()
    cells = [[re.findall(r"`(\w+)`", cell) for cell in row.split("|")[1:3]] for row in rows if row.startswith("| `")]
    return {f"{cls}.{member}" for classes, members in cells for cls in classes for member in members}


def _python():
    stand_ins = dict.fromkeys(["minindn.apps.application", "minindn.util"], mock.Mock(Application=object))
    with mock.patch.dict(sys.modules, stand_ins):
        mini_ndn = importlib.import_module("iceflow.testbed.minindn").IceFlow
        yield from _class("iceflow.testbed.minindn.IceFlow", mini_ndn, {})
    modules = map(importlib.import_module, PACKAGES)
    exported = {f"{module.__name__}.{name}": getattr(module, name) for module in modules for name in module.__all__}
    for name, value in exported.items():
        if name in FOR_SYNC:
            yield name, _call(value)
            yield from _chosen(name, value, FOR_SYNC[name])
        elif inspect.isclass(value):
            yield from _class(name, value, exported)
        elif callable(value):
            yield name, _call(value)
    for cls, members in CONTAINERS.items():
        yield from _chosen(cls.__name__, cls, members)
    for path in set(re.findall(r"iceflow\.apps\.\w+:\w+", "".join(map(Path.read_text, ROOT.glob("configs/*.yaml"))))):
        value = pkgutil.resolve_name(path)
        yield path, _call(getattr(value, "main", value))


def _chosen(name, cls, members):
    return [(f"{name}.{member}", _member(cls, member)) for member in members if member in _members(cls)]


def _class(name, cls, exported):
    hidden = not_public()
    made_by_users = f"{cls.__name__}.__init__" not in hidden and not issubclass(cls, Exception)
    yield name, _call(cls) if made_by_users else ""
    bases = {label: base for label, base in exported.items() if base is not cls and base in cls.__mro__}
    yield from ((f"{name} is a {label}", "") for label in bases)
    for member in _members(cls).difference(*map(_members, bases.values())):
        if f"{cls.__name__}.{member}" not in hidden:
            yield f"{name}.{member}", "" if member.startswith("_") else _member(cls, member)


def _commands(command, words):
    """A flag's line says what it takes and its default, and a command's line what it requires."""
    needs = [p.opts[-1] if isinstance(p, click.Option) else p.name.upper() for p in command.params if p.required]
    yield " ".join(["$", words, *needs]), ""
    for option in command.params:
        if isinstance(option, click.Option):
            default = f", by default {option.default}" if type(option.default) in (int, str) else ""
            takes = "" if option.is_flag else f" VALUE{'...' * option.multiple}{default}"
            yield from ((f"$ {words}: {flag}{takes}", "") for flag in option.opts)
            yield from ((f"$ {words}: {option.opts[-1]} {one}", "") for one in getattr(option.type, "choices", ()))
    for name, inner in sorted(getattr(command, "commands", {}).items()):
        yield from _commands(inner, f"{words} {name}")


def _configs():
    keys = {
        "step option": StepOptions.__annotations__,
        "config key": config.CONFIG_KEYS,
        "actor key": config_actors.ACTOR_KEYS,
        "edge key": config_actors.EDGE_KEYS,
        "site": SITE_KEYS,
        "site host": HOST_KEYS,
    }
    for file in sorted(ROOT.glob("configs/*.yaml")):
        app = yaml.safe_load(file.read_text())
        params = app["params"]
        if "flow" in app:  # a config cannot list a parameter that may be left unset, since null means "required"
            module, _, name = app["flow"].partition(":")
            build = getattr(importlib.import_module(module), name)
            signature = inspect.signature(getattr(build, "main", build))
            params = {key: None for key, p in signature.parameters.items() if p.default is None} | params
        keys[f"app {file.stem}"] = [key if value is None else f"{key}={value}" for key, value in params.items()]
    return [(f"{kind}: {key}", "") for kind, names in keys.items() for key in sorted(names)]


def _routes():
    """Those that the server lists when it is asked for one that it does not have."""
    with serving(slow_chain()) as port:
        routes = re.findall(r"/[\w./]*", get(port, "/no-such-route").text)
        return [(f"GET {route}", "") for route in routes if get(port, route).status == 200]


def short(name):
    """As the reference writes a Python name: without its package."""
    return name if ":" in name else re.sub(r"^(?:[a-z_]+\.)+", "", name)


def main():
    surface = current()
    if lost := broken(stored(), surface):
        sys.exit("\n".join(["Nothing was recorded, because programs would break:", *lost]))
    header = [line for line in STORED.read_text().splitlines() if line.startswith("#")]
    STORED.write_text("\n".join([*header, *(name + call for name, call in surface.items())]) + "\n")


if __name__ == "__main__":
    main()
