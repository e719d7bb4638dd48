"""Production nodes on a virtual clock, a simulated network and simulated disks, from a seed.

    def build():
        flow = ice.Flow("double")
        flow.source(Listed(range(100))).map(lambda n: 2 * n, instances=2).sink(Collect(), name="out")
        return flow

    results = simulate(build, seed)         # faults, then healing; {"out": [(tag, record), ...]}

    world = World(build(), seed, nodes=2)   # or step by step
    world.run(0.01); world.crash("n2"); world.run(1); world.start("n2")
    results = world.finish()

The invariants are checked all the while, and a breach raises `Violation`. `docs/simulation.md` has more.
"""

import json
from collections import defaultdict
from functools import partial
from itertools import pairwise
from random import Random
from zlib import crc32

from msgspec.structs import replace

from iceflow.cluster.access import Outsider
from iceflow.cluster.admin.asking import AdminRequest, RequestSender
from iceflow.cluster.flowgraph.document import Flowgraph, Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.inspection.asking import KeyFound, KeySearch, KeyUndecided
from iceflow.cluster.membership.membership import Settings
from iceflow.cluster.membership.revocations import revoke
from iceflow.cluster.plan.placement import spread
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.settings.changing import SettingsChange
from iceflow.cluster.upgrading.starting import UpgradeRequest, stored_plan
from iceflow.model.errors import IceFlowError
from iceflow.model.graph import InstanceId
from iceflow.model.limits import DEFAULT_FAILOVER_SECONDS
from iceflow.net.security.keys import Anchor
from iceflow.net.security.signing import Insecure
from iceflow.net.security.trust import KeyedTrust
from iceflow.node.leaving import Leaving
from iceflow.node.node import Node
from iceflow.runtime.actors.inspected import NO_STATE
from iceflow.runtime.actors.program import Program
from iceflow.runtime.callbacks.context import HostServices
from iceflow.runtime.instance import InstanceResources
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.store import MemoryStore
from iceflow.stream.protocol.names import AppNames, RunNames, app_prefix, draw_run
from iceflow.stream.revocation_news import RevocationExchange, RevocationNews
from iceflow.testing import ListSink, VirtualClock
from iceflow.testing import ListSource as Listed
from iceflow.testing.clock import ProcessClock
from iceflow.testing.worker import Killed
from tests.sim.checks.copies import CopyChecker
from tests.sim.checks.history import journalled
from tests.sim.checks.invariants import InvariantChecker
from tests.sim.faults import Faults
from tests.sim.network import KINDS, QUEUE_BYTES, Network
from tests.sim.process import (
    Cores,
    CpuCost,
    Flusher,
    FreezableClock,
    OpenStore,
    PausableJob,
    SimWorker,
    Violation,
    release_file_locks,
)

__all__ = ["Collect", "CpuCost", "Listed", "Violation", "World", "simulate"]


_STALL_CHANCE, _STALL_FACTOR = 0.02, 100  # this share of slow flushes takes this many times as long


class Collect(ListSink):
    """A sink whose records are returned by `World.finish`."""

    @property
    def files(self):
        return self.by_instance


class Machine:
    """A node's machine. Its stores outlive its processes; `node`, `endpoint` and `clock` are the latest process's."""

    def __init__(self, settings, program, forwarder, keys):
        self.name = settings.name
        self.settings, self.program, self.forwarder, self.keys = settings, program, forwarder, keys
        self.store = MemoryStore()  # the node's own
        self.disks = defaultdict(MemoryStore)  # by instance
        self.edition = 0  # of the graph that those instances belong to
        self.skew = 0.0
        self.node = self.endpoint = self.trust = self.clock = self.process = None
        self.error = None  # what ended the latest process

    @property
    def store_id(self):
        return self.node and self.node._identity.store_id

    @property
    def up(self):
        return self.clock is not None and self.clock.alive


