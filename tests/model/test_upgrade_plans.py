"""What an upgrade keeps and refuses, judged from fingerprints alone."""

import operator
import os
from random import Random

import pytest

import iceflow as ice
from iceflow.model.errors import GraphError
from iceflow.model.resuming.fingerprint import Fingerprint
from iceflow.model.resuming.matching import swapped_steps
from iceflow.model.resuming.objections import RunFacts
from iceflow.model.resuming.upgrade import plan_upgrade
from iceflow.testing import ListSink, ListSource


def total(state, value):
    return state + value, [state + value]


def count(state, value):
    return state + 1, [state + 1]


def source(flow, name="in", **options):
    return flow.source(ListSource(endless=True), **{"name": name, "epoch": 1} | options)


def fingerprint(steps):
    """`steps(flow, pairs)` returns what is to be written, in one sink each."""
    flow = ice.Flow("app")
    results = steps(flow, source(flow).with_time(operator.itemgetter(1)))
    for number, result in enumerate(results if isinstance(results, list) else [results]):
        if result is not None:
            result.sink(ListSink(), name=f"out{number}")
    return Fingerprint.of(flow.compile().graph)


def plan(old, new, drop=(), **facts):
    stored, new = (flow if isinstance(flow, Fingerprint) else fingerprint(flow) for flow in (old, new))
    counts = {name: step.instances for name, step in stored.steps.items()}
    return plan_upgrade(stored, new, drop, RunFacts(counts, **facts))


def reasons(upgrade):
    return "\n".join(refusal.reason for refusal in upgrade.refusals)


# Each takes pairs and a value.
ADJUSTABLE = {
    "ttl of stateful": lambda pairs, n: pairs.stateful(total, 0, ttl=n),
    "ttl of process": lambda pairs, n: pairs.process(total, ttl=n),
    "within of distinct": lambda pairs, n: pairs.distinct(within=n),
    "memory_bytes": lambda pairs, n: pairs.keyed_gather(memory_bytes=n * 2**20),
    "lateness": lambda pairs, n: pairs.with_time(len, lateness=n).window(ice.Fixed(5)).gather(),
    "unit": lambda pairs, n: pairs.with_time(len, unit="s" if n == 2 else "ms").window(ice.Fixed(5)).gather(),
    "early": lambda pairs, n: pairs.window(ice.Fixed(5), early=n).gather(),
    "concurrency": lambda pairs, n: pairs.map(len, concurrency=n),
    "instances": lambda pairs, n: pairs.stateful(total, 0, instances=n),
    "a lambda": lambda pairs, n: pairs.stateful((lambda s, v: (s, [])) if n == 2 else (lambda s, v: (v, [s])), 0),
}
REFUSED = {
    "size": (lambda pairs, n: pairs.window(ice.Fixed(n)).gather(name="x"), "Fixed(2), and is now WindowGather in"),
    "offset": (lambda pairs, n: pairs.window(ice.Fixed(9, n)).gather(name="x"), "offset=3"),
    "step": (lambda pairs, n: pairs.window(ice.Sliding(6, n)).reduce(max, name="x"), "Sliding(6, 3)"),
    "gap": (lambda pairs, n: pairs.window(ice.Sessions(n)).reduce(max, name="x"), "Sessions(3)"),
    "count": (lambda pairs, n: pairs.window(ice.Count(n)).gather(name="x"), "Count(3)"),
    "within": (lambda pairs, n: pairs.join(pairs, within=n, name="x"), "`within`"),
    "age": (lambda pairs, n: pairs.join_asof(pairs, within=n, name="x"), "`within`"),
    "how": (lambda pairs, n: pairs.join(pairs, how="left" if n == 2 else "inner", name="x"), "is stored as"),
    "take": (lambda pairs, n: pairs.take(n, name="x"), "`n` 2, and that is now 3"),
    "a first ttl": (lambda pairs, n: pairs.stateful(total, 0, ttl=None if n == 2 else 3, name="x"), "`ttl` unset"),
    "group_by": (lambda pairs, n: pairs.group_by(str(n)).aggregate(n=ice.agg.count(), name="x"), "`group_by`"),
    "instances": (lambda pairs, n: pairs.keyed_gather(instances=n, name="x"), "give it instances=2"),
}


