"""Whole operations on a `ChangingWorld`, as a patient admin carries them out whatever goes wrong meanwhile.

Each raises `Violation` if it never ends, or if a node is refused a flow that the run then has.
"""

from msgspec.structs import replace

from iceflow.cluster.upgrading.starting import UpgradeRequest
from iceflow.model.errors import ConfigError
from tests.sim.changing.world import MemorySnapshot
from tests.sim.process import Violation

_PATIENCE_SECONDS = 90.0
_RETRY_SECONDS = 0.5


def wait(world, condition, what, meanwhile=lambda: None):
    """Run until `condition()` holds, and call `meanwhile` now and then. Raise the error of a node that fails."""
    deadline = world.clock.now() + _PATIENCE_SECONDS
    while not world.clock.run_until(lambda: world.errors or condition(), _RETRY_SECONDS):
        if world.clock.now() > deadline:
            raise Violation(f"stuck: {what} did not end; {world.plan}\n{world.describe()}")
        meanwhile()
    if world.errors:
        raise world.errors[0][1]


def settle(world):
    """Keep the nodes started, until they have all heard that the run goes on."""

    def is_settled():
        plan, present = world.plan, [world.hosts[name] for name in world.present]
        if plan is None or plan.stop is not None or not all(host.up and host.node.membership for host in present):
            return False
        members = [host.node.membership for host in present]
        return all(member.plan.version == plan.version and not member.plans.unplaced for member in members)

    def start_all():
        for name in world.present:
            world.switch_on(name)

    start_all()
    wait(world, is_settled, "the start of the nodes", start_all)


def ask(world, verb, subject="", instances=None, is_over=lambda: False):
    """Send a request until it has an answer or `is_over()`. Return whether it was carried out."""
    outcome = world.request(verb, subject, instances)
    wait(world, lambda: outcome or is_over(), f"{verb} {subject}")
    world.sender.cancel()
    if outcome and outcome[0]:
        world.note(f"it is refused: {outcome[0]}")
    return outcome == [None]


def insist(world, attempt, what):
    deadline = world.clock.now() + _PATIENCE_SECONDS
    while not (result := attempt()):
        if world.clock.now() > deadline:
            raise Violation(f"stuck: no {what} succeeds; {world.plan}\n{world.describe()}")
        world.run(_RETRY_SECONDS)
    return result


def stop(world):
    """Return when the coordinator has signed that the run has stopped. Its nodes end a little later."""
    stops = world.stops
    insist(world, lambda: ask(world, "stop", is_over=lambda: world.stops > stops) or world.stops > stops, "stop")
    if world.stops == stops:
        raise Violation("the admin was told of a stop that has not happened")
    world.note("the run has stopped")


def abandon(world, verb, seconds):
    """Kill the admin this long after it has asked for a stop or a snapshot. The run must then stop, or go on."""
    outcome, snapshot, until = world.request(verb, ""), None, world.clock.now() + seconds
    if world.clock.run_until(lambda: outcome, seconds) and verb == "snapshot" and outcome == [None]:
        snapshot = MemorySnapshot(world, world.sender)
        world.run(until - world.clock.now())
        snapshot.taker.cancel()
    world.note("the admin is killed")
    world.sender.cancel()
    world.run(13.0 if verb == "stop" else 1.0)  # a request that is on its way is still acted on
    wait(world, lambda: world.plan.stop is None or world.plan.is_stopped, "a stop without its admin")


def take_snapshot(world):
    def attempt():
        if not ask(world, "snapshot"):
            return None
        snapshot = MemorySnapshot(world, world.sender)
        wait(world, lambda: snapshot.outcome, "a snapshot")
        return snapshot if snapshot.outcome == [None] else None

    return insist(world, attempt, "snapshot")


def resume(world):
    """Start all nodes of a stopped run again, with its flow."""
    if world.is_enrolled:
        world.launch_run(world.program)
    for name in () if world.is_enrolled else _in_any_order(world):
        world.launch(name, world.program, world.hosts[name].settings.upgrade)
        _pause(world)
    settle(world)


def upgrade_in_place(world, program):
    """Give the run a flow with the same graph, one node at a time."""
    world.expect_rescales(program)
    if world.is_enrolled:
        _launch_run(world, program, UpgradeRequest())
    for name in () if world.is_enrolled else _in_any_order(world):
        world.launch(name, program, UpgradeRequest())
        _pause(world)
    world.program = program
    settle(world)


def await_counts(world):
    """Wait until the actors have been rescaled as the flow now asks, or one of those rescales is refused."""

    def is_over():
        members = (host.node.membership for host in world.hosts.values() if host.up and host.node.membership)
        for member in (member for member in members if member.coordinator and not member.plan.rescale):
            counts = member.coordinator.counts
            return counts.why_not_rescaled or not any(map(counts._is_outdated, member.plans.graph.actors.values()))
        return False

    wait(world, is_over, "the rescale of an upgrade")


def upgrade_graph(world, program, drop=(), *, with_old_flow=()):
    """Give a stopped run another graph. Return False if faults have made it go on with the old one instead.

    The nodes `with_old_flow` come back with that at some point, before or after they are first given the new one.
    """
    old, edition, request = world.program, world.names.edition, UpgradeRequest(tuple(sorted(drop)))
    present, world.refusals = _in_any_order(world), []

    def is_decided():
        return world.plan.stop is None

    def launch_again():
        for name in present:
            if not world.hosts[name].up or world.hosts[name].program is not program:
                world.launch(name, program, request)

    if world.is_enrolled:
        try:
            _launch_run(world, program, request)
        except ConfigError as error:
            world.refusals.append(("iceflow run", program, error))
    else:
        launches = [(name, program, request) for name in present]
        for name in with_old_flow:
            launches.insert(world.random.randint(0, len(launches)), (name, old, UpgradeRequest()))
        for launch in launches:
            world.launch(*launch)
            _pause(world)
    wait(world, is_decided, "an upgrade", launch_again)
    is_upgraded, refusals, world.refusals = world.names.edition > edition, world.refusals, None
    for name, refused, error in refusals:
        if refused is world.program:
            raise Violation(f"{name} was refused the flow that the run has: {error}")
    request = request if is_upgraded else UpgradeRequest()
    if not world.is_enrolled:
        for name in present:
            if world.hosts[name].program is not world.program or not world.hosts[name].up:
                world.launch(name, world.program, request)
    elif not is_upgraded or world.random.random() < 0.3:  # `iceflow run` is killed, and its command is repeated
        world.launch_run(world.program, request)
    settle(world)
    if stranded := [instance for instance, owner in world.plan.owners.items() if owner.node in world.absent]:
        raise Violation(f"{stranded[0]} has been given to a node that has been off since before the upgrade")
    for name in present:
        host = world.hosts[name]
        host.settings = replace(host.settings, upgrade=None)
    return is_upgraded


def _launch_run(world, program, request):
    if world.random.random() < 0.3:
        world.launch_run(program, request, prepared=world.random.randint(0, len(world.hosts)))
    world.launch_run(program, request)


def _in_any_order(world):
    return world.random.sample(world.present, len(world.present))


def _pause(world):
    world.run(world.random.choice([0, 0, 0.01, 0.1, 0.5]) * world.random.random())
