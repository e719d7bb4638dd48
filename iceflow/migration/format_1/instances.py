"""Converting an instance's store from format 1: its checkpoint, windows, collections, a position and a worker.

Some bundled apps' state is converted too. Its manifests and the rest of its actor's state stay as they are. So do its
objects, but for the second copy that format 1 kept of those that are inline in a manifest.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgpack
import msgspec

from iceflow.migration.format_1.apps.cycles import convert_cycle_app
from iceflow.migration.format_1.collections import COLLECTION_ACTORS, convert_collection
from iceflow.migration.format_1.positions import convert_position
from iceflow.migration.format_1.windows import convert_windows
from iceflow.migration.format_1.worker_programs import convert_worker
from iceflow.model.graph import InstanceId
from iceflow.model.times import BEFORE_ALL
from iceflow.operators.windows.actors import TimeWindows
from iceflow.runtime.actors.problems import LOSSES, UNCOUNTED, Losses
from iceflow.runtime.actors.program import Program, Stamp
from iceflow.runtime.progress.split_clocks import ONLY_SPLIT, SavedSplit, SavedSplits
from iceflow.runtime.turn.checkpoint import Checkpoint
from iceflow.state.actor_state import State
from iceflow.store import Store
from iceflow.store.batch import WriteBatch
from iceflow.stream.producing.layout import PROGRESS, LogId, object_key
from iceflow.stream.protocol.manifest import Manifest


def convert(
    store: Store, checkpoint_key: bytes, program: Program, instance: InstanceId, directory: Path | None
) -> WriteBatch:
    """Return the writes that turn the store into one of today's format."""
    old = msgpack.unpackb(store.get(checkpoint_key), use_list=False)
    writes = WriteBatch()
    writes.delete(checkpoint_key)
    checkpoint = _checkpoint(old, program, instance.actor)
    if isinstance(actor := program.actors[instance.actor], TimeWindows):
        convert_windows(actor, state := State(store, trusted=True))
        state.save(writes)
    elif isinstance(actor, COLLECTION_ACTORS):
        state = State(store, trusted=True)
        convert_collection(actor, state)
        state.save(writes)
    checkpoint.save(writes)
    for log in (LogId(reader, number) for reader, number, *_ in old["writer"][1]):
        for _, content in store.scan(log.prefix) if log != PROGRESS else ():
            for entry in Manifest.decode(content).objects:
                if entry.inline is not None:
                    writes.delete(object_key(entry.partition, entry.number, 0))
    if old["frontier"] is not None:  # a finished instance never opens its connector again
        convert_position(store, program, instance.actor, directory, writes)
        convert_cycle_app(store, program.actors[instance.actor], writes)
        convert_worker(store, program.graph.actors[instance.actor], writes)
    return writes


def _checkpoint(old: Mapping[str, Any], program: Program, actor: str) -> Checkpoint:
    counts, settled, rescale, phase, markers, (epoch_limit, watermark_limit) = old["shape"]
    partitions, log_ends = old["writer"]
    first_unkeyed_name, first_keyed_name = old["state_kinds"]
    fields = {
        "positions": dict(old["windows"]),
        "progress_positions": dict(old["progress"]),
        "input_epoch": old["entering"],
        "held": old["held"],
        "frontier": old["frontier"],
        "writer": (partitions, {(reader, number): end for reader, number, *end in log_ends}),
        "loop": old["loop"],
        "watermarks": _watermarks(old["watermarks"], _stamps(program, actor)) if old["watermarks"] else (),
        "records_in": old["records_in"],
        "records_out": old["records_out"],
        "counters": old["counters"],
        "losses": losses_in_counters(program, actor, old["counters"]),
        "rescaling": {
            "counts": counts,
            "settled": settled,
            "rescale": rescale,
            "phase": phase,
            "markers": dict(markers),
            "epoch_limit": epoch_limit,
            "watermark_limit": watermark_limit,
        },
        "first_unkeyed_name": first_unkeyed_name,
        "first_keyed_name": first_keyed_name,
        "why_fixed": old["fixed"],
    }
    return msgspec.convert(fields, Checkpoint)


def _watermarks(old: tuple[Any, ...], stamps: list[Stamp]) -> tuple[Any, ...]:
    """Format 1 took all that an instance read for one split, and stored only its greatest event time."""
    greatest_times, *rest = old
    clocks = {}
    for stamp in stamps:
        greatest = greatest_times.get(stamp.to, BEFORE_ALL)
        watermark = max(greatest - (stamp.lateness or 0), BEFORE_ALL)
        clocks[stamp.to] = SavedSplits(ONLY_SPLIT, {ONLY_SPLIT: SavedSplit(greatest, watermark)})
    return clocks, *rest


def losses_in_counters(program: Program, actor: str, counters: Mapping[str, int]) -> Losses:
    """Format 1 had only counters, for the whole actor. Its `late` also counted records that the flow did read."""
    counts = {kind: counters.get(kind, 0) for kind in LOSSES}
    counts["dropped"] += counters.get("missed", 0)  # by an `Ndn` source
    if all(stamp.late_is_read for stamp in _stamps(program, actor)):
        del counts["late"]
    losses = {kind: {actor: (int(records), "")} for kind, records in counts.items() if records > 0}
    if counters.get("lost_sessions"):  # by an `Mqtt` source
        losses["dropped" + UNCOUNTED] = {actor: (0, "the broker forgot the session, and what it held is lost")}
    return losses


def _stamps(program: Program, actor: str) -> list[Stamp]:
    return [step for step in program.fused.get(actor, ()) if isinstance(step, Stamp)]
