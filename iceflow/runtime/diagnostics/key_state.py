"""Reading one key's state from one instance, for `iceflow get`. This runs on the instance's thread, between turns.

A user names a key in JSON, which has no dates, bytes or classes. So if no key equals the given one, those of such
types are compared by their spelling, as in an index.
"""

import copy
import json
from collections.abc import Callable, Collection, Iterable
from itertools import chain
from typing import Any

import msgspec

from iceflow.codec.keys.groups import group_owners, key_group
from iceflow.codec.messages import Count
from iceflow.codec.plain_values import PLAIN_SCALARS, as_json_value
from iceflow.codec.sizes import approximate_size
from iceflow.model.errors import IceFlowError
from iceflow.model.graph import Graph, InstanceId
from iceflow.runtime.actors.actor import Actor, attach
from iceflow.runtime.actors.inspected import NO_STATE, InspectedActor, for_each_tag
from iceflow.runtime.callbacks.context import RunningContext
from iceflow.runtime.rescale.state import Phase
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.state.actor_state import State
from iceflow.state.excerpt import excerpt_of, key_collections, parts_of
from iceflow.state.table import ENTRY_PER_KEY, ENTRY_PER_SUBKEY, StateTable
from iceflow.stream.index.keys import spell_key

MAX_STATE_BYTES = 4 * 2**20  # of JSON, for one key

_MAX_BYTES_IN_MEMORY = 64 * MAX_STATE_BYTES  # a state that is estimated to take more is refused without being copied
_UNKNOWN: Any = object()


class KeyReading(msgspec.Struct):
    """What one instance has of a key."""

    shown: str | None  # as JSON; None if the key has no state here, or if that is moving
    instances: Count | None  # the instance has all the keys that it owns among this many; None while keys move
    is_sole: bool  # no other instance can have state of a key that this one has
    has_kept_keys: bool  # it keeps its state by key, or may yet do so


class StateTooLarge(IceFlowError):
    """A key's state is more than `iceflow get` shows."""

    def __init__(self) -> None:
        super().__init__(f"the state of that key takes more than {MAX_STATE_BYTES // 2**20} MiB, which is the limit")


def why_no_keys(graph: Graph, name: str, actor: Actor) -> str | None:
    """Say why an actor has no state to be shown by key, if that is evident from the flow."""
    if not graph.actors[name].built_in or (isinstance(actor, InspectedActor) and actor.can_show_keys()):
        return None
    if any(edge.link == "keyed_partition" for edge in graph.edges_into(name).values()):
        return f"step {name!r} keeps no state that can be shown by key"
    return f"step {name!r} keeps no state by key"


def as_key(written: Any) -> Any:
    """Return the key that equals a JSON value, in which arrays stand for tuples. It has no hash if none does."""
    return tuple(map(as_key, written)) if type(written) is list else written


def read_key_state(
    graph: Graph, prototype: Actor, context: RunningContext, checkpoint: Checkpoint, written: Any
) -> KeyReading:
    """Read the state of the key that a user has `written`. `context` is a copy, with the state of `checkpoint`."""
    instance, state = InstanceId(context.name, context.instance), context.state
    if isinstance(prototype, InspectedActor) and prototype.keys_are_tuples and type(written) is not list:
        written = [written]
    is_wanted = _matcher(written)
    key, parts = _find(state, as_key(written), is_wanted)
    instances = _settled_count(graph, instance, checkpoint)
    shown = NO_STATE
    if instances is not None or _stays(key, checkpoint):
        if approximate_size([part for _, _, part in parts], depth=6) > _MAX_BYTES_IN_MEMORY:
            raise StateTooLarge
        shown = (
            _show(prototype, context, key, parts, is_wanted)
            if isinstance(prototype, InspectedActor)
            else _by_name(parts)
        )
    text = None if shown is NO_STATE else json.dumps(as_json_value(shown), separators=(",", ":"))
    if text is not None and len(text) > MAX_STATE_BYTES:
        raise StateTooLarge
    keyed = [edge.link == "keyed_partition" for edge in graph.edges_into(instance.actor).values()]
    is_sole = instances == 1 or (bool(keyed) and all(keyed) and checkpoint.first_stray_name is None)
    may_yet = isinstance(prototype, InspectedActor) or (any(keyed) and checkpoint.first_unkeyed_name is None)
    return KeyReading(text, instances, is_sole, may_yet or checkpoint.first_keyed_name is not None)


