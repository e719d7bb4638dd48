"""Reading a simulated flow's indexes by name, as an outside client would, and checking them against its commits."""

from functools import partial
from random import Random

from msgspec.structs import replace

from iceflow.codec.messages import decode
from iceflow.codec.records import unpack
from iceflow.net.packets.name import SEGMENT, generic, read_number, segment, split, to_uri
from iceflow.net.security.cipher import decrypt
from iceflow.net.security.signing import Insecure
from iceflow.net.security.trust import KeyedTrust
from iceflow.stream.index.resolver import FRESHNESS_MS, IndexAnswer
from iceflow.stream.protocol.names import AppNames
from tests.sim.process import Violation


def with_indexes(program, seed, share=0.15):
    """Give `index` to some actors, in this share of the seeds."""
    random, actors = Random(f"index {seed}"), program.graph.actors
    for name, spec in actors.items() if random.random() < share else ():
        if spec.observable and random.random() < 0.5:
            actors[name] = replace(spec, index=True)
    return program


class IndexReader:
    """Sends plain Interests, with no hint, to one of the world's forwarders."""

    def __init__(self, world, actor, forwarder=0):
        self.world, self.actor = world, actor
        self.endpoint = endpoint = world.net.endpoint(world.net.forwarders[forwarder])
        keys = world.anchor and world.anchor.issue("reader", now=world.clock.wall())
        self.trust = KeyedTrust(keys, endpoint) if keys else Insecure(endpoint.drops)

    def name(self, key=None):
        names = AppNames(self.world.app)
        return names.latest(self.actor) if key is None else names.keys(self.actor) + generic(key)

    def express(self, name, on_data, on_fail=lambda why: None, lifetime=1.0):
        self.endpoint.express(name, on_data, on_fail, can_be_prefix=True, must_be_fresh=True, lifetime=lifetime)

    def packet(self, name, *, exact=False, attempts=30):
        """Run the world until a verified packet has come, and return it. Return None if nobody answers."""
        for _ in range(attempts):
            got, signers = [], []
            self.endpoint.express(name, got.append, got.append, can_be_prefix=not exact, must_be_fresh=not exact)
            self.world.run_until(got.__len__)
            if isinstance(got[0], str):
                self.world.run(0.1)
                continue
            self.trust.verify(got[0], signers.append)
            self.world.run_until(signers.__len__)
            assert signers[0] is not None, self.endpoint.drops.counts
            return got[0]
        return None

    def content(self, name):
        if (first := self.packet(name)) is None:
            raise Violation(f"no answer to {to_uri(name)}\n{self.world.describe()}")
        prefix = first.name[: -len(split(first.name)[-1])]
        rest = range(1, read_number(first.final_block, SEGMENT) + 1)
        return first.content + b"".join(self.packet(prefix + segment(n), exact=True).content for n in rest)

    def answer(self, content):
        """Return None if the content is encrypted under a key that has gone with its process."""
        if content[0] == 0xC1:
            nodes = filter(None, (host.node for host in self.world.hosts.values()))
            networks = [node.membership.network for node in nodes if node.membership]
            secrets = [secret for network in networks if (secret := network.document_keys.secret_of(content[1:9]))]
            if not secrets:
                return None
            content = decrypt(secrets[0], content[9:])
        return decode(content, IndexAnswer)

    def get(self, key=None, *, fresh=True):
        """Return the latest record, of the key that is written as this text or of all. Return None for none."""
        if fresh:
            self.world.run(FRESHNESS_MS / 1000 + 0.01)
        encoded = self.answer(self.content(self.name(key))).record
        return encoded and unpack(encoded)


class IndexChecker:
    """Asks all the while, and raises `Violation` for a record that no durable commit has sent."""

    def __init__(self, world):
        self._world, self._random = world, Random(f"index readers {world.seed}")
        self._readers = [IndexReader(world, name) for name, spec in world.graph.actors.items() if spec.index]
        if self._readers:
            self._ask()

    def close(self):
        self._readers = []

    def check_end(self, rising=()):
        """Each key gives its last record in one of the instances, and none only if none is kept.

        The actors in `rising` send ever greater values for a key, so there it must be the greatest.
        """
        readers, self._readers = self._readers, []
        self._world.run(2.0 if readers else 0.0)
        for reader in readers:
            sent, retain = self._sent(reader.actor), self._world.graph.actors[reader.actor].retain
            for key in (None, *range(8)):
                pairs = [[r for r in records if key is None or _has_key(r, key)] for records in sent]
                lasts = [records[-1] for records in pairs if records]
                if key is not None and reader.actor in rising:
                    lasts = sorted(lasts)[-1:]
                if retain is not None and retain.seconds < 1:
                    lasts = []
                if (got := reader.get(None if key is None else str(key), fresh=False)) not in (lasts or [None]):
                    raise Violation(f"the index of {reader.actor} gives {got!r} for {key}, not one of {lasts!r}")

    def _sent(self, actor):
        return [records for instance, records in self._world.watch.indexed.items() if instance.actor == actor]

    def _ask(self):
        if self._readers:
            reader, key = self._random.choice(self._readers), self._random.choice([None, *"0123456789"])
            reader.express(reader.name(key), partial(self._on_data, reader))
            self._world.clock.call_later(0.05, self._ask)

    def _on_data(self, reader, data):
        signers = []
        reader.trust.verify(data, signers.append)  # faults alter packets
        if not any(signers) or data.final_block != segment(0) or not (answer := reader.answer(data.content)):
            return
        is_of_this_run = self._world.names is not None and answer.run == self._world.names.run
        if is_of_this_run and answer.record and not any(unpack(answer.record) in s for s in self._sent(reader.actor)):
            raise Violation(f"seen before it was committed: {to_uri(data.name)}")


def _has_key(record, key):
    return isinstance(record, tuple | list) and len(record) == 2 and record[0] == key
