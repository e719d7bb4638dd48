"""Word count as a new user would write it."""

import operator

import iceflow as ice


def build(input: str, output: str = "-") -> ice.Flow:
    flow = ice.Flow("count-words")
    (
        flow.source(ice.io.Lines(input), name="read")
        .flat_map(str.split, name="split", instances=2)
        .map(lambda word: (word, 1))
        .keyed_reduce(operator.add, name="count", instances=2)
        .sink(ice.io.Jsonl(output), name="write")
    )
    return flow
