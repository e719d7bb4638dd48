"""Builds a flow from the `actors` section of a config: it makes each actor, and then connects them."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Literal, cast, get_args, get_origin

from iceflow.api.flow import Flow
from iceflow.api.settings import Setting
from iceflow.config.scope import ParameterScope, Unresolved
from iceflow.config.user_code import blamed, load_object
from iceflow.config.yaml_tree import entries, one_or_many
from iceflow.model.errors import ConfigError, GraphError, nearest
from iceflow.model.graph import LINKS
from iceflow.model.options import (
    StepOptions,
    parse_buffer_bytes,
    parse_buffer_seconds,
    parse_instances,
    parse_max_age,
    parse_replicas,
    parse_requires,
    parse_retain,
)
from iceflow.model.parameters.conversion import Signature, Value, convert, literal
from iceflow.model.secrets.patterns import MASK
from iceflow.model.secrets.redaction import remember, separate
from iceflow.model.tags import Tag
from iceflow.operators.calls import fact
from iceflow.operators.connectors.shedding import WhenFull
from iceflow.operators.connectors.sink import SinkActor
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.program import Program

_OPTIONS: dict[str, tuple[Any, Any]] = {  # for each option of a step, its type and the function that checks it
    "instances": (int | dict[str, int] | None, parse_instances),
    "retain": (bool | float | str | None, parse_retain),
    "buffer_bytes": (int | str | None, parse_buffer_bytes),
    "buffer_seconds": (float | str | None, parse_buffer_seconds),
    "prefetch": (bool | None, None),
    "on_error": (str | None, None),
    "public": (bool | None, None),
    "index": (bool | None, None),
    "max_age": (float | str | None, parse_max_age),
    "requires": (list[str] | None, parse_requires),
    "replicas": (int | None, parse_replicas),
}
_SOURCE_KEYS = ("epoch", "when_full", "start")
ACTOR_KEYS = ("run", "with", "from", "name", *_OPTIONS, *_SOURCE_KEYS)
EDGE_KEYS = ("actor", "to", "link", "feedback")


@contextmanager
def located(value: Value, prefix: str = "") -> Iterator[None]:
    """Put the file and line of `value` in front of any `ConfigError` that the block raises."""
    try:
        yield
    except ConfigError as error:
        raise value.error(f"{prefix}{error}") from None


def step_options(scope: ParameterScope, fields: Mapping[str, Value], step: str) -> dict[str, Any]:
    """Convert and check those of `fields` that are options of a step, such as `instances`."""
    options = {}
    for key, (annotation, check) in _OPTIONS.items():
        if key in fields and (option := scope.get(fields[key], annotation, f"`{key}` of {step!r}")) is not None:
            options[key] = option
            if check is not None:
                with located(fields[key]):
                    check(step, option)
    return options


class PlaceholderActor(Actor):
    """Stands for an actor whose arguments need a missing parameter, so that its edges can still be checked."""

    def __init__(self, kind: str, inputs: tuple[str, ...], outputs: tuple[str, ...]) -> None:
        self._kind, self.inputs, self.outputs = kind, inputs, outputs

    def describe(self) -> str:
        return self._kind

    def on_recv(self, port: str, records: list[Any], tag: Tag) -> None:
        raise AssertionError("a flow with a missing parameter was run")


class _Verbatim(str):
    """A string whose `repr` is the string itself. It stands for a value of which only the `repr` is kept."""

    __repr__ = str.__str__


class ActorSection:
    """Adds a config's actors to `flow`. `defaults` are the step options that the config's top level sets."""

    def __init__(self, flow: Flow, scope: ParameterScope, directory: Path, defaults: Mapping[str, Any]) -> None:
        self._flow = flow
        self._scope = scope
        self._directory = directory
        self._defaults = defaults
        self._facts = {name: fact(value.plain()) for name, value in scope.values.items()}
        self._keys: dict[str, Value] = {}  # each actor's key, which gives errors their line
        self._sources: dict[str, type] = {}
        self._edges: set[tuple[str, str]] = set()  # the output and the input of each edge so far
        self._read: set[str] = set()  # the actors that some `from` names
        self._is_complete = True  # False once a part of the graph turns out to need a missing parameter

    def program(self, section: Value) -> Program | None:
        """Return the compiled flow, or None if its graph depends on a missing parameter."""
        actors = {
            name: entries(body, f"actor {name!r}", ACTOR_KEYS) for name, body in entries(section, "`actors`").items()
        }
        if not actors:
            raise section.error("`actors` is empty; start with a source, such as {run: iceflow.io:Lines, with: ...}")
        self._keys = dict(section.keys)
        for name, fields in actors.items():
            with self._if_resolved():
                self._add(name, fields)
        for name, fields in actors.items():
            for edge in one_or_many(fields.get("from")):
                with self._if_resolved():
                    self._connect(name, edge)
        if not self._is_complete:
            return None
        try:
            program = self._flow.compile(self._facts)
        except GraphError as error:
            raise self._keys.get(error.actor or "", section).error(str(error)) from None
        self._refuse_unread_sources(actors)
        return program

    def _refuse_unread_sources(self, actors: Mapping[str, Mapping[str, Value]]) -> None:
        """Refuse a source that nothing reads, since it is probably a sink whose `from` was forgotten.

        A source with `retain` or `index` is allowed, because other flows may read it.
        """
        readable = self._read | {name for name, fields in actors.items() if "retain" in fields or "index" in fields}
        unread = [name for name in self._sources if name not in readable]
        if unread and len(actors) > 1:
            name = unread[-1]  # writers usually come last
            others = "".join(f" (nor {other!r})" for other in unread[:-1])
            remedy = "name it in the `from` of an actor, or give it `retain` if only other flows read it"
            if hasattr(self._sources[name], "as_sink"):
                remedy = f"if it is meant to write, add `from`: the actor that feeds it. Otherwise {remedy}"
            raise self._keys[name].error(
                f"{name!r} has no `from`, so it is a source, but nothing reads it{others}; {remedy}"
            )

    @contextmanager
    def _if_resolved(self) -> Iterator[None]:
        try:
            yield
        except Unresolved:
            self._is_complete = False

    def _add(self, name: str, fields: Mapping[str, Value]) -> None:
        place = self._keys[name]
        if "run" not in fields:
            raise place.error(f"actor {name!r} needs `run`: its class, as module:Name or file.py:Name")
        if "name" in fields and self._scope.get(fields["name"], str, "`name`") != name:
            raise fields["name"].error(f"an actor's name is its key, {name!r}; remove `name`, or change the key")
        reference = self._scope.get(fields["run"], str, f"`run` of {name!r}")
        with located(fields["run"], f"`run` of {name!r}: "):
            cls = load_object(reference, self._directory)
        role = _role(name, reference, cls, fields)
        if role == "source":
            self._sources[name] = cls
        for key in _SOURCE_KEYS:
            if key in fields and role != "source":
                raise fields[key].error(f"`{key}` is for sources, and {name!r} is not one")
        arguments = self._arguments(name, cls, fields)
        options = cast(StepOptions, {**self._defaults, **step_options(self._scope, fields, name), "name": name})
        timing = self._timing(name, fields)
        if arguments is None:
            with located(place):
                self._flow.actor(_placeholder(cls, role), **options)
            return
        with located(fields.get("with", place), f"actor {name!r}: "), blamed(""):
            made = cls(**arguments)
        with located(place), blamed(""):
            if role == "source":
                self._flow.source(made, **timing, **options)
            elif role == "actor":
                self._flow.actor(made, **options)
            else:
                sink = made.as_sink()
                if not sink.splits and parse_instances(name, options.get("instances") or 1)[1] > 1:
                    raise ConfigError(f"sink {name!r} has one writer; remove `instances` from it")
                self._flow.actor(SinkActor(sink), **options)

    def _arguments(self, name: str, cls: type, fields: Mapping[str, Value]) -> dict[str, Any] | None:
        """Return the converted arguments under `with`, or None if one of them needs a missing parameter.

        An argument of the type `Setting` becomes a live setting, and what is written is its default.
        """
        signature = Signature(cls)
        given = entries(fields.get("with"), f"`with` of {name!r}")
        arguments = {}
        for key, value in given.items():
            if not signature.takes(key):
                raise fields["with"].keys[key].error(f"{cls.__name__} has no argument {key!r}; {signature.hint(key)}")
            with suppress(Unresolved):
                what, annotation = f"`{key}` of {name!r}", signature.annotation(key)
                if Setting in (annotation, get_origin(annotation)):
                    default = convert(self._scope.resolve(value), next(iter(get_args(annotation)), Any), what)
                    with located(value):
                        arguments[key] = self._flow.setting(f"{name}.{key}", default)
                    continue
                arguments[key] = signature.convert(key, self._scope.resolve(value), what)
                self._note_argument(f"{name}.{key}", arguments[key], self._scope.referred_to(value))
        for key in signature.required:
            if key not in given:
                raise fields.get("with", self._keys[name]).error(
                    f"{cls.__name__} needs the argument {key!r}; add `with: {{{key}: ...}}` to {name!r}"
                )
        return arguments if len(arguments) == len(given) else None

    def _note_argument(self, name: str, argument: Any, params: Mapping[str, Value]) -> None:
        """Record an argument among the facts that identify the flow, with its secrets masked.

        Secrecy spreads both ways. A secret parameter stays secret in any argument, and any parameter becomes secret if
        it is used as a password.
        """
        given = [secret for key, value in params.items() for secret in separate(key, repr(value.plain()))[1]]
        written, secrets = separate(name, repr(fact(argument)), given)
        remember(secrets)
        self._facts[name] = _Verbatim(written)
        self._facts |= {key: MASK for key, value in params.items() if value.text in secrets}

    def _timing(self, name: str, fields: Mapping[str, Value]) -> dict[str, Any]:
        """Return a source's `epoch`, `when_full` and `start`."""
        types = {"epoch": float | str | None, "when_full": WhenFull}
        timing = {key: self._scope.get(fields[key], types[key], f"`{key}`") for key in types if key in fields}
        self._facts |= {f"{key} of {name}": value for key, value in timing.items()}
        if isinstance(epoch := timing.get("epoch"), str) and type(literal(epoch)) in (int, float):
            timing["epoch"] = float(epoch)  # a number in quotes
        elif isinstance(epoch, str) and epoch != "each":
            with located(fields["epoch"], "`epoch` is a number of seconds or `each`, or names a function: "):
                timing["epoch"] = load_object(timing["epoch"], self._directory)
        if "start" in fields:
            timing["start"] = self._scope.get(fields["start"], Literal["now", "ready"], "`start`")
        return timing

    def _connect(self, name: str, edge: Value) -> None:
        what = f"`from` of {name!r}"
        fields = entries(edge, what, EDGE_KEYS) if isinstance(edge.data, dict) else {"actor": edge}
        if "actor" not in fields:
            raise edge.error(f"{what} needs `actor`: where the records come from")
        source = self._scope.get(fields["actor"], str, what)
        if source not in self._keys and (actor := source.rsplit(".", 1)[0]) not in self._keys:
            raise fields["actor"].error(f"there is no actor {actor!r}; {nearest(actor, self._keys)}")
        to, link, feedback = (
            self._scope.get(fields[key], annotation, f"`{key}`") if key in fields else None
            for key, annotation in (("to", str | None), ("link", str | None), ("feedback", bool | None))
        )
        if link is not None and link not in LINKS:
            raise fields["link"].error(f"there is no link {link!r}; {nearest(link, LINKS)}")
        self._read.add(source if source in self._keys else source.rsplit(".", 1)[0])
        if (ends := (source, f"{name}.{to}")) in self._edges:
            raise edge.error(f"{what} names {source!r} twice, so every record would arrive twice; remove one")
        self._edges.add(ends)
        if self._is_complete:
            with located(fields["actor"]):
                output = self._flow.output(source)
            try:
                self._flow.connect(output, name if to is None else f"{name}.{to}", link, bool(feedback))
            except GraphError as error:
                message = str(error).replace(f"as in {name}.", "as in to: ")
                raise (edge if error.actor else fields.get("to", edge)).error(message) from None


