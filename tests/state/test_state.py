"""State behaves like the builtin containers across commits and restarts, and a commit costs what changed."""

import copy
import gc
import heapq
import json
import operator
import random
import tracemalloc
from collections import Counter

import numpy as np
import pytest

from iceflow.codec.payload import compress
from iceflow.codec.records import decode_records, encode_records, pack
from iceflow.model.errors import RecordError, StoreError
from iceflow.model.tags import Tag
from iceflow.state.actor_state import State
from iceflow.store.batch import WriteBatch
from tests.state.rig import Rig

# Each line is run on a cell and on a builtin: c is the container, k a key, v a value, i and j indices, ks some keys.
OPERATIONS = {
    set: """c.add(k); c.add(k); c.update(ks, [k]); c.update(range(40)); c.discard(k); c.remove(k); c.clear()
        c |= set(ks); c -= set(ks); c ^= set(ks); c &= set(range(3, 30)); c |= ks; c -= c; c ^= c; c.update(c)
        c.difference_update(ks); c.symmetric_difference_update(ks); c.intersection_update(range(25), range(2, 50))
        r = c | set(ks); r = set(ks) - c; r = c <= set(ks); r = k in c; r = c.copy(); r = len(c)""",
    list: """c.append(v); c.append(v); c.extend(ks); c.extend(range(20)); c += [v]; c.insert(i, v); c[i] = v; c.clear()
        r = c.pop(); r = c.pop(0); r = c.pop(0); r = c.pop(i); del c[i]; del c[i:j]; del c[:j]; del c[::2]
        del c[j::-1]; c[i:j] = ks; c[j:i:-1] = ks; c.remove(k); c.reverse(); c.sort(key=repr); c *= min(i, 1)
        grow(c[i]); grow(c[-1]); grow(*c[i:j]); grow(*c); grow(*reversed(c)); grow(*c.copy()); grow(*(c + []))
        r = c.index(k); r = c.count(k); r = k in c; r = [0] + c; r = c * 2; r = c < []; r = c >= []; r = repr(c)""",
    dict: """c[k] = v; c[k] = v; del c[k]; r = c.pop(k); r = c.pop(k, 0); r = c.popitem(); c.clear(); r = c[k]
        c.update({k: v}); c.update([(x, i) for x in ks], z=1); c |= {k: v}; c.update(dict.fromkeys(range(30), j))
        grow(c[k]); grow(c.get(k)); grow(c.setdefault(k, [])); grow(*c.values()); grow(*dict(c.items()).values())
        grow(*dict(c).values()); grow(*c.copy().values()); grow(*(c | {}).values()); grow(*{**c}.values())
        r = k in c; r = list(reversed(c)); r = repr(c); r = c.keys() & set(ks); r = c.get(k, 5); r = len(c)""",
}


def grow(*values):
    for value in values:
        if type(value) is tuple and type(value[1]) is list:
            value[1].append(0)
        elif type(value) is list:
            value.append(0)


def outcome(code, container, arguments):
    names = {"c": container, "r": None, "grow": grow, **copy.deepcopy(arguments)}
    try:
        exec(code, names)
    except (KeyError, IndexError, ValueError, TypeError) as error:
        return type(error)
    assert names["c"] is container
    return type(names["r"]), names["r"]


