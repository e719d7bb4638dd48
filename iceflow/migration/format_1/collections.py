"""Converting the state of the steps on collections from format 1.

A history was a `by_key` dict, from each key to its rounds, and from those to the diffs of its values. In place of many
diffs it had None, and they were in a container of their own. `distinct` and `count` had histories as `reduce` does.
"""

from collections import defaultdict
from typing import Any

from iceflow.model.tags import Tag
from iceflow.operators.collections.history import CollectionHistory
from iceflow.operators.collections.join import LEFT, RIGHT, CollectionJoin
from iceflow.operators.collections.log import Multiset, Rounds
from iceflow.operators.collections.reduce import ARRIVED, INPUT, OUTPUT, TOTALS, CollectionReduce, Tally
from iceflow.state.actor_state import State

COLLECTION_ACTORS = (CollectionJoin, CollectionReduce, Tally)


def convert_collection(actor: object, state: State) -> None:
    if isinstance(actor, Tally):
        _convert_tally(state)
    else:
        for old, new in {"left": LEFT, "right": RIGHT, "input": INPUT, "output": OUTPUT}.items():
            for tag in state.tags(old):
                history = CollectionHistory(state, new, tag)
                for rounds, records in _take_history(state, old, tag).items():
                    history.add_records(rounds, records)


def _convert_tally(state: State) -> None:
    def add(name: str, tag: Tag, records: list[Any]) -> None:
        Multiset(state, name, tag).add([record for record, _ in records], [diff for _, (_, diff) in records])

    for tag in state.tags("input"):
        add(TOTALS, tag, _take_history(state, "input", tag)[()])
    for tag in state.tags("output"):
        _take_history(state, "output", tag)  # it follows from the totals
    for tag in state.tags("waiting"):
        add(ARRIVED, tag, list(state.as_list("waiting", tag=tag).peek_items()))
        state.drop("waiting", tag=tag)


def _take_history(state: State, name: str, tag: Tag) -> defaultdict[Rounds, list[Any]]:
    """Drop a history, and return its entries as `(key, (value, diff))` for each round."""
    entries: defaultdict[Rounds, list[Any]] = defaultdict(list)
    for key, by_round in state.by_key(name, tag=tag).peek_items():
        for rounds, diffs in by_round.items():
            if diffs is None:
                diffs = dict(state.as_dict(f"large {name} {rounds}", key=key, tag=tag))
                state.drop(f"large {name} {rounds}", key=key, tag=tag)
            entries[rounds] += [(key, change) for change in diffs.items()]
    state.drop(name, tag=tag)
    return entries
