"""One seed: a random flow, in a random setting, through random faults, against its reference."""

import contextlib
from collections import Counter
from random import Random
from unittest.mock import patch

from iceflow.cluster.flowgraph import Offer
from tests.sim.graphs import Plan, Row
from tests.sim.process import Violation
from tests.sim.world import World, draw_setting, weather

# Limits that flows this small would never reach. Each is lowered in some of the seeds.
_LOWERED = {
    "iceflow.engine.core._TURN_NOTIFICATIONS": 1,
    "iceflow.engine.core._TURN_OUTPUT_BYTES": 10,
    "iceflow.engine.fusion._COMBINED_KEYS": 2,
    "iceflow.engine.intake._PROGRESS_ENTRIES": 4,
    "iceflow.engine.intake._TURN_RECORDS": 1,
    "iceflow.engine.progress.ENTRY_BYTES": 60,
    "iceflow.engine.router._WAITING_RECORDS": 2,
    "iceflow.stream.shelf._CACHE_BYTES": 0,
    "iceflow.stream.writer._INLINE_BYTES": 0,
    "iceflow.stream.writer._INLINE_SHARED_BYTES": 0,
}


def replay_command(seed):
    return f"python -m tests.sim {seed}"


def run_seed(seed):
    """Returns the `World` at its end. Whatever is raised carries the seed, and the command that replays it."""
    random, plan = Random(f"seed {seed}"), Plan(seed)
    setting = draw_setting(random) | {"nodes": random.choice([1, 2, 2, 2, 3, 3])}
    lowered = {limit: value for limit, value in _LOWERED.items() if random.random() < 0.15}
    world = None
    try:
        with contextlib.ExitStack() as stack:
            for limit, value in lowered.items():
                stack.enter_context(patch(limit, value))
            if random.random() < 0.08:  # an earlier run, with other input, warms the caches and is killed
                world = World(plan.realise(-1 - seed)[0], -1 - seed, **setting)
                world.clock.run_until(world.ended, 3)
                for name in world.hosts:
                    world.crash(name)
            flow, expected = plan.realise(seed)
            program = flow.compile()
            if random.random() < 0.3:
                setting["nodes"] = _scattered(program.graph.ids, setting["nodes"], random)
            world = World(program, seed, after=world, **setting)
            world.job_seconds = random.choice([0.00005, 0.0003, 0.003])
            world.note(f"flow: {plan.words}\n         setting: {setting}\n         lowered: {list(lowered)}")
            _compare(weather(world), expected)
    except Exception as error:
        story = "\n".join(world.story) if world else plan.words
        error.add_note(f"{story}\nSeed {seed} failed. Replay it with: {replay_command(seed)}")
        raise
    return world


def _scattered(instances, count, random):
    places = {instance: random.randrange(count) for instance in instances}
    return {f"n{n + 1}": Offer(tuple(i for i, place in places.items() if place == n)) for n in range(count)}


def _compare(results, expected):
    for sink, wanted in expected.items():
        got = Counter(Row(tag.epoch, tag["shade"], *record) for tag, record in results[sink])
        if got != wanted or any(tag.loops for tag, _ in results[sink]):
            raise Violation(
                f"wrong result at {sink!r}: it lacks {dict(wanted - got)}, and has {dict(got - wanted)} extra"
            )
