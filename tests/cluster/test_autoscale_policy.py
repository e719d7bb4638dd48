"""The policy alone, against a model of a queue, for hours."""

from itertools import pairwise
from random import Random

import pytest

from iceflow.cluster.scaling.load import ActorLoad
from iceflow.cluster.scaling.policy import RETRY_SECONDS, Policy

RATE = 100  # records a second, of one instance


class Model:
    """A source with a second's worth of buffer. The instances share `cores`, and are measured with some noise."""

    def __init__(self, least=1, most=32, *, cores=None, rate=RATE):
        self.policy, self.count, self.changes = Policy(least, most), least, []
        self.now, self.waiting, self.cores, self.rate = 0, 0.0, cores, rate
        self._random = Random(1)

    def offer(self, demand, seconds):
        for _ in range(seconds):
            self.now += 1
            capacity = self.rate * min(self.count, self.cores or self.count) * self._random.uniform(0.93, 1.07)
            taken = min(self.waiting + demand, capacity)
            self.waiting += demand - taken
            arrived = taken if self.waiting > capacity else demand
            load = ActorLoad(1, (taken / capacity,) * self.count, taken, arrived, full=self.waiting > capacity / 2)
            load = load._replace(held=0.95 * (self.waiting > capacity), cpu=bool(self.cores))
            if (decision := self.policy.decide(self.now, load)) and decision.instances != self.count:
                self.count = decision.instances
                self.changes.append((self.now, self.count))

    @property
    def counts(self):
        return [count for _, count in self.changes]


@pytest.mark.parametrize("instances", [0.7, 0.99, 1.01, 1.4, 2, 2.1, 2.8, 7, 15.9])
def test_a_steady_load_never_flaps(instances):
    model = Model()
    model.offer(instances * RATE, 1800)
    assert all(at < model.changes[0][0] + 120 for at, _ in model.changes)
    assert instances <= model.count <= instances / 0.6 + 1 and model.waiting < model.count * RATE


def test_a_queue_that_grows_slowly_gets_a_small_step():
    model = Model(least=10)
    model.offer(11 * RATE, 60)
    assert model.counts == [16]


def test_it_stays_between_min_and_max():
    model = Model(least=2, most=7)
    model.offer(20 * RATE, 30)
    model.waiting = 0
    model.offer(0, 30)
    assert model.counts == [5, 7, 2]


def test_a_short_burst_or_lull_changes_nothing():
    model = Model()
    model.offer(2 * RATE, 100)
    before = list(model.changes)
    for _ in range(20):
        model.offer(4 * RATE, 2)
        model.offer(0, 10)
    assert model.changes == before


def test_a_load_that_comes_and_goes_is_soon_no_longer_followed_down():
    model = Model()
    for _ in range(30):
        model.offer(3 * RATE, 30)
        model.offer(0.2 * RATE, 50)
    assert model.changes[-1][0] < 400
    model.offer(0.2 * RATE, 200)
    assert model.count == 1


def test_instances_that_share_the_same_cores_are_taken_back_and_tried_ever_more_seldom():
    model = Model(cores=2)
    model.offer(10 * RATE, 2400)
    assert model.counts == [2, *[4, 2] * 4]
    tries = [at for at, count in model.changes if count == 4]
    assert [round((later - earlier) / RETRY_SECONDS) for earlier, later in pairwise(tries)] == [1, 2, 4]

    model.cores = 4
    model.policy.try_again()
    model.offer(10 * RATE, 30)
    assert model.counts[-3:] == [4, 8, 4]


def test_slow_records_are_measured_for_longer():
    model = Model(rate=0.2)
    model.offer(1, 30)
    assert not model.changes
    model.offer(1, 30)
    assert model.counts == [4]


SATURATED = ActorLoad(1, (1, 1), taken=200, arrived=200, full=1, held=0.9)


@pytest.mark.parametrize(
    ("other", "count"),
    [
        ({}, 5),
        ({"cpu": 1}, 4),
        ({"busy": (1, 0.2)}, 2),
        ({"busy": (0.1, 0.1)}, None),
        ({"busy": (0.1, 0.1), "blocked": 0.9, "full": 0}, None),
        ({"crowded": 1}, None),
        ({"taken": 0, "arrived": 0}, None),
        ({"arrived": 50, "held": 0}, None),
    ],
    ids=["waiting", "computing", "hot key", "slow network", "blocked", "full output", "hung", "draining"],
)
def test_only_an_actor_that_more_instances_can_help_gets_them(other, count):
    policy = Policy(1, 8)
    decisions = (policy.decide(now, SATURATED._replace(**other)) for now in range(60))
    assert next((decision.instances for decision in decisions if decision), None) == count
