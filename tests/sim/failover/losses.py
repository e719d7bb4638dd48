"""The faults of a run with backups: hosts that are destroyed, frozen or cut off for longer than `--failover`."""

import math
from functools import partial

from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.plan.plan import Plan
from iceflow.cluster.plan.voting import Ballot
from iceflow.net.packets.link import Frame
from iceflow.net.packets.packet import INTEREST, Interest
from iceflow.stream.protocol.names import AppNames


class Losses:
    """Causes such faults for as long as it is `active`, some at random times and some in the middle of a takeover.

    It destroys a host only if the run can survive that. Where no majority is left, it acts as the admin too.
    """

    def __init__(self, world, random, seconds):
        """`seconds` is the scale of its outages, and the nodes' `--failover` unless that is off."""
        self.may_destroy = True
        self.unreplaced = {}  # the names of destroyed machines by store, until a plan has given them up
        self._world, self._random, self._seconds = world, random, seconds
        self._left = 0  # faults
        self._timers, self._request = [], None
        self._takeovers = 0
        world.clock.call_later(1, self._act_as_admin)

    def begin(self):
        random, self._left = self._random, self._random.choice([1, 2, 2, 3, 4])
        for _ in range(random.choice([1, 1, 2])):
            self._cause_within(random.choice([0.02, 0.1, 0.5]))

    def end(self):
        """Begin no more faults. Those that are under way end by themselves."""
        self._left = 0
        for timer in self._timers:
            timer.cancel()
        self._timers.clear()

    def on_plan(self, plan):
        self.unreplaced = {store: name for store, name in self.unreplaced.items() if store not in plan.replaced}
        if (takeovers := sum(owner.generation for owner in plan.owners.values())) != self._takeovers:
            self._takeovers = takeovers
            if heirs := sorted({owner.node for owner in plan.owners.values() if owner.origin}):
                self._cause_within(self._random.choice([0.0005, 0.005, 0.05]), self._random.choice([*heirs, None]))

    def _cause_within(self, seconds, name=None):
        self._timers.append(self._world.clock.call_later(seconds * self._random.random(), partial(self._cause, name)))

    def _cause(self, name):
        world, random = self._world, self._random
        name = name or random.choice(world.present)
        if not self._left or name in world.off:
            return
        self._left -= 1
        outage = self._seconds * random.choice([0.5, 1.1, 1.3, 1.6, 2.5]) * random.uniform(0.9, 1.1)
        fault = random.choice([self._destroy] * 4 + [self._freeze] * 2 + [self._kill, self._cut_one_way, self._shun])
        fault(name, outage)
        if random.random() < 0.4:  # about when the voters act
            self._timers.append(
                world.clock.call_later(self._seconds * random.uniform(1, 1.25), lambda: self._cause(None))
            )

    def _destroy(self, name, seconds):
        world = self._world
        if not (self.may_destroy and self._can_be_lost(world.hosts[name])):
            self._kill(name, seconds)
            return
        self.unreplaced[world.destroy(name).store_id] = name
        world.clock.call_later(seconds * self._random.choice([0, 1]), partial(world.start, name))

    def _kill(self, name, seconds):
        self._world.cut_power(name)
        self._world.restart(name, seconds)

    def _freeze(self, name, seconds):
        self._world.freeze(name, seconds)

    def _cut_one_way(self, name, seconds):
        host, is_mute = self._world.hosts[name], self._random.random() < 0.5
        what = f"{name} is {'mute' if is_mute else 'deaf'}"
        self._filter(host, what, seconds, lambda frame, sender: (sender is not host.forwarder) == is_mute)

    def _shun(self, name, seconds):
        """Drop one node's Interests for some others, whose own Interests it still answers."""
        world = self._world
        others = [other for other in world.hosts if other != name and self._random.random() < 0.6]
        prefixes, host = tuple(AppNames(world.app).node(other) for other in others), world.hosts[name]

        def drops(frame, sender):
            packet = Frame(frame).packet
            if sender is host.forwarder or not packet or packet[0] != INTEREST:
                return False
            interest = Interest(packet)
            return any(target.startswith(prefixes) for target in (interest.name, *interest.hints))

        self._filter(host, f"{name} cannot ask {others}", seconds, drops)

    def _filter(self, host, what, seconds, drops):
        if host.up:
            self._world.note(f"{what} for {seconds:.3f} s")
            filters = self._world.net.face(host.endpoint).filters
            filters.append(drops)
            self._world.clock.call_later(seconds, partial(filters.remove, drops))

    def _can_be_lost(self, host):
        """Whether every plan that may yet be obeyed would leave a current copy of all, and enough voters."""
        world, store = self._world, host.store_id
        plan, lost = world.plan, {*self.unreplaced, store}
        if plan is None or store in plan.replaced or not (host.node and host.node.membership) or plan.is_stopped:
            return False
        identities = [*filter(None, (NodeIdentity.load(machine.store) for machine in world.hosts.values()))]
        if any(identity.edition != plan.edition_number for identity in identities):
            return False  # such a node would refuse the new machine's flow
        ballots = [Ballot.decode(identity.ballot) for identity in identities if identity.ballot]
        plans = [plan, *(Plan.decode(b.plan) for b in ballots if b.accepted and b.version > plan.version)]
        members = [
            machine.node.membership for machine in world.hosts.values() if machine.node and machine.node.membership
        ]
        if not all(store in member.flowgraph.members and member.plan.version for member in members):
            return False  # it has only just joined, so nobody might ever miss it
        doubted = {other for member in members for other in member.liveness.unresponsive}
        doubted |= {other for m in members for outcome in m.flowgraph.outcomes.values() for other in outcome.unheard}
        is_deciding = any(member.failover and member.failover._survey for member in members)
        for one in plans:
            needs_admin = len(one.voters) == 2 and len(lost) == 1
            if not (one.is_majority(one.voters.keys() - lost) or needs_admin) or len(one.owners) < len(one.ids):
                return False
            for owner in one.owners.values():
                copies = [owner.store_id, *(backup.store_id for backup in owner.backups if backup.is_current)]
                if lost & {*copies} and (not set(copies) - lost - doubted or (is_deciding and store in copies[2:])):
                    return False
        return not self._request

    def _act_as_admin(self):
        world, plan = self._world, self._world.plan
        world.clock.call_later(0.5, self._act_as_admin)
        if self._request and self._request[0]:
            world.note(f"the replacement ends: {self._request[0][0]}")
            self._request = None
        if self._request or not self.unreplaced or world.ended():
            return
        is_missed = self.unreplaced.keys().isdisjoint(plan.drained)  # a drained node may be off
        is_automatic = world.failover_seconds < math.inf and not plan.is_stopped and is_missed
        has_ended = any(host.up and host.node.ending() for host in world.hosts.values())
        if has_ended or not (is_automatic and plan.is_majority(plan.voters.keys() - self.unreplaced.keys())):
            (first, *others), sender = self.unreplaced.values(), world.sender
            self._request = (world.request("replace", first, others=others),)
            world.sender = sender
