"""Seeds in which a flow has backups, and loses hosts while an admin rescales, drains, upgrades and restores it."""

import contextlib
import math
from random import Random
from unittest.mock import patch

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import Offer
from tests.sim.changing import operations
from tests.sim.changing.seeds import Admin
from tests.sim.changing.versions import KeyedFlows
from tests.sim.failover.losses import Losses
from tests.sim.seeds import draw_lowered, replay_command, run_with_story

_BRIEF_SEEDS = 8  # of so many seeds, all but one spend their time on the losses alone
_PATIENCE_SECONDS = 400.0  # with buffers of one byte, each record waits for several backups in turn
_LOWERED = {
    "iceflow.cluster.transfer.parts._PART_BYTES": 400,
    "iceflow.cluster.backups.feed._RIDING_BYTES": 0,
    "iceflow.cluster.backups.log._MOST_KEPT_BYTES": 0,
    "iceflow.cluster.backups.following._CREDIT_BYTES": 1,
}


def run_seed(seed):
    return run_with_story(_run, seed, f"{replay_command(seed)} --failover")


def _run(seed, story):
    random = Random(f"failover {seed}")
    lowered = draw_lowered(seed, random) | {limit: value for limit, value in _LOWERED.items() if random.random() < 0.15}
    with contextlib.ExitStack() as stack:
        for limit, value in lowered.items():
            stack.enter_context(patch(limit, value))
        story.append(f"lowered: {list(lowered)}")
        if seed % _BRIEF_SEEDS:
            return _BriefAdmin(seed, random, story).finish()
        admin = _UnluckyAdmin(seed, random, story)
        for _ in range(random.choice([0, 1, 1, 1, 2, 3])):
            admin.do_something()
        return admin.finish()


class _UnluckyAdmin(Admin):
    def __init__(self, seed, random, story):
        self._replicas = random.choice([2, 2, 2, 3])
        self._seconds = random.choice([0.3, 0.3, 0.6])
        self._is_automatic = random.random() < 0.9
        self._losses = None
        super().__init__(seed, random, story)

    def finish(self):
        with self._faults():
            self.world.run(self._seconds * self._random.choice([0.5, 1.5, 3]))
        return super().finish()

    def _check_end(self):
        """The last rows are deleted only after many seconds, and asking who is up meanwhile would take much time."""
        operations.settle(self.world)
        self.world.run_until(self.world.ended, _PATIENCE_SECONDS)
        for host in () if self.world.errors else self.world.hosts.values():
            host.node.membership.liveness._period = 1.0
        return super()._check_end()

    def _compile(self, version):
        return super()._compile(version).with_replicas(self._replicas)

    def _draw_deployment(self):
        """Jobs that pause in the middle are left out, since the checks could then not tell two owners apart."""
        random, count = self._random, self._random.choice([[2, 3, 3, 3, 4], [3, 4, 5]][self._replicas - 2])
        enrolled, failover = random.random() < 0.4, self._seconds if self._is_automatic else math.inf
        nodes = count if enrolled or random.random() < 0.6 else {f"n{n + 1}": Offer() for n in range(count)}
        return {"enrolled": enrolled, "nodes": nodes, "failover": failover, "cpu": None, "commit_seconds": 0.0}

    def _prepare(self, world):
        if self._losses is not None:
            self._losses.unreplaced.clear()
        self._named, self._losses = tuple(world.hosts), Losses(world, self._random, self._seconds)
        world.plan_watchers.append(self._losses.on_plan)
        for host in world.hosts.values():
            host.settings = replace(host.settings, named_nodes=() if world.is_enrolled else self._named)

    @contextlib.contextmanager
    def _faults(self):
        losses = self._losses
        losses.begin()
        with super()._faults():
            yield
        losses.end()

    def _upgrade_graph(self):
        """A node that is lost during a stop must be replaced before the graph can change, which ends the stop."""
        self._recover()
        self._losses.may_destroy = False
        self.world.plan_watchers.append(watcher := self._allow_losses_after_edition)
        super()._upgrade_graph()
        self.world.plan_watchers.remove(watcher)
        self._losses.may_destroy = True

    def _may_upgrade_graph(self):
        """A node that was replaced before it heard of the stop would be refused, until its state is deleted."""
        hosts, plan = self.world.hosts.values(), self.world.plan
        return super()._may_upgrade_graph() and not any(host.store_id in plan.replaced for host in hosts)

    def _allow_losses_after_edition(self, plan):
        self._losses.may_destroy = plan.edition_number > self._edition

    def _upgrade(self):
        self._recover()
        super()._upgrade()

    def _recover(self):
        operations.wait(self.world, lambda: not self._losses.unreplaced, "a replacement")
        operations.settle(self.world)
        self._edition = self.world.names.edition

    def _join(self):
        super()._join()
        host = self.world.hosts[list(self.world.hosts)[-1]]
        host.settings = replace(host.settings, named_nodes=self._named)


class _BriefAdmin(_UnluckyAdmin):
    """Runs few records through three or four nodes, with one round of losses, and sometimes a rescale or a drain."""

    def finish(self):
        world, random = self.world, self._random
        with self._faults():
            world.run(random.choice([0, 0.1]) * random.random())
            if (change := random.random()) < 0.2:
                operations.ask(world, "scale", random.choice(["a", "b"]), random.randint(1, 3))
            elif change < 0.3:
                operations.ask(world, "drain", random.choice(world.present))
            else:
                world.run(self._seconds * random.choice([0.5, 1.2]))
            self._versions.feed(1)
            world.clock.run_until(world.ended, 3 * self._seconds)
        return self._check_end()

    def _draw_flows(self):
        return KeyedFlows(self._seed, records=32)

    def _draw_deployment(self):
        nodes = self._random.choice([3, 3, 3, 4])
        return super()._draw_deployment() | {"enrolled": True, "nodes": nodes, "keys": False, "forwarders": 1}

    def _settle_first(self):
        operations.settle(self.world)