@pytest.mark.parametrize("option", ADJUSTABLE)
def test_an_adjustable_option_changes_without_a_stop(option):
    upgrade = plan(*(lambda _, pairs, n=n: ADJUSTABLE[option](pairs, n) for n in (2, 3)))
    assert (upgrade.changes_graph, upgrade.refusals, upgrade.started) == (False, [], [])


@pytest.mark.parametrize("option", REFUSED)
def test_any_other_option_is_refused_by_name_until_its_step_is_dropped(option):
    step, words = REFUSED[option]
    old, new = (lambda _, pairs, n=n: step(pairs, n) for n in (2, 3))
    (refusal,) = plan(old, new).refusals
    assert refusal.step == "x" and words in refusal.reason and refusal.reason.endswith("--drop x")
    dropping = plan(old, new, ["x"])
    assert (dropping.refusals, dropping.started) == ([], ["x"])


# The stored flow, the new one, and words of the refusal.
DOUBTFUL = {
    "another lambda, and another graph": (
        lambda _, pairs: pairs.stateful(lambda s, v: (s, []), 0),
        lambda _, pairs: pairs.filter(bool).stateful(lambda s, v: (v, []), 0),
        "may or may not be",
    ),
    "a branch is replaced by a similar one": (
        lambda _, pairs: pairs.map(tuple).keyed_reduce(operator.add),
        lambda _, pairs: [None, pairs.map(reversed).map(tuple).keyed_reduce(operator.add)],
        "step 'keyed_reduce-",
    ),
    "a longer branch is replaced by a similar one": (
        lambda _, pairs: pairs.stateful(total, 0).stateful(count, 0),
        lambda _, pairs: [None, pairs.map(tuple).stateful(total, 0).stateful(count, 0)],
        "step 'stateful-3' (Stateful with total, after 'in') has state but no name",
    ),
    "a twin is added": (
        lambda _, pairs: pairs.stateful(total, 0),
        lambda _, pairs: pairs.stateful(total, 0).stateful(total, 0),
        "may or may not be",
    ),
    "a name is changed": (
        lambda _, pairs: pairs.stateful(total, 0, name="a"),
        lambda _, pairs: pairs.stateful(total, 0, name="b"),
        "no new step has its name",
    ),
    "the sides of a join are swapped": (
        lambda flow, pairs: pairs.join(source(flow, "other"), name="x"),
        lambda flow, pairs: source(flow, "other").join(pairs, name="x"),
        "step 'x' would get records from",
    ),
    "a running source is merged in": (
        lambda flow, pairs: [pairs.stateful(total, 0, name="x"), source(flow, "other")],
        lambda flow, pairs: [pairs.merge(other := source(flow, "other")).stateful(total, 0, name="x"), other],
        "feed it from a new source",
    ),
    "a second step looks up the table": (
        lambda flow, pairs: pairs.lookup(source(flow, "table"), name="x"),
        lambda flow, pairs: [pairs.lookup(table := source(flow, "table"), name="x"), pairs.lookup(table, name="y")],
        "'table' has read some of that already; give it a source of its own",
    ),
    "epochs no longer follow the clock": (
        lambda flow, _: source(flow, "a").with_time(len).window(ice.Fixed(5)).gather(name="x"),
        lambda flow, _: source(flow, "b", epoch=len).with_time(len).window(ice.Fixed(5)).gather(name="x"),
        "step 'x' has state for records that came by key, in epochs that say when they were read",
    ),
}


@pytest.mark.parametrize("change", DOUBTFUL)
def test_a_doubtful_change_is_refused(change):
    old, new, words = DOUBTFUL[change]
    assert words in reasons(plan(old, new))


def test_a_step_keeps_its_state_when_it_is_first_given_a_name():
    upgrade = plan(lambda _, pairs: pairs.stateful(total, 0), lambda _, pairs: pairs.stateful(total, 0, name="x"))
    assert (upgrade.kept["x"], upgrade.refusals) == ("stateful-3", [])