class _MemoryTrace:
    """Stands in for a `TraceFile`. It adds the lines, decoded, to a list."""

    def __init__(self, host, traces):
        self.node, self._clock, self._traces = host.name, host.clock, traces

    def append(self, lines):
        if self._clock.alive:
            self._traces.extend(map(json.loads, lines.splitlines()))


class _Process:
    """Gives one process of a node its workers and stores. After a kill its code may run on a little, to no effect."""

    def __init__(self, world, host):
        self._world, self._host, self._clock = world, host, host.clock
        self.cores = Cores(self._clock, world.cpu)
        self.setting_values = {}
        self._stores = []
        self._exchange = None
        self._leaving = Leaving(self._clock, lambda: host.node.stop(partial(world.leave, host.name)))

    def store(self, instance, erased=(), generation=None):
        """Only an owner has a `generation`, and only its commits are checked as turns.

        Not even those are if its store was `erased`, and is being filled with a copy of another.
        """
        disk = self._host.store if instance is None else self._host.disks[instance]
        running = erased and self._host.node.instances.get(instance)

        def is_watched():
            return instance is None or (generation is not None and (not erased or (running and running.loaded)))

        write = partial(self._write, instance, generation, is_watched=is_watched)
        store = OpenStore(disk, write, partial(self._flush, instance))
        if generation is not None and self._clock.alive:
            self._watch_copies(instance, generation)
        self._stores.append(store)
        if instance is not None and self._clock.alive and self._world.watch:
            self._watch_own_envelopes()
        return store

    def end(self, *, power_cut):
        """The kernel keeps what a killed process has written. A power cut keeps some first part of it in each store."""
        for store in self._stores:
            lost = self._world.random.randint(0, len(store.unflushed)) if power_cut and store.unflushed else 0
            store.make_durable(store.writes - lost)
            self._world.lost_commits += lost

    def new_worker(self, name):
        world = self._world
        pausable = bool(world.cpu.record or world.commit_seconds)
        cpu_delay, duration = partial(self.cores.occupy, world.cpu.turn), partial(world.duration, self._host.name, name)
        return SimWorker(self._clock, duration, cpu_delay, pausable, self._host.settings, self.setting_values)

    def carry_over(self, edition, kept):
        host = self._host
        if self._clock.alive and host.edition < edition:
            disks = {instance: host.disks[earlier] for instance, earlier in kept.items() if earlier in host.disks}
            host.edition, host.disks = edition, defaultdict(MemoryStore, disks)

    def resources(self, instance, edition):
        worker, erased = self.new_worker(str(instance)), []

        def erase():
            if self._clock.alive:
                erased.append(self._host.disks.pop(instance, None))

        me, owner = self._host.node.membership.identity, self._host.node.membership.plan.owners[instance]
        generation = (edition, owner.generation) if owner.store_id == me.store_id else None
        facts = HostServices(has_signing_keys=self._host.keys is not None)
        new_flusher = None if self._world.flush_seconds is None else partial(Flusher, self._clock, self._world.duration)
        store, traces = partial(self.store, instance, erased, generation), self._world.traces
        trace = None if traces is None else _MemoryTrace(self._host, traces)
        return InstanceResources(store, worker, facts, erase, new_flusher=new_flusher, trace=trace)

    def on_change(self):
        self._world.changed = True
        self._leaving.review(self._host.node, is_over=self._host.node.is_stopped)

    def on_error(self, error, *, shared):
        if self._clock.alive:
            self._world.failed(self._host, error)
            self._clock.call_later(10 if shared else 0, partial(self._world.crash, self._host.name, "stops"))

    def _watch_own_envelopes(self):
        """Show the checker the envelopes from the node to itself, which are in no packet."""
        exchange = self._host.node._hosting._exchange
        if exchange is self._exchange:
            return
        self._exchange, open_envelope = exchange, exchange.open

        def open_watched(peer, envelope):
            if peer.is_local and self._clock.alive:
                self._world.watch.envelopes.on_envelope(envelope)
            open_envelope(peer, envelope)

        exchange.open = open_watched

    def _watch_copies(self, instance, generation):
        """Show the checker which commits the owner takes to be safe, before it acts on that."""
        world, task = self._world, self._host.node._hosting._tasks.get(instance)
        world.copies.on_open(instance, generation)
        if world.watch:
            world.watch.histories[instance].journals.pop(self._host.name, None)
        if task is not None and (log := task.commits) is not None and "start" not in vars(log):

            def start(on_safe, start=log.start, **options):
                start(lambda: (self._clock.alive and world.copies.on_safe(instance, log.safe), on_safe()), **options)

            log.start = start

    def _write(self, instance, generation, store, batch, *, is_watched):
        world, host = self._world, self._host
        if not self._clock.alive:
            return
        watched = is_watched()
        if world.cpu.record and watched and PausableJob.running is not None:
            self._pause(self.cores.occupy(world.cpu.record * _records_in_turn(store, batch)))
        death = world.on_commit and world.on_commit(host, instance)
        if death != "before":
            store.add(batch, world.written(host, instance, generation, store.disk, batch) if watched else lambda: None)
        if death:
            commit = f"a commit of {instance or 'its own'}"
            if death == "power cut":
                world.cut_power(host.name, f"loses power in {commit}")
            else:
                world.crash(host.name, f"is killed {death} {commit}")
            if instance is not None:
                raise Killed

    def _flush(self, instance, store):
        """A flush covers what was written before it began. That reaches the disk at a random moment within its time."""
        world, make_durable = self._world, partial(store.make_durable, store.writes)
        if not self._clock.alive:
            return
        if Flusher.running is not None:
            seconds = world.flush_duration(instance)
            self._clock.call_later(seconds * world.random.random(), make_durable)
            Flusher.running.take(seconds)
            return
        seconds = 0.0 if PausableJob.running is None else world.commit_duration(instance)  # the event loop cannot wait
        until_durable = seconds and seconds * world.random.random()
        self._pause(until_durable)
        make_durable()
        self._pause(seconds - until_durable)

    def _pause(self, seconds):
        if seconds:
            PausableJob.running.pause(self._world.clock, seconds)
            if not self._clock.alive:
                raise Killed