@pytest.mark.parametrize("kind", [set, list, dict])
@pytest.mark.parametrize("seed", range(8))
def test_cells_do_what_builtins_do_across_commits_drops_and_crashes(rig, kind, seed):
    rng = random.Random(seed)
    lines = [line.strip() for line in OPERATIONS[kind].replace("\n", ";").split(";")]
    codes = {line: compile(line, line, "exec") for line in lines}
    places = [{}, {"key": None}, {"key": ("a", 1)}, {"tag": Tag(1, (2,), (("q", (3, "x")),))}]
    keys = [*range(6), 1.0, "a", None, ("t", 1)]
    values = [1, "s", (1, 2), None] + ([[], ("in", [])] if seed % 2 else [])
    model, committed, held = [kind() for _ in places], [kind() for _ in places], {}

    def cell(state, at):
        return getattr(state, f"as_{kind.__name__}")("name", **places[at])

    for _ in range(2000):
        at, choice = rng.randrange(len(places)), rng.random()
        if choice < 0.75:
            if at not in held:
                held[at] = cell(rig.state, at)
            line = rng.choice(lines)
            arguments = {"k": rng.choice(keys), "v": rng.choice(values), "ks": rng.sample(keys, 3)}
            arguments |= {"i": rng.randint(-4, 6), "j": rng.randint(-4, 6)}
            assert outcome(codes[line], held[at], arguments) == outcome(codes[line], model[at], arguments), line
            assert held[at] == model[at] and model[at] == held[at], line
        elif choice < 0.77:
            rig.state.drop("name", **places[at])
            model[at] = kind()
            held.pop(at, None)
        elif choice < 0.98:
            rig.commit()
            committed, loaded = copy.deepcopy(model), State(rig.store)
            for at, expected in enumerate(model):
                assert cell(loaded, at) == expected
                assert kind is set or repr(cell(loaded, at)) == repr(expected)  # order and types too
            assert set(loaded.keys("name")) == {places[at]["key"] for at in (1, 2) if model[at]}
        else:
            rig.state, model, held = State(rig.store), copy.deepcopy(committed), {}


def test_names_keys_and_tags_keep_state_apart(rig):
    places = [{}, {"tag": Tag(0)}, {"tag": Tag(1)}, *({"key": key} for key in (0, "", None, b"", ()))]
    for i, place in enumerate(places):
        rig.state.as_list("a", **place).append(i)
    state = rig.restart()
    assert [state.as_list("a", **place) for place in places] == [[i] for i in range(len(places))]
    assert state.as_list("a", key=0.0) is state.as_list("a", key=False)
    assert state.as_list("b") == []
    assert Counter(state.keys("a")) == Counter([0, "", None, b"", ()])
    assert state.keys("a", Tag(0)) == []


def test_by_key_entries_are_listed_and_dropped_as_per_key_state(rig):
    rig.state.by_key("n").fold([("a", 1), (None, 2), ("a", 3), ("c", 0)], operator.add)
    rig.restart().drop("n", key="c")
    state = rig.restart()
    assert state.by_key("n") == {"a": 4, None: 2} and state.keys("n") == ["a", None]
    state.drop("n")
    assert rig.restart().by_key("n") == {} and rig.stored_bytes() == 0


def test_fold_applies_values_in_order_and_keeps_changes_made_in_place(rig):
    for word in "abc":
        rig.state.by_key("n").fold([(1, [word]), (1, [word.upper()])], operator.iadd)
        rig.commit()
    assert rig.restart().by_key("n") == {1: list("aAbBcC")}


def test_state_is_compressed_sparingly_where_bytes_are_cheap(rig):
    counts = {f"{n:x}": n for n in random.Random(1).sample(range(10**6), 20_000)}
    sparing = Rig()
    sparing.state = State(sparing.store, cheap_bytes=True)
    for each in (rig, sparing):
        each.state.as_dict("counts").update(counts)
        assert each.restart().as_dict("counts") == counts
    assert rig.stored_bytes() < sparing.stored_bytes()


def test_an_array_changed_in_place_after_a_restart_is_saved(rig):
    rig.state.as_dict("model")["weights"] = np.zeros(3)
    rig.restart().as_dict("model")["weights"][1] += 2
    assert rig.restart().as_dict("model")["weights"].tolist() == [0, 2, 0]


def test_an_object_kept_while_empty_is_still_the_state(rig):
    kept = rig.state.as_set("seen", key=1)
    rig.commit()
    gc.collect()
    assert rig.state.as_set("seen", key=1) is kept
    kept.add("x")
    assert rig.restart().as_set("seen", key=1) == {"x"}


def test_a_dropped_object_keeps_its_contents_but_is_no_longer_state(rig):
    rig.state.as_list("rows").extend([2, 1])
    rows = rig.restart().as_list("rows")
    rig.state.drop("rows")
    rows.sort()
    assert rows == [1, 2] and rig.restart().as_list("rows") == []


def test_popping_from_a_set_and_removing_a_nan_are_saved(rig):
    nan, cell = float("nan"), rig.state.as_set("s")
    cell.update([nan, 1, 2])
    rig.commit()
    cell.remove(nan)
    rig.commit()
    left = {1, 2} - {cell.pop()}
    assert rig.restart().as_set("s") == left


