"""The versions of one flow. They differ in steps that pass all records on, so all have the same reference.

Their sources and sinks stand for the same systems outside, which outlive every upgrade and restore.
"""

from collections import Counter, defaultdict
from itertools import count
from random import Random
from typing import NamedTuple

from msgspec.structs import replace

import iceflow as ice
from iceflow.compile.traits import with_state_traits
from tests.sim.flows import elastic
from tests.sim.flows.actors import Confirm, Hold
from tests.sim.flows.graphs import Plan
from tests.sim.flows.sources import SOURCES
from tests.sim.flows.turns import has_tiny_turns, streamed
from tests.sim.process import Violation
from tests.sim.seeds import compare
from tests.sim.world import Collect, Listed


def same(record):
    return record


class Tally(Confirm):
    """The only actor of its kind in a flow, so that an upgrade finds it without a name."""


class Addition(NamedTuple):
    """A step that a version adds at some place of the flow."""

    kind: str
    place: int
    name: str
    instances: int = 1

    def build(self, tset):
        named = {"name": self.name, "instances": self.instances}
        match self.kind:
            case "fused":
                return tset.map(same)
            case "unnamed":
                return tset.map(same, instances=self.instances)
            case "named":
                return tset.map(same, **named)
            case "tally":
                return tset.apply(Tally(), instances=self.instances)
            case "hold":
                return tset.apply(Hold(), **named)
        tset.apply(Confirm(), **named).sink(Collect(), name=f"out-of-{self.name}")  # a branch
        return tset


class Version(NamedTuple):
    number: int = 0  # is a parameter of the flow
    additions: tuple[Addition, ...] = ()
    instances: int | None = None  # of the steps that the family of flows can resize


class _NamedPlan(Plan):
    """An upgrade refuses steps that it cannot tell apart, so most stages get names."""

    def __init__(self, seed):
        self._naming, self._serials = Random(f"names {seed}"), count(1)
        super().__init__(seed)

    def _stage_options(self):
        return self._options() | ({"name": f"stage-{next(self._serials)}"} if self._naming.random() < 0.75 else {})


class RandomFlows:
    """The flows of the plain seeds. In some, all the stages finish early, and only the source `idle` goes on."""

    kinds = ("fused", "unnamed", "named", "tally", "hold")
    widest = 3

    def __init__(self, seed):
        self._seed, self._plan = seed, _NamedPlan(seed)
        self.last_source = Random(f"idle {seed}").choice(["source-1", "source-1", "idle"])
        self.words, self.places = f"{self._plan.words}; {self.last_source} ends last", len(self._plan._stages) + 1

    def build(self, between, instances):
        def widened(place, tset):
            tset = between(place, tset)
            if place < self.places - 1:
                return tset
            if self.last_source == "idle":
                tset = tset.merge(tset.flow.source(Listed(), name="idle"))
            return tset.map(same, name="wide", instances=instances or 1)

        flow, self._expected = self._plan.realise(self._seed, widened)
        return flow

    def scalable(self, graph):
        keyed = {edge.target for edge in graph.edges if edge.link == "keyed_partition"}
        return ["wide", "out", *(name for name, spec in graph.actors.items() if spec.built_in and name in keyed)]

    def check(self, world):
        compare(world.results, self._expected(world))


class KeyedFlows:
    """The flows of the elastic seeds, which have more records. Nothing that is added may change their order."""

    kinds = ("fused", "unnamed", "named")
    places, widest, last_source = 2, 1, "read"

    def __init__(self, seed, shape=None, records=240):
        random = Random(f"keyed flow {seed}")
        self._shape = shape or random.choice(list(elastic.ALL_SHAPES))
        self._records, self._source = elastic.events(records), random.choice(SOURCES)
        self._reading = {"batch": random.choice([1, 4, 30]), "pause": 0.002, "endless": True}
        self._splits = 1 if elastic.needs_order(self._shape) else random.randint(1, 2)
        self._options = random.choice([{}, {}, {"buffer_bytes": 2000}, {"prefetch": False}])
        self._options |= {"instances": random.choice([1, 2, 2, 3, {"min": 2, "max": 5}])}
        self._after_each = streamed if has_tiny_turns(seed) else same
        self.words = f"{self._shape}{self._options} on {self._splits} of {self._source.__name__}{self._reading}"

    def build(self, between, instances):
        flow, source = ice.Flow("changing"), self._source(self._records, **self._reading)
        read = flow.source(source, elastic.epochs_for(self._shape), name="read", instances=self._splits)
        options = self._options | ({"instances": instances} if instances else {})
        results = elastic.ALL_SHAPES[self._shape][0](between(0, read), options)
        between(1, self._after_each(results)).sink(Collect(), name="out")
        return flow

    def scalable(self, graph):
        return ["a", "b", "out"]

    def check(self, world):
        elastic.check_results(self._shape, self._records, world.results["out"])


