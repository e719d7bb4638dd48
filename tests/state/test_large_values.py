"""A large value in a dict is saved as patches, and a restart finds it exactly as it was, whatever was done to it."""

import bisect
import heapq
import math
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, fields, is_dataclass
from decimal import Decimal
from itertools import count
from random import Random
from typing import Any, NamedTuple

import pytest

from iceflow.codec.records import pack
from iceflow.model.errors import RecordError
from iceflow.runtime.flow_control.turn_size import TurnSize
from iceflow.state.actor_state import State
from iceflow.state.containers import edits
from iceflow.store import MemoryStore
from iceflow.store.batch import WriteBatch
from tests.state.rig import Rig


@dataclass
class Profile:
    visits: Any
    pages: Any


class Both(NamedTuple):
    first: Any
    second: Any


@dataclass(frozen=True)
class Place:
    number: Any


@dataclass(eq=False)
class Ticket:
    number: int


def exactly(value):
    """Return a form that is equal only for values with the same types and the same order."""
    extra = type(value), getattr(value, "maxlen", None), getattr(value, "default_factory", None)
    if isinstance(value, dict):
        return extra, [(exactly(key), exactly(part)) for key, part in value.items()]
    if isinstance(value, set):
        return sorted(repr(exactly(member)) for member in value)
    if isinstance(value, list | tuple | deque):
        return extra, [exactly(part) for part in value]
    if is_dataclass(value):
        return extra, [exactly(getattr(value, field.name)) for field in fields(value)]
    return repr(value)


class Mutator:
    """Makes random values, and changes them at random. Many of their items are equal without being the same."""

    def __init__(self, seed):
        self.random = Random(seed)
        self.odd = self.random.choice([0, 0.02, 0.3])

    def key(self):
        n = self.random.randrange(300)
        if self.random.random() >= self.odd:
            return n
        alike = [float(n), n == 1, -0.0, Decimal(n), (n, 1), (n, 1.0), Both(n, 1), Place(n), Place(float(n))]
        return self.random.choice([*alike, str(n), None, float("nan"), (math.nan, 1), Ticket(n % 2)])

    def item(self, depth):
        return self.value(depth + 1) if depth < 2 and self.random.random() < self.odd / (1 + depth) else self.key()

    def value(self, depth=0):
        random = self.random
        size = random.choice([0, 3, 70] if depth else [3, 70, 150])
        kind = random.choice([dict, Counter, OrderedDict, defaultdict, set, list, list, deque, tuple, Profile, Both])
        if kind in (Profile, Both):
            return kind(self.item(depth), self.value(depth + 1))
        if kind is set:
            return {self.key() for _ in range(size)}
        if issubclass(kind, dict):
            entries = {self.key(): self.item(depth) for _ in range(size)}
            return defaultdict(int, entries) if kind is defaultdict else kind(entries)
        items = [self.item(depth) for _ in range(size)]
        return deque(items, random.choice([None, 70])) if kind is deque else kind(items)

    def changed(self, value, depth=0):
        """Change the value in place, or return another in its stead."""
        random = self.random
        if random.random() < 0.02:
            return self.value(depth)
        if type(value) in (int, float) and not math.isnan(value):
            return random.choice([int, float])(value)
        if isinstance(value, Profile):
            value.visits, value.pages = self.key(), self.changed(value.pages, depth + 1)
        elif isinstance(value, Both):
            return Both(self.key(), self.changed(value.second, depth + 1))
        elif isinstance(value, tuple):
            self._change_sequence(items := list(value), depth)
            return tuple(items)
        elif isinstance(value, set):
            value.discard(key := self.key())
            value.add(random.choice([key, self.key()]))
            value.update(self.key() for _ in range(random.choice([0, 0, 40])))
        elif isinstance(value, dict):
            self._change_dict(value, depth)
        elif isinstance(value, list | deque):
            self._change_sequence(value, depth)
        return value

    def _change_dict(self, value, depth):
        random = self.random
        value[self.key()] = self.item(depth)
        key, way = random.choice(list(value)), random.randrange(6)
        if way == 0:
            del value[key]
        elif way == 1:
            value[key] = value.pop(key)
        elif way == 2 and type(value) is OrderedDict:
            value.move_to_end(key, last=False)
        elif way == 2 and type(value) is defaultdict:
            value.default_factory = random.choice([int, list, None])
        else:
            for key in random.sample(list(value), min(len(value), 8)):
                value[key] = self.changed(value[key], depth + 1)

    def _change_sequence(self, value, depth):
        random = self.random
        value.extend(self.item(depth) for _ in range(random.choice([1, 1, 5])))
        at, way = random.randrange(len(value)), random.randrange(9)
        if way < 2:
            del value[at if way else 0]
        elif way < 4:
            value.pop()
            value.insert(at if way == 2 else 0, self.item(depth))
        elif way == 4:
            value[0], value[at] = value[at], value[0]
        elif way == 5 and random.random() < 0.2:
            random.choice([value.reverse, value.clear])()
        else:
            for at in random.sample(range(len(value)), min(len(value), 8)):
                value[at] = self.changed(value[at], depth + 1)