def _records_in_turn(store, batch):
    """Return how many records the turn that made this commit has taken and sent."""
    written = MemoryStore()
    written.commit(batch)
    before = Checkpoint.load(store) or Checkpoint()
    after = Checkpoint.load(written) or before
    return after.records_in - before.records_in + after.records_out - before.records_out


class World:
    """One run of a flow, on simulated machines.

    nodes       a number, for n1, n2, ... with the instances spread as `iceflow run` does; or for each node's name an
                `Offer`, or a list such as ["read", "count/2"]
    forwarders  a number, or a list of kinds ("iceflow", "nfd", "ndnd"). They form a line, and nodes take them in turn
    routing     "hints" routes each node's prefix; "multicast" floods the application's
    enrolled    as by `iceflow run`; if false, the nodes start or join the run by hello, as daemons do
    keys        whether packets are signed with issued keys
    reserved    the config's `nodes:`, from instance to node
    failover    each node's `--failover`
    after       an earlier World of the same application, whose network, caches and anchor this one takes over
    start       false leaves every node down until `start(name)`
    check       false turns the invariants off, for a test that breaks them on purpose by swapping stores

    Four more options make work take virtual time. All are off by default.

    bandwidth       bytes a second, each way, on the links between forwarders; each drops beyond `queue_bytes`
    cpu             a `CpuCost`: the time for each packet, turn and record, and the number of cores of each machine
    commit_seconds  the mean time of a flush within a turn, apart from one in 50 that takes 100 times as long
    flush_seconds   gives each instance's committer a flusher, so that it can run ahead. This is the mean time of those
                    flushes, which stall in the same way

    `on_commit(host, instance)` may be set; `instance` is None for a node's own store. If it returns "before" or
    "after", the node is killed at that side of the commit's write, and with "power cut" it loses power between the
    write and the flush. `on_start(host)` is called for each new process.
    """

    def __init__(
        self,
        flow,
        seed=0,
        *,
        nodes=3,
        forwarders=1,
        routing="hints",
        enrolled=True,
        keys=False,
        reserved=None,
        cache_bytes=None,
        delay=0.001,
        bandwidth=None,
        queue_bytes=QUEUE_BYTES,
        cpu=None,
        commit_seconds=0.0,
        flush_seconds=None,
        failover=DEFAULT_FAILOVER_SECONDS,
        after=None,
        start=True,
        check=True,
    ):
        program = flow if isinstance(flow, Program) else flow.compile()
        self.seed, self.graph = seed, program.graph
        self.app = app_prefix(self.graph.name)
        self.random = Random(f"world {seed}")
        self.clock = after.clock if after else VirtualClock()
        self.net = after.net if after else Network(self.clock, Random(f"network {seed}"))
        self.names = None  # the `RunNames`, once there is a run
        self.hosts = {}
        self.machines = []  # also those that others have taken the place of
        self.copies = CopyChecker(self.machines)
        self.failover_seconds = failover
        self.errors = []  # (node, error), of every process that has ended by itself
        self.story = []  # the log of the run, which a failure prints
        self.digest = 0  # a checksum of the time and the size of every packet sent
        self.commits = self.lost_commits = 0  # those that became durable, and those that power cuts took back
        self.changed = True  # whether the run may have ended since that was last looked at
        self.on_commit = self.on_start = None
        self.traces = None  # set it to a list before the run, which then gets the lines of all nodes' traces
        self.job_seconds = 0.0003  # the mean pause before and after each turn
        self.cpu, self.commit_seconds, self.flush_seconds = cpu or CpuCost(), commit_seconds, flush_seconds
        self.disks = {}  # of every instance that has committed
        self.contents = after.contents if after else {}
        self.watch = InvariantChecker(self.graph, self.disks, self.contents) if check else None
        self.program = journalled(program, self.watch.histories) if check else program
        self.anchor = after.anchor if after else None
        if keys and self.anchor is None:
            self.anchor = Anchor.create(self.app, self.clock.wall(), random=self.random)
        self._done = False
        self.admin = self._admin_trust = None  # the endpoint that an admin's requests come from
        self.sender = None  # of the latest request
        self._enrolled, self._reserved = enrolled, reserved or {}
        offers = self._offers(nodes)
        if after is None:
            kinds = ["iceflow"] * forwarders if type(forwarders) is int else forwarders
            self._lay_out(kinds, cache_bytes, delay=delay, bandwidth=bandwidth, queue_bytes=queue_bytes)
        self._routing = after._routing if after else routing
        for number, (name, offer) in enumerate(offers.items()):
            self.add(name, offer, number % len(self.net.forwarders), enrolled=enrolled)
        if enrolled:
            self._enrol()
        for name in self.hosts if start else ():
            self.start(name)

    def add(self, name, offer=None, forwarder=0, *, enrolled=False, program=None):
        """Add a machine, which is down until it is started. It replaces one of the same name, with its stores."""
        if name in self.hosts:
            self.crash(name)
        settings = Settings(self.app, name, offer or Offer(), self._reserved, enrolled=enrolled)
        settings = replace(settings, failover_seconds=self.failover_seconds, host=name)
        keys = self.anchor and self.anchor.issue(name, now=self.clock.wall())
        self.hosts[name] = Machine(settings, program or self.program, self.net.forwarders[forwarder], keys)
        self.machines.append(self.hosts[name])
        self.route(AppNames(self.app).node(name), forwarder)
        return self.hosts[name]

    def route(self, prefix, forwarder):
        """Add routes for a prefix along the line of forwarders, towards the one with this number."""
        for number, (left, right) in enumerate(pairwise(self.net.forwarders)):
            trunk, side = left.trunks[-1], left if number < forwarder else right
            if self._routing == "multicast":
                for end in (left, right):
                    end.multicast(self.app)
                    if self.app not in trunk.routes[end]:
                        trunk.route(end, self.app)
            elif prefix not in trunk.routes[side]:
                trunk.route(side, prefix)

    def start(self, name):
        """Start a node's process, unless it is running."""
        host = self.hosts[name]
        if host.up:
            return
        self.note(f"{name} starts")
        host.error, host.clock = None, FreezableClock(self.clock, host.skew)
        host.endpoint = endpoint = self.net.endpoint(host.forwarder, clock=host.clock)
        host.trust = KeyedTrust(host.keys, endpoint) if host.keys else Insecure(endpoint.drops)
        if host.keys:
            RevocationNews(endpoint, host.trust)
        self.net.face(endpoint).tap = partial(self._sent, host)
        for other in self.hosts.values() if host.keys and host.settings.enrolled else ():
            host.trust.learn(other.keys.certificate)
        host.process = process = _Process(self, host)
        if self.cpu.packet:
            self.net.face(endpoint).on_cpu = process.cores.handle_packet
        try:
            host.node = Node(host.program, host.settings, endpoint, host.trust, process.store(None), process)
        except IceFlowError as error:
            self.failed(host, error)
            self.crash(name, "stops")
        if self.on_start is not None:
            self.on_start(host)

    def crash(self, name, how="is killed", *, power_cut=False):
        """Kill a node as `kill -9` would: only what it has written to its stores is left."""
        host = self.hosts[name]
        if host.up:
            self.note(f"{name} {how}")
            host.clock.alive = False
            self.net.face(host.endpoint).close()
            release_file_locks()
            self.changed = True
            host.process.end(power_cut=power_cut)

    def leave(self, name):
        self.crash(name, "ends with the stop")

    def cut_power(self, name, how="loses power"):
        """Kill a node, and take back some of the last writes to each of its stores, among those not yet flushed."""
        self.crash(name, how, power_cut=True)

    def destroy(self, name):
        """Lose a machine with its disks. A new one with its name, keys and options is there, and down until started."""
        old = self.hosts[name]
        self.crash(name, "is destroyed")
        host = self.hosts[name] = Machine(
            replace(old.settings, restore=None, upgrade=UpgradeRequest()), old.program, old.forwarder, old.keys
        )
        host.edition = old.edition
        self.machines.append(host)
        return old

    def freeze(self, name, seconds=None):
        """Stop a node's process until `thaw`, or for this long. Packets for it wait."""
        host = self.hosts[name]
        if host.up and host.clock.held is None:
            self.note(f"{name} is frozen")
            host.clock.freeze()
            face = self.net.face(host.endpoint)
            face.on_cpu = face.on_cpu or host.clock.call_soon
            if seconds is not None:
                self.clock.call_later(seconds, partial(self.thaw, name))

    def thaw(self, name):
        host = self.hosts[name]
        if host.up and host.clock.held is not None:
            self.note(f"{name} is thawed")
            host.clock.thaw()

    def restart(self, name, down=0.0):
        self.crash(name)
        self.clock.call_later(down, partial(self.start, name))

    def relabel(self, name, labels, down=0.0):
        """Restart a node with other labels. It lists only the instances that it has the labels for."""
        host, actors = self.hosts[name], self.graph.actors
        self.crash(name, f"is killed, to come back with the labels {list(labels)}")
        listed = host.settings.offer.listed
        listed = listed and tuple(i for i in listed if set(actors[i.actor].requires) <= set(labels))
        host.settings = replace(host.settings, offer=replace(host.settings.offer, listed=listed, labels=tuple(labels)))
        self.restart(name, down)

    def step_wall(self, name, skew):
        host = self.hosts[name]
        host.skew = skew
        if host.up:
            host.clock.skew = skew

    @property
    def coordinator(self):
        """The machine that the latest plan names."""
        stored = filter(None, (NodeIdentity.load(host.store) for host in self.hosts.values()))
        return self.hosts[max(stored, key=lambda node: (stored_plan(node).version, bool(node.coordinator))).coordinator]

    def request(self, verb, subject, instances=None, to=None, **options):
        """Do as `iceflow scale` or `drain`. Return a list that gets None when it is done, or why it was refused."""
        self.note(f"an admin asks to {verb} {subject} {instances or to or ''}")
        self._connect_admin()
        outcome = []
        access = Outsider(self.admin, self._admin_trust, self.names)
        request = AdminRequest(verb, subject, instances, to=to, **options)
        self.sender = RequestSender(access, "admin", self.coordinator.name, request, outcome.append, list(self.hosts))
        return outcome

    def carry_out(self, verb, subject, instances=None, limit=60.0, to=None, **options):
        """Send a request, and run until it is done. Return None, or why it was refused."""
        outcome = self.request(verb, subject, instances, to, **options)
        self.run_until(lambda: outcome, limit)
        return outcome[0]

    def set(self, **texts):
        """Do as `iceflow set`. Return a list that gets the `SettingsChanged`, or the error."""
        self.note(f"an admin sets {texts}")
        outcome = []
        SettingsChange(self.admin_access(), "admin", self.certificates, texts, outcome.append)
        return outcome

    def get(self, step, key):
        """Do as `iceflow get`, for as long as it takes. Return a list that gets the value, `NO_STATE` or the error."""
        outcome, text = [], json.dumps(key).encode()

        def ask():
            stored = filter(None, (NodeIdentity.load(host.store) for host in self.hosts.values()))
            plans = [Plan.first(self.graph), *(Plan.decode(node.plan) for node in stored if node.plan)]
            plan = max(plans, key=lambda plan: plan.version)
            KeySearch(self.admin_access(), "admin", plan, self.certificates, step, text, done)

        def done(found):
            if isinstance(found, KeyUndecided):
                self.clock.call_later(0.01, ask)
            elif isinstance(found, KeyFound):
                values = {number: json.loads(shown) for number, shown in found.shown.items()}
                outcome.append(values if len(values) > 1 else next(iter(values.values()), NO_STATE))
            else:
                outcome.append(found)

        ask()
        return outcome

    @property
    def certificates(self):
        return {name: host.keys.certificate if host.keys else b"" for name, host in self.hosts.items()}

    def outcome_of(self, outcome, limit=60.0):
        """Run until the list that `set` or `get` has returned is filled, and return its item."""
        self.run_until(lambda: outcome, limit)
        return outcome[0]

    def admin_access(self):
        self._connect_admin()
        return Outsider(self.admin, self._admin_trust, self.names)

    def revoke(self, node):
        """As `iceflow revoke` after its drain. Returns a list that gets the nodes that did not confirm."""
        self.note(f"an admin revokes {node}")
        self._connect_admin()
        flowgraph, outcome = Flowgraph(), []
        for host in self.hosts.values():
            if host.up and (identity := NodeIdentity.load(host.store)) and identity.flowgraph:
                flowgraph.merge(identity.flowgraph)
        revoke(self._admin_trust, node, self.clock.wall(), flowgraph)
        others = [name for name in self.hosts if name != node]
        RevocationExchange(self.admin, self._admin_trust, self.names, others, 4.0, outcome.append)
        return outcome

    def renew(self, name, **options):
        """Issue a machine a new key, which its process takes up if it is running."""
        host = self.hosts[name]
        host.keys = self.anchor.issue(name, now=self.clock.wall(), **options)
        if host.up:
            host.trust.renew(host.keys)

    def host_of(self, instance):
        """The machine that has the store of an instance, such as "count/2"."""
        (wanted,) = self.instances(instance)
        return next(host for host in self.hosts.values() if wanted in host.disks)

    def instances(self, text):
        actor, _, number = str(text).partition("/")
        return [InstanceId(actor, int(number))] if number else self.graph.actors[actor].ids

    def offer(self, listed):
        return Offer(tuple(instance for text in listed for instance in self.instances(text)))

    def run(self, seconds):
        self.clock.run(seconds)

    def run_until(self, condition, limit=60.0):
        """Run until `condition()` holds, which it must within `limit` seconds."""
        if not self.clock.run_until(condition, limit):
            raise Violation(f"stuck: what was awaited did not happen in {limit} s\n{self.describe()}")

    def ended(self):
        """Whether every node is up and knows that the flow is done, or any has failed."""
        if self.changed:
            self.changed = False
            self._done = all(host.up and host.node.ending() is True for host in self.hosts.values())
        return self._done or bool(self.errors)

    def finish(self, limit=120.0):
        """Run to the end, and on until all is deleted. Return `results`, or raise the first node's error."""
        self.run_until(self.ended, limit)
        deadline = self.clock.now() + 30
        while self.watch and not self.errors and (left := self.watch.leftovers()):
            if self.clock.now() > deadline:
                raise Violation(f"not drained: {'; '.join(left)}")
            self.run(0.1)
        if self.errors:
            raise self.errors[0][1]
        return self.results

    @property
    def results(self):
        """What each `Collect` sink has got, by its name, as (tag, record)."""
        sinks = {name: getattr(actor, "sink", None) for name, actor in self.program.actors.items()}
        return {name: sink.rows for name, sink in sinks.items() if isinstance(sink, Collect)}

    def describe(self):
        lines = list(self.story[-40:])
        for host in self.hosts.values():
            if not host.up:
                lines.append(f"{host.name} is down")
                continue
            lines.append(f"{host.name}: ending {host.node.ending()!r}, drops {dict(host.endpoint.drops.counts)}")
            for instance in host.node.instances.values():
                awaited = ", ".join(f"{other} {why}" for other, why in instance.awaited().items())
                lines.append(
                    f"  {instance.id} "
                    + ("has finished" if instance.checkpoint.finished else f"awaits {awaited}")
                    + (f"; {instance.checkpoint.rescaling}" if instance.checkpoint.rescaling.rescale else "")
                )
        return "\n".join(lines)

    def note(self, text):
        self.story.append(f"{self.clock.now():8.4f} {text}")

    def duration(self, node=None, worker=None):
        return self.random.expovariate(1 / self.job_seconds)

    def commit_duration(self, instance):
        """Draw the time that a flush within a turn takes. A test may replace this method, and the next."""
        return self._disk_seconds(self.commit_seconds)

    def flush_duration(self, instance):
        return self._disk_seconds(self.flush_seconds)

    def failed(self, host, error):
        self.note(f"{host.name} fails: {error}")
        host.error = host.error or error
        self.errors.append((host.name, error))

    def written(self, host, instance, generation, disk, batch):
        """Note a commit's write, and return the function to call when it is durable."""
        if instance is None:
            return partial(self._committed, None, disk)
        is_turn = self.watch and any(not key.startswith(b"R") for _, key, _ in batch.changes)
        is_turn = is_turn and not self.copies.is_outdated(instance, generation)
        check = self.watch.on_write(instance, batch, host.name) if is_turn else None
        count = partial(self._committed, instance, check=check)
        return partial(self.copies.on_durable, instance, generation, disk, batch, count)

    def _committed(self, instance, disk, check=None):
        self.commits += 1
        if instance is not None:
            self.disks[instance] = disk
            if check is not None:
                check()
        elif self.names is None and (run := NodeIdentity.load(disk).run) is not None:
            self.names = RunNames(self.app, run)
            if self.watch:
                self.watch.on_run(self.names)

    def _disk_seconds(self, mean):
        if not mean:
            return 0.0
        factor = _STALL_FACTOR if self.random.random() < _STALL_CHANCE else 1
        return factor * self.random.expovariate(1 / mean)

    def _connect_admin(self):
        if self.admin is None:
            self.admin = endpoint = self.net.endpoint(self.net.forwarders[0], clock=ProcessClock(self.clock, 0.0))
            keys = self.anchor and self.anchor.issue("admin", admin=True, now=self.clock.wall())
            self._admin_trust = KeyedTrust(keys, endpoint) if keys else Insecure(endpoint.drops)

    def _sent(self, host, frame, sender):
        if sender is host.endpoint:
            self.digest = crc32(b"%a %d" % (self.clock.time, len(frame)), self.digest)
            if self.watch:
                self.watch.on_frame(frame, host.disks)

    def _offers(self, nodes):
        if type(nodes) is int:
            names = [f"n{number}" for number in range(1, nodes + 1)]
            places = spread(self.graph, names, {})
            nodes = {name: [instance for instance, node in places.items() if node == name] for name in names}
        return {name: offer if isinstance(offer, Offer) else self.offer(offer) for name, offer in nodes.items()}

    def _lay_out(self, kinds, cache_bytes, **link):
        sync = AppNames(self.app).sync
        for kind in kinds:
            self.net.forwarder(kind, multicast=[sync] if len(kinds) > 1 else [], cache_bytes=cache_bytes)
        for left, right in pairwise(self.net.forwarders):
            self.net.link(left, right, routes=[sync], **link)

    def _enrol(self):
        run, coordinator = draw_run(self.clock.wall(), self.random), next(iter(self.hosts))
        for host in self.hosts.values():
            identity = NodeIdentity.new(self.app, host.name, self.graph, self.random)
            identity.enter_run(run, coordinator)
            identity.commit(host.store)
            self._committed(None, host.store)


