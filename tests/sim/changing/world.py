"""A `World` whose flow can be changed: the single commands that an admin gives, and what each does to the checks."""

from collections import defaultdict
from functools import partial

from msgspec.structs import replace

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.snapshots.description import DESCRIPTION, Description, begin_from
from iceflow.cluster.snapshots.taking import SnapshotTaker
from iceflow.cluster.transfer.parts import StorePart, store_part
from iceflow.cluster.upgrading.programs import program_in_run
from iceflow.cluster.upgrading.starting import prepare_start, stored_plan
from iceflow.codec.messages import decode
from iceflow.model.errors import ConfigError
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.runtime.callbacks.context import HostServices
from iceflow.store import MemoryStore
from tests.sim.checks.continuing import EditionChecker, RestoreChecker, asked_notifications, check_cut, entries_at_rest
from tests.sim.checks.history import journalled
from tests.sim.process import Violation
from tests.sim.world import World


class MemorySnapshot:
    """A `WholeSnapshot`, once its `taker` is done. `outcome` then gets None, or else the error."""

    def __init__(self, world, sender):
        self.outcome = []
        self._parts = defaultdict(list)
        access, done = world.admin_access(), partial(self._on_done, world)
        self.taker = SnapshotTaker(access, sender.coordinator, sender.granted, self._keep, done)
        self.checker = world.watch

    def parts(self, instance):
        return iter(self._parts[instance])

    def stores(self):
        stores = {instance: MemoryStore() for instance in self._parts if instance != DESCRIPTION}
        for instance, store in stores.items():
            for part in self.parts(instance):
                store_part(part, store, HostServices())
        return stores

    def _keep(self, instance, part):
        self._parts[instance].append(part)

    def _on_done(self, world, error):
        if error is None:
            ((_, row),) = decode(self._parts[DESCRIPTION][0], StorePart).rows
            self.description = decode(row, Description)
            self.notifications = asked_notifications(world.watch.histories)
            check_cut(self.checker, self.stores())
        world.note(str(error or "the snapshot is whole"))
        self.outcome.append(error)


