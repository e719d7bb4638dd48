"""A collection's history is stored as a log, which replays to the same sums and stays in proportion to them."""

from collections import Counter
from random import Random

import pytest

from iceflow.model.tags import Tag
from iceflow.operators.collections import log
from iceflow.operators.collections.history import CollectionHistory
from iceflow.state.actor_state import State
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch


def restarted(state, store):
    state.save(writes := WriteBatch())
    store.commit(writes)
    state = State(store, trusted=True)
    return state, CollectionHistory(state, "history", Tag())


@pytest.mark.parametrize("seed", range(3))
def test_a_history_is_the_same_after_compactions_and_restarts(monkeypatch, seed):
    monkeypatch.setattr(log, "_CHUNK_BYTES", 40)
    random, store, sums = Random(seed), MemoryStore(), Counter()
    state, history = restarted(State(store, trusted=True), store)
    for _ in range(300):
        counter = random.randrange(3)
        records = [
            (random.randrange(3), ((random.randrange(4), "x"), random.choice([1, -1])))
            for _ in range(random.randint(1, 9))
        ]
        history.add_records((counter,), records)
        for key, (value, diff) in records:
            sums[counter, key, value] += diff
        if random.random() < 0.2:
            state, history = restarted(state, store)
        key, expected = random.randrange(3), Counter()
        for (when, other, value), count in sums.items():
            expected[value] += count * (when <= counter and other == key)
        assert history.at(key, (counter,), set()) == {value: count for value, count in expected.items() if count}
        assert history.logged < 3 * len(sums) + 20
    for (counter, key, value), count in sums.items():
        history.add_records((counter,), [(key, (value, -count))] * bool(count))
    restarted(state, store)
    assert not list(store.scan(b""))