def _matcher(written: Any) -> Callable[[Any], bool]:
    key, spelling = as_key(written), spell_key(written)
    return lambda other: other == key if _is_json(other) else spell_key(other) == spelling


def _find(state: State, key: Any, is_wanted: Callable[[Any], bool]) -> tuple[Any, list[tuple[StateTable, Any, Any]]]:
    """Return the key as the state has it, or `_UNKNOWN`, and the parts of the state that are that key's."""
    if _is_json(key) and (parts := list(parts_of(state, key))):
        return key, parts
    others = chain.from_iterable(keys for keys in key_collections(state) if not _are_all_json(keys))
    key = next(filter(is_wanted, others), _UNKNOWN)
    return key, [] if key is _UNKNOWN else list(parts_of(state, key))


def _is_json(key: Any) -> bool:
    """Whether a key equals the one that `as_key` makes of its JSON."""
    return all(map(_is_json, key)) if type(key) is tuple else type(key) in PLAIN_SCALARS


def _are_all_json(keys: Collection[Any]) -> bool:
    """Do `_is_json` for many keys, without a Python call for each."""
    while (kinds := set(map(type, keys)) - PLAIN_SCALARS) == {tuple}:
        keys = list(chain.from_iterable([key for key in keys if type(key) is tuple]))
    return not kinds


def _settled_count(graph: Graph, instance: InstanceId, checkpoint: Checkpoint) -> int | None:
    rescaling = checkpoint.rescaling
    if rescaling.rescale is None or rescaling.phase is Phase.STEADY:
        return rescaling.counts.get(instance.actor, graph.actors[instance.actor].instances)
    return {Phase.ALIGNING: rescaling.rescale.old, Phase.REPLAYING: rescaling.rescale.new}.get(rescaling.phase)


def _stays(key: Any, checkpoint: Checkpoint) -> bool:
    """Whether the rescale that is under way leaves a key where it is. Of one that moves, only a part may be here."""
    rescale = checkpoint.rescaling.rescale
    if key is _UNKNOWN or rescale is None:
        return False
    return group_owners(rescale.old)[group := key_group(key)] == group_owners(rescale.new)[group]


def _show(
    prototype: InspectedActor,
    context: RunningContext,
    key: Any,
    parts: list[tuple[StateTable, Any, Any]],
    is_wanted: Callable[[Any], bool],
) -> Any:
    attach(actor := copy.deepcopy(prototype), context)
    if not parts:
        return actor.search_for_key(is_wanted)
    context.state = excerpt_of(parts)
    return actor.show_key(key)


def _by_name(parts: Iterable[tuple[StateTable, Any, Any]]) -> Any:
    """Show a key's state in a user's actor: by the name of each container, and then by tag if it has one."""
    shown, tagged = dict[str, Any](), dict[str, list[Any]]()
    for table, _, part in parts:
        if table.scope is ENTRY_PER_KEY:
            (part,) = part.values()
        elif table.scope is ENTRY_PER_SUBKEY:
            part = {subkey: value for (_, subkey), value in part.items()}
        if table.tag is not None:
            tagged.setdefault(table.name, []).append((table.tag, part))
        else:
            shown[_free_name(table.name, shown)] = part
    for name, values in tagged.items():
        shown[_free_name(name, shown)] = for_each_tag(values)
    return dict(sorted(shown.items())) or NO_STATE


def _free_name(name: str, taken: Collection[str]) -> str:
    """An actor may use one name for containers of different kinds."""
    return _free_name(f"{name}'", taken) if name in taken else name