class Versions:
    """Compiles the versions of a family of `flows`. Their sources give only what has been let through with `feed`.

    A branch that an upgrade adds must get exactly what the sink `witness` beside it gets while the branch exists.
    """

    def __init__(self, flows, seed, fork=None):
        self.flows = flows
        self._random = random = Random(f"versions {seed}")
        self._fork = random.randrange(flows.places) if fork is None else fork
        self._serials = count(1)
        self._inputs, self._sources = {}, {}  # by name: all its records, and the source that all versions' copy
        self._outputs = defaultdict(dict)
        self._witnessed = {}  # by branch, what the witness had got when that was added
        self._indexed = {name for name in ("a", "b", "wide", "stage-1", "source-1") if random.random() < 0.1}
        self._waiting = {name for name in ("read", "source-1", "source-2") if random.random() < 0.15}

    def compile(self, version):
        def between(place, tset):
            if place == self._fork:
                tset.sink(Collect(), name="witness")
            for addition in sorted(version.additions, key=lambda addition: addition.kind != "branch"):
                tset = addition.build(tset) if addition.place == place else tset
            return tset

        program = self.flows.build(between, version.instances).compile()
        for name, actor in program.actors.items():
            if hasattr(actor, "sink"):
                actor.sink.by_instance = self._outputs[name]
            elif hasattr(actor, "source") and program.graph.actors[name].named:
                self._join_to_input(name, actor.source)
        specs = {name: self._with_options(spec) for name, spec in program.graph.actors.items()}
        graph = replace(program.graph, actors=specs, params={"version": repr(version.number)})
        return with_state_traits(replace(program, graph=graph))

    def with_other_numbers(self, version):
        instances = self._random.choice([version.instances, 1, 2, 3])
        return version._replace(number=next(self._serials), instances=instances)

    def with_other_steps(self, version):
        """Return the next version, and the steps that it drops. A hold stays, since it has records that are owed."""
        random, additions, drop = self._random, list(version.additions), []
        for old in version.additions:
            if old.kind != "hold" and random.random() < 0.4:
                additions.remove(old)
                drop += [old.name, f"out-of-{old.name}"] if old.kind == "branch" else []
        for _ in range(random.choice([0, 1, 1, 2]) if len(additions) < len(version.additions) else 1):
            kind = random.choice([*self.flows.kinds, "branch"])
            if kind != "tally" or all(other.kind != kind for other in version.additions + tuple(additions)):
                place = self._fork if kind == "branch" else random.randrange(self.flows.places)
                name, instances = f"{kind}-step-{next(self._serials)}", random.randint(1, self.flows.widest)
                additions.insert(random.randint(0, len(additions)), Addition(kind, place, name, instances))
        changed = self.with_other_numbers(version) if random.random() < 0.3 else version
        return changed._replace(additions=tuple(additions)), drop

    def feed(self, share):
        """Let the source that ends last have this share of its records more. The others get more, and finish."""
        for name, source in self._sources.items():
            fed, records, is_last = len(source.records), self._inputs[name], name == self.flows.last_source
            more = int(share * (1 if is_last else 4) * len(records) + self._random.random())
            source.records += records[fed : fed + more]
            if len(source.records) == len(records) and (share == 1 or not is_last):
                source.end()

    def rewind(self, snapshot):
        """Do what a restore needs outside: have queues give their records again, and remove later sinks' output."""
        for source in self._sources.values():
            source._feed.acknowledged.clear()
        stores = snapshot.stores()
        for name, output in self._outputs.items():
            for number in [number for number in output if (name, number) not in stores]:
                del output[number]

    def witnessed(self):
        return self._got("witness")

    def note_upgrade(self, old, new, witnessed):
        """The graph has changed when the witness had got `witnessed`."""
        self.check_branches([addition for addition in old.additions if addition not in new.additions], witnessed)
        self._witnessed |= {addition.name: witnessed for addition in new.additions if addition not in old.additions}

    def check_branches(self, additions, witnessed):
        for name in (addition.name for addition in additions if addition.kind == "branch"):
            got, wanted = self._got(f"out-of-{name}"), witnessed - self._witnessed.get(name, Counter())
            if got != wanted:
                raise Violation(f"wrong result after {name!r}: it lacks {wanted - got}, and has {got - wanted} extra")

    def _with_options(self, spec):
        return replace(spec, index=spec.name in self._indexed, starts_when_ready=spec.name in self._waiting)

    def _got(self, sink):
        return Counter(repr(row) for rows in self._outputs[sink].values() for row in rows)

    def _join_to_input(self, name, source):
        if name not in self._sources:
            self._inputs[name], self._sources[name] = source.records, source
            source.records, source._feed.open = [], True
        source.records, source._feed = self._sources[name].records, self._sources[name]._feed
