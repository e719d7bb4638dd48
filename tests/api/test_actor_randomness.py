"""A random number generator that an actor holds."""

import random

import numpy

import iceflow as ice


class Noisy(ice.Actor):
    def __init__(self):
        self.plain, self.modern = random.Random(1), numpy.random.default_rng(1)

    def on_recv(self, port, records, tag):
        self.send_by("out", [draw for _ in records for draw in (self.plain.random(), self.modern.random())], tag)


def draws():
    flow, sink = ice.Flow("noise"), ice.testing.ListSink()
    flow.source(ice.io.Items(range(30)), instances=3).apply(Noisy(), instances=3).sink(sink)
    with ice.testing.Simulation(flow) as simulation:
        simulation.finish()
    return set(sink.records)


def test_each_instance_draws_its_own_numbers_and_the_seed_still_decides_them():
    first = draws()
    assert len(first) == 60 and first == draws() and random.Random(1).random() in first
