"""Incompressible records of 1 MB from one source to several consumers, each of which writes its checksum."""

import iceflow as ice
from benchmarks.flows.throughput.large_records import Noise, Receiver


def build(records: int, consumers: int, output: str) -> ice.Flow:
    flow = ice.Flow("fan-out")
    noise = flow.source(Noise(records), name="noise")
    for n in range(consumers):
        noise.apply(Receiver(), name=f"receiver-{n}").sink(ice.io.Lines(f"{output}-{n}"), name=f"write-{n}")
    return flow
