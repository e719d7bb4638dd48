from contextlib import closing
from random import Random

import pytest

from iceflow.state import disk as state_disk
from iceflow.state.actor_state import State
from iceflow.store import MemoryStore, open_store
from iceflow.store.batch import WriteBatch


class WatchedStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.reads = 0
        self.values_read = []

    def get(self, key):
        self.reads += 1
        self.values_read.append(super().get(key))
        return self.values_read[-1]

    def scan(self, prefix):
        self.reads += 1
        for key, value in super().scan(prefix):
            self.values_read.append(value)
            yield key, value


def change(rows, what, *arguments):
    batch = WriteBatch()
    getattr(batch, what)(*arguments)
    rows.commit(batch)


def save(state, store):
    batch = WriteBatch()
    state.save(batch)
    store.commit(batch)
    return batch


@pytest.mark.parametrize("seed", range(12))
def test_rows_behave_like_a_store_that_forgets_unsaved_changes_in_a_crash(seed, tmp_path, monkeypatch):
    monkeypatch.setattr(state_disk, "_MAX_RANGES", 1 + seed)
    random = Random(seed)

    def some_key(shortest):
        return bytes(random.choices(b"\0a\xff", k=random.randint(shortest, 3)))

    with closing(open_store(tmp_path / "s", durable=False) if seed % 3 == 0 else MemoryStore()) as store:
        state, model, saved = State(store), {}, {}
        for step in range(800):
            rows, key, dice = state.on_disk("rows"), some_key(0), random.random()
            cut = random.randint(0, len(key))
            view, rest = rows.view(key[:cut]), key[cut:]
            if dice < 0.55:
                model[key] = b"%d" % step * (step % 5)
                change(view, "put", rest, model[key])
            elif dice < 0.7:
                model.pop(key, None)
                change(view, "delete", rest)
            elif dice < 0.78:
                model = {k: v for k, v in model.items() if not k.startswith(key)}
                change(view, "delete_prefix", rest)
            elif dice < 0.96:
                save(state, store)
                saved = dict(model)
            else:
                state, model = State(store), dict(saved)
            rows, key = state.on_disk("rows"), some_key(0)
            assert rows.get(key) == model.get(key)
            assert list(rows.scan(key)) == sorted(row for row in model.items() if row[0].startswith(key))


def test_names_keep_their_rows_apart():
    state = State(MemoryStore())
    change(state.on_disk("a"), "put", b"bc", b"1")
    change(state.on_disk("ab"), "put", b"c", b"2")
    change(state.on_disk("a"), "delete_prefix", b"")
    assert list(state.on_disk("ab").scan(b"")) == [(b"c", b"2")]


@pytest.mark.parametrize("restarted", [False, True])
@pytest.mark.parametrize(("how", "what"), [("delete", b"new"), ("delete_prefix", b"n")])
def test_what_is_deleted_before_it_is_saved_costs_nothing(how, what, restarted):
    store = MemoryStore()
    state = State(store)
    change(state.on_disk("rows"), "put", b"old", b"1")
    save(state, store)
    state = State(store) if restarted else state
    change(state.on_disk("rows"), "put", b"new", b"2")
    change(state.on_disk("rows"), how, what)
    assert not save(state, store)


def test_states_nest_in_views():
    store = MemoryStore()
    outer = State(store)
    outer.as_list("items").append("outer")
    for prefix in (b"1", b"2"):
        view = outer.on_disk("parts").view(prefix)
        inner = State(view)
        inner.as_list("items").append(prefix)
        change(inner.on_disk("parts"), "put", b"key", prefix)
        save(inner, view)
    assert not list(store.scan(b""))
    save(outer, store)

    outer = State(store)
    assert list(outer.as_list("items")) == ["outer"]
    for prefix in (b"1", b"2"):
        inner = State(outer.on_disk("parts").view(prefix))
        assert list(inner.as_list("items")) == [prefix]
        assert inner.on_disk("parts").get(b"key") == prefix


def test_rows_are_read_only_when_they_are_reached():
    store = WatchedStore()
    state = State(store)
    for number in range(100):
        change(state.on_disk("rows"), "put", bytes([number]), b"%d" % number)
    save(state, store)

    state = State(store)
    assert store.values_read == []
    assert next(state.on_disk("rows").scan(b"")) == (b"\0", b"0")
    assert set(store.values_read) == {b"0"}


def test_a_state_on_an_empty_view_does_not_ask_the_store():
    store = WatchedStore()
    state = State(store)
    rows = state.on_disk("parts")
    change(rows, "put", b"5row", b"1")
    save(state, store)
    reads = store.reads
    for prefix in (b"1", b"9"):
        assert State(rows.view(prefix)).keys("anything") == []
    assert store.reads == reads


def test_large_values_are_seldom_rewritten_while_small_ones_come_and_go_beside_them():
    store, random = MemoryStore(), Random(0)
    state = State(store)
    for number in range(4):
        state.as_list("kept", key="large").append(random.randbytes(250_000))
        state.as_list("kept", key=0).append(number)
        save(state, store)
    written = 0
    for number in range(1, 400):
        state.as_list("kept", key=number).append(number)
        state.drop("kept", key=number - 1)
        written += save(state, store).size_bytes
    assert written < 3_000_000
    state.drop("kept", key="large")
    save(state, store)
    assert sum(len(value) for _, value in store.scan(b"")) < 50_000
