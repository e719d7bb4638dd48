"""A sync group on the simulated network, which checks every update that any member reports."""

from itertools import pairwise
from random import Random

from iceflow.net.packets.name import from_uri, generic
from iceflow.net.security.signing import Insecure
from iceflow.net.transport.registrar import Registrar
from iceflow.sync import FullSync
from iceflow.testing import VirtualClock
from tests.sim.network import Network

GROUP = from_uri("/app/sync/count/v=7")


def prefix(n):
    """About 80 bytes that hardly compress."""
    return generic(f"{n}") + generic(Random(n).randbytes(72))


class CountingTrust(Insecure):
    signed = 0

    def sign(self, *args, **kwargs):
        self.signed += 1
        return super().sign(*args, **kwargs)


class Member:
    def __init__(self, group, host, trust=CountingTrust, **options):
        self.group = group
        self.updates = []
        self.known = {}
        self.endpoint = group.net.endpoint(host)
        self.link = group.net.face(self.endpoint)
        self.trust = trust(self.endpoint.drops)
        self.sync = FullSync(self.endpoint, self.trust, group.name, self.on_update, **options)
        Registrar(self.endpoint).register(group.name, self.sync.refresh)

    def publish(self, prefix, seq):
        self.group.published.setdefault(prefix, set()).add(seq)
        self.group.truth[prefix] = max(seq, self.group.truth.get(prefix, 0))
        self.known[prefix] = max(seq, self.known.get(prefix, 0))
        self.sync.publish(prefix, seq)

    def on_update(self, prefix, seq):
        assert seq in self.group.published[prefix], "nobody published this"
        assert seq > self.known.get(prefix, 0), "this is not news"
        assert self.sync.latest(prefix) == seq
        self.known[prefix] = seq
        self.updates.append((prefix, seq))

    def crash(self):
        self.endpoint.close()
        self.sync.close()
        self.group.members.remove(self)


class Group:
    """Members on a chain of forwarders."""

    def __init__(self, kind="iceflow", hosts=1, seed=1, name=GROUP, delay=0.001):
        self.name = name
        self.clock = VirtualClock()
        self.net = Network(self.clock, Random(seed))
        self.hosts = [self.net.forwarder(kind, multicast=[name]) for _ in range(hosts)]
        self.trunks = [self.net.link(a, b, [name], delay=delay) for a, b in pairwise(self.hosts)]
        self.members = []
        self.published = {}
        self.truth = {}

    def join(self, host=None, **options):
        host = len(self.members) % len(self.hosts) if host is None else host
        self.members.append(Member(self, self.hosts[host], **options))
        return self.members[-1]

    def settled(self, size, **options):
        """Members that have each published one prefix, and have been idle for a while."""
        for n in range(size):
            self.join(**options).publish(prefix(n), 1)
        self.clock.run(3)
        assert self.agreed()
        return list(self.members)

    def agreed(self):
        return all(member.known == self.truth for member in self.members)

    def time_to_agree(self, limit=10):
        start = self.clock.now()
        assert self.clock.run_until(self.agreed, limit), f"no agreement within {limit} s"
        return self.clock.now() - start