def test_cells_are_sent_and_copied_as_builtins(rig):
    cells = [rig.state.as_set("s"), rig.state.as_list("l"), rig.state.as_dict("d")]
    cells[0].add(1), cells[1].append(2), cells[2].update(a=[3])
    rig.commit()
    for copies in (decode_records(encode_records(cells)), copy.deepcopy(cells)):
        assert [(type(c), c) for c in copies] == [(set, {1}), (list, [2]), (dict, {"a": [3]})]
    assert repr(cells) == "[{1}, [2], {'a': [3]}]" and json.dumps(cells[2]) == '{"a": [3]}'


def test_heapq_is_refused_rather_than_changing_a_list_unseen(rig):
    with pytest.raises(TypeError):
        heapq.heappush(rig.state.as_list("heap"), 1)


def test_reading_and_short_lived_state_cost_nothing(rig):
    rig.state.as_dict("d").update(a=(1, "x"))
    rig.state.as_dict("lists").update(a=[1])
    rig.state.as_set("s").add(1)
    rig.state.as_list("l").append(1)
    rig.state.as_list("rows").append({})
    state = rig.restart()
    assert list(state.as_list("rows").peek_items()) == [{}]
    assert [*state.as_dict("d").items(), *state.as_list("l"), state.as_dict("d")["a"]] == [("a", (1, "x")), 1, (1, "x")]
    assert state.as_dict("lists").peek("a") == [1] and list(state.as_dict("lists").peek_items()) == [("a", [1])]
    state.as_set("s").add(1)
    state.as_list("never written", key=3)
    state.as_set("brief", tag=Tag(5)).update(range(100))
    state.drop("brief", tag=Tag(5))
    assert not rig.commit()


def test_a_commit_costs_what_changed_whatever_the_size_or_the_number_of_cells(rig):
    numbers = random.Random(1).sample(range(2**40), 20_000)
    rig.state.by_key("d").update(dict.fromkeys(numbers, 0))
    rig.state.as_set("s").update(numbers)
    rig.state.as_list("l").extend([n] for n in numbers)
    for n in numbers:
        rig.state.as_list("many", key=n).append(n)
    state = rig.restart()
    state.by_key("d")[numbers[5]] += 1
    state.as_set("s").remove(numbers[5])
    queue = state.as_list("l")
    queue.append(queue.pop(0))
    queue[500].append(1)
    state.as_list("many", key=numbers[5]).append(1)
    state.drop("many", key=numbers[6])
    assert rig.commit().size_bytes < 300


def overwrite(state, rng, step):
    state.by_key("x").update({rng.randrange(500): rng.randbytes(20) for _ in range(50)})


def slide(state, rng, step):
    queue = state.as_list("x")
    queue.extend(rng.randbytes(20) for _ in range(50))
    del queue[:-500]


def rotate_cells(state, rng, step):
    state.as_set("x", key=step).update(rng.randbytes(20) for _ in range(50))
    state.drop("x", key=step - 10)


def rewrite_one_large_value(state, rng, step):
    state.as_dict("x").update(dict.fromkeys(range(3000), 0) if step == 0 else {"large": rng.randbytes(3000)})


@pytest.mark.parametrize("restart_every", [3, 1000])
@pytest.mark.parametrize("churn", [overwrite, slide, rotate_cells, rewrite_one_large_value])
def test_the_store_stays_small_under_endless_churn(rig, churn, restart_every):
    rng = random.Random(1)
    for step in range(300):
        churn(rig.state, rng, step)
        rig.commit() if step % restart_every else rig.restart()
        assert rig.stored_bytes() < 50_000  # about 12 kB is live, and 300 kB or more is written


def test_the_store_shrinks_when_most_cells_are_dropped(rig):
    rng = random.Random(1)
    for key in range(2000):
        rig.state.as_list("x", key=key).append(rng.randbytes(100))
    state = rig.restart()
    for key in range(10, 2000):
        state.drop("x", key=key)
    assert sorted(rig.restart().keys("x")) == list(range(10)) and rig.stored_bytes() < 2000


def test_looking_at_absent_state_does_not_fill_memory(rig):
    rig.state.as_set("seen", key=-1).add(1)
    tracemalloc.start()
    for i in range(3000):
        assert not rig.state.as_set("seen", key=i) and not rig.state.as_list("rows", tag=Tag(i))
        rig.commit()
    gc.collect()
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used < 200_000