@pytest.mark.parametrize("seed", range(8))
def test_a_restart_finds_values_exactly_as_they_were_after_random_changes(monkeypatch, seed):
    for module in ("table", "containers.large_values", "containers.snapshots"):
        monkeypatch.setattr(f"iceflow.state.{module}.LARGE_BYTES", 1 if module == "table" else 40)
    replayed, patched = [], edits.patched
    monkeypatch.setattr(edits, "patched", lambda value, patch: replayed.append(patch) or patched(value, patch))
    rig, mutator = Rig(), Mutator(seed)
    random = mutator.random
    for _ in range(40):
        values = rig.state.by_key("values")
        for key in random.choices(range(4), k=6):
            if key not in values:
                values[key] = mutator.value()
            elif random.random() < 0.03:
                del values[key]
            else:
                values[key] = mutator.changed(values[key])
        if random.random() < 0.05:
            values.values()  # so all are written again
        loaded = rig.restart() if random.random() < 0.04 else rig.reloaded()
        assert exactly(dict(loaded.by_key("values").peek_items())) == exactly(dict(values.peek_items()))
    assert any(replayed)


def text(n):
    return f"{Random(n).getrandbits(64):x}"


TEXTS = [text(n) for n in range(6000)]


def least_recently_used(cache, n):
    cache[TEXTS[n]] = n
    cache.move_to_end(random_key := next(iter(cache)))
    if len(cache) > 2000:
        del cache[random_key]


