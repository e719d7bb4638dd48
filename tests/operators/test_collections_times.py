"""A reduction under two loop counters, given changes at times that real nested loops seldom produce."""

from collections import Counter
from itertools import product
from random import Random

import pytest

import iceflow as ice
from iceflow.operators.collections.reduce import CollectionReduce
from iceflow.state.actor_state import State
from iceflow.store import MemoryStore


class Alone:
    """The context of an actor whose notifications the test delivers."""

    def __init__(self):
        self.state, self.pending, self.sent = State(MemoryStore()), set(), []

    def notify_at(self, tag):
        self.pending.add(tag.time)

    def send_by(self, port, records, tag):
        self.sent += [(tag.loops, value, diff) for value, diff in records]


def at(changes, now):
    sums = Counter()
    for rounds, value, diff in changes:
        sums[value] += diff * (rounds[0] <= now[0] and rounds[1] <= now[1])
    return {value: count for value, count in sums.items() if count}


@pytest.mark.parametrize("seed", range(5))
def test_the_output_is_right_at_every_time_of_the_product_order(seed):
    random, given, times = Random(seed), [], list(product(range(4), repeat=2))
    actor = CollectionReduce(2, "least", lambda key, values: {min(values): 1})
    context = actor._iceflow_context = Alone()
    actor.on_start()
    for epoch in range(20):
        for _ in range(2):
            rounds, value, diff = random.choice(times), random.randrange(5), 1
            if held := sorted(+Counter({g[:2]: sum(d for *h, d in given if tuple(h) == g[:2]) for g in given})):
                (rounds, value), diff = (random.choice(held), -1) if random.random() < 0.5 else ((rounds, value), 1)
            given.append((rounds, value, diff))
            actor.on_recv("in", [("key", (value, diff))], ice.Tag(epoch, rounds))
        while context.pending:
            context.pending.remove(time := min(context.pending))
            actor.on_notify(ice.Tag(*time))
        for now in times:
            assert at(context.sent, now) == dict.fromkeys(sorted(at(given, now))[:1], 1)
