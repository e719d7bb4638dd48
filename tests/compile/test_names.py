"""Stored state refers to steps by the names that IceFlow makes up, so those must never change."""

import iceflow as ice


def test_the_actors_of_a_collection_are_not_named_after_their_classes():
    flow = ice.Flow("test")
    pairs = ice.Collection(flow.source(ice.io.Items([(("a", 1), 1)])))
    pairs.iterate(lambda loop, inside: inside.join(loop.enter(pairs)).distinct()).changes().sink(ice.io.Lines("-"))
    assert set(flow.compile().graph.actors) == {
        "source-1",
        "iterate-7",
        "variable-8",
        "collectionjoin-25",
        "keyed_reduce-33",
        "collectionreduce-28",
        "sink-37",
    }
