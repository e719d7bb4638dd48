"""Sums by key, with the number of records, of keys and of instances to choose."""

import operator

import iceflow as ice
from benchmarks.flows.throughput.shuffle import Numbered


def build(records: int, keys: int, instances: int, output: str) -> ice.Flow:
    flow = ice.Flow("sums")
    flow.source(Numbered(records, keys), instances=2).keyed_reduce(operator.add, instances=instances).sink(
        ice.io.Lines(output)
    )
    return flow
