"""What could never run is refused while the flow is being built."""

import operator

import pytest

import iceflow as ice
from iceflow.model.options import Retain


class Step(ice.Actor):
    def __init__(self, inputs=("in",), outputs=("out",)):
        self.inputs, self.outputs = inputs, outputs

    def on_recv(self, port, records, tag):
        pass


@pytest.fixture
def flow():
    return ice.Flow("test")


@pytest.fixture
def numbers(flow):
    return flow.source(ice.io.Items([1, 2]), name="numbers")


def wire(flow, *edges):
    """Each edge is `a>b`, or `a~b` for feedback."""
    for name in dict.fromkeys(name for edge in edges for name in edge[::2]):
        flow.actor(Step(() if name == "s" else ("in",)), name=name)
    for source, kind, target in edges:
        flow.connect(source, target, feedback=kind == "~")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("",), "needs a name"),
        (("/",), "needs a name"),
        (("a", {"epoch": 0}), "other than epoch"),
        (("a", {"two words": 0}), "needs an identifier"),
        (("a", {"q": 1.5}), "'q' takes an int"),
        (("a", {"q": "x" * 2000}), "over the limit"),
    ],
)
def test_a_flow_needs_a_name_and_valid_dimensions(arguments, message):
    with pytest.raises(ice.GraphError, match=message):
        ice.Flow(*arguments)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"instance": 2}, "did you mean 'instances'"),
        ({"name": "numbers"}, "two steps are called 'numbers'"),
        ({"name": "sync"}, "own namespace"),
        *(({"name": name}, "printable text") for name in ("", "a\n", "é" * 51, 7)),
        *(({"instances": n}, "`instances`") for n in (0, 257, True, "2", 1.0, {}, {"min": 3, "max": 2}, {"most": 2})),
        *(({"retain": value}, "`retain`") for value in (-1, "soon", "5 weeks", float("nan"))),
        *(({"buffer_bytes": value}, "`buffer_bytes`") for value in (0, True, "4mb")),
        ({"prefetch": "no"}, "true or false"),
    ],
)
def test_bad_options_are_refused(numbers, options, message):
    with pytest.raises(ice.GraphError, match=message):
        numbers.map(str, **options)


@pytest.mark.parametrize(
    ("options", "field", "expected"),
    [
        ({"instances": {"min": 2}}, "max_instances", 256),
        ({"retain": True}, "retain", Retain()),
        ({"retain": "5min"}, "retain", Retain(seconds=300)),
        ({"retain": "2MB"}, "retain", Retain(size_bytes=2e6)),
        ({"retain": 0}, "retain", None),
        ({"buffer_bytes": "1.5 KiB"}, "buffer_bytes", 1536),
        ({"prefetch": False}, "prefetch", False),
    ],
)
def test_options_reach_the_graph(flow, numbers, options, field, expected):
    numbers.map(str, name="step", **options)
    assert getattr(flow.compile().graph.actors["step"], field) == expected


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda flow, tset: flow.source([1]), "takes a source"),
        (lambda flow, tset: flow.source(ice.io.Lines), "takes a source"),
        (lambda flow, tset: flow.source(ice.io.Items(iter([])), instances=2), "cannot be split"),
        (lambda flow, tset: flow.source(ice.io.Items([]), epoch=0), "`epoch`"),
        (lambda flow, tset: flow.source(ice.io.Items([]), when_full="block"), "`when_full`"),
        (lambda flow, tset: tset.map("str"), "map takes a function"),
        (lambda flow, tset: tset.map_batch(list, size=0), "`size`"),
        (lambda flow, tset: tset.sink(print), "takes a sink"),
        (lambda flow, tset: tset.sink(ice.io.Lines("-"), instances=2), "has one writer"),
        (lambda flow, tset: tset.apply(Step), "the class Step itself"),
        (lambda flow, tset: tset.apply(Step(("a", "b"))), "one input and one output"),
        (lambda flow, tset: tset.direct().map(str, instances=2), "direct link needs equal"),
        (lambda flow, tset: tset.broadcast().keyed_reduce(operator.add), r"remove the broadcast\(\)"),
        (lambda flow, tset: flow.actor(Step("in")), "must be a tuple"),
        (lambda flow, tset: flow.actor(Step(("a.b",))), "without dots"),
        (lambda flow, tset: flow.actor(Step(("a", "a"))), "a port twice"),
        (lambda flow, tset: (other := ice.Flow("b")).connect(tset, other.actor(Step())), "of another flow"),
        (lambda flow, tset: Step().state, "do that in on_start"),
    ],
)
def test_bad_steps_are_refused(flow, numbers, mistake, message):
    with pytest.raises(ice.GraphError, match=message):
        mistake(flow, numbers)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("numbres", "join.left"), "did you mean 'numbers'"),
        (("numbers", "join.lfet"), "did you mean 'left'"),
        (("numbers", "join"), "name one, as in join.left"),
        (("join", "numbers"), "'numbers' has no input"),
        (("numbers", "join.left", "brodcast"), "did you mean 'broadcast'"),
    ],
)
def test_bad_connections_are_refused(flow, numbers, arguments, message):
    flow.actor(Step(("left", "right")), name="join")
    with pytest.raises(ice.GraphError, match=message):
        flow.connect(*arguments)


def test_an_empty_flow_an_unfed_input_and_an_actor_that_cannot_receive_are_refused(flow):
    with pytest.raises(ice.GraphError, match="is empty"):
        flow.compile()
    flow.actor(Step(), name="step")
    with pytest.raises(ice.GraphError, match="nothing is connected to the input 'in' of 'step'"):
        flow.compile()
    flow.connect(flow.source(ice.io.Items([])).apply(ice.Actor()), "step")
    with pytest.raises(ice.GraphError, match="defines no on_recv"):
        flow.compile()


def test_links_default_to_direct_only_between_equal_fixed_counts(flow, numbers):
    numbers.map(str, instances=2).map(str, name="same").map(str, instances={"min": 2, "max": 3}).map(str, name="last")
    assert [edge.link for edge in flow.compile().graph.edges] == ["partition", "direct", "partition", "partition"]


def test_unnamed_stateless_steps_run_inside_their_input(flow, numbers):
    numbers.map(str).filter(bool).sink(ice.io.Lines("-"), name="write")
    assert list(flow.compile().graph.actors) == ["numbers", "write"]


@pytest.mark.parametrize(("edges", "cycle"), [(["a>a"], "a -> a"), (["a>b", "b>c", "c>a"], "a -> b -> c -> a")])
def test_a_cycle_without_feedback_is_refused_by_name(flow, edges, cycle):
    with pytest.raises(ice.GraphError, match=f"the cycle {cycle} has no feedback edge"):
        wire(flow, *edges)


def test_feedback_that_closes_no_cycle_is_refused(flow):
    wire(flow, "s~a")
    with pytest.raises(ice.GraphError, match="s -> a closes no cycle"):
        flow.compile()


def test_edges_push_advance_and_pop_the_loop_counter(flow):
    wire(flow, "s>a", "a>b", "b~a", "b>c", "c~c", "c>z")
    graph, time, times = flow.compile().graph, (4, ()), []
    for edge in graph.edges:
        times.append(time := edge.carry(time))
    assert [loops for _, loops in times] == [(0,), (0,), (1,), (0,), (1,), ()]
    assert [actor.name for actor in graph.loop_members("a")] == ["a", "b"]
