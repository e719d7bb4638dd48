"""Seeds in which an admin stops, upgrades, snapshots and restores a random flow, under load and through faults."""

import contextlib
from functools import partial
from random import Random
from unittest.mock import patch

from msgspec.structs import replace

from iceflow.cluster.flowgraph.document import Offer
from iceflow.cluster.flowgraph.identity import NodeIdentity
from iceflow.cluster.upgrading.starting import UpgradeRequest, plan_upgrade_of
from iceflow.model.resuming.fingerprint import Fingerprint
from tests.sim.changing import operations
from tests.sim.changing.versions import KeyedFlows, RandomFlows, Version, Versions
from tests.sim.changing.world import ChangingWorld
from tests.sim.checks.index import IndexChecker
from tests.sim.faults import Faults
from tests.sim.seeds import Summary, draw_lowered, replay_command, run_with_story
from tests.sim.world import draw_costs, draw_setting

_FAULT_SECONDS = 3.0
_SPARE = "spare"


def run_seed(seed):
    return run_with_story(_run, seed, f"{replay_command(seed)} --changing")


def _run(seed, story):
    random = Random(f"changing {seed}")
    lowered = draw_lowered(seed, random)
    if random.random() < 0.3:
        lowered["iceflow.cluster.transfer.parts._PART_BYTES"] = 400
    with contextlib.ExitStack() as stack:
        for limit, value in lowered.items():
            stack.enter_context(patch(limit, value))
        story.append(f"lowered: {list(lowered)}")
        admin = Admin(seed, random, story)
        for _ in range(random.randint(2, 6)):
            admin.do_something()
        return admin.finish()


