"""Many small epochs and tags share their fixed costs, and each still gets its own results exactly once."""

import json
import operator
from collections import Counter
from random import Random

import pytest

import iceflow as ice
from iceflow.model.tags import Tag, at_or_before, earliest
from iceflow.runtime.progress.notifications import NotificationKind, PendingNotifications, is_due
from iceflow.runtime.progress.spans import Spans
from iceflow.state.actor_state import State
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import PUBLIC
from tests.sim.world import Collect, Listed, World, run_through_faults, simulate

NUMBERS = range(150)


class TagEach(ice.Actor):
    def on_recv(self, port, records, tag):
        for pair in records:
            self.send_by("out", [pair], tag.with_(id=("of", pair[1] % 70)))


def halved(loop, pairs):
    again = pairs.map(lambda pair: (pair[0], pair[1] // 2), instances=2).keyed_reduce(max, instances=2)
    return again.filter(lambda pair: pair[1] > 3), again.filter(lambda pair: pair[1] <= 3)


def last_half(n):
    return n // 2 if n // 2 <= 3 else last_half(n // 2)


# For each, the steps after pairs `(n % 5, n)` in epoch `n`, and the result in that epoch.
SHAPES = {
    "dealt": (lambda pairs: pairs.map(tuple, name="step", instances=3), lambda n: (n % 5, n)),
    "reduced": (lambda pairs: pairs.keyed_reduce(max, name="step", instances=3), lambda n: (n % 5, n)),
    "stateful": (
        lambda pairs: pairs.stateful(lambda last, n: (n, [last]), None, name="step", instances=3),
        lambda n: (n % 5, n - 5 if n >= 5 else None),
    ),
    "loop": (lambda pairs: pairs.iterate(halved, instances=2), lambda n: (n % 5, last_half(n))),
}


def in_own_epochs(shape, **options):
    flow = ice.Flow("many")
    pairs = flow.source(Listed([(n % 5, n) for n in NUMBERS], batch=40), epoch=lambda pair: pair[1], **options)
    SHAPES[shape][0](pairs).sink(Collect(), name="out")
    return flow


def wanted(shape):
    return Counter((n, SHAPES[shape][1](n)) for n in NUMBERS)


def by_epoch(results):
    return Counter((tag.epoch, record) for tag, record in results["out"])


def listed(world, *, public):
    logs = [log for (_, reader), log in world.watch.streams.items() if (reader == PUBLIC) == public]
    return [entry for log in logs for manifest in log.manifests for entry in manifest.objects]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("seed", range(3))
def test_through_faults_each_epoch_gets_its_own_results(shape, seed):
    assert by_epoch(simulate(lambda: in_own_epochs(shape), seed)) == wanted(shape)


@pytest.mark.parametrize("shape", ["dealt", "reduced", "stateful"])
@pytest.mark.parametrize("instances", [1, 4])
def test_a_rescale_keeps_the_epochs_apart(shape, instances):
    flow = ice.Flow("many")
    source = Listed([(n % 5, n) for n in NUMBERS], batch=25, pause=0.2)
    SHAPES[shape][0](flow.source(source, epoch=lambda pair: pair[1])).sink(Collect(), name="out")
    world = World(flow, instances)
    world.run(0.3)
    world.carry_out("scale", "step", instances)
    assert by_epoch(run_through_faults(world)) == wanted(shape)


@pytest.mark.parametrize("seed", range(4))
def test_through_faults_open_tags_keep_their_state_and_their_event_times(seed):
    def build():
        flow = ice.Flow("many", dimensions={"id": 0})
        pairs = flow.source(Listed([("key", n) for n in NUMBERS], batch=40)).with_time(lambda pair: pair[1] // 50)
        pairs.apply(TagEach()).apply(LatestOfTag()).window(ice.Fixed(1)).reduce(operator.add).sink(
            Collect(), name="out"
        )
        return flow

    found = {tag["id"][1]: (window[0], total) for tag, ((_, window), total) in simulate(build, seed)["out"]}
    assert found == {n: (max(NUMBERS[n::70]) // 50, sum(NUMBERS[n::70])) for n in range(70)}


class LatestOfTag(ice.Actor):
    """Sends the records of a tag when it is complete, and so at the latest of their times."""

    def on_recv(self, port, records, tag):
        self.state.as_list("records", tag=tag).extend(records)
        self.notify_at(tag)

    def on_notify(self, tag):
        self.send_by("out", self.state.as_list("records", tag=tag), tag)
        self.state.drop("records", tag=tag)


def test_small_epochs_share_objects_inside_the_flow():
    world = World(in_own_epochs("reduced"))
    assert by_epoch(world.finish()) == wanted("reduced")
    assert len(listed(world, public=False)) < len(NUMBERS) / 3


def test_an_object_that_outsiders_may_read_has_the_tag_of_all_its_records_in_its_name():
    world = World(in_own_epochs("reduced", name="read", retain=1000))
    world.finish()
    assert [entry.tag for entry in listed(world, public=True)] == [[b"epoch=%d" % n] for n in NUMBERS]


def test_real_processes_write_the_result_of_each_epoch(tmp_path):
    flow = ice.Flow("many")
    pairs = flow.source(ice.io.Items(range(3000)), epoch=lambda n: n // 2).map(lambda n: (n % 3, n))
    pairs.keyed_reduce(operator.add, instances=2).sink(ice.io.Jsonl(tmp_path / "out.jsonl"))
    flow.run(workers=2)
    lines = (tmp_path / "out.jsonl").read_text().splitlines()
    assert sorted(map(json.loads, lines)) == sorted([n % 3, n] for n in range(3000))


def test_a_commit_stores_only_the_notifications_and_spans_that_have_changed_and_are_still_open():
    store, kind = MemoryStore(), NotificationKind.COMPLETE
    notifications = PendingNotifications(store)
    spans = Spans(store, notifications)

    def commit():
        writes, least = WriteBatch(), spans.settle()
        notifications.save(writes)
        spans.save(writes)
        store.commit(writes)
        return len(writes.changes), least

    def deliver(before_epoch):
        while due := notifications.peek([(before_epoch, ())]):
            notifications.done(*due)

    for epoch in reversed(range(100)):
        notifications.request(Tag(epoch), kind)
        spans.add([epoch + 1000], Tag(epoch))
    deliver(90)
    assert commit() == (1 + 10, 1090)
    deliver(91)
    assert commit() == (2, 1091)
    restarted = PendingNotifications(store)
    assert sorted(tag.epoch for tag, _ in restarted.requests) == list(range(91, 100))
    assert Spans(store, restarted).settle() == 1091


def restarted_with(pending, notifications, store):
    """Commit the notifications and read them back, and check that these are the `pending` ones."""
    notifications.save(writes := WriteBatch())
    store.commit(writes)
    restarted = PendingNotifications(store)
    assert {(tag.time, kind) for tag, kind in restarted.requests} == pending
    return restarted


@pytest.mark.parametrize("seed", range(5))
def test_notifications_that_are_mostly_asked_for_by_rising_epoch_come_in_order_and_once(seed):
    random, store, pending, latest = Random(seed), MemoryStore(), set(), 0
    notifications = PendingNotifications(store)
    for _ in range(400):
        for _ in range(random.randrange(4)):
            latest += 1
            epoch = latest if random.random() < 0.9 else max(latest - random.randrange(1, 4), 0)
            pending.add(request := ((epoch, ()), NotificationKind(random.randrange(2))))
            notifications.request(Tag(epoch), request[1])
        frontier = [(latest - random.randrange(4), ())]
        assert notifications.earliest_times() == earliest(time for time, _ in pending)
        assert notifications.has_before(frontier[0]) == any(is_due(*request, frontier) for request in pending)
        for time, kind in sorted(request for request in pending if is_due(*request, frontier)):
            assert notifications.peek(frontier) == (Tag(*time), kind)
            notifications.done(Tag(*time), kind)
            pending.remove((time, kind))
        assert notifications.peek(frontier) is None
        if random.random() < 0.1:
            notifications = random.choice([notifications, restarted_with(pending, notifications, store)])


@pytest.mark.parametrize("seed", range(5))
def test_drafts_of_state_hold_the_same_as_containers_across_commits_and_restarts(seed):
    random, store, expected = Random(seed), MemoryStore(), {}
    state = State(store, trusted=True)
    for number in range(1500):
        kind, tag = random.choice([dict, list]), Tag(random.randrange(40))
        name, action = kind.__name__, random.random()
        if action < 0.6:
            pairs = [((number, at), number) for at in range(random.choice([1, 1, 1, 20]))]
            usual = state.by_key if kind is dict else state.as_rows
            held = state.draft(name, tag, kind) if action < 0.55 else usual(name, tag=tag)
            (held.update if kind is dict else held.extend)(pairs)
            expected.setdefault((name, tag), []).extend(pairs)
        elif action < 0.97:
            assert state.take(name, tag) == expected.pop((name, tag), [])
        else:
            if random.random() < 0.2:
                assert sorted(state.record_keys()) == sorted(key for pairs in expected.values() for key, _ in pairs)
            state.save(writes := WriteBatch())
            store.commit(writes)
            restarted = State(store, trusted=True)
            assert sorted(restarted.record_keys()) == sorted(key for pairs in expected.values() for key, _ in pairs)
            state = random.choice([state, State(store, trusted=True)])


@pytest.mark.parametrize("seed", range(5))
def test_notifications_of_many_epochs_and_rounds_come_in_order_and_only_when_due(seed):
    random, store, pending, frontier = Random(seed), MemoryStore(), set(), []
    notifications = PendingNotifications(store)

    def draw_time():
        return random.randrange(8), (random.randrange(4),)

    for _ in range(400):
        for _ in range(random.choice([0] * 20 + [1] * 10 + [15])):
            pending.add(request := (draw_time(), NotificationKind(random.randrange(2))))
            notifications.request(Tag(*request[0]), request[1])
        if random.random() < 0.1:
            frontier = earliest([draw_time(), draw_time()])
        due = min((request for request in pending if is_due(*request, frontier)), default=None)
        assert notifications.peek(frontier) == (due and (Tag(*due[0]), due[1]))
        assert notifications.earliest_times() == earliest(time for time, _ in pending)
        asked = draw_time()
        before = [at_or_before(t, asked) and (t != asked or kind is NotificationKind.FIRST) for t, kind in pending]
        assert notifications.has_before(asked) == any(before)
        if done := random.choice(sorted(pending)) if pending and random.random() < 0.1 else due:
            notifications.done(Tag(*done[0]), done[1])
            pending.remove(done)
        if random.random() < 0.03:
            notifications = random.choice([notifications, restarted_with(pending, notifications, store)])
