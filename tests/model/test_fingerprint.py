"""What a flow's fingerprint holds, and the kinds under which IceFlow's own classes are stored."""

import importlib
import pkgutil

import pytest
from msgspec.structs import replace

import iceflow as ice
from iceflow.codec.messages import decode, encode
from iceflow.model.kinds import declares_kind, kind_of
from iceflow.model.limits import KEY_GROUPS
from iceflow.model.resuming.fingerprint import Fingerprint, differences
from iceflow.runtime.actors.pooling import Pooling

# State directories hold these, so none may ever change or go.
RELEASED_KINDS = {
    *("CollectionJoin", "Distinct", "FirstCopy", "Forward", "Gather", "KeyedGather", "KeyedReduce", "Repeat"),
    *("Spool", "Stateful", "Variable", "Whole", "WindowGather", "WindowReduce"),
    *("CsvSink", "CsvSource", "Items", "JsonlSink", "JsonlSource", "LinesSink", "LinesSource"),
    *("ListSink", "ListSource", "MqttSink", "MqttSource", "Ndn"),
}


def counting(name=None):
    flow = ice.Flow("counting")
    pairs = flow.source(ice.io.Items([("a", 1)]), name="read")
    groups = pairs.keyed_gather(1024, name=name, instances={"min": 2, "max": 4}).map(str)
    groups.sink(ice.io.Lines("out.txt"), name="write")
    return Fingerprint.of(flow.compile().graph)


def test_a_step_is_described_under_its_name():
    fingerprint = counting("group")
    step = fingerprint.steps["group"]
    assert (step.kind, step.fused, step.instances, step.max_instances) == ("KeyedGather", ("map",), 2, 4)
    assert (step.options, step.named) == ({"memory_bytes": "1024"}, True)
    assert fingerprint.key_groups == KEY_GROUPS
    assert decode(encode(fingerprint), Fingerprint) == fingerprint


def test_giving_a_step_its_made_up_name_is_noted_and_is_no_difference():
    made_up = counting()
    (name,) = (name for name, step in made_up.steps.items() if not step.named)
    given = replace(made_up, steps=made_up.steps | {name: replace(made_up.steps[name], named=True)})
    assert differences(given.facts(), made_up.facts(), "there") == ""


def test_an_edge_must_keep_its_number():
    ours = counting("group")
    first, second = ours.edges
    renumbered = [replace(edge, number=1 - edge.number) for edge in (second, first)]
    reordered = replace(ours, edges=[second, first])
    assert differences(ours.facts(), reordered.facts(), "there") == ""
    reordered.edges[:] = renumbered
    found = differences(ours.facts(), reordered.facts(), "there")
    assert f"edge 1 is {ours.facts()['edge 1']} here and {ours.facts()['edge 2']} there" in found


def test_a_second_edge_between_the_same_ends_is_a_difference():
    fingerprint = counting("group")
    once = fingerprint.facts()
    fingerprint.edges.append(replace(fingerprint.edges[0], number=len(fingerprint.edges)))
    assert differences(fingerprint.facts(), once, "there")


def test_a_new_parameter_is_no_difference_while_it_is_unset():
    assert not differences({"parameter header": "None", "parameter unit": "'auto'"}, {}, "there")
    assert differences({"parameter header": "True"}, {}, "there")
    assert differences({"parameter header": "None"}, {"parameter header": "'auto'"}, "there")


@pytest.fixture(scope="module")
def built_in():
    """Every actor, source and sink that the engine defines. The bundled apps are users' code."""
    for package in ("api", "config", "io", "migration", "operators", "programs", "testing"):
        path = importlib.import_module(f"iceflow.{package}").__path__
        for module in pkgutil.walk_packages(path, f"iceflow.{package}."):
            importlib.import_module(module.name)
    found = [ice.Actor, ice.io.Source, ice.io.Sink]
    for cls in found:
        found += cls.__subclasses__()
    return {cls for cls in found if cls.__module__.startswith("iceflow.") and ".apps." not in cls.__module__}


def test_the_released_descriptions_stay():
    """These actors make their kind in `describe`."""
    flow = ice.Flow("kinds")
    pairs = flow.source(ice.io.Items([("a", 1)]), name="read")
    timed = pairs.with_time(lambda pair: pair[1])
    timed.window(ice.Fixed(60)).reduce(max, name="fixed").sink(ice.io.Lines("out.txt"), name="write")
    timed.window(ice.Sliding(60, 10)).reduce(max, name="sliding")
    timed.window(ice.Sessions(5)).gather(name="sessions")
    pairs.join(pairs, name="join").map(str, inputs={"side": pairs}, name="side")
    steps = Fingerprint.of(flow.compile().graph).steps
    assert {name: step.kind for name, step in steps.items() if step.named} == {
        "read": "source Items",
        "fixed": "WindowReduce in Fixed(60)",
        "sliding": "WindowReduce in Sliding(60, 10)",
        "sessions": "WindowGather in Sessions(5)",
        "join": "join",
        "side": "map with inputs",
        "write": "sink LinesSink",
    }


def test_no_built_in_kind_depends_on_the_name_of_a_class(built_in):
    def has_stable_kind(cls):
        return declares_kind(cls) or getattr(cls, "describe", ice.Actor.describe) is not ice.Actor.describe

    bases = {base for cls in built_in for base in cls.__bases__} | {Pooling}  # which only apps extend
    assert [cls for cls in built_in - bases if not has_stable_kind(cls)] == []


def test_the_released_kinds_stay(built_in):
    declared = [kind_of(cls) for cls in built_in if declares_kind(cls)]
    assert set(declared) >= RELEASED_KINDS
    # A class may share its kind only with a base class, whose stored state it then takes over.
    bases = {cls: {kind_of(base) for base in cls.__mro__[1:]} for cls in built_in if declares_kind(cls)}
    own = [kind_of(cls) for cls, inherited in bases.items() if kind_of(cls) not in inherited]
    assert len(set(own)) == len(own)