class Admin:
    """Draws one operation after another. A restore replaces its `world`."""

    def __init__(self, seed, random, story):
        self._seed, self._random, self._story = seed, random, story
        flows = self._draw_flows()
        self._versions, self._version = Versions(flows, seed), Version()
        self._setting = draw_setting(random) | {"keys": random.random() < 0.2}
        self._setting |= draw_costs(Random(f"costs {seed}")) if seed % 2 else {}
        self._snapshot = None  # the latest, with the version of the flow that it was taken of
        self._worlds = []
        story.append(f"flow: {flows.words}")
        self._begin()

    def do_something(self):
        choices = [self._stop, self._upgrade, self._upgrade_graph, self._upgrade_graph, self._upgrade_graph]
        choices += [
            self._take_snapshot,
            self._go_back,
            self._go_back,
            self._abandon,
            self._scale,
            self._drain,
            self._drain,
        ]
        choices += [self._start_run_again] if self.world.is_enrolled else [self._join]
        self._random.choice(choices + [self._switch_spare] * 3 * (_SPARE in self.world.hosts))()

    def finish(self):
        world = self.world
        self._bring_all_back()
        self._versions.feed(1)
        with self._faults():
            world.clock.run_until(world.ended, _FAULT_SECONDS)
        return self._check_end()

    def _check_end(self):
        world = self.world
        operations.settle(world)
        world.finish()
        self._versions.flows.check(world)
        self._versions.check_branches(self._version.additions, self._versions.witnessed())
        self._indexes.check_end()
        world.note("done")
        commits, lost = sum(w.commits for w in self._worlds), sum(w.lost_commits for w in self._worlds)
        return Summary(self._story, commits, lost, world.digest)

    def _draw_flows(self):
        return RandomFlows(self._seed) if self._random.random() < 0.6 else KeyedFlows(self._seed)

    def _compile(self, version):
        return self._versions.compile(version)

    def _draw_deployment(self):
        enrolled, count = self._random.random() < 0.4, self._random.choice([1, 2, 2, 3, 3])
        is_unlisted = not enrolled and self._random.random() < 0.4
        return {"enrolled": enrolled, "nodes": {f"n{n + 1}": Offer() for n in range(count)} if is_unlisted else count}

    def _prepare(self, world):
        """Is called before any node of a new run starts."""

    def _begin(self, restore=None, upgrade=None):
        random, setting = self._random, self._setting | self._draw_deployment()
        enrolled, is_unlisted = setting["enrolled"], type(setting["nodes"]) is dict
        self._story.append(f"setting: {setting}")
        program, earlier = self._compile(self._version), self._worlds[-1] if self._worlds else None
        seed = f"{self._seed} {len(self._worlds)}"
        self.world = world = ChangingWorld(
            program, seed, restore=restore, upgrade=upgrade, after=earlier, start=False, **setting
        )
        world.story, world.job_seconds = self._story, random.choice([0.00005, 0.0003, 0.003])
        self._worlds.append(world)
        if not enrolled and random.random() < 0.5:
            spare = world.add(_SPARE, Offer(spare=True), len(world.net.forwarders) - 1)
            spare.settings = replace(spare.settings, restore=restore, upgrade=upgrade)
        self._indexes = IndexChecker(world)
        self._prepare(world)
        for name in world.hosts:
            world.start(name)
        if is_unlisted:  # any of them may start a run, so a partition now would rightly end in an error
            world.run_until(lambda: world.errors or all(host.node.membership for host in world.hosts.values()))
        self._settle_first()

    def _settle_first(self):
        with self._faults():
            operations.settle(self.world)
            self.world.run(self._random.choice([0, 0, 0.3]))

    @contextlib.contextmanager
    def _faults(self):
        """Keep records coming while the block runs. In most cases cause faults too, and in some make the nodes slow."""
        world, random, timers, job_seconds = self.world, self._random, [], self.world.job_seconds

        def feed_within(seconds, times):
            feed = partial(self._versions.feed, 0.015)
            timers.extend(world.clock.call_later(seconds * random.random(), feed) for _ in range(times))

        def on_plan(plan):
            if plan.is_pinning or (plan.stop and not plan.is_stopped):
                self._versions.feed(0.03)
                feed_within(0.05, 2)

        world.plan_watchers.append(on_plan)
        feed_within(random.choice([0.03, 0.1, 0.4]) + 8 * self._setting["delay"], 6)
        if random.random() < 0.4:
            world.job_seconds = random.choice([job_seconds, 0.02, 0.05, 0.05])
            world.lag_seconds = {random.choice(world.present): random.choice([0.1, 0.3, 0.6])}
            timers.append(world.clock.call_later(3 * _FAULT_SECONDS, world.lag_seconds.clear))
        faults = Faults(world) if random.random() < 0.8 else None
        timers += [world.clock.call_later(_FAULT_SECONDS, faults.heal)] if faults else []
        yield
        world.plan_watchers.remove(on_plan)
        world.job_seconds, world.lag_seconds = job_seconds, {}
        for timer in timers:
            timer.cancel()
        if faults:
            faults.heal()

    def _stop(self):
        self._come_to_a_stop()
        with self._faults():
            operations.resume(self.world)

    def _come_to_a_stop(self):
        world, random = self.world, self._random
        with self._faults():
            operations.stop(world)
        if random.random() < 0.6:
            world.clock.run_until(lambda: not any(host.up for host in world.hosts.values()), 12)
        if random.random() < 0.3:  # the machines reboot, so some nodes may come back by themselves
            world.off &= world.absent | {random.choice(list(world.hosts))}

    def _abandon(self):
        with self._faults():
            seconds = self._random.expovariate(1 / (0.1 + 10 * self._setting["delay"]))
            operations.abandon(self.world, self._random.choice(["stop", "snapshot"]), seconds)
        if self.world.plan.is_stopped:
            operations.resume(self.world)

    def _upgrade(self):
        world, version = self.world, self._versions.with_other_numbers(self._version)
        program = world.watched(self._compile(version))
        if self._plan_upgrade(program, ()).changes_graph:
            self._upgrade_graph()
            return
        world.note(f"an admin upgrades to {version}")
        with self._faults():
            operations.upgrade_in_place(world, program)
            self._version = version
            if self._random.random() < 0.7:
                operations.await_counts(world)

    def _upgrade_graph(self):
        world, random = self.world, self._random
        self._come_to_a_stop()
        for _ in range(6 if self._may_upgrade_graph() else 0):
            version, drop = self._versions.with_other_steps(self._version)
            program = world.watched(self._compile(version))
            drop += self._tally_to_drop(version)
            upgrade = self._plan_upgrade(program, drop)
            if upgrade.changes_graph and not upgrade.refusals and self._keeps_late_records(program, upgrade):
                break
            world.note(f"no upgrade to {version}: {upgrade.refusals[:1]}")
        else:
            operations.resume(world)
            return
        renamed = {old: name for name, old in upgrade.kept.items() if name != old}
        world.note(f"an admin upgrades to {version}, drops {upgrade.dropped} and renames {renamed}")
        stragglers = [name for name in world.present if random.random() < 0.2]
        witnessed = self._versions.witnessed()
        with self._faults():
            is_upgraded = operations.upgrade_graph(world, program, drop, with_old_flow=stragglers)
        if is_upgraded:
            self._versions.note_upgrade(self._version, version, witnessed)
            self._version = version

    def _may_upgrade_graph(self):
        return self.world.plan.is_stopped

    def _keeps_late_records(self, program, upgrade):
        """A `with_time` that starts anew passes some records that the reference takes to be late."""
        actors = self.world.graph.actors
        going_on = {old for name, old in upgrade.kept.items() if program.graph.actors[name].traits.clocks}
        has_late_output = any(name.startswith("late-in-") for name in actors)
        return not has_late_output or all(name in going_on for name, spec in actors.items() if spec.traits.clocks)

    def _tally_to_drop(self, version):
        if any(addition.kind == "tally" for addition in version.additions):
            return []
        return [name for name, spec in self.world.graph.actors.items() if "Tally" in spec.kind]

    def _plan_upgrade(self, program, drop):
        return plan_upgrade_of(NodeIdentity.load(self.world.coordinator.store), Fingerprint.of(program.graph), drop)

    def _take_snapshot(self):
        with self._faults():
            self._snapshot = operations.take_snapshot(self.world), self._version

    def _go_back(self):
        world, random = self.world, self._random
        if self._snapshot is None or random.random() < 0.3:
            self._take_snapshot()
        self._versions.feed(random.choice([0, 0.1, 0.3]))
        world.run(random.choice([0, 0.3, 1]))
        self._indexes.close()
        for name in world.hosts:
            world.switch_off(name)
        snapshot, self._version = self._snapshot
        self._versions.rewind(snapshot)
        upgrade = random.choice([None, None, UpgradeRequest()])
        if upgrade is not None:
            self._version = self._version._replace(number=-1)
        world.note(f"an admin restores the snapshot {snapshot.description.id}")
        self._begin(snapshot, upgrade)

    def _scale(self):
        actor = self._random.choice(self._versions.flows.scalable(self.world.graph))
        with self._faults():
            operations.ask(self.world, "scale", actor, self._random.randint(1, 4))

    def _drain(self):
        world, node = self.world, self._random.choice(self.world.present)
        with self._faults():
            is_drained = operations.ask(world, "drain", node)
            operations.settle(world)
        if is_drained and not world.is_enrolled and self._random.random() < 0.6:
            world.leave_off(node)

    def _start_run_again(self):
        with self._faults():
            operations.resume(self.world)

    def _join(self):
        world = self.world
        name = f"late-{len(world.hosts)}"
        world.add(name, self._random.choice([Offer(spare=True), Offer(())]))
        with self._faults():
            world.launch(name, world.program)
            operations.settle(world)

    def _switch_spare(self):
        world = self.world
        hosts = {node for owner in world.plan.owners.values() for node in owner.stores.values()}
        if world.absent:
            self._bring_all_back()
        elif _SPARE not in {world.coordinator.name, *hosts, *world.plan.voters.values()}:
            world.leave_off(_SPARE)

    def _bring_all_back(self):
        for name in sorted(self.world.absent):
            self.world.launch(name, self.world.program, UpgradeRequest())
        operations.settle(self.world)
