"""The small tables of many tags share rows of the store."""

from random import Random

import pytest

from iceflow.model.errors import RecordError
from iceflow.model.tags import Tag
from tests.state.rig import Rig

TAGS = [Tag(n // 3, (), (("id", ("a", n)),)) for n in range(320)]


def test_many_small_tables_take_few_rows_and_a_change_writes_only_one_of_them():
    rig = Rig()
    for tag in TAGS:
        rig.state.by_key("values", tag=tag)["key"] = tag.epoch
    assert len(rig.commit().changes) == 10
    rig.restart().by_key("values", tag=TAGS[40])["key"] = "changed"
    assert rig.commit().size_bytes < rig.stored_bytes() / 5
    for tag in TAGS:
        assert rig.state.by_key("values", tag=tag) == {"key": "changed" if tag is TAGS[40] else tag.epoch}
        rig.state.drop("values", tag=tag)
    rig.commit()
    assert rig.stored_bytes() == 0 and rig.state.tables() == []


def test_a_large_value_is_not_written_again_for_its_neighbours():
    rig = Rig()
    for tag in TAGS[:20]:
        rig.state.as_list("values", tag=tag).append(Random(1).randbytes(100_000) if tag is TAGS[0] else 1)
    rig.commit()
    rig.state.drop("values", tag=TAGS[1])
    assert rig.commit().size_bytes < 100
    assert len(rig.restart().tags("values")) == 19


def test_a_value_that_cannot_be_stored_is_blamed_on_its_own_table():
    rig = Rig()
    for n, tag in enumerate(TAGS[:20]):
        rig.state.as_list(f"list {n}", tag=tag).append(object() if n == 7 else n)
    with pytest.raises(RecordError, match="state 'list 7' cannot be stored"):
        rig.commit()


@pytest.mark.parametrize("seed", range(4))
def test_random_changes_survive_restarts(seed):
    random, rig, wanted, held = Random(seed), Rig(), {}, {}
    for _ in range(25):
        for _ in range(random.choice([1, 10, 80])):
            tag, key = place = random.choice(TAGS[:100]), random.choice([0, 0, 0, 1])
            if place not in held or random.random() < 0.5:
                held[place] = rig.state.as_list("lists", key=key, tag=tag)
            action = random.choice(["append", "append", "in place", "clear", "drop"])
            if action == "drop":
                rig.state.drop("lists", key=key, tag=tag)
                del held[place]
                wanted.pop(place, None)
                continue
            for items in (held[place], wanted.setdefault(place, [])):
                if action == "append":
                    items.append([len(items)])
                elif action == "clear":
                    items.clear()
                elif items:
                    items[0].append("more")
        loaded = rig.reloaded()
        places = [(tag, key) for tag in loaded.tags("lists") for key in loaded.keys("lists", tag)]
        found = {(tag, key): loaded.as_list("lists", key=key, tag=tag).copy() for tag, key in places}
        assert found == {place: items for place, items in wanted.items() if items}
        if random.random() < 0.2:
            rig.restart()
            held.clear()
