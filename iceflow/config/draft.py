"""The parts of loading a target that Python files and YAML configs share."""

import inspect
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import msgspec

from iceflow.api.flow import Flow
from iceflow.api.runner import only_building
from iceflow.config.user_code import blamed, load_file, short_path
from iceflow.model.errors import ConfigError, nearest
from iceflow.model.graph import Graph, InstanceId
from iceflow.model.labels import Labels
from iceflow.model.parameters.conversion import Signature, Value
from iceflow.model.secrets.redaction import remember, separate
from iceflow.operators.calls import fact
from iceflow.runtime.actors.program import Program


class Draft(msgspec.Struct, frozen=True):
    """A target, loaded as far as the given parameters allow. It can run only if `needed` is empty."""

    app: str
    needed: Mapping[str, str]  # each required parameter that was not given, and where it is declared
    program: Program | None = None  # None if the graph depends on a missing parameter
    nodes: Mapping[str, tuple[InstanceId, ...]] = {}  # the lists in the config's `nodes:`
    labels: Mapping[str, Labels] = {}  # the labels there, by node
    alternative: str | None = None  # a parameter that may be given in place of the needed one
    named_nodes: tuple[str, ...] = ()  # all the names in `nodes:`, in their written order

    def needed_flags(self) -> str:
        flags = " ".join(f"-p {name}=..." for name in self.needed)
        return f"{flags} or -p {self.alternative}=..." if self.alternative else flags


class FlowBuilder:
    """Makes a program by calling a user's `build(**params)` function, or by compiling their `@ice.program`.

    That function or program is `build` if it is given, and is otherwise looked up in the file at `path`.
    """

    def __init__(self, path: Path, build: Any = None) -> None:
        self._build: Any = build or _target_in(path)
        self.is_program = _is_program(self._build)
        function = self._build.main if self.is_program else self._build
        if not callable(function):
            raise ConfigError(
                f"{path}:1: this file defines no function `build` that returns an ice.Flow, and no @ice.program"
            )
        code = getattr(inspect.unwrap(function), "__code__", None)
        self.where = f"{short_path(code.co_filename)}:{code.co_firstlineno}" if code else f"{path}:1"
        self.signature = Signature(function, skip=int(self.is_program))
        self._name = "the program" if self.is_program else "`build`"

    def arguments(self, values: Mapping[str, Value]) -> dict[str, Any]:
        """Convert the parameters to the types that the function asks for, and refuse unknown ones."""
        for name, value in values.items():
            if not self.signature.takes(name):
                raise value.error(f"{self._name} has no parameter {name!r}; {self.signature.hint(name)}")
        return {name: self.signature.convert(name, value, f"parameter {name!r}") for name, value in values.items()}

    def program(self, arguments: Mapping[str, Any], name: str | None = None, workers: int = 1) -> Program:
        """Call the function and compile its flow. `name` replaces the flow's own name."""
        facts = {key: fact(value) for key, value in (self.signature.defaults | dict(arguments)).items()}
        for key, value in facts.items():
            remember(separate(key, repr(value))[1])  # note the secrets before an error in `build` can quote one
        with blamed(self.where), only_building():
            if self.is_program:
                compiled: Program = self._build.compile(workers, arguments, name)
                return compiled
            flow = self._build(**arguments)
            if not isinstance(flow, Flow):
                raise ConfigError(f"`build` must return its ice.Flow, not {type(flow).__name__}")
            if name is not None:
                flow.name = name
            return flow.compile(facts)


def _is_program(value: object) -> bool:
    from iceflow.programs.program import WorkerProgram  # a config of actors starts sooner without it

    return isinstance(value, WorkerProgram)


def _target_in(path: Path) -> Any:
    """Return the file's `build`, or else its only `@ice.program`, or else None."""
    module = load_file(path)
    programs = {id(found): found for found in vars(module).values() if _is_program(found)}
    if hasattr(module, "build") or not programs:
        return getattr(module, "build", None)
    if len(programs) > 1:
        names = ", ".join(found.name for found in programs.values())
        raise ConfigError(
            f"{path}:1: this file has several programs ({names}); keep one, or name one in a config's `flow`"
        )
    return programs.popitem()[1]


def parse_actor_list(graph: Graph, items: Iterable[str]) -> tuple[InstanceId, ...]:
    """Return the instances that `items` name, as in `--actors A,B/2`.

    `A` stands for every instance that A starts with, and `B/2` for instance 2 of B. An item may list several, separated
    by commas.
    """
    found: dict[InstanceId, None] = {}
    for item in [items] if isinstance(items, str) else items:
        for part in [item] if item in graph.actors else item.split(","):
            if part.strip():
                found |= dict.fromkeys(_instances(graph, part.strip()))
    return tuple(found)


def _instances(graph: Graph, item: str) -> list[InstanceId]:
    if item in graph.actors:
        return graph.actors[item].ids
    name, _, number = item.rpartition("/") if "/" in item else (item, "", "")
    if name not in graph.actors:
        raise ConfigError(f"there is no actor {name!r}; {nearest(name, graph.actors)}")
    most = graph.actors[name].max_instances
    if not re.fullmatch(r"[0-9]{1,9}", number) or not 1 <= int(number) <= most:
        valid = f"its instances are 1 to {most}" if most > 1 else "its only instance is 1"
        raise ConfigError(f"actor {name!r} has no instance {number!r}; {valid}")
    return [InstanceId(name, int(number))]
