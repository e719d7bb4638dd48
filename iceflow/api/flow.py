"""`Flow`: a graph of steps and actors."""

import math
import os
import shutil
import tempfile
import weakref
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Any, Literal, TypeVar, Unpack

from iceflow.api.loops import Loop
from iceflow.api.runner import building, run_program
from iceflow.api.side_inputs import Cached
from iceflow.api.tset import TSet
from iceflow.api.wired import Wired
from iceflow.codec.types.record_classes import forget_classes
from iceflow.compile.overwriting import refuse_overwriting
from iceflow.compile.wiring import Port, Wiring
from iceflow.model.errors import ConfigError, GraphError, RecordError
from iceflow.model.graph import Link
from iceflow.model.options import StepOptions
from iceflow.model.secrets.facts import without_secrets
from iceflow.model.tags import Value, check_value, first_tag, tag_words
from iceflow.operators.basic import Forward
from iceflow.operators.connectors.sink import SinkActor, with_sink_inputs
from iceflow.operators.connectors.source import Epochs, SourceActor
from iceflow.operators.connectors.spooling import Replay, ResultSpool, spooled
from iceflow.runtime.actors.actor import Actor
from iceflow.runtime.actors.connectors import Readable, files_of
from iceflow.runtime.actors.program import Program

T = TypeVar("T")