# For each: an empty value, and what a record does to it.
WAYS = {
    "dict": (dict, lambda d, n: d.update({TEXTS[n]: n, TEXTS[n // 2]: -n})),
    "set": (set, lambda s, n: (s.add(TEXTS[n]), n % 3 or s.discard(TEXTS[n // 2]))),
    "list": (list, lambda items, n: items.append(TEXTS[n])),
    "counter": (Counter, lambda counts, n: counts.update([TEXTS[n], TEXTS[n // 3]])),
    "lists in a defaultdict": (lambda: defaultdict(list), lambda d, n: d[TEXTS[n // 3]].append(TEXTS[n])),
    "long lists in a dict": (dict, lambda d, n: d.setdefault(n % 5, []).append(TEXTS[n])),
    "sliding deque": (lambda: deque(maxlen=3000), lambda last, n: last.append(TEXTS[n])),
    "dicts in a sliding deque": (lambda: deque(maxlen=3000), lambda last, n: last.appendleft({"id": TEXTS[n]})),
    "cache": (OrderedDict, least_recently_used),
    "heap": (list, lambda heap, n: heapq.heappush(heap, TEXTS[n])),
    "sorted list": (list, lambda items, n: bisect.insort(items, f"{n // 300 % 4}{n:05}{TEXTS[n]}")),
    "in a dict": (lambda: {"n": 0, "seen": set()}, lambda d, n: (d.update(n=n), d["seen"].add(TEXTS[n]))),
    "in a tuple": (lambda: ([], {}), lambda both, n: (both[0].append(n), both[1].update({TEXTS[n]: n}))),
    "in a dataclass": (lambda: Profile(0, Counter()), lambda profile, n: profile.pages.update([TEXTS[n]])),
}


@pytest.mark.parametrize("way", WAYS)
def test_the_bytes_written_follow_the_changes_and_not_the_size_of_the_value(way):
    (make, change), rig, written = WAYS[way], Rig(), 0
    rig.state.as_dict("values")["key"] = make()
    for start in range(0, len(TEXTS), 60):
        for n in range(start, start + 60):
            change(rig.state.as_dict("values")["key"], n)
        written += rig.commit().size_bytes
    assert written < 150 * len(TEXTS)  # written whole each time, it would be over 400
    assert exactly(rig.reloaded().as_dict("values")["key"]) == exactly(rig.state.as_dict("values")["key"])


def test_patches_do_not_pile_up_in_the_store():
    rig = Rig()
    for n in range(400):
        rig.state.by_key("last").setdefault("key", deque(maxlen=500)).extend(TEXTS[n * 15 : n * 15 + 15])
        rig.commit()
    assert rig.stored_bytes() < 30_000


def test_a_change_through_a_kept_reference_is_saved():
    rig = Rig()
    kept = rig.state.by_key("values")["key"] = {"texts": TEXTS[:500]}
    for n in range(6):
        kept["texts"].append(n)
        assert rig.reloaded().by_key("values")["key"] == kept


def test_an_item_that_cannot_be_stored_is_refused_by_name():
    rig = Rig()
    for n in range(4):
        rig.state.by_key("values").setdefault("key", [[text] for text in TEXTS[:500]]).append([n])
        rig.commit()
    rig.state.by_key("values")["key"][3].append(print)
    with pytest.raises(RecordError, match="state 'values' cannot be stored: a value of type builtin_function"):
        rig.commit()


@pytest.mark.parametrize("seed", range(4))
def test_appended_pairs_mix_with_other_changes(seed):
    rig, random, model = Rig(), Random(seed), {}
    rig.state = State(rig.store, trusted=True)
    for _ in range(150):
        lists, key, way = rig.state.by_key("lists"), random.randrange(5), random.randrange(8)
        if way == 0:
            assert lists.pop(key, None) == model.pop(key, None)
        elif way < 3:
            for entries in (lists, model):
                entries.setdefault(key, []).append(way)
        elif way < 5:
            lists.append_pairs(pairs := [(random.randrange(5), random.choice(TEXTS)) for _ in range(200)])
            for key, item in pairs:
                model.setdefault(key, []).append(item)
        else:
            assert list(rig.reloaded().by_key("lists").peek_items()) == list(model.items())


def test_appending_to_a_long_list_writes_only_the_new_items():
    rig, written = Rig(), 0
    rig.state = State(rig.store, trusted=True)
    for start in range(0, len(TEXTS), 60):
        rig.state.by_key("lists").append_pairs([(0, text) for text in TEXTS[start : start + 60]])
        written += rig.commit().size_bytes
    assert written < 30 * len(TEXTS)
    assert rig.reloaded().by_key("lists") == {0: TEXTS}


def test_turns_grow_with_the_time_that_comparing_takes():
    rig, size, ticks = Rig(), TurnSize(1.0), count()
    for n in range(3):
        rig.state.by_key("values").setdefault("key", TEXTS[:500]).append(n)
        size.took(1000, 1.5, rig.state.save(WriteBatch(), clock=ticks.__next__))
    assert (size.seconds, size.stretch) == (6, 24)


def test_a_compaction_encodes_large_values_one_at_a_time(monkeypatch):
    monkeypatch.setattr("iceflow.state.log._ROW_BYTES", 1000)
    state, largest_rows = State(store := MemoryStore()), []
    for end in range(200, 4000, 200):
        for key in range(10):
            state.by_key("lists").setdefault(key, []).extend(range(end - 200, end))
        state.save(batch := WriteBatch())
        store.commit(batch)
        largest_rows.append(max(int.from_bytes(row[:4]) for _, row in store.scan(b"s")))
    assert max(largest_rows[10:]) < 2 * len(pack(list(range(4000))))
    assert dict(State(store).by_key("lists")) == {key: list(range(3800)) for key in range(10)}