def test_setting_an_entry_to_what_it_is_stores_nothing_unless_the_value_can_have_changed(rig):
    saved, offsets = rig.state.as_dict("source"), [1]
    saved.update(position=None, count=1, offsets=offsets)
    rig.commit()
    saved["position"] = None
    assert not rig.commit()
    saved["count"] = True
    assert rig.reloaded().as_dict("source")["count"] is True
    offsets.append(2)
    saved["offsets"] = offsets
    saved["new"] = None
    assert rig.reloaded().as_dict("source") == {"position": None, "count": True, "offsets": [1, 2], "new": None}


def test_large_state_is_stored_in_rows_of_bounded_size(rig):
    rng = random.Random(1)
    blobs = [rng.randbytes(1000) for _ in range(8000)]
    rig.state.as_list("blobs").extend(blobs)
    assert rig.restart().as_list("blobs") == blobs
    assert max(len(value) for _, value in rig.store.scan(b"s")) < 1.1 * 2**20


def test_mistakes_name_the_state(rig):
    rig.state.as_set("seen").add(1)
    with pytest.raises(RecordError, match="'seen' is a set, not a list"):
        rig.state.as_list("seen")
    with pytest.raises(RecordError, match=r"'seen'.*list cannot be a key"):
        rig.state.as_set("seen", key=[1])
    rig.state.as_dict("handles")["a"] = object()
    with pytest.raises(RecordError, match=r"'handles' cannot be stored.*type object"):
        rig.commit()
    other = Rig()
    other.state.by_key("counts")[object()] = 1
    with pytest.raises(RecordError, match=r"'counts'.*object cannot be a key"):
        other.commit()


def test_other_keys_in_the_store_are_left_alone(rig):
    batch = WriteBatch()
    batch.put(b"r", b"before")
    batch.put(b"t", b"after")
    rig.store.commit(batch)
    rig.restart().as_set("s").add(1)
    rig.restart().drop("s")
    rig.commit()
    assert dict(rig.store.scan(b"")) == {b"r": b"before", b"t": b"after"}


def test_a_missing_row_or_a_newer_format_is_refused(rig):
    for i in range(3):
        rig.state.as_list("l").append(i)
        rig.commit()
    first, second, _ = (key for key, _ in rig.store.scan(b"s"))
    batch = WriteBatch()
    batch.delete(second)
    rig.store.commit(batch)
    with pytest.raises(StoreError, match="row 1 is missing"):
        State(rig.store)
    raw = pack([pack([2, "anything"])])
    batch.put(first, len(raw).to_bytes(4) + compress(raw))
    rig.store.commit(batch)
    with pytest.raises(StoreError, match="newer version"):
        State(rig.store)


def test_a_dict_whose_entries_all_change_is_written_once_in_each_commit(rig):
    words = Counter(map(str, range(10_000)))
    rig.state.as_dict("unsent")["counts"] = words.copy()
    first = rig.commit().size_bytes
    for round_ in range(4):
        words[f"new {round_}"] = rig.state.as_dict("unsent")["counts"][f"new {round_}"] = 1
        assert rig.commit().size_bytes < 1.2 * first
    assert rig.reloaded().as_dict("unsent") == {"counts": words}


@pytest.mark.parametrize("value", [int, lambda n: [n]])
def test_a_dict_of_which_most_entries_change_keeps_all_changes_and_then_tracks_them_again(rig, value):
    counts, expected = rig.state.by_key("counts"), {}
    for round_, changed in enumerate([1000, 900, 1000, 3]):
        for entries in (counts, expected):
            for key in range(changed):
                entries[key] = value(key + round_)
            del entries[changed - 1]
            entries[f"last {round_}"] = [round_]
        assert (rig.commit().size_bytes < 200) == (changed == 3)
        counts[f"last {round_}"].append(0), expected[f"last {round_}"].append(0)
        assert rig.reloaded().by_key("counts") == expected


def test_a_large_value_is_not_written_again_with_many_small_ones_that_change(rig):
    entries = rig.state.as_dict("entries")
    entries.update(dict.fromkeys(range(100)), large=random.Random(0).randbytes(100_000))
    rig.commit()
    for key in range(100):
        entries[key] = key
    assert rig.commit().size_bytes < 1000