def draw_setting(random):
    """Draw options for a `World`: its forwarders and their caches, how its run begins, its keys and its flushers."""
    return {
        "forwarders": [random.choice(list(KINDS)) for _ in range(random.choice([1, 1, 1, 2, 2, 3]))],
        "routing": random.choice(["hints", "hints", "multicast"]),
        "cache_bytes": random.choice([None, None, 0, 20_000]),
        "delay": random.choice([0.0002, 0.002, 0.02]),
        "enrolled": random.random() < 0.75,
        "keys": random.random() < 0.1,
        "flush_seconds": random.choice([None, None, 0.001, 0.01, 0.03]),
    }


def draw_costs(random):
    """Draw the options of a `World` that make work take time. Each is on in only some seeds, to keep seeds quick."""
    costs = {}
    if random.random() < 0.4:
        costs |= {"bandwidth": random.choice([125_000, 1_250_000]), "queue_bytes": random.choice([20_000, QUEUE_BYTES])}
    if random.random() < 0.15:
        packet, turn, record = (random.choice([0, 0.00002, 0.0005]) for _ in range(3))
        costs["cpu"] = CpuCost(packet, turn, record, cores=random.choice([1, 2, 4]))
    if random.random() < 0.12:
        costs["commit_seconds"] = random.choice([0.001, 0.01])
    return costs


def run_through_faults(world, seconds=5.0):
    """Cause faults until the flow is done or `seconds` have passed, then heal and finish. Returns the results."""
    faults = Faults(world)
    if world.clock.run_until(world.ended, seconds):
        world.run(0.4)  # so that faults also hit the last acknowledgements, and the commits that delete
    faults.heal()
    return world.finish()


def simulate(build, seed, nodes=3, faults=True, **options):
    """Run the flow that `build()` returns to its end, and return what each `Collect` sink got, as (tag, record).

    With `faults`, the seed also draws those of the `World`'s options that are not given.
    """
    setting = draw_setting(Random(f"setting {seed}")) if faults else {}
    world = World(build(), seed, nodes=nodes, **setting | options)
    try:
        return run_through_faults(world) if faults else world.finish()
    except Exception as error:
        error.add_note(f"in the simulation of seed {seed}, with {setting | options}:\n" + "\n".join(world.story))
        raise