def _role(name: str, reference: str, cls: Any, fields: Mapping[str, Value]) -> str:
    """Return "actor", "source" or "sink". A class that can both read and write is a sink if it has `from`."""
    if isinstance(cls, type) and issubclass(cls, Actor):
        return "actor"
    reads, writes = (isinstance(cls, type) and hasattr(cls, method) for method in ("as_source", "as_sink"))
    if not reads and not writes:
        raise fields["run"].error(f"{reference} is not a subclass of ice.Actor, ice.io.Source or ice.io.Sink")
    if one_or_many(fields.get("from")):
        if not writes:
            raise fields["from"].error(f"{cls.__name__} is a source and takes no input; remove `from` from {name!r}")
        return "sink"
    if "from" in fields and writes:
        raise fields["from"].error(f"`from` of {name!r} is empty; name the actor that feeds it, or remove `from`")
    if not reads:
        raise fields["run"].error(f"{cls.__name__} is a sink, so {name!r} needs `from`: the actor that feeds it")
    return "source"


def _placeholder(cls: Any, role: str) -> PlaceholderActor:
    """Return a placeholder with the ports of `cls`. Raise `Unresolved` if only an instance would show them."""
    if role != "actor":
        return PlaceholderActor(f"{role} {cls.__name__}", *(((), ("out",)) if role == "source" else (("in",), ())))
    constructors = [getattr(vars(base).get("__init__"), "__code__", None) for base in cls.__mro__]
    if any(code and {"inputs", "outputs"} & set(code.co_names) for code in constructors):
        raise Unresolved  # its ports may depend on its arguments
    if not isinstance(cls.inputs, tuple | list) or not isinstance(cls.outputs, tuple | list):
        raise Unresolved
    return PlaceholderActor(
        cls.__qualname__, () if cls.on_recv is Actor.on_recv else tuple(cls.inputs), tuple(cls.outputs)
    )
