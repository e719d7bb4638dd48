"""Running one seed: a random flow goes through random faults, and its results are compared with a reference."""

import contextlib
import gc
from collections import Counter
from random import Random
from typing import NamedTuple
from unittest.mock import patch

from iceflow.cluster.flowgraph.document import Offer
from tests.sim.checks.index import IndexChecker, with_indexes
from tests.sim.flows.columns import SMALL_CHUNKS
from tests.sim.flows.graphs import Plan, Row
from tests.sim.flows.turns import TINY_TURNS, has_tiny_turns
from tests.sim.placement import draw_labels, draw_starts, relabel_for_a_while
from tests.sim.process import Violation
from tests.sim.world import World, draw_costs, draw_setting, run_through_faults

# Limits that flows this small would never reach. Each is lowered in some of the seeds.
_LOWERED = {
    "iceflow.runtime.output.combining._COMBINED_KEYS": 2,
    "iceflow.runtime.turn.runner._TURN_NOTIFICATIONS": 1,
    "iceflow.runtime.turn.runner._TURN_OUTPUT_BYTES": 10,
    "iceflow.runtime.input_gate._PROGRESS_ENTRIES": 4,
    "iceflow.runtime.input_gate._TURN_RECORDS": 1,
    "iceflow.runtime.progress.loops.ENTRY_BYTES": 60,
    "iceflow.runtime.output.router._WAITING_RECORDS": 2,
    "iceflow.runtime.output.router._MEASURED_EVERY": 1,
    "iceflow.runtime.output.piece_size._PIECE_BYTES": 100,
    "iceflow.stream.producing.object_server._CACHE_BYTES": 0,
    "iceflow.stream.producing.writer._INLINE_BYTES": 0,
}


def replay_command(seed):
    return f"python -m tests.sim {seed}"


class Summary(NamedTuple):
    story: list[str]
    commits: int
    lost_commits: int  # in power cuts
    digest: int  # equal for equal runs


def run_seed(seed):
    return run_with_story(_run, seed, replay_command(seed))


def run_with_story(run, seed, command):
    """Whatever `run(seed, story)` raises carries the story so far, the seed, and the command that replays it."""
    story = []
    gc.disable()  # a world is one large cycle, so one collection at its end is all that helps
    try:
        return run(seed, story)
    except Exception as error:
        error.add_note("\n".join([*story, f"Seed {seed} failed. Replay it with: {command}"]))
        raise
    finally:
        gc.collect(0)
        gc.enable()


def draw_lowered(seed, random):
    lowered = {limit: value for limit, value in _LOWERED.items() if random.random() < 0.15}
    if Random(f"chunks {seed}").random() < 0.5:
        lowered |= SMALL_CHUNKS
    return lowered | TINY_TURNS if has_tiny_turns(seed) else lowered


def _run(seed, story):
    random, plan, earlier = Random(f"seed {seed}"), Plan(seed), None
    setting = draw_setting(random) | {"nodes": random.choice([1, 2, 2, 2, 3, 3])}
    setting |= draw_costs(Random(f"costs {seed}"))
    lowered = draw_lowered(seed, random)
    story += [f"flow: {plan.words}", f"setting: {setting}", f"lowered: {list(lowered)}"]
    with contextlib.ExitStack() as stack:
        for limit, value in lowered.items():
            stack.enter_context(patch(limit, value))
        if random.random() < 0.06:
            story.append("an earlier run, with other input, has warmed the caches and been killed")
            earlier = World(plan.realise(-1 - seed)[0], -1 - seed, **setting)
            earlier.clock.run_until(earlier.ended, 3)
            for name in earlier.hosts:
                earlier.crash(name)
        flow, expected = plan.realise(seed)
        program = with_indexes(flow.compile(), seed)
        unlisted = not setting["enrolled"] and random.random() < 0.25
        if unlisted:
            setting["nodes"] = {f"n{n + 1}": Offer() for n in range(setting["nodes"])}
        elif random.random() < 0.3:
            setting["nodes"] = _scattered(program.graph.ids, setting["nodes"], random)
        placing = Random(f"placement {seed}")
        program = draw_starts(program, placing)
        if has_labels := not setting["enrolled"] and placing.random() < 0.7:
            program, setting["nodes"] = draw_labels(program, setting["nodes"], placing)
        world = World(program, seed, after=earlier, **setting)
        world.story, world.job_seconds = story, random.choice([0.00005, 0.0003, 0.003])
        world.traces = [] if seed % 4 == 0 else None
        if unlisted:  # any of them may start a run, so a partition now would rightly end in an error
            world.run_until(lambda: all(host.node.membership for host in world.hosts.values()))
        indexes = IndexChecker(world)
        if has_labels:
            relabel_for_a_while(world, placing)
        compare(run_through_faults(world), expected(world))
        indexes.check_end()
        if world.traces is not None:
            _check_traces(world)
    world.note("done")
    return Summary(story, world.commits, world.lost_commits, world.digest)


def _scattered(instances, count, random):
    places = {instance: random.randrange(count) for instance in instances}
    return {f"n{n + 1}": Offer(tuple(i for i, place in places.items() if place == n)) for n in range(count)}


def _check_traces(world):
    """Each line's times are in order, and no line is missing. A kill may repeat some."""
    objects = {}
    for line in world.traces:
        if not line["committed"] <= line["fetched"] <= line["started"] <= line["processed"]:
            raise Violation(f"a trace's times are out of order: {line}")
        objects.setdefault((line["actor"], line["instance"]), []).append(line["records"])
    for host in world.hosts.values():
        for instance in host.node.instances.values():
            traced, received = sum(objects.get(instance.id, ())), instance.checkpoint.records_in
            if traced < received:
                raise Violation(f"{instance.id} has received {received} records, and traced only {traced}")


def compare(results, expected):
    for sink, wanted in expected.items():
        got = Counter(Row(tag.epoch, tag["shade"], *record) for tag, record in results[sink])
        if got != wanted or any(tag.loops for tag, _ in results[sink]):
            raise Violation(
                f"wrong result at {sink!r}: it lacks {dict(wanted - got)}, and has {dict(got - wanted)} extra"
            )
