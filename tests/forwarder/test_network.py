"""Several forwarders in simulation, and the simulated network's own promises."""

from random import Random

import pytest

from iceflow.net.packets.link import Frame
from iceflow.net.packets.name import digits, from_uri
from iceflow.net.packets.packet import make_data
from iceflow.net.transport.registrar import Registrar
from iceflow.testing import VirtualClock
from tests.forwarder.bench import Bench
from tests.sim.network import KINDS, NdndLike, Network, NfdLike

DATA, NODE = from_uri("/app/data"), from_uri("/app/node/p/v=1")


def produce(net, host):
    endpoint = net.endpoint(host)
    endpoint.serve(DATA, lambda request: request.reply(make_data(request.name, request.name * 100)))
    Registrar(endpoint).register(NODE, capture=True)
    net.clock.run(0.01)
    return endpoint


def consume(net, host, count, *, retry=True):
    """A dict that fills with the time at which each object arrived."""
    endpoint, got = net.endpoint(host), {}

    def ask(n):
        def again(why):
            if retry:
                net.clock.call_later(0.05, lambda: ask(n))

        endpoint.express(DATA + digits(n), lambda data: got.setdefault(n, net.clock.now()), again, hint=NODE)

    net.clock.call_soon(lambda: [ask(n) for n in range(count)])
    return got


def chain(seed=1, kind="iceflow", multicast=("/app",), **faults):
    net = Network(VirtualClock(), Random(seed))
    a, b, c = (net.forwarder(kind, multicast=multicast) for _ in range(3))
    return net, (a, b, c), (net.link(a, b, ["/app"], **faults), net.link(b, c, ["/app"], **faults))


@pytest.mark.parametrize("multicast", [(), ("/app",)])
@pytest.mark.parametrize("home", range(3))
@pytest.mark.parametrize("askers", [[0], [1], [2], [0, 1, 2]])
def test_on_a_chain_everyone_reaches_a_producer_at_the_first_try(askers, home, multicast):
    net, hosts, _ = chain(multicast=multicast)
    produce(net, hosts[home])
    consumers = [consume(net, hosts[n], 5, retry=False) for n in askers]
    net.clock.run(0.1)
    assert [len(got) for got in consumers] == [5] * len(askers)


def test_four_consumers_put_one_consumers_bytes_on_a_link():
    def bytes_for(consumers):
        net, (a, _, c), (link, _) = chain()
        produce(net, a)
        for n in range(consumers):
            got = consume(net, c, 20)
            net.clock.run(0.003 * n)
        assert net.clock.run_until(lambda: len(got) == 20)
        return link.bytes.total()

    assert bytes_for(4) == bytes_for(1)


@pytest.mark.parametrize("multicast", [(), ("/app",)])
def test_an_interest_that_nobody_serves_dies_out_in_a_ring(multicast):
    net, hosts, links = chain(multicast=multicast)
    links = [*links, net.link(hosts[2], hosts[0], ["/app"])]
    consume(net, hosts[0], 1, retry=False)
    net.clock.run(10)
    assert 0 < sum(link.bytes.total() for link in links) < 1000
    assert [len(host.core.pit) for host in hosts] == [0, 0, 0]


def stormy_run(seed, kind):
    net, (a, b, c), links = chain(seed, kind, loss=0.2, duplication=0.2, jitter=0.05)
    producer = produce(net, a)
    got = consume(net, c, 30)
    net.clock.run(0.06)
    links[1].cut()
    a.restart(down=0.5), b.restart(), net.face(producer).disconnect()
    net.clock.run(2)
    assert len(got) < 30
    producer.close()
    produce(net, a)
    net.heal()
    assert net.clock.run_until(lambda: len(got) == 30, 10), f"seed {seed}"
    return got


@pytest.mark.parametrize("kind", KINDS)
def test_everything_arrives_once_the_faults_end_and_a_seed_repeats_exactly(kind):
    runs = [stormy_run(seed, kind) for seed in range(10)]
    assert stormy_run(0, kind) == runs[0] != runs[1]


def test_a_closed_endpoint_loses_its_routes():
    net, (a, _, _), _ = chain()
    produce(net, a).close()
    net.clock.run(0.01)
    assert NODE not in a.core.routes.rib.entries


def test_the_ndnd_model_is_silent_slow_to_repeat_and_skips_a_face_that_asked():
    bench = Bench(NdndLike)
    bench.multicast("/sync")
    one, two = bench.face("/sync"), bench.face("/sync")
    one.ask("/nowhere")
    one.ask("/sync/x")
    assert len(Frame(two.frames[0]).token) == 6
    bench.clock.run(0.49)
    one.ask("/sync/x")
    assert two.take() == ["interest /sync/x"]
    bench.clock.run(0.02)
    one.ask("/sync/x")
    assert two.take() == ["interest /sync/x"]
    bench.clock.run(0.6)
    two.ask("/sync/x")
    assert one.take() == []


def test_the_nfd_model_keeps_the_first_hint_of_a_pending_name():
    for kind, moved in ((KINDS["iceflow"], 1), (NfdLike, 0)):
        bench = Bench(kind)
        old, new, consumer = bench.face("/old"), bench.face("/new"), bench.face()
        consumer.ask("/a", hint="/old")
        bench.clock.run(0.5)
        consumer.ask("/a", hint="/new")
        assert (len(old.take()), len(new.take())) == (2 - moved, moved)
