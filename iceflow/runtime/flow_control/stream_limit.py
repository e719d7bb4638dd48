"""The limit on how many streams can lead to one actor. Each stream takes an entry in that actor's PSync group."""

from collections import Counter

from iceflow.model.graph import Graph, InstanceId
from iceflow.model.limits import KEY_GROUPS
from iceflow.sync.table import MAX_ENTRIES
from iceflow.sync.wire import MAX_STATE_BYTES

_ENTRY_BYTES = 60  # at least what an entry takes beside the names of the application and of its two actors


def why_too_wide(graph: Graph, *, rescaled: str | None = None) -> tuple[str, str] | None:
    """Return the first actor that has too many streams, and a message that says so; or None if all fit."""
    streams, name_bytes = Counter[str](), Counter[str]()
    application_bytes = len(graph.name.encode()) + 2 * graph.name.count("/")

    def add(group: str, count: int, *names: str) -> None:
        streams[group] += count
        name_bytes[group] += count * (_ENTRY_BYTES + application_bytes + len("".join(names).encode()))

    for spec in graph.actors.values():
        for source, count in Counter(p.actor for p in graph.producers(InstanceId(spec.name, 1))).items():
            add(spec.name, count * spec.instances, source, spec.name)
        if spec.loops:  # the group of a loop's first actor also has every member's progress log
            add(graph.loop_members(spec.name)[0].name, spec.instances, spec.name)
    if rescaled is not None:  # the streams that carry its state to the new owners
        add(rescaled, KEY_GROUPS, rescaled, rescaled)
    for actor, count in streams.items():
        if count > (most := min(MAX_ENTRIES, MAX_STATE_BYTES * count // max(name_bytes[actor], 1))):
            return actor, (
                f"{count:,} streams would lead to the instances of {actor!r}, one for each pair of instances that a "
                f"link joins, and the limit is {most:,}; give it or the steps before it fewer instances"
            )
    return None
