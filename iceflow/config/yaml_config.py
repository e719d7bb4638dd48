"""Reads the top level of a YAML config, which either lists `actors` or names a Python `flow`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from iceflow.api.flow import Flow
from iceflow.config.draft import Draft, FlowBuilder, parse_actor_list
from iceflow.config.scope import ParameterScope, Unresolved
from iceflow.config.user_code import load_object
from iceflow.config.yaml_actors import ActorSection, located, step_options
from iceflow.config.yaml_tree import entries, one_or_many, read_yaml
from iceflow.model.errors import nearest
from iceflow.model.graph import InstanceId
from iceflow.model.labels import Labels, all_of
from iceflow.model.options import check_label, parse_buffer_bytes, parse_buffer_seconds
from iceflow.model.parameters.conversion import Value, from_flag
from iceflow.model.secrets.redaction import remember_parameters
from iceflow.runtime.actors.program import Program

_DEFAULTS = ("prefetch", "buffer_bytes", "buffer_seconds")
CONFIG_KEYS = ("app", "params", "actors", "flow", "workers", "nodes", "dimensions", "public", *_DEFAULTS)
_ONLY_PROGRAMS = "`workers` is for a `flow` that is an @ice.program; give steps and actors `instances`"


def load_config(path: Path, name: str, params: Mapping[str, str], workers: int | None = None) -> Draft:
    """Load the config at `path`. Messages call the file `name`."""
    root = read_yaml(path, name, "a config has `actors` or `flow`")
    for key, value in root.scalars():  # note the secrets first, so that no message can quote one
        if value.text is not None and "${" not in value.text:
            remember_parameters({key: value.text})
    return _ConfigLoader(path, root, params, workers).load()


class _ConfigLoader:
    """Checks the keys of a parsed config, and builds its `Draft`."""

    def __init__(self, path: Path, root: Value, params: Mapping[str, str], workers: int | None) -> None:
        self._workers = workers
        self._path = path
        self._root = root
        self._params = params
        self._top = entries(root, "a config", CONFIG_KEYS)
        self._scope = ParameterScope(self._top.get("params"), params)

    def load(self) -> Draft:
        top, scope = self._top, self._scope
        if ("actors" in top) == ("flow" in top):
            raise top.get("flow", self._root).error("a config has either `actors` or `flow: file.py`")
        for key, value in top.items():
            if key != "params":
                scope.check_references(value)
        nodes = {
            node: entries(body, f"node {node!r}", ("actors", "labels"))
            for node, body in entries(top.get("nodes"), "`nodes`").items()
        }
        app = None
        try:
            if "app" in top:
                app = scope.get(top["app"], str, "`app`")
                with located(top["app"]):
                    Flow(app)
            defaults = step_options(scope, top, app or self._path.stem)
            is_public = defaults.pop("public", False)
            program = self._from_python(app, defaults) if "flow" in top else self._from_actors(app, defaults)
            if program is not None:
                program = program.made_public() if is_public else program
                labels = {node: self._labels(keys["labels"]) for node, keys in nodes.items() if "labels" in keys}
                placed = {
                    node: self._instances(program, one_or_many(keys.get("actors")))
                    for node, keys in nodes.items()
                    if "actors" in keys or "labels" not in keys  # a node that has only labels takes any instance
                }
                return Draft(program.graph.name, scope.needed, program, placed, labels, named_nodes=tuple(nodes))
        except Unresolved:
            pass
        return Draft(app or self._path.stem, scope.needed)

    def _from_actors(self, app: str | None, defaults: Mapping[str, Any]) -> Program | None:
        if "workers" in self._top:
            raise self._top["workers"].error(_ONLY_PROGRAMS)
        for name in self._params:
            if name not in self._scope.names:
                raise self._unknown_flag(name, nearest(name, self._scope.names))
            if name not in self._scope.used:
                raise self._scope.values[name].error(
                    f'-p {name} would have no effect, since nothing refers to it; write "${{{name}}}" where it belongs'
                )
        declared = self._top.get("dimensions")
        dimensions = {
            name: _frozen(self._scope.get(value, Any, f"the dimension {name!r}"))
            for name, value in entries(declared, "`dimensions`").items()
        }
        with located(declared or self._root):
            flow = Flow(app or self._path.stem, dimensions)
        return ActorSection(flow, self._scope, self._path.parent, defaults).program(self._top["actors"])

    def _from_python(self, app: str | None, defaults: Mapping[str, Any]) -> Program | None:
        top, scope = self._top, self._scope
        if "dimensions" in top:
            raise top["dimensions"].error("with `flow`, declare the dimensions in Python: ice.Flow(name, dimensions)")
        file = scope.get(top["flow"], str, "`flow`")
        if not file.endswith(".py") and ":" not in file:
            raise top["flow"].error(f"`flow` names a Python file, relative to the config, or module:function: {file!r}")
        with located(top["flow"]):
            build = None if file.endswith(".py") else load_object(file, self._path.parent)
            builder = FlowBuilder(self._path.parent / file, build)
        takes = builder.signature.takes
        values = {name: value for name, value in scope.values.items() if takes(name) or name not in scope.used}
        for name, where in scope.needed.items():
            if not takes(name) and name not in scope.used:
                values[name] = Value(None, where)  # so that `builder.arguments` refuses it as unknown
        for name, text in self._params.items():
            if name not in scope.names:
                if not takes(name):
                    raise self._unknown_flag(name, builder.signature.hint(name))
                values[name] = from_flag(name, text, builder.where)
        arguments = builder.arguments(values)
        for name in builder.signature.required:
            if name not in arguments:
                scope.needed.setdefault(name, builder.where)
        if "workers" in top and not builder.is_program:
            raise top["workers"].error(_ONLY_PROGRAMS)
        workers = self._workers or (scope.get(top["workers"], int, "`workers`") if "workers" in top else 1)
        return None if scope.needed else _with_defaults(builder.program(arguments, app, workers), defaults)

    def _instances(self, program: Program, items: list[Value]) -> tuple[InstanceId, ...]:
        found: list[InstanceId] = []
        for item in items:
            text = self._scope.get(item, str, "each of a node's `actors`")
            with located(item):
                found += parse_actor_list(program.graph, [text])
        return tuple(dict.fromkeys(found))

    def _labels(self, value: Value) -> Labels:
        found = []
        for item in one_or_many(value):
            text = self._scope.get(item, str, "each of a node's `labels`")
            with located(item):
                found.append(check_label(text))
        return all_of(found)

    def _unknown_flag(self, name: str, hint: str) -> Exception:
        place = self._root.keys.get("params", self._root)
        return place.error(f"there is no parameter {name!r} to set with -p; {hint}")


def _with_defaults(program: Program, defaults: Mapping[str, Any]) -> Program:
    """Apply the config's top-level step options to the actors of a Python flow that do not set their own."""
    buffer_bytes = parse_buffer_bytes(program.graph.name, defaults.get("buffer_bytes"))
    buffer_seconds = parse_buffer_seconds(program.graph.name, defaults.get("buffer_seconds"))
    prefetch = defaults.get("prefetch", True)
    actors = {
        name: replace(
            spec,
            buffer_bytes=spec.buffer_bytes or buffer_bytes,
            buffer_seconds=spec.buffer_seconds or buffer_seconds,
            prefetch=spec.prefetch and prefetch,
        )
        for name, spec in program.graph.actors.items()
    }
    return replace(program, graph=replace(program.graph, actors=actors))


def _frozen(value: Any) -> Any:
    """Turn lists into tuples, at any depth."""
    return tuple(map(_frozen, value)) if isinstance(value, list) else value