class Flow:
    """A dataflow. Building it runs nothing. `name` is its NDN prefix, unless another is given when it is run."""

    def __init__(self, name: str, dimensions: Mapping[str, Value] | None = None) -> None:
        if not isinstance(name, str) or not name.strip("/"):
            raise GraphError(f"a flow needs a name, such as 'word-count', not {name!r}")
        self.name = name
        self.dimensions = dict(dimensions or {})
        self._wiring = Wiring()
        self._own_actors: list[str] = []  # the user's: they may have effects, whether or not anything reads them
        self._uncomputed: list[str] = []  # the caches that no run has filled yet
        self._spent: set[str] = set()  # the actors before a filled cache: they run again only if something needs them
        self._written: dict[str, Path | None] = {}  # the sinks that a run has completed, and that run's state
        self._drained: dict[int, Path | None] = {}  # the descriptors that a run has used up, and that run's state
        self._loops: dict[tuple[int, ...], Loop] = {}
        try:
            for dimension, default in self.dimensions.items():
                if not isinstance(dimension, str) or not dimension.isidentifier() or dimension in ("epoch", "loops"):
                    raise GraphError(f"a tag dimension needs an identifier other than epoch and loops: {dimension!r}")
                check_value(dimension, default)
            tag_words(first_tag(self.dimensions))
        except RecordError as error:
            raise GraphError(str(error)) from None

    def source(
        self,
        src: Readable[T],
        epoch: Epochs = None,
        when_full: Literal["wait", "drop"] = "wait",
        **options: Unpack[StepOptions],
    ) -> TSet[T]:
        """The records of `src`. `epoch` is seconds, or a function from a record to a number that never falls."""
        if not hasattr(src, "as_source") or isinstance(src, type):
            raise GraphError(
                f"flow.source takes a source, such as ice.io.Lines(path) or ice.io.Items(records), "
                f"not {type(src).__name__}"
            )
        source = src.as_source()
        if when_full == "drop" and options.get("buffer_seconds") is None:
            options["buffer_seconds"] = math.inf  # it drops only what no buffer holds
        name = self._wiring.add(SourceActor(source, epoch, when_full), "source", options)
        spec = self._wiring.specs[name]
        if spec.max_instances > 1 and not source.splits:
            raise GraphError(f"source {name!r} cannot be split between instances; give them to the next step", name)
        if spec.max_instances > spec.instances:
            raise GraphError(f"source {name!r} is split once and for all; give `instances` as one number", name)
        return TSet[T](self, ())._out_of(name)

    def actor(self, actor: Actor, **options: Unpack[StepOptions]) -> str:
        """Add an actor, of which each instance gets a copy, to the loop body being built if any. Returns its name."""
        name = self._wiring.add(actor, type(actor).__name__.lower(), options, loops=self._wiring.open_loops)
        self._own_actors.append(name)
        return name

    def connect(self, source: str | TSet[Any], target: str, link: Link | None = None, feedback: bool = False) -> None:
        """Wire an output to an input. Each is `actor.port`, or the name of an actor that has only one."""
        tset = source if isinstance(source, TSet) else self.output(source)
        tset._feed(self, self._wiring.find(target, "input"), link, feedback=feedback)

    def output(self, port: str) -> TSet[Any]:
        """What an actor sends on an output, for further steps."""
        found = self._wiring.find(port, "output")
        return TSet(self, (found,), loops=self._wiring.specs[found.actor].loops)

    def compile(self, params: Mapping[str, object] | None = None) -> Program:
        """Check the whole graph. `params` are whatever it was built from; nodes must agree on all but secrets.

        Unnamed steps that lead to no sink or actor are left out, unless there is none at all.
        """
        return self._compiled(self._needed(), params)

    def run(
        self, workers: int = 1, state: str | PathLike[str] | None = None, timeout: float | None = None
    ) -> dict[str, Any]:
        """Run on `workers` processes until the flow is done, and return the report. Raises `FlowError`."""
        return self._run(self._needed(), workers, state, timeout)

    # What TSets ask of their flow. A worker program's flow answers differently.

    def _note(self, tset: Wired) -> None:
        """A TSet was made."""

    def _sunk(self, name: str) -> None:
        """A sink was added."""

    def _value_of(self, tset: TSet[Any]) -> Callable[[], Any] | None:
        """What gives the whole of a TSet on every instance, if that needs no edge."""
        return None

    def _cache(self, tset: TSet[Any], cached: Cached) -> TSet[Any]:
        name = tset._add(Forward(), "cache", {"instances": tset.instances})
        tset._feed(self, Port(name, "in"))
        self._uncomputed.append(name)
        return TSet(self, (Port(name, "out"),), copies=tset._copies, cached=cached)

    def _collect(
        self, tset: TSet[Any], workers: int, state: str | PathLike[str] | None, timeout: float | None
    ) -> list[Any]:
        if building.get():
            raise GraphError(
                "collect would run the flow while `build` is making it; end it in a sink, or write an @ice.program"
            )
        with tempfile.TemporaryDirectory(prefix="iceflow-") as scratch:
            directory = Path(scratch if state is None else state, "collected").absolute()
            wiring = self._wiring.copy()
            _add_spool(wiring, "collect", tset._ports, directory, 1)
            # A sink that is complete is not written again. A stored run, though, must be given the graph that it had.
            written = {name for name, run in self._written.items() if run is None or run != _state_path(state)}
            wiring.keep([name for name, spec in wiring.specs.items() if not spec.public and name not in written])
            self._run(wiring, workers, state, timeout)
            return [record for _, records in spooled(directory, 1) for record in records]

    def _needed(self) -> Wiring:
        wiring = self._wiring.copy()
        ends = [*self._own_actors, *(name for name, spec in wiring.specs.items() if not spec.public)]
        if not self._spent.issuperset(ends):
            wanted = [*ends, *wiring.named.values(), *(name for name, spec in wiring.specs.items() if spec.retain)]
            wiring.keep([name for name in wanted if name not in self._spent])
        return wiring

    def _compiled(self, wiring: Wiring, params: Mapping[str, object] | None = None) -> Program:
        forget_classes()  # a notebook may have defined a record class again since the last run
        facts = {key: without_secrets(key, repr(value)) for key, value in (params or {}).items()}
        program = wiring.program(self.name, self.dimensions, facts)
        refuse_overwriting(program.actors)
        return with_sink_inputs(program)

    def _run(
        self, wiring: Wiring, workers: int, state: str | PathLike[str] | None, timeout: float | None
    ) -> dict[str, Any]:
        """What is cached on the way is kept for this flow's later runs. A run with `state` keeps its own graph.

        Event times are not kept, so what has them is computed again.
        """
        caching = {
            name: Path(tempfile.mkdtemp(prefix="iceflow-"))
            for name in self._uncomputed
            if name in wiring.specs and state is None and not wiring.upstream([Port(name, "out")]).has_stamps
        }
        for name, directory in caching.items():
            weakref.finalize(self, _remove, directory, os.getpid())
            _add_spool(wiring, f"keep-{name}", (Port(name, "out"),), directory, wiring.specs[name].instances)
        program = self._compiled(wiring)
        with self._draining(program, _state_path(state)):
            report = run_program(program, workers, state, timeout)
        for name, actor in self._wiring.actors.items():
            if isinstance(actor, SinkActor) and name in wiring.specs:
                self._written.setdefault(name, _state_path(state))
        for name, directory in caching.items():
            self._uncomputed.remove(name)
            before = self._wiring.copy()
            before.keep([name])
            self._spent |= before.specs.keys() - {name}
            self._wiring.substitute(name, Replay(partial(spooled, directory), before.actors))
        return report

    @contextmanager
    def _draining(self, program: Program, state: Path | None) -> Iterator[None]:
        """Wraps a run. What it takes from a pipe or an open file is gone, so only a resume may read on there."""
        sources = {name: actor.source for name, actor in program.actors.items() if isinstance(actor, SourceActor)}
        readers = {fd: name for name, source in sources.items() for fd in files_of(source) if isinstance(fd, int)}
        for fd, name in readers.items():
            if fd in self._drained and (state is None or state != self._drained[fd]):
                raise ConfigError(
                    f"source {name!r} reads {'standard input' if fd == 0 else f'descriptor {fd}'}, which an earlier "
                    f"run or action of this flow has already read; call .cache() on the source's TSet before the first "
                    f"of them, and use the TSet that it returns"
                )
        offsets = {fd: _offset(fd) for fd in readers}
        try:
            yield
        except ConfigError:  # it was refused before anything ran
            offsets = {}
            raise
        finally:
            self._drained |= {fd: state for fd, offset in offsets.items() if offset is None or offset != _offset(fd)}


def _state_path(state: str | PathLike[str] | None) -> Path | None:
    return None if state is None else Path(state).resolve()


def _offset(fd: int) -> int | None:
    """None for a pipe or a socket. A terminal counts as never read, since its user can type again."""
    try:
        return 0 if os.isatty(fd) else os.lseek(fd, 0, os.SEEK_CUR)
    except OSError:
        return None


def _add_spool(wiring: Wiring, kind: str, ports: tuple[Port, ...], directory: Path, instances: int) -> None:
    name = wiring.add(SinkActor(ResultSpool(directory)), kind, {"instances": instances}, follows=ports[0].actor)
    for port in ports:
        wiring.connect(port, Port(name, "in"), None)


def _remove(directory: Path, owner: int) -> None:
    if os.getpid() == owner:  # and not one of the forked nodes
        shutil.rmtree(directory, ignore_errors=True)
