"""State that the actor, or another place in the state, also refers to."""

from collections import deque
from dataclasses import dataclass, field

import numpy as np
import pytest

import iceflow as ice
from iceflow.model.errors import RecordError
from iceflow.state.actor_state import State
from iceflow.testing import ListSink, ListSource, Simulation


@ice.record
@dataclass(slots=True)
class Basket:
    items: list = field(default_factory=list)


# For each: a stored value, and the way to the list inside it that the actor keeps.
NESTINGS = {
    "the value itself": (list, lambda value: value),
    "in a dict": (lambda: {"a": 1, "b": []}, lambda value: value["b"]),
    "in a tuple in a list": (lambda: [0, (1, [])], lambda value: value[1][1]),
    "in a deque": (lambda: deque([[]]), lambda value: value[0]),
    "in a record": (Basket, lambda value: value.items),
}
# For each: how a value is put into a container, and how it is found again.
CONTAINERS = {
    "dict": (lambda state, value: state.as_dict("x").update(k=value), lambda state: state.as_dict("x")["k"]),
    "by key": (lambda state, value: state.by_key("x").update({None: value}), lambda state: state.by_key("x")[None]),
    "list": (lambda state, value: state.as_list("x", key=1).append(value), lambda state: state.as_list("x", key=1)[0]),
}


@pytest.mark.parametrize("fetched_later", [False, True])
@pytest.mark.parametrize("container", CONTAINERS)
@pytest.mark.parametrize("nesting", NESTINGS)
def test_a_part_that_the_actor_keeps_is_saved_whenever_it_changes(rig, nesting, container, fetched_later):
    (make, inner), (put, get) = NESTINGS[nesting], CONTAINERS[container]
    put(rig.state, make())
    if fetched_later:
        rig.commit()
    kept = inner(get(rig.state))
    for number in range(3):
        rig.commit()
        assert rig.commit().size_bytes == 0
        kept.append(number)
    del kept
    assert inner(get(rig.reloaded())) == [0, 1, 2]


def test_a_kept_tuple_and_a_kept_view_of_an_array_are_followed(rig):
    cell = rig.state.as_dict("x")
    cell.update(pair=("a", []), weights=np.zeros(4).reshape(2, 2))
    pair, row = cell["pair"], cell["weights"][1]
    rig.commit()
    pair[1].append(1)
    row += 5
    again = rig.reloaded().as_dict("x")
    assert again["pair"] == ("a", [1]) and again["weights"].tolist() == [[0, 0], [5, 5]]
    rig.state = State(rig.store)
    row = rig.state.as_dict("x")["weights"][0]
    rig.commit()
    row += 1
    assert rig.reloaded().as_dict("x")["weights"].tolist() == [[1, 1], [5, 5]]


def test_a_kept_value_that_has_left_the_state_does_not_come_back(rig):
    kept = rig.state.as_dict("x").setdefault("k", [])
    rig.state.as_dict("x")["other"] = 1
    rig.commit()
    del rig.state.as_dict("x")["k"]
    rig.commit()
    kept.append(1)
    assert rig.reloaded().as_dict("x") == {"other": 1}


def test_a_kept_value_is_followed_to_another_place(rig):
    cell = rig.state.as_dict("x")
    kept = cell["old"] = []
    rig.commit()
    cell["new"] = cell.pop("old")
    kept.append(1)
    rig.commit()
    kept.append(2)
    assert rig.reloaded().as_dict("x") == {"new": [1, 2]}


def test_values_that_nothing_else_refers_to_are_not_watched(rig, monkeypatch):
    rig.state.by_key("x").update({n: [{"n": n, "pair": (1, 2), "basket": Basket([[]])}] for n in range(50)})
    kept = rig.state.by_key("x")[0]
    rig.commit()
    digested = []
    monkeypatch.setattr("iceflow.state.sharing.digest_of", lambda value: digested.append(len(value)))
    del kept
    rig.commit()
    rig.commit()
    assert digested == [1]


def test_a_record_may_be_stored_in_two_places_as_long_as_it_does_not_change(rig):
    record = {"n": 1}
    for window in (0, 1):
        rig.state.as_dict("x").setdefault(window, []).append(record)
    rig.commit()
    rig.state.as_dict("x")[0].append({"n": 2})
    assert rig.reloaded().as_dict("x") == {0: [{"n": 1}, {"n": 2}], 1: [{"n": 1}]}


@pytest.mark.parametrize("commits_between", [0, 1])
def test_changing_what_is_stored_in_two_places_is_refused(rig, commits_between):
    rig.state.as_dict("a")["k"] = []
    for _ in range(commits_between):
        rig.commit()
    rig.state.as_list("b").append(rig.state.as_dict("a")["k"])
    rig.commit()
    rig.state.as_dict("a")["k"].append(1)
    with pytest.raises(RecordError, match=r"two places.*store a copy"):
        rig.commit()


def test_changing_a_container_that_is_also_a_value_of_another_is_refused(rig):
    rig.state.as_dict("a")["k"] = rig.state.as_list("b")
    rig.commit()
    rig.state.as_list("b").append(1)
    with pytest.raises(RecordError, match="two places"):
        rig.commit()


def test_going_on_with_a_dropped_container_is_refused(rig):
    seen = rig.state.as_set("seen")
    seen.add(1)
    rig.state.drop("seen")
    rig.commit()
    assert 1 in seen and rig.commit().size_bytes == 0
    seen.add(2)
    with pytest.raises(RecordError, match="'seen' was dropped"):
        rig.commit()


class Averages(ice.Actor):
    def on_start(self):
        self.totals = self.state.as_dict("model").setdefault("all", {"totals": {"sum": 0, "count": 0}})["totals"]

    def on_recv(self, port, records, tag):
        self.totals["sum"] += sum(records)
        self.totals["count"] += len(records)
        self.send_by("out", [self.totals["sum"] / self.totals["count"]], tag)


def test_an_actor_that_works_on_a_kept_value_survives_every_restart():
    flow, source, sink = ice.Flow("averages"), ListSource(endless=True), ListSink()
    flow.source(source).apply(Averages()).sink(sink)
    with Simulation(flow) as run:
        for number in (2, 4, 6, 8):
            run.advance(1)
            source.append(number)
            run.advance(1)
            run.restart()
    assert sink.records == [2, 3, 4, 5]
