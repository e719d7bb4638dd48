"""Turns the TARGET and the parameters of a command into a program."""

import importlib
from collections.abc import Mapping
from pathlib import Path

import msgspec

from iceflow.config.draft import Draft, FlowBuilder
from iceflow.model.errors import ConfigError, MissingChoice, nearest
from iceflow.model.graph import InstanceId
from iceflow.model.labels import Labels
from iceflow.model.parameters.conversion import from_flag
from iceflow.model.secrets.redaction import remember_parameters
from iceflow.runtime.actors.program import Program


class Target(msgspec.Struct, frozen=True):
    """A target that is ready to run: its program, its application's name, and what `nodes:` gives each node."""

    program: Program
    app: str
    nodes: Mapping[str, tuple[InstanceId, ...]]
    labels: Mapping[str, Labels] = {}
    named_nodes: tuple[str, ...] = ()  # in their written order, including those that have only labels


def load_target(target: str, params: Mapping[str, str], workers: int | None = None) -> Target:
    """Load a bundled app, a YAML file or a Python file. Every mistake raises a `ConfigError`.

    `workers` matters only to a worker program, where it overrides the config's `workers`.
    """
    draft = load_draft(target, params, workers)
    if draft.needed:
        names = list(draft.needed)
        what = f"the parameter {names[0]!r} is" if len(names) == 1 else f"the parameters {', '.join(names)} are"
        raise ConfigError(f"{draft.needed[names[0]]}: {what} missing; add {draft.needed_flags()}")
    assert draft.program is not None
    return Target(draft.program, draft.app, draft.nodes, draft.labels, draft.named_nodes)


def load_draft(target: str, params: Mapping[str, str], workers: int | None = None) -> Draft:
    """Load a target as `load_target` does, but allow required parameters to be missing."""
    remember_parameters(params)
    apps = bundled_apps()
    path = apps.get(target, Path(target))
    if path.is_dir():
        raise ConfigError(f"{target!r} is a directory; name a YAML file, a Python file or a bundled app")
    if not path.exists():
        if path.suffix or path.name != target:
            raise ConfigError(f"there is no file {target}")
        raise ConfigError(f"there is no bundled app or file {target!r}; {nearest(target, apps)}")
    shown = path.name if target in apps else target
    try:
        if path.suffix == ".py":
            return _load_python(path, params, workers or 1)
        from iceflow.config.yaml_config import load_config  # PyYAML takes a while to import

        return load_config(path, shown, params, workers)
    except ConfigError as error:
        if not isinstance(choice := error.__cause__, MissingChoice):
            raise
        return Draft(path.stem, {choice.name: shown}, alternative=choice.alternative)


def bundled_apps() -> dict[str, Path]:
    directory = Path(importlib.import_module("iceflow.configs").__path__[0])
    return {path.stem: path for path in sorted(directory.glob("*.yaml"))}


def _load_python(path: Path, params: Mapping[str, str], workers: int) -> Draft:
    builder = FlowBuilder(path)
    arguments = builder.arguments({name: from_flag(name, text, builder.where) for name, text in params.items()})
    needed = {name: builder.where for name in builder.signature.required if name not in arguments}
    if needed:
        return Draft(path.stem, needed)
    program = builder.program(arguments, workers=workers)
    return Draft(program.graph.name, {}, program)
