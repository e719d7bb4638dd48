"""Fetchers on a link with a bandwidth, a queue, and loss for each IP packet. All on virtual time."""

from functools import partial
from hashlib import sha256
from random import Random

import pytest

from iceflow.net.fetching.objects import ObjectFetcher
from iceflow.net.packets.name import digits, from_uri
from iceflow.net.packets.packet import make_data
from iceflow.net.transport.registrar import Registrar
from iceflow.testbed.links.model import LinkModel
from iceflow.testbed.links.paths import LinkSpec
from iceflow.testing import VirtualClock
from tests.sim.network import Network

PREFIX = from_uri("/app/data")
SEGMENTS, SEGMENT_BYTES, FRAGMENTS = 25, 8192, 6
CONTENT = b"stands for a full segment"
DIGEST = sha256(CONTENT * SEGMENTS).digest()


class Path:
    """A producer behind one link. Each Data packet counts as a full segment, in fragments."""

    def __init__(self, mbits=20, round_trip=0.04, loss=0.0, queue=1000):
        self.clock = VirtualClock()
        self.net = Network(self.clock, Random(1))
        self.far, self.near = self.net.forwarder(), self.net.forwarder()
        self.mbits = mbits
        link = LinkSpec("far", "near", delay=round_trip / 2, bw=mbits, loss=loss, max_queue_size=queue)
        self.data, self.interests = LinkModel(link, Random(2)), LinkModel(link, Random(3))
        self._trunk = self.net.link(self.far, self.near, routes=[PREFIX], hook=self._carry)
        producer = self.net.endpoint(self.far)
        producer.serve(PREFIX, lambda request: request.reply(make_data(request.name, CONTENT)))
        Registrar(producer).register(PREFIX)
        self.clock.run(0.1)

    def shares(self, seconds, *flows):
        """What each flow gets of the bandwidth, in that time."""
        before = [flow.objects for flow in flows]
        self.clock.run(seconds)
        unit = SEGMENTS * SEGMENT_BYTES * 8 / seconds / self.mbits / 1e6
        return [(flow.objects - had) * unit for flow, had in zip(flows, before, strict=True)]

    def _carry(self, frame, sender):
        wire, to = (self.data, self.near) if sender is self.far else (self.interests, self.far)
        sizes = [1440] * FRAGMENTS if sender is self.far else [160]
        arrivals = [wire.send(size, self.clock.now()) for size in sizes]
        if None not in arrivals:
            deliver = partial(to.core.receive, self._trunk.faces[to], frame)
            self.clock.call_later(arrivals[-1] - self.clock.now(), deliver)


class Flow:
    """Fetches a stream's objects for ever, 8 MB ahead."""

    def __init__(self, path, stream=1):
        self.fetcher = ObjectFetcher(path.net.endpoint(path.near), lambda: None)
        self.objects = self._asked = 0
        self._prefix = PREFIX + digits(stream)
        path.clock.run(0.001)
        for _ in range(40):
            self._ask()

    def _ask(self):
        self._asked += 1
        self.fetcher.fetch(self._prefix + digits(self._asked), SEGMENTS, DIGEST, self._done)

    def _done(self, content):
        self.objects += 1
        self._ask()


def test_one_flow_fills_the_link_but_not_its_queue():
    path = Path()
    flow, round_trips = Flow(path), []
    for _ in range(50):
        path.clock.run(0.1)
        round_trips.append(flow.fetcher.round_trip)
    assert path.shares(3, flow)[0] > 0.9
    assert max(round_trips) < 0.2 and path.data.overflowed == flow.fetcher.retries == 0


@pytest.mark.parametrize("round_trip", [0.04, 0.2])
def test_loss_without_a_queue_is_repaired_once_and_does_not_slow_a_flow(round_trip):
    path = Path(round_trip=round_trip, loss=1)
    flow = Flow(path)
    path.clock.run(10 * round_trip)
    assert path.shares(6, flow)[0] > 0.8
    assert flow.fetcher.retries <= path.data.lost + path.interests.lost


@pytest.mark.parametrize("queue", [20, 70])
def test_a_flow_backs_off_when_a_short_queue_overflows(queue):
    path = Path(queue=queue)
    assert path.shares(8, Flow(path))[0] > 0.8
    assert path.data.overflowed < 0.1 * path.data.packets


def test_a_flow_backs_off_at_a_link_that_drops_without_queueing():
    path = Path(queue=FRAGMENTS)
    path.shares(8, Flow(path))
    assert path.data.overflowed < 0.3 * (path.data.packets + path.data.overflowed)


@pytest.mark.parametrize("link", [{}, {"loss": 1}, {"queue": 70}], ids=str)
def test_a_flow_that_comes_later_and_the_first_share_the_link(link):
    path = Path(**link)
    first = Flow(path)
    path.clock.run(2)
    second = Flow(path, stream=2)
    path.clock.run(3)
    shares = path.shares(8, first, second)
    assert sum(shares) > 0.85 and max(shares) < 2 * min(shares)


def test_a_flow_that_began_in_a_cache_learns_the_longer_path():
    path = Path(round_trip=0.2)
    first = Flow(path)
    path.clock.run(2)
    first.fetcher.clear()
    second = Flow(path)
    path.clock.run(3)
    assert path.shares(5, second)[0] > 0.8


def test_flows_of_one_stream_each_get_the_whole_link_despite_loss():
    path = Path(loss=1)
    assert min(path.shares(5, Flow(path), Flow(path), Flow(path))) > 0.75


def test_a_flow_is_back_at_its_rate_soon_after_a_cut():
    path = Path()
    flow = Flow(path)
    path.clock.run(2)
    path.data.up = path.interests.up = False
    path.clock.run(5)
    assert path.interests.blocked < 60
    path.data.up = path.interests.up = True
    path.clock.run(1)
    assert path.shares(1, flow)[0] > 0.8