def test_a_stored_name_that_is_now_made_up_for_an_earlier_step_is_explained():
    with pytest.raises(GraphError, match="made up for the earlier one, so name that one"):
        fingerprint(lambda _, pairs: pairs.stateful(count, 0).stateful(total, 0, name="stateful-3"))


def test_a_restart_notices_that_unnamed_steps_have_changed_places_and_lets_one_take_on_the_others_function():
    def version(*functions):
        return fingerprint(lambda _, pairs: [pairs.stateful(function, 0) for function in functions])

    assert swapped_steps(version(total, count), version(count, total)) == ["stateful-3", "stateful-4"]
    assert swapped_steps(version(total, count), version(count, count)) == []


def test_two_reductions_that_cannot_be_named_are_told_apart_by_the_steps_after_them():
    def version(pairs):
        return [pairs.all_reduce(operator.add), pairs.map(len).all_reduce(operator.add)]

    stored = fingerprint(lambda _, pairs: version(pairs))
    upgrade = plan(stored, lambda _, pairs: version(pairs.filter(bool)), holding=stored.steps)
    assert (upgrade.refusals, upgrade.dropped) == ([], [])
    assert (upgrade.kept["reduce-5"], upgrade.kept["reduce-11"]) == ("reduce-3", "reduce-9")


# Random edits. A step's identity is its `initial`, which no fingerprint holds. An edit adds, removes and moves steps.

FUNCTIONS = [total, count, lambda s, v: (s, [v]), lambda s, v: (v, [s])]


def random_branch(random, identities):
    steps = [random_step(random, identities) for _ in range(random.randint(1, 3))]
    return random.choice("ab"), steps, next(identities)


def random_step(random, identities):
    kind = random.choice(["filter", "parallel", "stateful", "stateful", "named"])
    return kind, random.choice(FUNCTIONS), next(identities)


def edited(random, branches, identities):
    """A step that is removed from a branch is never replaced there by one with its function."""
    branches = [(start, list(steps), sink) for start, steps, sink in branches if random.random() < 0.85]
    for _, steps, _ in branches:
        if (edit := random.choice(["none", "add", "remove", "reverse"])) == "add":
            steps.insert(random.randint(0, len(steps)), random_step(random, identities))
        elif edit == "remove":
            del steps[random.randrange(len(steps))]
        elif edit == "reverse" and len({function for _, function, _ in steps}) == len(steps):
            steps.reverse()
    branches += [random_branch(random, identities) for _ in range(random.randint(not branches, 1))]
    return random.sample(branches, len(branches))


def compiled(branches):
    flow, identities = ice.Flow("app"), {}
    sources = {name: source(flow, name) for name in "ab"}
    for start, steps, sink in branches:
        tset = sources[start]
        for kind, function, identity in steps:
            if kind in ("filter", "parallel"):
                tset = tset.filter(bool, instances=2 if kind == "parallel" else None)
            else:
                tset = tset.stateful(function, identity, name=f"s{identity}" if kind == "named" else None, instances=1)
        tset.sink(ListSink(), name=f"s{sink}")
    program = flow.compile()
    for name, actor in program.actors.items():
        if program.graph.actors[name].traits.has_state:
            identities[name] = vars(actor).get("_initial", name)
    return Fingerprint.of(program.graph), identities


def test_no_random_edit_gives_a_step_the_state_of_another_or_loses_state_unasked():
    kept = 0
    for seed in range(int(os.environ.get("ICEFLOW_TEST_SEEDS", 200))):
        random, identities = Random(seed), iter(range(1000))
        branches = [random_branch(random, identities) for _ in range(random.randint(1, 3))]
        (stored, before), (new, after) = compiled(branches), compiled(edited(random, branches, identities))
        upgrade = plan(stored, new)
        continued = {name: old for name, old in upgrade.kept.items() if old in before}
        assert {name: before[old] for name, old in continued.items()} == {n: after[n] for n in continued}, seed
        assert before.keys() - continued.values() <= {refusal.step for refusal in upgrade.refusals}, seed
        kept += sum(not stored.steps[old].named for old in continued.values())
    assert kept > 50