class ChangingWorld(World):
    """With `restore`, a `MemorySnapshot`, the run begins from that. `after` is then the world of the abandoned run.

    A node that ends with a stop is `off`, as under a service manager: no fault starts it until `launch` does.
    """

    def __init__(self, flow, seed=0, *, restore=None, upgrade=None, start=True, **options):
        self.plan = None  # the latest that any node has stored
        self.stops = 0  # that have been completed
        self.off = set()
        self.absent = set()  # those of them that the admin leaves off, and lists no instances for
        self.refusals = None  # while it is a list, it gets each node that is refused, with its program and the error
        self.lag_seconds = {}  # by node, the mean of `lag`
        self.plan_watchers = []  # are called with each new plan
        self._restore = restore
        super().__init__(flow, seed, start=False, **options)
        for host in self.hosts.values():
            host.settings = replace(host.settings, restore=restore, upgrade=upgrade)
            if restore is not None and self._enrolled:
                identity = NodeIdentity.load(host.store)
                begin_from(restore, identity, upgrade, self.clock.wall())
                identity.commit(host.store)
                self._committed(None, host.store)
        for name in self.hosts if start else ():
            self.start(name)

    @property
    def is_enrolled(self):
        return self._enrolled

    @property
    def present(self):
        return [name for name in self.hosts if name not in self.absent]

    def watched(self, program):
        """Return a program as `launch` takes it."""
        return journalled(program, self.watch.histories)

    def expect_rescales(self, program):
        """Room is not checked next to the actors to which this program gives other numbers of instances."""
        actors = self.graph.actors
        changed = {name for name, spec in program.graph.actors.items() if spec.limits != actors[name].limits}
        self.watch.histories.rescaled.update(changed)

    def start(self, name):
        host = self.hosts[name]
        if name not in self.off and not host.up:
            super().start(name)
            if host.up:
                host.node._on_status_question = partial(self._lagging, host.clock, name, host.node._on_status_question)

    def duration(self, node=None, worker=None):
        return super().duration() + (self.lag(node) if worker == "snapshot" else 0)

    def leave(self, name):
        super().leave(name)
        self.off.add(name)

    def switch_off(self, name):
        self.crash(name, "is switched off")
        self.off.add(name)

    def leave_off(self, name):
        self.switch_off(name)
        self.absent.add(name)

    def switch_on(self, name):
        self.off.discard(name)
        self.start(name)

    def launch(self, name, program, upgrade=None):
        """Start a daemon with this program from now on, and with `upgrade` as its `--upgrade` and `--drop`."""
        self._install(name, program, upgrade)
        self.switch_on(name)

    def launch_run(self, program, upgrade=None, prepared=None):
        """Do as `iceflow run`. With `prepared`, it is killed when it has written the identities of that many nodes."""
        for name in self.hosts:
            self._install(name, program, upgrade)
            self.off.add(name)
        identities = {host: found for host in self.hosts.values() if (found := NodeIdentity.load(host.store))}
        for identity in identities.values():
            prepare_start(identity, Fingerprint.of(program.graph), upgrade, self.clock.wall(), "the run")
        for host, identity in list(identities.items())[:prepared]:
            identity.commit(host.store)
        for name in self.hosts if prepared is None else ():
            self.switch_on(name)

    def failed(self, host, error):
        if self.refusals is not None and isinstance(error, ConfigError):
            self.note(f"{host.name} is refused: {error}")
            self.refusals.append((host.name, host.program, error))
            self.off.add(host.name)
        else:
            super().failed(host, error)

    def lag(self, node):
        """Draw how long a node leaves a status question waiting, or a pin. A test may replace this method."""
        return self.lag_seconds[node] * 2 * self.random.random() if node in self.lag_seconds else 0

    def _lagging(self, clock, node, answer, *question):
        if lag := self.lag(node):
            clock.call_later(lag, partial(answer, *question))
        else:
            answer(*question)

    def _install(self, name, program, upgrade):
        host, actors = self.hosts[name], program.graph.actors
        self.absent.discard(name)
        self.crash(name, f"is ended, to be started {'as it is' if upgrade is None else f'with {upgrade}'}")
        offer = host.settings.offer
        if offer.listed is not None and program is not host.program:
            listing = [other for other in self.present if self.hosts[other].settings.offer.listed is not None]
            listed = [i for spec in actors.values() for i in spec.ids][listing.index(name) :: len(listing)]
            offer = replace(offer, listed=tuple(listed))
        host.program, host.settings = program, replace(host.settings, offer=offer, upgrade=upgrade)

    def _committed(self, instance, disk, check=None):
        is_first = self.names is None
        super()._committed(instance, disk, check)
        if instance is not None or self.names is None:
            return
        identity = NodeIdentity.load(disk)
        if is_first and self._restore is not None:
            self._begin_from(self._restore)
        plan = stored_plan(identity)
        if self.plan is None or plan.version > self.plan.version:
            self._follow_plan(plan, identity)

    def _follow_plan(self, plan, identity):
        was_stopped, self.plan = self.plan is not None and self.plan.is_stopped, plan
        if was_stopped and entries_at_rest(self.watch) != self._entries_at_stop:
            raise Violation("not at rest: an instance has sent something while the run was stopped")
        if plan.is_stopped and not was_stopped:
            self.stops, self._entries_at_stop = self.stops + 1, entries_at_rest(self.watch)
        if plan.edition_number > self.names.edition:
            self._enter_edition(identity, plan.edition)
        for watcher in self.plan_watchers:
            watcher(plan)

    def _begin_from(self, snapshot):
        self.names = replace(self.names, edition=snapshot.checker._names.edition)
        self.disks.update(snapshot.stores())
        self.watch.histories.restored = snapshot.notifications
        self.watch = RestoreChecker(self.disks, snapshot.checker, self.watch.histories, self.names, self.disks.copy())
        for host in self.hosts.values():
            host.edition = self.names.edition

    def _enter_edition(self, identity, edition):
        self.note(f"edition {edition.number} is signed")
        self.program = self.hosts[identity.node].program
        self.graph = program_in_run(self.program, identity, edition).graph
        self.names = replace(self.names, edition=edition.number)
        self.watch = EditionChecker(self.graph, self.disks, self.watch, self.names, edition)
        specs = self.program.graph.actors.values()
        self.watch.histories.rescaled.update(s.name for s in specs if s.instances != edition.outline.actors[s.name])
